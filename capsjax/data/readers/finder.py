"""Finds the images that a table's cell names."""

import filecmp
import functools
import itertools
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path

from capsjax.data.images.finding import IMAGE_ENDINGS, missing, plain_name, walk
from capsjax.data.questions import Unclear
from capsjax.data.readers.layouts import is_mask
from capsjax.data.source import split_of
from capsjax.errors import CapsjaxError


class Finder:
    """Looks under `root`, with either kind of slash and in either Unicode form."""

    def __init__(self, root: Path) -> None:
        self.root, self._in_split = root, functools.cache(self._narrowed)

    def at_path(self, cell: str, folder: Path) -> list[str]:
        """The file at that path from `folder` or from the root, if there is one."""
        written = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 (Path's may raise)
        for start in dict.fromkeys((folder, self.root)):
            path = posixpath.normpath(posixpath.join(start, written))
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                return [path]
            if not path.isascii() and (found := self._index[0].get(plain_name(path))):
                return found
        return []

    def anywhere(self, cell: str, *, folders: bool = False) -> list[str]:
        """The images whose paths end in `cell`, extension optional; with `folders`, its images."""
        index, path = self._index[folders], posixpath.normpath(cell.replace("\\", "/"))
        while path not in index and path.count("/") > 1:
            # leading folders may lie above the root, or be gone
            first, _, path = path.partition("/")
            if first in self._index[1]:
                return []
        return index.get(path) or index.get(path.removesuffix(".0"), [])  # an ID saved as a float

    def numbered(self, cell: str) -> list[str]:
        """The images that `cell` names, perhaps without the zeros that a spreadsheet strips."""
        return self.anywhere(cell) or self._unpadded.get(cell.removesuffix(".0"), [])

    def search(self, cell: str, row: Iterable[str], split: str | None, where: str) -> list[str]:
        """The image that `cell` names, or its folder's images.

        Among images of one name, prefers those in `split`, and then in a folder that `row` names.
        """
        if not (found := self.anywhere(cell)):
            if in_folder := self.anywhere(cell, folders=True):
                return in_folder
            if not (found := self.numbered(cell)):
                raise self.missing(cell, where)
        if len(found) > 1:
            own = self._in_split(cell, split)
            inside = (self._index[0].get(f"{folder}/{cell}", []) for folder in dict.fromkeys(row))
            found = [file for file in itertools.chain(*inside) if file in own] or [*own]
        if any(not filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
            common = Path(os.path.commonpath(found))
            readings = {}
            for file in sorted(found[:8], key=lambda file: is_mask(Path(file))):
                if (home := common / Path(file).relative_to(common).parts[0]).is_dir():
                    kind = "masks" if is_mask(Path(file)) else "images"
                    readings[f"the {kind} in {home.name}"] = {"image_dir": str(home)}
            raise Unclear(f"{where}: {cell} may be {found[0]} or {found[1]}.", readings)
        return found[:1]

    def _narrowed(self, cell: str, split: str | None) -> dict[str, None]:
        found, start = self.numbered(cell), len(str(self.root))
        own = [x for x in found if split and split in map(split_of, x[start:].split("/"))]
        return dict.fromkeys(own or found)

    def missing(self, cell: str, where: str) -> CapsjaxError:
        return CapsjaxError(
            f"{missing(self.root / cell[:255], f'{where}: the image')} Remove the row if it is "
            "lost. Paths start from the table's folder. data.image_dir can name another, which is "
            "searched at any depth."
        )

    @functools.cached_property
    def _unpadded(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for stem in (x for x in self._index[0] if x.startswith("0") and x.isdecimal()):
            files.setdefault(stem.lstrip("0") or "0", []).extend(self._index[0][stem])
        return files

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        files: dict[str, list[str]] = {}
        folders: dict[str, list[str]] = {}
        for file in (x for x in walk(self.root) if x.lower().endswith(IMAGE_ENDINGS)):
            parts = plain_name(file.removeprefix(str(self.root.parent))).strip("/").split("/")
            endings = ["/".join(parts[start:]) for start in range(len(parts))]
            for key in (plain_name(file), *endings, *(x.rpartition(".")[0] for x in endings)):
                files.setdefault(key, []).append(file)
            for key in {*parts[1:-1], *(x.rpartition("/")[0] for x in endings[1:-1])}:
                folders.setdefault(key, []).append(file)
        return files, folders
