"""Finding images among the other things that folders hold."""

import difflib
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from capsjax.console import as_text
from capsjax.data.images.portable import kind_of, opened
from capsjax.errors import CapsjaxError, first_few
from capsjax.paths import local_path

logger = logging.getLogger(__name__)

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".npy", ".dcm"),
    # Unreadable formats, listed so that they raise an error instead of being skipped.
    *(".tga", ".exr", ".jxl", ".psd", ".cr2", ".nef", ".dng", ".nii", ".nii.gz", ".mha", ".nrrd"),
)
_LITTER = {
    *("__macosx", "icon\r", "__pycache__", "@eadir", "lost+found", "dicomdir"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
}


def plain_name(name: str) -> str:
    """One spelling of a name, whichever Unicode form or stray bytes the file system gave."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", as_text(name))


def stem_of(path: str | Path) -> str:
    """A file's name without its image extension, which may be double, as in .nii.gz."""
    name = Path(path).name
    return name[: -max(len(x) for x in ("", *IMAGE_ENDINGS) if name.lower().endswith(x)) or None]


def absolute(path: str | Path) -> Path:
    """An absolute path that keeps its symlinks: a linked file's neighbours lie beside the link."""
    return Path(os.path.abspath(local_path(path, "The data at")))  # noqa: PTH100


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, false for an overlong name or a folder that cannot be entered."""
    return os.path.exists(path)  # noqa: PTH110


def _is_litter(name: str) -> bool:
    name = name.lower()
    return name.startswith((".", "~$")) or name in _LITTER or name.endswith("zone.identifier")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries, without hidden or system files, in the same order on every system."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not _is_litter(entry.name)]
    except OSError as error:
        raise CapsjaxError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: plain_name(entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def walk(folder: str | Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file under a folder. Links are followed, but not back to a folder that holds them."""
    real = Path(folder).resolve()
    if real in above:
        return
    parent = absolute(folder).parent.resolve()
    above = above | {real, parent, *parent.parents}
    for entry in entries(folder):
        if is_folder(entry):
            yield from walk(entry.path, above)
        else:
            yield entry.path


def separate_images(files: Iterable[str]) -> tuple[list[str], list[str]]:
    """Separates images, recognised by extension or else by content, from the other files."""
    images, others = [], []
    for file in files:
        is_image = file.lower().endswith(IMAGE_ENDINGS) or _holds_image(file)
        (images if is_image else others).append(file)
    return images, others


def _holds_image(file: str) -> bool:
    with suppress(Exception):  # Pillow raises many kinds
        if Path(file).is_file() and not kind_of(file):
            with opened(file):
                pass
        return Path(file).is_file()
    return False


def missing(path: Path, what: str) -> CapsjaxError:
    """The error for a path that does not exist, which points to the nearest one that does."""
    guess = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not exists(guess / part):
            if guess.is_dir() and not os.access(guess, os.X_OK):
                return CapsjaxError(f"{what} {path} is in {guess}, which you may not enter.")
            listable = guess.is_dir() and os.access(guess, os.R_OK)
            names = {entry.name.lower(): entry.name for entry in entries(guess)} if listable else {}
            nearest = difflib.get_close_matches(part.lower(), names, n=1)
            if not nearest:
                return CapsjaxError(f"{what} {path} does not exist.")
            part = names[nearest[0]]
        guess /= part
    return CapsjaxError(f"{what} {path} does not exist. Did you mean {guess}?")


def find_pictures(paths: str | Path | Iterable[str | Path]) -> list[Path]:
    """The given files, and every image under the given folders, sorted within each folder."""
    found = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = local_path(given, "The image or folder")
        if not exists(path):
            raise missing(path, "The image or folder")
        if path.suffix.lower() == ".npz":
            raise CapsjaxError(
                f"{path} holds a whole set. Save each example as a .npy file, or pass the array to "
                "`predict` in Python. If the set has labels, capsjax evaluate can score it."
            )
        images, others = separate_images(walk(path)) if path.is_dir() else ([path], [])
        if not images:
            raise no_images(path, others)
        if others:
            logger.info("Not images, so passed over: %s.", first_few(others))
        found += map(Path, images)
    if not found:
        raise CapsjaxError("No images were given.")
    return found


def no_images(folder: Path, others: list[str]) -> CapsjaxError:
    holds = f", only {first_few([Path(file).name for file in others], 3)}" if others else ""
    return CapsjaxError(
        f"There are no images in {folder}{holds}. "
        "JPEG, PNG, HEIC, WebP, AVIF, TIFF, BMP, GIF, PPM, DICOM and .npy files are read."
    )
