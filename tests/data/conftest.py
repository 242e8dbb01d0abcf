import logging
import socket

import pytest


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch, caplog):
    """Each test has its own datasets and cache, sees the log, and can reach only this machine."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
    monkeypatch.setenv("CAPSJAX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(logging.getLogger("capsjax"), "propagate", True)
    caplog.set_level(logging.INFO, "capsjax")
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A test tried to reach {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
