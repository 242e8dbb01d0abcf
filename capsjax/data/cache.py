"""Decoded images, kept on disk until their source changes."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from capsjax.data.dataset import SourceSplits, Split
from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.portable import IS_PILLOW_13
from capsjax.data.images.stacks import StreamedImages, open_stack
from capsjax.errors import CapsjaxError
from capsjax.paths import cache_dir

logger = logging.getLogger(__name__)

_VERSION = 19  # raise it when the same files would give other pixels, labels or groups


def digest(parts: Iterable[object]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(ascii(part).encode() + b"\0")
    return total.hexdigest()[:16]


def stamp(file: str | Path) -> tuple[object, ...]:
    """A file's path, size and times. The ctime reveals a copy that kept its size and mtime."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return (str(file),)
    return (str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def preparing(folder: Path, variable: str) -> Iterator[None]:
    """Creates `folder`. A failed write names `variable`, the environment variable that moves it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CapsjaxError(
            f"Cannot prepare data in {folder}: {error}. Make room, or set {variable} to a "
            "folder that you can write to."
        ) from None


@contextmanager
def locked(path: Path, variable: str) -> Iterator[None]:
    """Lets one job at a time write at `path`. `variable` is as for `preparing`."""
    with preparing(path.parent, variable):
        lock = filelock.FileLock(f"{path}.lock")
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            logger.info("Waiting for another job that prepares the same data.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def store(path: Path, pixels: Iterable[np.ndarray], to: PictureFormat) -> StreamedImages:
    """Writes images, or batches of them, as they come."""
    with path.open("wb") as file:
        for part in pixels:
            file.write(part.tobytes())
    return open_stack(path, to.shape, to.dtype)


def cached(request: object, state: str, build: Callable[[Path], SourceSplits]) -> SourceSplits:
    """The cached result of `build` for `request`, rebuilt if the source's `state` has changed.

    `build` is given an empty folder, in which it must `store` each split under its name.
    """
    folder = cache_dir("data") / digest([request])
    with locked(folder, "CAPSJAX_CACHE_DIR"):
        state = digest([_VERSION, IS_PILLOW_13, state])
        if loaded := _read(folder, state):
            return loaded
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            loaded = build(folder)
            loaded.splits = {name: split.hashed() for name, split in loaded.splits.items()}
            _write(folder, state, loaded)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return loaded


def _write(folder: Path, state: str, loaded: SourceSplits) -> None:
    for name, split in loaded.splits.items():
        own = {"labels": split.labels, "hashes": split.hashes, "groups": split.groups}
        own |= split.attributes
        columns: dict[str, Any] = {key: x for key, x in own.items() if x is not None}
        np.savez(folder / f"{name}.npz", **columns)
    index = {
        "state": state,
        "paths": {name: split.paths for name, split in loaded.splits.items()},
        "class_names": loaded.class_names,
        "picture_format": asdict(loaded.picture_format),
        "warnings": loaded.warnings,
        "left_out": loaded.left_out,
    }
    index["checksum"] = digest([json.dumps(index)])
    # Written last: a job that is killed leaves no index, and the next one starts afresh.
    (folder / "index.json").write_text(json.dumps(index))


def _read(folder: Path, state: str) -> SourceSplits | None:
    """What is cached, or None if it is absent, stale or damaged."""
    try:
        index = json.loads((folder / "index.json").read_text())
        if index.pop("checksum") != digest([json.dumps(index)]) or index["state"] != state:
            return None
        picture_format = PictureFormat(**index["picture_format"])
        splits = {}
        for name, paths in index["paths"].items():
            with np.load(folder / f"{name}.npz") as file:
                columns = dict(file)
            labels, groups = columns.pop("labels"), columns.pop("groups", None)
            images = open_stack(folder / name, picture_format.shape, picture_format.dtype)
            hashes = columns.pop("hashes")
            splits[name] = Split(images, labels, groups, paths and tuple(paths), columns).hashed()
            if not np.array_equal(splits[name].hashes, hashes):
                logger.warning("The cached images in %s are damaged: reading them again.", folder)
                return None
        notes = index["warnings"], index["left_out"]
        return SourceSplits(splits, tuple(index["class_names"]), picture_format, *notes)
    except Exception:  # damage surfaces as almost any type
        return None
