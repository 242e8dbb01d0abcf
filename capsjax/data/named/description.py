"""What must be said of a dataset to download, check and read it."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capsjax.data.images.formats import PictureFormat
from capsjax.errors import CapsjaxError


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
class Examples:
    """A split: pixels or JPEG bytes, and integer columns, of which one is "label"."""

    images: Sequence[np.ndarray] | Sequence[bytes] | np.ndarray
    columns: dict[str, np.ndarray]


@dataclass(frozen=True)
class NamedDataset:
    """A published dataset.

    Attributes:
        files: The downloads, by a key that `read` knows them by.
        read: From the local paths of the files, with archives unpacked, to the splits.
        counts: The published size of each split.
        stored_shape: Of the arrays that `read` gives, or None for JPEG bytes.
        picture_format: What a run reads unless it sets `data.image_size`.
        columns: Those beside the label. One named "group" keeps examples together.
    """

    name: str
    homepage: str
    files: dict[str, RemoteFile]
    read: Callable[[dict[str, Path]], dict[str, Examples]]
    class_names: tuple[str, ...]
    counts: dict[str, int]
    stored_shape: tuple[int | None, ...] | None
    picture_format: PictureFormat
    columns: tuple[str, ...] = ()

    @property
    def family(self) -> str:
        """The name under which editions share their downloads."""
        return self.name.removesuffix("_final").removesuffix("_extra")


def corrupt(path: Path, reason: object) -> CapsjaxError:
    return CapsjaxError(f"{path} is cut short or corrupt ({reason}). Delete it and fetch it again.")


@contextmanager
def reading(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Blames the file for whatever goes wrong in parsing it."""
    try:
        yield
    except CapsjaxError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise CapsjaxError(f"Cannot use {error.filename}: {error.strerror}.") from None
    except (OSError, EOFError, zlib.error, ValueError, LookupError, *kinds) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the content's
            raise
        raise corrupt(path, error) from None


def content(path: Path) -> bytes:
    """A file's bytes, unzipped if need be, whatever a browser has done to its name."""
    stored = path.read_bytes()
    return gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored


def check_lengths(path: Path, images: int, labels: int) -> None:
    if images != labels:
        raise CapsjaxError(
            f"{path} has {labels:,} rows for {images:,} pictures. Use the files of one download."
        )
