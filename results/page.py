"""Fills the template of docs/results.md with tables of what has been measured."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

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
        """A row for each cell of paper "a"'s or "b"'s main table."""
        rows = []
        for (dataset, method), figure in {"a": HOLLOSI, "b": PROTOCAPS}[paper].items():
            name = paper_name(paper, dataset, method)
            published = "" if figure is None else f"{figure:g}%"
            (cells,) = self._variants(name).values()
            rows.append([DATASET_TITLES[dataset], method, published, *cells, _command(name)])
        return _table(["Dataset", "Method", "Paper", *_COLUMNS, "Command"], rows)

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

    def curve(self, name: str) -> str:
        """The test accuracy after every epoch of an experiment's only run, ten to a row."""
        if name not in self._results:
            return "Not run."
        ((run,),) = self._results[name]["variants"].values()
        cells = [f"{100 * accuracy:.2f}" for accuracy in run["test_curve"]]
        rows = [
            [f"{start + 1} to {min(start + 10, len(cells))}", ", ".join(cells[start : start + 10])]
            for start in range(0, len(cells), 10)
        ]
        return _table(["Epochs", "Test accuracy, in percent"], rows)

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
