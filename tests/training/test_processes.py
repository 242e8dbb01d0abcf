"""Real processes: killed, signalled, and on several devices and hosts."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from tests.tiny import TINY
from tests.training.runs import assert_identical, latest

pytestmark = pytest.mark.slow

LOG = "capsjax.runs.metrics:MetricsLog.append"  # in process 0, at every second step
PAUSE = "capsjax.training.devices:Devices.on_primary"  # in every process
WRITE = "capsjax.runs.checkpoints.write_durably"
# Adam would blow rounding errors up to whole steps.
BRIEF = ("--config.train.optimizer=sgd", "--config.train.max_steps=11")


def start(pictures, folder, *flags, devices=2, victim=()):
    program = ["tests.training.victim", *map(str, victim)] if victim else ["capsjax"]
    config = [f"--config.{key}={value}" for key, value in TINY.items()]
    return subprocess.Popen(
        [
            *(sys.executable, "-m", *program, "train", "--config=quickstart", *config),
            *(f"--config.data.source={pictures}", f"--workdir={folder}", *flags),
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def pair(pictures, folder, *flags, victims=((), ())):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = (f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2")
    return [
        start(pictures, folder, *flags, *cluster, f"--process-id={index}", victim=victim)
        for index, victim in enumerate(victims)
    ]


def assert_close(folder, reference):
    found, expected = latest(folder), latest(reference)
    assert found.step == expected.step
    for name, array in expected.weights.items():
        np.testing.assert_allclose(found.weights[name], array, rtol=1e-3, atol=1e-4)
    for line, expected_line in zip(read_metrics(folder), read_metrics(reference), strict=True):
        assert line == pytest.approx(expected_line, rel=1e-3)


@pytest.fixture(scope="module")
def on_one_device(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    finish(start(pictures, folder, *BRIEF, devices=1))
    return folder


def test_a_run_killed_again_and_again_equals_an_uninterrupted_one(run, pictures, tmp_path):
    moments = [
        (LOG, 1),  # before any checkpoint
        (LOG, 7),  # in the second epoch, with lines logged beyond the checkpoint
        ("orbax.checkpoint:Checkpointer.save", 4),  # within the second save
        (WRITE, 4),  # as a checkpoint's files are copied
        ("capsjax.runs.checkpoints:Checkpoints.keep_only", 2),  # between saving and tidying
        ("capsjax.training.recorder:Recorder.finish", 1),  # before the summary
    ]
    saved = [[]]
    for moment in moments:
        output = finish(start(pictures, tmp_path, victim=("SIGKILL", *moment)), -signal.SIGKILL)
        assert all(f"Resuming from step {step}." in output for step in saved[-1])
        saved.append(Checkpoints(tmp_path).steps()[:1])
    assert saved == sorted(saved)
    assert (saved[1], saved[-1]) == ([], [36])
    assert len(set(map(tuple, saved))) > 3
    finish(start(pictures, tmp_path))
    assert json.loads((tmp_path / "summary.json").read_text())["resumed_from"] == 36
    assert_identical(tmp_path, run)
    assert not list(tmp_path.glob(".lock-*"))


def test_signals_save_first(run, pictures, tmp_path, request):
    former = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which a process hands to its children
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, former))
    for name, step in [("SIGTERM", 2), ("SIGINT", 4), ("SIGHUP", 6)]:
        process = start(pictures, tmp_path, victim=(name, LOG, 1))
        assert f"Saved step {step}." in finish(process, 128 + signal.Signals[name])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    finish(start(pictures, tmp_path, victim=("SIGHUP", LOG, 1)))
    assert_identical(tmp_path, run)


def test_four_devices_equal_one(on_one_device, pictures, tmp_path):
    assert "4 x cpu" in finish(start(pictures, tmp_path, *BRIEF, devices=4))
    assert_close(tmp_path, on_one_device)


def test_two_processes_equal_one_and_one_device_resumes_them(on_one_device, pictures, tmp_path):
    # Only the second hears the signal, and both must stop.
    first, second = pair(pictures, tmp_path, *BRIEF, victims=((), ("SIGTERM", PAUSE, 5)))
    assert "4 x cpu in 2 processes" in finish(first, 128 + signal.SIGTERM)
    finish(second, 128 + signal.SIGTERM)
    first, second = pair(pictures, tmp_path, *BRIEF)
    assert "Resuming from step 4." in finish(first)
    finish(second)
    assert_close(tmp_path, on_one_device)
    longer = start(pictures, tmp_path, *BRIEF, "--config.train.max_steps=12", devices=1)
    assert "Resuming from step 11." in finish(longer)


@pytest.mark.oldest
@pytest.mark.parametrize("dies", [0, 1])
def test_when_one_process_dies_the_other_ends_and_keeps_the_checkpoint(pictures, tmp_path, dies):
    victims = [("SIGKILL", PAUSE, 8) if index == dies else () for index in range(2)]
    processes = pair(pictures, tmp_path, *BRIEF, victims=victims)
    finish(processes.pop(dies), -signal.SIGKILL)
    output = processes[0].communicate(timeout=300)[0]
    assert processes[0].returncode != 0
    # XLA ends the process itself if it notices first.
    ours, xlas = f"resume from the last checkpoint in {tmp_path}.", "coordination"
    assert ours in output or xlas in output.lower(), output
    assert "Traceback" not in output
    assert Checkpoints(tmp_path).steps() == [5]
