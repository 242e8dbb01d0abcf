"""Rows as aligned text, HTML, Markdown, LaTeX or CSV, escaped so that cells stay literal text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from capsjax.console import as_line, as_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MARKUP = re.compile(r"[][\\`*_|<>&~$]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # In braces, these make no ligature, and no argument of the line break before them.
    | {character: f"{{{character}}}" for character in "[]*`'-"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$", "−": "$-$", "–": "--"}
)


def text_table(
    headings: Sequence[str],
    rows: Iterable[Iterable[object]],
    sides: Sequence[str] = (),
    form: str = "plain",
) -> str:
    """An aligned table whose cells are not reformatted. By default all but column 1 align right."""
    cells = [[as_line(str(cell)) for cell in row] for row in (headings, *rows)]
    sides = (sides or ["left", *["right"] * (len(headings) - 1)]) if cells[1:] else ()
    return tabulate(cells[1:], cells[0], form, colalign=sides or None, disable_numparse=True)


def as_markdown(
    headings: Sequence[str], rows: Iterable[Sequence[str]], sides: Sequence[str]
) -> str:
    cells = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in (headings, *rows)]
    return text_table(cells[0], cells[1:], sides, "pipe") + "\n"


def as_latex(headings: Sequence[str], rows: Iterable[Sequence[str]], sides: Sequence[str]) -> str:
    """A `tabular` for the package booktabs. `tabulate`'s own does not escape brackets or bars."""
    first, *others = (
        " & ".join(as_line(cell).translate(_LATEX) for cell in row) + r" \\"
        for row in (headings, *rows)
    )
    begin = rf"\begin{{tabular}}{{{''.join(side[0] for side in sides)}}}"
    lines = [begin, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """The rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    return as_text("".join(map(_line, rows)))


def _line(row: Iterable[object]) -> str:
    # Before Python 3.13, a cell's carriage return is quoted only if lines end in one.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(_guarded, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
