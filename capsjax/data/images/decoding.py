"""Reading image files, several at a time."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError
from tqdm.auto import tqdm

from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.portable import MAX_PIXELS, File, conform, decoded
from capsjax.data.images.stacks import Images, chunk_length
from capsjax.errors import CapsjaxError, first_few

Result = TypeVar("Result")


class Broken(CapsjaxError):
    """A file that cannot be decoded, unlike a valid one that does not fit the format."""


def attempt(work: Callable[[], Result], name: object) -> Result | CapsjaxError:
    """The result of `work`, or else an error that reads "name (reason)"."""
    name = "an image" if isinstance(name, bytes) else name
    try:
        return work()
    except Image.DecompressionBombError:
        raise CapsjaxError(
            f"{name} is beyond the limit of {MAX_PIXELS:,} pixels. Scale it down or remove it."
        ) from None
    except MemoryError:
        raise
    except UnidentifiedImageError:
        return Broken(f"{name} (not an image in a known format)")
    except Exception as error:  # decoders raise many kinds on damaged bytes
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        kind = CapsjaxError if isinstance(error, CapsjaxError) else Broken
        return kind(f"{name} ({reason.rstrip('.')})")


def in_parallel(
    read: Callable[[Any], Result], items: Sequence[Any], to: PictureFormat
) -> Iterator[Result]:
    """Yields `read(item)` for each item, in order, with a progress bar and bounded memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, count = min(cores or 1, 16), len(items)
    per_task = max(1, min(32, chunk_length(to.shape), count // workers))

    def task(start: int) -> list[Result]:
        return [read(item) for item in items[start : start + per_task]]

    starts, per_round = range(0, count, per_task), 4 * workers
    bar = tqdm(total=count, desc="Reading", unit=" images", disable=None, leave=False, delay=1)
    # Threads, because Pillow releases the GIL to decode, and forking is unsafe with JAX.
    with bar, ThreadPoolExecutor(workers) as pool:
        for first in range(0, len(starts), per_round):
            with warnings.catch_warnings(action="ignore"):  # about large images and odd metadata
                done = list(pool.map(task, starts[first : first + per_round]))
            for results in done:
                bar.update(len(results))
                yield from results


def read_pictures(paths: Sequence[File], picture_format: PictureFormat) -> Images:
    """Decodes image files into one array. Raises an error that names any unreadable files."""
    to, broken = picture_format, []
    images = np.empty((len(paths), *to.shape), to.dtype)
    results = in_parallel(lambda x: attempt(lambda: conform(decoded(x, to), to), x), paths, to)
    for index, result in enumerate(results):
        if isinstance(result, CapsjaxError):
            broken.append(result)
        else:
            images[index] = result
    if broken:
        raise CapsjaxError(f"Cannot read {first_few(broken)}. Mend or remove what is broken.")
    return images
