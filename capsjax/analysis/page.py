"""A self-contained HTML page of figures and tables, with its tables beside it as CSV."""

import base64
import dataclasses
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from capsjax.analysis import tables
from capsjax.analysis.display import Table
from capsjax.console import as_text
from capsjax.errors import NotApplicable
from capsjax.paths import PathLike, local_path
from capsjax.runs.storage import (
    LEDGER,
    check_ours,
    check_writable,
    checksum,
    read_ledger,
    replace_files,
    writing,
)

_IN_EVERY_PAGE = b'<nav>\n<a href="#section-1">Results</a>'


class Form(NamedTuple):
    """A form in which a table can be downloaded."""

    name: str
    kind: str
    text_of: Callable[[Table], str]


FORMS = {
    "csv": Form("CSV", "text/csv;charset=utf-8", Table.csv),
    "md": Form("Markdown", "text/plain;charset=utf-8", Table.markdown),
    "tex": Form("LaTeX", "text/plain;charset=utf-8", Table.latex),
}


@dataclasses.dataclass
class Block:
    """A heading with a figure or a table, or with the reason why there is none."""

    title: str
    text: str
    image: str | None = None
    table: Table | None = None
    name: str | None = None  # the table's file name, without a suffix
    applies: bool = True


@dataclasses.dataclass
class Page:
    """Collects the figures and tables of `subject`, a study or a comparison."""

    subject: Any
    title: str
    lead: str
    notices: list[str] = dataclasses.field(default_factory=list)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    sections: dict[str, list[Block]] = dataclasses.field(default_factory=dict)

    def add(
        self,
        section: str,
        title: str,
        text: str,
        *,
        figure: Callable[[Any], Figure] | None = None,
        table: Callable[[Any], Table] | None = None,
    ) -> None:
        """Adds a block. Given both a figure and a table, the table is only a download."""
        block = Block(title, text)
        try:
            if figure is not None:
                block.image = _address("image/svg+xml", _svg(figure(self.subject)))
            if table is not None:
                block.table, block.name = table(self.subject), table.__name__
        except NotApplicable as reason:
            block = Block(title, str(reason), applies=False)
        self.sections.setdefault(section, []).append(block)

    def write(self, path: Path, forms: Sequence[str], more: Mapping[Path, bytes]) -> None:
        """Writes the page, its tables in each of `forms` (keys of `FORMS`), and `more` files."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("capsjax.analysis"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        downloads = {ending: FORMS[ending] for ending in forms}
        content = environment.get_template("page.html").render(
            page=self, downloads=downloads, address=_address
        )
        folder = _tables_of(path)
        new = {
            folder / f"{block.name}.{ending}": form.text_of(block.table).encode()
            for blocks in self.sections.values()
            for block in blocks
            for ending, form in downloads.items()
            if block.table is not None
        }
        former = _former_tables(folder)
        ledger = b"\n".join(sorted(read_ledger(folder) | set(map(checksum, new.values()))))
        replace_files({folder / LEDGER: ledger, **new, path: as_text(content).encode(), **more})
        for stale in former - new.keys():  # it would pass for a table of this page
            with writing(stale):
                stale.unlink()


def page_path(output: PathLike, name: str) -> Path:
    """`output` if it names an HTML file, or else `name` in that folder. Checks it is writable."""
    path = local_path(output, "The output")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        path /= name
        check_ours(path, lambda page: _IN_EVERY_PAGE in page)
    check_writable(path)
    check_writable(_tables_of(path) / LEDGER)
    _former_tables(_tables_of(path))
    return path


def _tables_of(page: Path) -> Path:
    return page.with_name(f"{page.stem}_tables")


def _former_tables(folder: Path) -> set[Path]:
    """The tables of an earlier page. Refuses one that the user wrote or changed."""
    ours = read_ledger(folder)
    found = {x for x in folder.glob("*") if x.stem in tables.__all__ and x.suffix[1:] in FORMS}
    for path in sorted(found):
        check_ours(path, lambda table: checksum(table) in ours)
        check_writable(path)
    return found


def _svg(figure: Figure) -> str:
    """Keeps text as text, so the browser can supply fonts for scripts that Matplotlib lacks."""
    file = io.StringIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "capsjax", "svg.image_inline": True}
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _address(kind: str, text: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(text.encode(errors='replace')).decode()}"
