"""Downloads, from a server on this machine."""

import hashlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from capsjax.data.official import DATASETS, download
from tests.data.files import load, refusal, write_mnist

LAST = "t10k-labels-idx1-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:]
        self.server.requests.append(name)
        content = (self.server.folder / name).read_bytes()
        fault = self.server.fault if name == LAST else None
        self.send_response(404 if fault == "absent" else 200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write({"cut": content[:9], "corrupt": content[::-1]}.get(fault, content))

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    """Makes MNIST a small dataset whose files are at a port of this machine."""
    from capsjax.data.builders import BUILDERS

    expected = write_mnist(tmp_path)

    def point(port, **changes):
        files = {
            key: replace(
                file,
                url=f"http://127.0.0.1:{port}/{file.name}",
                checksum="md5:" + hashlib.md5((tmp_path / file.name).read_bytes()).hexdigest(),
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
        server.folder, server.fault, server.requests = tmp_path, None, []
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
    ("fault", "reason"), [("cut", "cut short"), ("corrupt", "checksum"), ("absent", "404")]
)
def test_a_failed_download_leaves_nothing_half_made(server, fault, reason):
    server.fault = fault
    message = refusal(load, "mnist")
    assert reason in message
    assert LAST in message
    root = Path(os.environ["TFDS_DATA_DIR"])
    assert not [*root.rglob(f"{LAST}*"), *root.rglob("*.json"), *root.rglob("*incomplete*")]
    server.fault = None
    assert_array_equal(load("mnist").test.labels, server.expected["test"][1])
    assert len(server.requests) == 5


def test_a_download_must_have_the_published_counts(server, point_at):
    point_at(server.server_port, counts={"train": 21, "test": 10})
    assert "hold 20 train and 10 test pictures" in refusal(load, "mnist")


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
