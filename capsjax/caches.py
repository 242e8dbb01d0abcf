"""Where capsjax keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_dir(name: str) -> Path:
    """The cache folder `name`, under CAPSJAX_CACHE_DIR or the user's cache. Not created here."""
    root = os.environ.get("CAPSJAX_CACHE_DIR") or platformdirs.user_cache_dir("capsjax")
    return Path(root).expanduser().absolute() / name
