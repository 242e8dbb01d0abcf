"""Downloads, from a server on this machine."""

import gzip
import hashlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

from capsjax.data.named import DATASETS, download
from tests.data.samples import load, refusal, write_mnist

LAST = "t10k-labels-idx1-ubyte.gz"
PAGE = b"\n<!doctype html><title>Log in</title>"
PAGES = {"page": PAGE, "text": b"Access denied", "gzipped page": gzip.compress(PAGE)}
COMPRESSED = ("gzip", "gzip unseen", "gzip cut unseen")  # unseen: without a stated length

pytestmark = pytest.mark.oldest


class Handler(BaseHTTPRequestHandler):
    """Answers the requests for `LAST` with the server's faults in turn, and then soundly."""

    def do_GET(self):
        name, server = self.path[1:], self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        server.requests.append(name)
        fault = None
        if name == LAST:
            fault = server.faults.pop(0) if server.faults else None
            server.starts.append(start)
        content = (server.folder / name).read_bytes()[start:]
        status = (206 if content else 416) if start else 200
        if fault in PAGES:
            status, content = 200, PAGES[fault]
        if fault in COMPRESSED:
            content = gzip.compress(content)[: -9 if "cut" in fault else None]
        self.send_response(fault if isinstance(fault, int) else status)
        if fault == "gzipped page":
            self.send_header("Content-Type", "text/html")
        if "unseen" not in str(fault):
            self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Encoding", "br" if fault == "br" else "gzip")
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        sent = dict.fromkeys(("cut", "cut unseen", "stall"), content[:3])
        sent["corrupt"] = content[:3] + content[:2:-1]
        self.wfile.write(sent.get(fault, content))
        if fault == "stall":
            self.rfile.read()  # until the client hangs up

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    """Makes MNIST a small dataset whose files are at a port of this machine."""
    from capsjax.data.builders import BUILDERS

    expected = write_mnist(tmp_path)
    monkeypatch.setattr(download, "FIRST_WAIT", 0)

    def point(port, checksums=True, **changes):
        files = {
            key: replace(
                file,
                url=f"http://127.0.0.1:{port}/{file.name}",
                checksum="md5:" + hashlib.md5((tmp_path / file.name).read_bytes()).hexdigest()
                if checksums
                else None,
            )
            for key, file in DATASETS["mnist"].files.items()
        }
        changes = {"files": files, "counts": {"train": 20, "test": 10}} | changes
        monkeypatch.setitem(DATASETS, "mnist", replace(DATASETS["mnist"], **changes))
        monkeypatch.setattr(BUILDERS["mnist"], "dataset", DATASETS["mnist"])
        return expected

    return point


@pytest.fixture
def server(tmp_path, point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.requests, server.starts = tmp_path, [], [], []
        server.has_ranges, server.retry_after = True, "0"
        server.expected = point_at(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_file_is_downloaded_once(server, caplog):
    assert_array_equal(load("mnist").train.images, server.expected["train"][0])
    assert load("mnist", image_size=14).test.images.shape == (10, 14, 14, 1)
    assert len(server.requests) == 4
    assert "WARNING" not in caplog.text


def test_jobs_that_start_together_share_one_download(server):
    from capsjax.data.builders import BUILDERS

    builders = [BUILDERS["mnist"]() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda builder: builder.download_and_prepare(), builders))
    assert [len(builder.as_data_source("train")) for builder in builders] == [20] * 3
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ([503, 429, 502], [0, 0, 0, 0]),
        (["stall", 503, "cut"], [0, 3, 3, 6]),
        (["cut unseen"] * 2, [0, 3, 6]),
        (["cut"] * 8, [*range(0, 25, 3)]),  # more often than TRIES, but always getting on
    ],
)
def test_a_download_goes_on_from_where_it_was_interrupted(server, monkeypatch, faults, starts):
    if "stall" in faults:
        monkeypatch.setattr(download, "TIMEOUT", (60, 3))
    server.faults = list(faults)
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])
    assert server.starts == starts


def test_a_server_without_ranges_starts_again_but_not_for_ever(server):
    server.has_ranges, server.faults = False, ["cut"] * (download.TRIES + 2)
    assert "cut short" in refusal(load, "mnist")
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])


def test_the_waits_double_unless_the_server_asks_for_more(server, monkeypatch):
    monkeypatch.setattr(download, "FIRST_WAIT", 1)
    clock = SimpleNamespace(sleep=(waits := []).append, monotonic=lambda: sum(waits))
    monkeypatch.setattr(download, "time", clock)
    server.faults, server.retry_after = [503] * 4, "3"
    load("mnist")
    assert waits == [3, 3, 4, 8]


def test_a_download_gives_up_after_two_minutes_that_bring_nothing(server, monkeypatch):
    clock = SimpleNamespace(sleep=(waits := []).append, monotonic=lambda: sum(waits))
    monkeypatch.setattr(download, "time", clock)
    server.faults, server.retry_after = [503] * 4, "70"
    assert "503" in refusal(load, "mnist")
    assert waits == [70, 70]


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("faults", [["gzip"], ["gzip unseen"], ["gzip cut unseen", "gzip"]])
def test_a_server_that_compresses_unasked_gives_the_right_file(server, point_at, faults, checksums):
    point_at(server.server_port, checksums)
    server.faults = list(faults)
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])
    (kept,) = Path(os.environ["TFDS_DATA_DIR"]).rglob(LAST)
    assert kept.read_bytes() == (server.folder / LAST).read_bytes()
    assert server.starts == [0] * len(faults)


@pytest.mark.parametrize("fault", [503, *PAGES])
def test_the_next_command_resumes_a_download_that_gave_up(server, fault):
    server.faults = ["cut", *[fault] * download.TRIES]
    refusal(load, "mnist")
    server.faults = []
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])
    assert server.starts[-1] == 3


@pytest.mark.parametrize("part", [b"stale", bytes(1000), None])
def test_an_old_part_that_is_wrong_or_whole_does_no_harm(server, part):
    folder = Path(os.environ["TFDS_DATA_DIR"], "downloads", "capsjax", "mnist")
    folder.mkdir(parents=True)
    (folder / f"{LAST}.part").write_bytes(part or (server.folder / LAST).read_bytes())
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])


@pytest.mark.parametrize(
    ("fault", "checksums", "reason"),
    [
        ("corrupt", True, "checksum"),
        ("corrupt", False, "does not unpack"),
        *((page, False, "login page") for page in PAGES),
        ("br", True, "compresses it with br"),
        (404, True, "404"),
    ],
)
def test_a_failed_download_leaves_nothing_half_made(server, point_at, fault, checksums, reason):
    point_at(server.server_port, checksums)
    server.faults = [fault]
    message = refusal(load, "mnist")
    assert reason in message
    assert LAST in message
    root = Path(os.environ["TFDS_DATA_DIR"])
    assert not [*root.rglob(f"{LAST}*"), *root.rglob("*.json"), *root.rglob("*incomplete*")]
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])
    assert len(server.requests) == 5


def test_a_download_must_have_the_published_counts(server, point_at):
    point_at(server.server_port, counts={"train": 21, "test": 10})
    assert "hold 20 train and 10 test images" in refusal(load, "mnist")


@pytest.mark.parametrize(
    ("listens", "reason"), [(False, "cannot be reached"), (True, "not answer")]
)
def test_a_dead_host_tells_which_files_to_put_where(
    tmp_path, point_at, monkeypatch, listens, reason
):
    if listens:
        monkeypatch.setattr(download, "TIMEOUT", (5, 0.1))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        expected = point_at(dead.getsockname()[1])
        dead.listen() if listens else dead.close()
        message = refusal(load, "mnist")
        assert reason in message
        assert "data.raw_dir" in message
        folder, _, addresses = message.partition("put these in ")[2].partition(": ")
        for name in (address.rpartition("/")[2] for address in addresses.split()):
            (tmp_path / name).rename(Path(folder) / name)
        assert_array_equal(load("mnist").train.images, expected["train"][0])
