"""A table that renders in a terminal, in a notebook, and as CSV, Markdown or LaTeX."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from capsjax.paths import PathLike, local_path
from capsjax.runs.storage import replace_files, writing
from capsjax.tabular import as_csv, as_latex, as_markdown, text_table

Format = str | Callable[[Any], str] | None
"""A format specification, a function, or None for text."""

# A column whose name has one of these suffixes is shown inside the preceding column.
_JOINED = {"_sd": " ± {}", "_low": " ({}", "_high": " to {})"}
_HEADINGS = {
    "f1": "F1",
    "flops": "FLOPs",
    "seconds_per_step": "step time",
    "step_memory_bytes": "step memory",
    "train_seconds": "training time",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Rows of plain values. Iterating yields one dict per row, which pandas accepts directly.

    Attributes:
        columns: the column names. For display, "x_sd" joins "x" as its standard deviation, and
            "x_low" and "x_high" as its interval.
        rows: unrounded, with None where there is no value.
        formats: how each column is displayed.
        is_verbatim: show every column under its own name, as for names that the user chose.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    formats: Sequence[Format]
    is_verbatim: bool = False

    @classmethod
    def of(cls, formats: Mapping[str, Format], rows: Sequence[Sequence[Any]]) -> "Table":
        return cls(list(formats), rows, list(formats.values()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows)

    def csv(self) -> str:
        return as_csv([self.columns, *self.rows])

    def write_csv(self, path: PathLike) -> None:
        """Writes UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe."""
        path, content = local_path(path, "The file"), self.csv().encode()
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
            with writing(path):
                path.write_bytes(content)
        else:
            replace_files({path: content})

    def markdown(self) -> str:
        return as_markdown(*self._cells())

    def latex(self) -> str:
        """A `tabular`, which needs the package booktabs."""
        return as_latex(*self._cells())

    def __repr__(self) -> str:
        return text_table(*self._cells())

    def _repr_html_(self) -> str:
        return text_table(*self._cells(), "html")

    def _cells(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        sides, columns = zip(*self._displayed(), strict=True)
        headings, *rows = zip(*columns, strict=True)
        return headings, rows, sides

    def _displayed(self) -> list[tuple[str, list[str]]]:
        """For each displayed column, its alignment, and its heading and cells."""
        shown: list[tuple[str, list[str]]] = []
        joined: dict[str, str] = {}
        for place, (name, form) in enumerate(zip(self.columns, self.formats, strict=True)):
            values = [row[place] for row in self.rows]
            if name in joined:
                for row, value in enumerate(values, 1):
                    if value is not None:
                        shown[-1][1][row] += joined[name].format(_text(value, form))
                continue
            heading, side = name, "left" if form is None else "right"
            if not self.is_verbatim:
                joined = {name + ending: words for ending, words in _JOINED.items()}
                heading = _HEADINGS.get(name, name if "." in name else name.replace("_", " "))
            shown.append((side, [heading, *(_text(x, form) for x in values)]))
        return shown


def _text(value: Any, form: Format) -> str:
    if value is None:
        return "–"
    return form(value) if callable(form) else format(value, form) if form else str(value)
