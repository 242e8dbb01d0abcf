"""Paths as users give them, and the location of capsjax's caches."""

import os
import re
from pathlib import Path

import platformdirs

from capsjax.errors import CapsjaxError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # one slash, as `Path` drops the second


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def local_path(path: PathLike, what: str) -> Path:
    """`path` with `~` expanded. `Path` alone would take gs://bucket for a folder named "gs:"."""
    if _URL.match(os.fspath(path)):
        raise CapsjaxError(
            f"{what} {path} is a URL, and capsjax reads and writes only files. Use a local "
            "folder, or mount the storage (with gcsfuse or rclone, say) and give that path."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on "~name.png")


def cache_dir(name: str) -> Path:
    """The cache folder `name`, under CAPSJAX_CACHE_DIR or the user's cache. Not created here."""
    root = os.environ.get("CAPSJAX_CACHE_DIR") or platformdirs.user_cache_dir("capsjax")
    return local_path(root, "CAPSJAX_CACHE_DIR").absolute() / name
