"""Fetching official files. Unlike TFDS's downloader, this one resumes, and it can give up."""

import gzip
import hashlib
import logging
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests
import urllib3
from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.named.description import NamedDataset, RemoteFile
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

TIMEOUT = (15.0, 60.0)  # seconds to connect, and of silence after that
FIRST_WAIT = 1.0  # seconds before the first retry; the wait doubles each time
# Give up after this many tries in a row without progress, or this many seconds of them.
TRIES, PATIENCE = 5, 120.0

_BUSY = (408, 429, 500, 502, 503, 504)
_SIGNATURES = (b"\x1f\x8b", b"PK", b"MATLAB")  # how gzip, zip and .mat files begin
_BAD_GZIP = (gzip.BadGzipFile, zlib.error, EOFError)


class _Failed(Exception):
    """Why a download did not succeed, in a few words."""


class _Interrupted(_Failed):
    """A failure that may be temporary. `wait` is the delay that the server asks for, in seconds."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


def fetch_all(dataset: NamedDataset, folder: Path) -> dict[str, Path]:
    """The dataset's files in `folder`, downloading those that are not there."""
    paths = {key: folder / file.name for key, file in dataset.files.items()}
    with cache.locked(folder, "TFDS_DATA_DIR"):
        folder.mkdir(exist_ok=True)
        absent = [file for key, file in dataset.files.items() if not paths[key].exists()]
        for index, file in enumerate(absent):
            try:
                _fetch(file, folder / file.name)
            except _Failed as failure:
                raise CapsjaxError(
                    f"Cannot download {file.name}: {failure}. Try again, or set data.raw_dir to a "
                    f"folder with the files of {dataset.name}, or put these in {folder}: "
                    + " ".join(file.url for file in absent[index:])
                ) from None
    return paths


def _fetch(file: RemoteFile, path: Path) -> None:
    """Downloads and verifies the file at `path`. An interrupted download stays in a .part file."""
    part = path.with_name(f"{path.name}.part")
    was_begun = _size(part) > 0
    _complete(file, part)
    if _is_sound(file, part):
        part.replace(path)
        return
    part.unlink()
    if not was_begun:
        sum_of = "its checksum is not the official one" if file.checksum else "it does not unpack"
        raise _Failed(f"what arrived is corrupt, as {sum_of}")
    _fetch(file, path)  # the old part may have been damaged, or of a file since replaced


def _complete(file: RemoteFile, part: Path) -> None:
    """Retries the download for as long as the partial file keeps growing."""
    longest, tries, since = _size(part), 0, time.monotonic()
    while True:
        try:
            return _receive(file, part)
        except _Interrupted as failure:
            if _size(part) > longest:
                longest, tries, since = _size(part), 0, time.monotonic()
                continue
            tries += 1
            if tries == TRIES or time.monotonic() - since >= PATIENCE:
                raise
            wait = min(max(FIRST_WAIT * 2 ** (tries - 1), failure.wait), PATIENCE)
            logger.info("%s: %s. Trying again in %.0f s.", file.name, failure, wait)
            time.sleep(wait)


def _receive(file: RemoteFile, part: Path) -> None:
    """One request, for the bytes that `part` lacks."""
    # Some servers label a .gz file as an encoding, so the bytes are taken as they come.
    headers = {"Accept-Encoding": "identity"}
    start = 0 if _is_wrapped(part) else _size(part)  # the rest might not be gzipped in the same way
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        with requests.get(file.url, headers=headers, stream=True, timeout=TIMEOUT) as response:
            status, wait = response.status_code, response.headers.get("Retry-After", "")
            if status in _BUSY:
                raise _Interrupted(f"the server answered {status}", wait.isdecimal() and int(wait))
            if status in (200, 206):
                _write(response, part, start if status == 206 else 0, file.name)
                # Without a Content-Length, a dropped connection looks like the end of the file.
                if "Content-Length" not in response.headers and not _is_sound(file, part):
                    raise _Interrupted("the transfer was cut short")
            elif not (start and status == 416):  # 416 means that `part` is already complete
                raise _Failed(f"the server answered {status}")
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise _Interrupted("the server does not answer") from None
    except requests.exceptions.SSLError:
        raise _Interrupted("the secure connection failed") from None
    except requests.RequestException:
        raise _Interrupted("the server cannot be reached") from None
    except (urllib3.exceptions.HTTPError, *_BAD_GZIP):
        raise _Interrupted("the transfer was cut short") from None


def _write(response: Any, part: Path, start: int, name: str) -> None:
    body, headers = response.raw, response.headers
    if (encoding := headers.get("Content-Encoding")) in ("br", "compress", "deflate", "zstd"):
        raise _Failed(f"the server compresses it with {encoding}, though asked not to")
    total = body.length_remaining and start + body.length_remaining
    block = body.read1(2**16, decode_content=False)  # unlike `read`, it loses nothing to a stall
    is_archive = start or any(each.startswith(block[: len(each)]) for each in _SIGNATURES)
    # A compressed page begins as a gzip file does.
    if not is_archive or (encoding and "html" in headers.get("Content-Type", "")):
        raise _Failed("a web page came in its place, perhaps a network's login page")
    bar = tqdm(desc=name, initial=start, total=total, unit="B", unit_scale=True, disable=None)
    with bar, part.open("ab" if start else "wb") as output:
        while block:
            bar.update(output.write(block))
            block = body.read1(2**16, decode_content=False)
    if _is_wrapped(part):
        part.write_bytes(gzip.decompress(part.read_bytes()))


def _is_wrapped(part: Path) -> bool:
    """Whether the server gzipped the archive once more, although asked not to."""
    with suppress(FileNotFoundError, *_BAD_GZIP), gzip.open(part) as content:
        return content.read(8).startswith(_SIGNATURES)
    return False


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _is_sound(file: RemoteFile, part: Path) -> bool:
    """Whether the file matches its official checksum or, if there is none, gzip's CRC."""
    if file.checksum:
        algorithm, _, expected = file.checksum.partition(":")
        with part.open("rb") as content:
            digest = hashlib.new(algorithm, usedforsecurity=False)
            return hashlib.file_digest(content, lambda: digest).hexdigest() == expected
    with suppress(*_BAD_GZIP), gzip.open(part) as content:
        return content.seek(0, os.SEEK_END) > 0
    return False
