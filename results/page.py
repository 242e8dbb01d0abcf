"""Fills the template of docs/results.md with tables of what has been measured."""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from capsjax.intervals import difference_of
from results.papers import DATASET_TITLES, HOLLOSI, PROTOCAPS
from results.recording import Result

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
_TEMPLATE = Path(__file__).parent / "page.md.jinja"

_PAPERS = {"hollosi": HOLLOSI, "everett": PROTOCAPS}
_COLUMNS = ("Accuracy", "Epochs", "Training")

Runs = Sequence[Mapping[str, Any]]
Seeds = Mapping[str, Sequence[float]]  # by routing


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

    def seeds(self, name: str, figure: str) -> dict[str, list[float]]:
        """Each routing's figure with every seed, in an experiment and in its separate control."""
        parts = (self._results[name], self._results.get(f"{name}_pooling", {"variants": {}}))
        return {
            variant.partition(",")[0]: [run[figure] for run in runs]
            for result in parts
            for variant, runs in result["variants"].items()
        }

    @staticmethod
    def against_pooling(routings: Sequence[str], rows: Mapping[str, Seeds]) -> str:
        """For each test, pooling's mean and each routing's lead over it, in points."""

        def row(title: str, seeds: Seeds) -> list[str]:
            leads = (_lead(seeds[x], seeds["pooling"]) if x in seeds else "" for x in routings)
            control = f"{100 * statistics.mean(seeds['pooling']):z.1f}".replace("-", "−")
            return [title, control, *leads]

        return _table(["Test", "pooling", *routings], itertools.starmap(row, rows.items()))

    def lead(self, name: str, routing: str, other: str) -> str:
        """One routing's lead in accuracy over another, in points."""
        seeds = self.seeds(name, "test_accuracy")
        return _lead(seeds[routing], seeds[other])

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


def _lead(ours: Sequence[float], control: Sequence[float]) -> str:
    value, low, high = (100 * (x or 0) for x in difference_of(ours, control))
    text = f"{value:+z.1f}±{high - value:.1f}".replace("-", "−")
    return f"**{text}**" if low * high > 0 else text


def _percents(runs: Runs) -> list[float]:
    return [100 * run["test_accuracy"] for run in runs]


def _accuracy(runs: Runs) -> str:
    percents = _percents(runs)
    span = f" ({min(percents):.2f}–{max(percents):.2f})" if len(runs) > 1 else ""
    return f"{statistics.mean(percents):.2f}%{span}"


def _cells(runs: Runs, result: Result) -> tuple[str, ...]:
    minutes = statistics.mean(run["train_seconds"] for run in runs) / 60
    time = (
        f"{minutes:.{0 if minutes >= 10 else 1}f} min" if minutes >= 1 else f"{60 * minutes:.0f} s"
    )
    return _accuracy(runs), f"{runs[0]['epochs']:.3g}", f"{time}, {_machine(result['hardware'])}"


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
