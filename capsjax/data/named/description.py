"""What must be said of a dataset to download, check and read it."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capsjax.data.images.formats import PictureFormat
from capsjax.errors import CapsjaxError

# A split's columns: "image" has pixels or JPEG bytes; "label" and any others, arrays of integers.
Examples = dict[str, Any]


@dataclass(frozen=True)
class RemoteFile:
    """One download.

    Attributes:
        url: Its address, which ends in its name.
        checksum: As "sha256:..." or "md5:...". Without one, it must be gzip, which has its own.
        unpacked: What its content is called once unpacked; the first that exists is used.
        beside: Further files or folders of its content, which lie next to that one.
        other_names: Archives that serve as well.
    """

    url: str
    checksum: str | None = None
    unpacked: tuple[str, ...] = ()
    beside: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class NamedDataset:
    """A published dataset.

    Attributes:
        files: The downloads, by a key that `read` knows them by.
        read: From the local paths of the files, with archives unpacked, to the split so named.
        counts: The published size of each split.
        stored_shape: Of the arrays that `read` gives, or None for JPEG bytes.
        picture_format: What a run reads unless it sets `data.image_size`.
        columns: Those beside the label. One named "group" keeps examples together.
    """

    name: str
    homepage: str
    files: dict[str, RemoteFile]
    read: Callable[[dict[str, Path], str], Examples]
    class_names: tuple[str, ...]
    counts: dict[str, int]
    stored_shape: tuple[int | None, ...] | None
    picture_format: PictureFormat
    columns: tuple[str, ...] = ()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for whatever goes wrong in parsing it."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise CapsjaxError(f"Cannot use {error.filename}: {error.strerror}.") from None
    except Exception as error:  # each parser has its own kinds
        if isinstance(error, CapsjaxError | MemoryError) or getattr(error, "errno", 0):
            raise  # the machine's fault, or already explained
        raise CapsjaxError(
            f"{path} is cut short or corrupt ({error}). Delete it and fetch it again."
        ) from None


def content(path: Path) -> bytes:
    """A file's bytes, unzipped if need be, whatever a browser has done to its name."""
    stored = path.read_bytes()
    return gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
