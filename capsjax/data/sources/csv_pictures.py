"""Finds the picture that a table's cell names."""

import functools
import os
from pathlib import Path, PurePosixPath

from capsjax.data.images.finding import RAW_ENDINGS, plain_name, walk
from capsjax.errors import CapsjaxError


class Finder:
    """Looks from `folder`, with either kind of slash and in either Unicode form."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names = functools.cache(_names)

    def at_path(self, cell: str) -> str | None:
        path = self.folder / cell
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            written = Path(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111
            path = self.folder
            for part in written.parts:
                path /= self._names(str(path)).get(part, part)
        return str(path) if os.path.isfile(path) else None  # noqa: PTH113

    def matches(self, cell: str) -> list[str]:
        """The pictures, at any depth, whose paths end in the cell, which needs no ending."""
        written = PurePosixPath(cell.replace("\\", "/"))
        return self._by_ending.get(str(written), [])

    def anywhere(self, cell: str, where: str) -> str | None:
        if len(found := self.matches(cell)) > 1:
            raise CapsjaxError(
                f"{where}: {cell} may be {found[0]} or {found[1]}. Set data.image_dir to the "
                "folder of the right ones, or give longer paths."
            )
        return found[0] if found else None

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for file in walk(self.folder):
            if file.lower().endswith(RAW_ENDINGS):
                parts = plain_name(file.removeprefix(str(self.folder.parent))).strip("/").split("/")
                for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                    for key in (ending, ending.rpartition(".")[0]):
                        files.setdefault(key, []).append(file)
        return files


def _names(directory: str) -> dict[str, str]:
    try:
        return {plain_name(entry.name): entry.name for entry in Path(directory).iterdir()}
    except OSError:
        return {}
