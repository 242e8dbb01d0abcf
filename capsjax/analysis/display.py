"""A table that shows itself in a terminal, in a notebook and as CSV."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from capsjax.paths import PathLike, local_path
from capsjax.runs.storage import writing
from capsjax.tabular import as_csv, text_table

Format = str | Callable[[Any], str] | None
"""A format specification, a function, or None for text."""

_SPREAD = "_sd"
_HEADINGS = {
    "f1": "F1",
    "flops": "FLOPs",
    "seconds_per_step": "step time",
    "step_memory_bytes": "step memory",
    "train_seconds": "training time",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Rows of plain values. Iterating gives a dict a row, which pandas takes as it is.

    Attributes:
        columns: their names. For display, "x_sd" joins "x" as its spread.
        rows: unrounded, with None where there is no value.
        formats: how each column is displayed.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    formats: Sequence[Format]

    @classmethod
    def of(cls, formats: Mapping[str, Format], rows: Sequence[Sequence[Any]]) -> "Table":
        return cls(list(formats), rows, list(formats.values()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows)

    def csv(self) -> str:
        return as_csv([self.columns, *self.rows])

    def write_csv(self, path: PathLike) -> None:
        """Writes UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe."""
        with writing(path := local_path(path, "The file")):
            path.write_bytes(self.csv().encode())

    def __repr__(self) -> str:
        return self._shown("plain")

    def _repr_html_(self) -> str:
        return self._shown("html")

    def _shown(self, form: str) -> str:
        sides, columns = zip(*self._displayed(), strict=True)
        headings, *rows = zip(*columns, strict=True)
        return text_table(headings, rows, sides, form)

    def _displayed(self) -> list[tuple[str, list[str]]]:
        """For each column, the side that it is set to, and its heading and cells."""
        shown: list[tuple[str, list[str]]] = []
        for place, (name, form) in enumerate(zip(self.columns, self.formats, strict=True)):
            values = [row[place] for row in self.rows]
            if shown and name == self.columns[place - 1] + _SPREAD:
                for row, value in enumerate(values, 1):
                    shown[-1][1][row] += "" if value is None else f" ± {_text(value, form)}"
            else:
                heading = _HEADINGS.get(name, name if "." in name else name.replace("_", " "))
                side = "left" if form is None else "right"
                shown.append((side, [heading, *(_text(x, form) for x in values)]))
        return shown


def _text(value: Any, form: Format) -> str:
    if value is None:
        return "–"
    return form(value) if callable(form) else format(value, form) if form else str(value)
