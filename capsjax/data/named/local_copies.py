"""Official files that the user already has, packed or unpacked."""

import gzip
import os
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from capsjax.data import cache
from capsjax.data.images.finding import entries, exists, is_folder, missing, walk
from capsjax.data.named.description import NamedDataset, reading
from capsjax.errors import CapsjaxError

_DEPTH = 3  # how many levels of folders are searched below data.raw_dir


class LocalCopy(NamedTuple):
    """A dataset's files on this machine, with digests of where they are and of their state."""

    files: dict[str, Path]
    place: str
    state: str


def _search(root: Path, names: Sequence[str]) -> Path | None:
    """The shallowest path under `root` that ends in one of the names."""
    level = [root]
    for _ in range(_DEPTH + 1):
        found = {}
        for folder in level:
            for path in (folder / name for name in names):
                # Some copies keep a file in a folder of the same name.
                if exists(path) and not exists(path / path.name):
                    found.setdefault(folder, path)
        if len(found) > 1:
            first, second, *_ = found.values()
            raise CapsjaxError(f"Found both {first} and {second}. Set data.raw_dir nearer to one.")
        if found:
            return found.popitem()[1]
        inside = (entry for folder in level for entry in entries(folder) if is_folder(entry))
        level = [Path(entry.path) for entry in inside if os.access(entry.path, os.R_OK | os.X_OK)]
    return None


def find_copy(dataset: NamedDataset, raw_dir: Path) -> LocalCopy:
    if not exists(raw_dir):
        raise missing(raw_dir, "data.raw_dir")
    root = raw_dir if raw_dir.is_dir() else raw_dir.parent
    files, absent, read = {}, [], []
    for key, file in dataset.files.items():
        path = _search(root, (*file.unpacked, file.name, *file.other_names))
        if path is None and root.name == "GTSRB":  # GTSRB's test labels unpack beside that folder
            path = next(filter(exists, map(root.parent.joinpath, file.unpacked)), None)
        if path:
            files[key] = path
            read += [path, *map(path.with_name, file.beside)]
        else:
            absent.append(file.url)
    if absent:
        raise CapsjaxError(
            f"data.raw_dir {raw_dir} lacks files of {dataset.name}. Put these there, packed or "
            f"unpacked, or leave data.raw_dir empty to download them: {' '.join(absent)}"
        )
    every = (file for path in read for file in (walk(path) if path.is_dir() else [path]))
    place = f"local_{cache.digest([str(root)])[:8]}"
    return LocalCopy(files, place, cache.digest(map(cache.stamp, every)))


def unpack_all(dataset: NamedDataset, files: dict[str, Path], scratch: Path) -> dict[str, Path]:
    """The files, with each archive replaced by its content, which is unpacked in `scratch`."""
    paths = dict(files)
    for key, path in files.items():
        if path.is_file() and path.name.endswith((".zip", ".tgz", ".tar.gz")):
            with reading(path):
                _unpack(path, scratch / key)
                if not (inside := _search(scratch / key, dataset.files[key].unpacked)):
                    raise ValueError(f"it does not hold {dataset.files[key].unpacked[0]}")
            paths[key] = inside
    return paths


def _unpack(archive: Path, folder: Path) -> None:
    """Unpacks plain files and folders only. Debian 12's Python lacks `tarfile`'s filters."""

    def check(name: str, plain: bool) -> None:
        path = PureWindowsPath(name)  # which knows both kinds of slash
        if path.anchor or ".." in path.parts or not plain:
            raise CapsjaxError(
                f"{archive} holds {name!r}, a link or a path that leaves its folder. "
                "Delete the archive and fetch the official one."
            )

    folder.mkdir()
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for name in zipped.namelist():
                check(name, plain=True)  # zipfile makes no links
            zipped.extractall(folder)
        return
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            check(member.name, member.isfile() or member.isdir())
            if file := tar.extractfile(member):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(file.read())
        stream.read()  # gzip checks its sum only at the very end
