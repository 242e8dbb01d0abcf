"""Fetching official files. Unlike TFDS's downloader, this one gives up on a dead host."""

import hashlib
from pathlib import Path

from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.official.description import Official, RemoteFile
from capsjax.errors import CapsjaxError

TIMEOUT = (4.0, 10.0)  # seconds to connect, and of silence after that


class _Failed(Exception):
    """Why a download did not succeed, in a few words."""


def fetch_all(dataset: Official, folder: Path) -> dict[str, Path]:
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
    """Leaves the whole, checked file at `path`, or nothing."""
    import requests
    import urllib3

    algorithm, _, expected = (file.checksum or "sha256:").partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    partial = path.with_name(f"{path.name}.part")
    # Some servers label a .gz file as an encoding, so the bytes are taken as they come.
    headers = {"Accept-Encoding": "identity"}
    try:
        with requests.get(file.url, headers=headers, stream=True, timeout=TIMEOUT) as response:
            if response.status_code != 200:
                raise _Failed(f"the server answered {response.status_code}")
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdigit() else None
            bar = tqdm(desc=file.name, total=total, unit="B", unit_scale=True, disable=None)
            with bar, partial.open("wb") as output:
                for block in response.raw.stream(2**16, decode_content=False):
                    output.write(block)
                    digest.update(block)
                    bar.update(len(block))
        if expected and digest.hexdigest() != expected:
            raise _Failed("what arrived is corrupt, as its checksum is not the official one")
        partial.replace(path)
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise _Failed("the server does not answer") from None
    except requests.exceptions.SSLError:
        raise _Failed("the secure connection failed") from None
    except requests.RequestException:
        raise _Failed("the server cannot be reached") from None
    except urllib3.exceptions.HTTPError:
        raise _Failed("the transfer was cut short") from None
    finally:
        partial.unlink(missing_ok=True)
