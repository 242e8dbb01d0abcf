"""The description of a dataset that is needed to download, check and read it."""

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
        checksum: As "sha256:..." or "md5:...". Without one the file must be gzip, which has a CRC.
        unpacked: What its content is called once unpacked; the first that exists is used.
        beside: Other files or folders of the content, which lie next to the `unpacked` one.
        other_names: Other archives that can stand in for this one.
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
        files: The downloads, under the keys that `read` uses.
        read: Returns a split's examples, given the unpacked files' paths and the split's name.
        counts: The published size of each split.
        stored_shape: The shape of the images that `read` gives, or None for JPEG bytes.
        picture_format: What a run reads unless it sets `data.image_size`.
        columns: The columns other than image and label. "group" keeps examples together.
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
    """A file's bytes, decompressed if they are gzip, whatever the file is named."""
    stored = path.read_bytes()
    return gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
