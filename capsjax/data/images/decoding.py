"""Reading picture files, several at a time."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, UnidentifiedImageError
from tqdm.auto import tqdm

from capsjax.data.images.doubts import Doubts
from capsjax.data.images.formats import MODEST_SIDE, NotPixels, PictureFormat
from capsjax.data.images.portable import (
    MAX_PIXELS,
    File,
    along_signal,
    conform_array,
    drafted,
    is_png,
    opened,
    orientation,
    raw_values,
    read_stored,
    upright,
    values_of,
)
from capsjax.data.images.stacks import Images, Picture, chunk_length
from capsjax.data.images.values import conform, conform_raw, to_bytes, to_floats
from capsjax.errors import CapsjaxError

_DEEP = re.compile(r";16|65535")  # in the settings of Pillow's decoder, for 16-bit colour


class UnreadablePicture(CapsjaxError):
    """A file that cannot be decoded. The message is its name, and the reason in brackets."""


class RawPicture(UnreadablePicture):
    """One that can be read as raw values alone."""


@contextmanager
def _reading(file: File) -> Iterator[str]:
    name = "a picture" if isinstance(file, bytes) else str(file)
    try:
        yield name
    except Image.DecompressionBombError:
        raise CapsjaxError(
            f"{name} is beyond the limit of {MAX_PIXELS:,} pixels. Scale it down or remove it."
        ) from None
    except (MemoryError, UnreadablePicture):
        raise
    except NotPixels as error:
        raise RawPicture(f"{name} ({error.reason}: data.values=raw reads it)") from None
    except UnidentifiedImageError:
        raise UnreadablePicture(f"{name} (not a picture in a known format)") from None
    except Exception as error:  # decoders raise many kinds on damaged bytes
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UnreadablePicture(f"{name} ({reason.rstrip('.')})") from None


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    """What `choose_format` needs to know of an image, from its header where that is enough."""
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        grey = palette[0::3] == palette[1::3] == palette[2::3]
    else:
        grey = Image.getmodebase(image.mode) == "L"
    if image.width != image.height and max(image.size) <= MODEST_SIDE:
        image = upright(image)
    return (image.height, image.width, 1 if grey else 3)


def shapes_of(files: Iterable[File], *, raw: bool = False) -> Iterator[tuple[int, ...]]:
    """The shapes of the files that are pictures."""
    for file in files:
        try:
            with warnings.catch_warnings(action="ignore"), _reading(file):
                if raw:
                    shape = _raw_values(file).shape
                else:
                    with opened(file) as image:
                        shape = shape_of(image)
        except UnreadablePicture:
            continue
        yield shape


def _raw_values(file: File) -> np.ndarray:
    if not isinstance(file, bytes):
        return raw_values(file)
    with opened(file) as image:  # a named dataset's, whose stored runs were read by Pillow
        return values_of(image)


def decode(file: File, picture_format: PictureFormat, doubts: Doubts | None = None) -> Picture:
    doubts = doubts or Doubts(picture_format, picture_format)
    with _reading(file) as name:
        if not picture_format.is_raw:
            try:
                return _pixels(file, name, picture_format, doubts)
            except (OSError, SyntaxError, ValueError) as error:
                return _pixels_without_pillow(file, error, picture_format, doubts)
        values = to_floats(_raw_values(file), "it")
    values = along_signal(values, picture_format)
    doubts.note_size(*values.shape[:2])
    return conform_raw(values, picture_format, name)


def _pixels(file: File, name: str, picture_format: PictureFormat, doubts: Doubts) -> Picture:
    with opened(file) as image:
        is_deep = image.mode[0] in "IF" or bool(_DEEP.search(str([x[3] for x in image.tile])))
        drafted(image, picture_format).load()
        if orientation(image) is None:
            doubts.odd_metadata.append(name)
        pixels = conform(turned := upright(image), picture_format)
        doubts.note_size(turned.height, turned.width)
        doubts.note_file(name, image, is_deep, pixels)
        return pixels


def _pixels_without_pillow(
    file: File, refusal: Exception, picture_format: PictureFormat, doubts: Doubts
) -> Picture:
    """Pillow refuses a PNG for a long or damaged comment, and any file of several bands."""
    values = None
    if isinstance(refusal, CapsjaxError) or isinstance(file, bytes):
        raise refusal
    with suppress(OSError, RuntimeError, ValueError, LookupError, EOFError):
        values = read_stored(file)
    if values is None:
        raise refusal
    if not is_png(file):
        raise NotPixels(f"it holds {values.dtype} of shape {values.shape}")
    doubts.odd_metadata.append(str(file))
    doubts.note_size(*values.shape[:2])
    return conform_array(to_bytes(values, "it"), picture_format)


def in_parallel(
    convert: Callable[[int], Picture], count: int, picture_format: PictureFormat
) -> Iterator[Picture | UnreadablePicture]:
    """`convert` of 0 to `count - 1`, in order, with a progress bar and bounded memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, 16)
    per_task = max(1, min(32, chunk_length(picture_format.shape), count // workers))

    def attempt(index: int) -> Picture | UnreadablePicture:
        try:
            return convert(index)
        except UnreadablePicture as error:
            return type(error)(str(error))  # without the frames, which hold pixels

    def task(start: int) -> list[Picture | UnreadablePicture]:
        return [attempt(index) for index in range(start, min(start + per_task, count))]

    starts, per_round = range(0, count, per_task), 4 * workers
    bar = tqdm(total=count, desc="Reading", unit=" pictures", disable=None, leave=False, delay=1)
    # Threads, as Pillow decodes without the interpreter's lock and forking is unsafe beside JAX.
    with bar, ThreadPoolExecutor(workers) as pool:
        for first in range(0, len(starts), per_round):
            with warnings.catch_warnings(action="ignore"):  # of large pictures and odd metadata
                done = list(pool.map(task, starts[first : first + per_round]))
            for results in done:
                bar.update(len(results))
                yield from results


def read_pictures(paths: Sequence[File], picture_format: PictureFormat) -> Images:
    """Decodes the files into one array. Raises, naming them, if any cannot be read."""
    pictures = np.empty((len(paths), *picture_format.shape), picture_format.dtype)
    broken = []
    results = in_parallel(lambda i: decode(paths[i], picture_format), len(paths), picture_format)
    for index, result in enumerate(results):
        if isinstance(result, UnreadablePicture):
            broken.append(str(result))
        else:
            pictures[index] = result
    if broken:
        raise CapsjaxError(f"Cannot read {first_few(broken)}. Mend or remove what is broken.")
    return pictures


def first_few(names: Sequence[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more
