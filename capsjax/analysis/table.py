"""A table that shows itself in a terminal, in a notebook and as CSV."""

import dataclasses
import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from capsjax.paths import PathLike, local_path
from capsjax.runs.files import writing
from capsjax.runs.tables import as_csv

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
        aligned = [
            [(str.rjust if is_number else str.ljust)(x, max(map(len, cells))) for x in cells]
            for is_number, cells in self._displayed()
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))

    def _repr_html_(self) -> str:
        def cell(text: str, is_number: bool, place: int) -> str:
            tag, side = "td" if place else "th", "right" if is_number else "left"
            return f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'

        columns = [
            [cell(text, is_number, place) for place, text in enumerate(cells)]
            for is_number, cells in self._displayed()
        ]
        rows = "\n".join(f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True))
        return f"<table>\n{rows}\n</table>"

    def _displayed(self) -> list[tuple[bool, list[str]]]:
        """For each column, whether it holds numbers, and its heading and cells."""
        shown: list[tuple[bool, list[str]]] = []
        for place, (name, form) in enumerate(zip(self.columns, self.formats, strict=True)):
            values = [row[place] for row in self.rows]
            if shown and name == self.columns[place - 1] + _SPREAD:
                for row, value in enumerate(values, 1):
                    shown[-1][1][row] += "" if value is None else f" ± {_text(value, form)}"
            else:
                heading = _HEADINGS.get(name, name if "." in name else name.replace("_", " "))
                shown.append((form is not None, [heading, *(_text(x, form) for x in values)]))
        return shown


def _text(value: Any, form: Format) -> str:
    if value is None:
        return "–"
    return form(value) if callable(form) else format(value, form) if form else str(value)
