"""Fills the template of docs/results.md with tables of what has been measured."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from capsjax.analysis.intervals import difference_of
from results.experiments import EXPERIMENTS, paper_name
from results.papers import DATASET_TITLES, HOLLOSI, PROTOCAPS
from results.recording import Result

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
_TEMPLATE = Path(__file__).parent / "page.md.jinja"

_COLUMNS = ("Ours", "Epochs", "Seeds", "Training a run", "Hardware")
_NOT_RUN = ("not run", "", "", "", "")


class Tables:
    """What the template calls. Each method returns Markdown."""

    def __init__(self, results: Mapping[str, Result]) -> None:
        self._results = results
        self._machines = sorted({result["hardware"] for result in results.values()})

    def paper(self, paper: str) -> str:
        """A row for each cell of a paper's main table that has been run."""
        rows = []
        for (dataset, method), figure in {"a": HOLLOSI, "b": PROTOCAPS}[paper].items():
            if (name := paper_name(paper, dataset, method)) in self._results:
                published = "" if figure is None else f"{figure:g}%"
                (cells,) = self._variants(name).values()
                rows.append([DATASET_TITLES[dataset], method, published, *cells, _command(name)])
        return _table(["Dataset", "Method", "Paper", *_COLUMNS, "Command"], rows)

    def against_pooling(self, columns: Mapping[str, tuple[str, str]]) -> str:
        """Pooling's figures, and each routing's lead. A column is an experiment and its figure."""

        def cell(routing: str, name: str, figure: str) -> str:
            runs = self._results[name]["variants"]
            ours, control = ([run[figure] for run in runs[x]] for x in (routing, "pooling"))
            if routing == "pooling":
                return f"{statistics.mean(control):.1%}"
            lead, low, high = (100 * (x or 0) for x in difference_of(ours, control))
            text = f"{lead:+.1f} ± {high - lead:.1f}".replace("-", "−")
            return f"**{text}**" if low * high > 0 else text

        shared = [{*self._results[name]["variants"]} for name, _ in columns.values()]
        routings = sorted(set.intersection(*shared), key=lambda x: (x != "pooling", x))
        rows = [[x, *(cell(x, *column) for column in columns.values())] for x in routings]
        return _table(["", *columns], rows)

    def figure(self, name: str, figure: str) -> Any:
        """Of an experiment's only run, or of the experiment."""
        ((run,),) = self._results[name]["variants"].values()
        return (self._results[name] | run)[figure]

    def command(self, name: str) -> str:
        return f"capsjax {EXPERIMENTS[name]}"

    def recipes(self, *names: str) -> str:
        """A row for each experiment of one variant."""
        rows = []
        for name in names:
            (cells,) = self._variants(name).values()
            rows.append([_command(name), *cells, _whole_run(self._results.get(name))])
        return _table(["Command", *_COLUMNS, "A whole run"], rows)

    def comparison(self, name: str) -> str:
        """The command, and a row for each of its variants."""
        command = f"```sh\ncapsjax {EXPERIMENTS[name]}\n```"
        if name not in self._results:
            return f"Not run.\n\n{command}"
        runs = self._results[name]["variants"]
        rows = [
            [variant, f"{runs[variant][0]['parameters']:,}", *cells]
            for variant, cells in self._variants(name).items()
        ]
        return f"{_table(['Variant', 'Parameters', *_COLUMNS], rows)}\n\n{command}"

    def machines(self) -> str:
        return "\n".join(f"{place}. {each}" for place, each in enumerate(self._machines, 1))

    def _variants(self, name: str) -> dict[str, Sequence[str]]:
        if (result := self._results.get(name)) is None:
            return {"": _NOT_RUN}
        machine = str(self._machines.index(result["hardware"]) + 1)
        return {variant: (*_cells(runs), machine) for variant, runs in result["variants"].items()}


def _cells(runs: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    percents = [100 * run["test_accuracy"] for run in runs]
    each = f" ({', '.join(f'{x:.2f}' for x in percents)})" if len(runs) > 1 else ""
    return (
        f"{statistics.mean(percents):.2f}%{each}",
        f"{runs[0]['epochs']:g}",
        str(len(runs)),
        _duration(statistics.mean(run["train_seconds"] for run in runs)),
    )


def _whole_run(result: Result | None) -> str:
    """The command's time, shared among its runs. A command that was resumed has none."""
    if result is None or result["command_seconds"] is None:
        return ""
    return _duration(result["command_seconds"] / sum(map(len, result["variants"].values())))


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} min"


def _command(name: str) -> str:
    return f"`capsjax {EXPERIMENTS[name]}`"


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
