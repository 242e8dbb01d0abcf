"""Fills the template of docs/results.md with tables of what has been measured."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from capsjax.analysis.intervals import difference_of
from results.papers import DATASET_TITLES, HOLLOSI, PROTOCAPS
from results.recording import Result

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
_TEMPLATE = Path(__file__).parent / "page.md.jinja"

_PAPERS = {"hollosi": HOLLOSI, "everett": PROTOCAPS}
_COLUMNS = ("Accuracy", "Epochs", "Training")

Runs = Sequence[Mapping[str, Any]]


class Tables:
    """What the template calls. Each method returns Markdown."""

    def __init__(self, results: Mapping[str, Result]) -> None:
        self._results = results

    def papers(self) -> str:
        """A row for each cell of the papers' main tables that has been run."""
        rows = []
        for name, result in sorted(self._results.items(), reverse=True):
            if (figures := _PAPERS.get(name.partition("_")[0])) is None:
                continue
            settings = result["settings"]
            for variant, runs in result["variants"].items():
                method = {"prototype": "protocaps", "pooling": settings["model.backbone"]}.get(
                    variant, variant
                )
                published = figures[settings["data.source"], method]
                paper = "" if published is None else f"{published:g}%"
                title = DATASET_TITLES[settings["data.source"]]
                rows.append([title, method, paper, *_cells(runs, result), f"`{name}`"])
        rows.sort(key=lambda row: row[0])
        return _table(["Dataset", "Method", "Paper", *_COLUMNS, "Experiment"], rows)

    def against_pooling(self, columns: Mapping[str, tuple[str, str]]) -> str:
        """Pooling's figures, and each routing's lead. A column is an experiment and its figure."""

        def cell(routing: str, name: str, figure: str) -> str:
            runs = self._results[name]["variants"]
            ours, control = ([run[figure] for run in runs[x]] for x in (routing, "pooling"))
            if routing == "pooling":
                return f"{statistics.mean(control):.1%}"
            lead, low, high = (100 * (x or 0) for x in difference_of(ours, control))
            text = f"{lead:+.1f}±{high - lead:.1f}".replace("-", "−")
            return f"**{text}**" if low * high > 0 else text

        shared = [{*self._results[name]["variants"]} for name, _ in columns.values()]
        routings = sorted(set.intersection(*shared), key=lambda x: (x != "pooling", x))
        rows = [[x, *(cell(x, *column) for column in columns.values())] for x in routings]
        return _table(["", *columns], rows)

    def figure(self, name: str, figure: str) -> Any:
        """Of an experiment's only run, or of the experiment."""
        ((run,),) = self._results[name]["variants"].values()
        return (self._results[name] | run)[figure]

    def percent(self, name: str, variants: str = "", figure: str = "test_accuracy") -> str:
        """The mean over the runs of the variants whose names match that pattern."""
        found = self._results[name]["variants"].items()
        runs = [run for each, runs in found if re.search(variants, each) for run in runs]
        return f"{statistics.mean(run[figure] for run in runs):.1%}"

    def recipes(self, *names: str) -> str:
        """A row for each variant of the experiments."""
        rows = []
        for name in names:
            variants = (result := self._results[name])["variants"]
            for variant, runs in variants.items():
                label = f"`{name}`, {variant}" if len(variants) > 1 else f"`{name}`"
                rows.append([label, *_cells(runs, result)])
        return _table(["Experiment", *_COLUMNS], rows)

    def by_routing(self, name: str, without: Sequence[str] = ()) -> str:
        """A row for each variant, from the most accurate down."""
        variants = {
            x: runs for x, runs in self._results[name]["variants"].items() if x not in without
        }
        ranked = sorted(variants.items(), key=lambda each: -statistics.mean(_percents(each[1])))
        rows = [[x, f"{runs[0]['parameters']:,}", _accuracy(runs)] for x, runs in ranked]
        return _table(["Routing", "Parameters", "Accuracy"], rows)


def _percents(runs: Runs) -> list[float]:
    return [100 * run["test_accuracy"] for run in runs]


def _accuracy(runs: Runs) -> str:
    percents = _percents(runs)
    span = f" ({min(percents):.2f}–{max(percents):.2f})" if len(runs) > 1 else ""
    return f"{statistics.mean(percents):.2f}%{span}"


def _cells(runs: Runs, result: Result) -> tuple[str, ...]:
    minutes = statistics.mean(run["train_seconds"] for run in runs) / 60
    time = f"{minutes:.{0 if minutes >= 10 else 1}f} min, {_machine(result['hardware'])}"
    return _accuracy(runs), f"{runs[0]['epochs']:.3g}", time


def _machine(hardware: str) -> str:
    """Such as "H100", or "2×EPYC" for two cores: the word after the maker's name."""
    name = re.split("[:,;]", hardware.replace("(R)", ""))[1]
    model = name.split()[:2][-1]
    cores = re.search(r"(\d+) cores", hardware)
    return f"{cores[1]}×{model}" if cores else model


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # Unaligned, so that a new result changes only its own line.
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def render(results: Mapping[str, Result]) -> str:
    template = jinja2.Template(
        _TEMPLATE.read_text(encoding="utf-8"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    return template.render(tables=Tables(results))
