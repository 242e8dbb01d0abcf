"""The data on the devices trains as the host's feed does."""

import signal

import jax.numpy as jnp
import numpy as np
import pytest

import capsjax
from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from capsjax.training import Learner, feed, loop, memory
from tests.tiny import tiny_config
from tests.training.runs import assert_identical, latest

pytestmark = pytest.mark.slow

# Adam would blow rounding errors up to whole steps.
SETTINGS = {"train.optimizer": "sgd", "train.epochs": 2, "train.log_every": 4}


@pytest.fixture
def calls(monkeypatch):
    """Puts the data on the devices, and lists the steps of each call."""
    found, train = [], feed.DeviceFeed.train
    monkeypatch.setenv("CAPSJAX_DATA_ON_DEVICE", "1")
    monkeypatch.setattr(loop, "_CALL_SECONDS", 1e6)
    monkeypatch.setattr(feed.DeviceFeed, "train", lambda *x: found.append(x[2]) or train(*x))
    return found


@pytest.mark.oldest
def test_both_feeds_give_the_same_run_and_it_resumes(pictures, tmp_path, calls, monkeypatch):
    host, device, staged = (tmp_path / name for name in ("host", "device", "staged"))
    config = tiny_config(pictures, SETTINGS)
    summary = capsjax.train(config, device)
    # Singly until a step has been timed. Then to each line, checkpoint and epoch's end.
    assert [steps.stop for steps in calls] == [1, 2, 3, 4, 5, 8, 9, 10, 12, 15, 16, 18]
    capsjax.train(tiny_config(pictures, SETTINGS | {"train.max_steps": 7}), staged)
    capsjax.train(config, staged)
    assert_identical(staged, device)

    monkeypatch.delenv("CAPSJAX_DATA_ON_DEVICE")
    calls.clear()
    assert capsjax.train(config, host)["test_per_class"] == summary["test_per_class"]
    assert not calls
    assert Checkpoints(device).steps() == Checkpoints(host).steps()
    for name, weights in latest(host).weights.items():
        np.testing.assert_allclose(latest(device).weights[name], weights, rtol=1e-4, atol=1e-6)
    for line, expected in zip(read_metrics(device), read_metrics(host), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


def test_a_call_is_short_enough_to_answer_a_signal(pictures, tmp_path, calls, monkeypatch):
    train = feed.DeviceFeed.train

    def interrupted(self, state, steps):
        if 10 in steps:
            signal.raise_signal(signal.SIGINT)
        return train(self, state, steps)

    monkeypatch.setattr(feed.DeviceFeed, "train", interrupted)
    monkeypatch.setattr(loop, "_CALL_SECONDS", 1e-9)
    with pytest.raises(KeyboardInterrupt):
        capsjax.train(tiny_config(pictures, SETTINGS), tmp_path)
    assert latest(tmp_path).step == len(calls) == 11


def test_a_loss_that_is_not_finite_names_its_step(pictures, tmp_path, calls, monkeypatch):
    step = Learner.step

    def diverging(learner, state, batch):
        state, metrics = step(learner, state, batch)
        return state, metrics | {"loss": jnp.where(state.step == 7, np.nan, metrics["loss"])}

    monkeypatch.setattr(Learner, "step", diverging)
    with pytest.raises(capsjax.CapsjaxError, match=r"loss is nan at step 7, .*Step 5 is kept"):
        capsjax.train(tiny_config(pictures, SETTINGS), tmp_path)
    assert calls[-1] == range(5, 8)


@pytest.mark.parametrize("too_large", ["data", "step"])
def test_the_host_feeds_what_does_not_fit(pictures, tmp_path, calls, monkeypatch, too_large):
    if too_large == "data":
        monkeypatch.setattr(feed, "_bytes", lambda _: memory.device_memory() // 8)
    else:
        monkeypatch.setattr(feed.DeviceFeed, "step_memory", lambda _: memory.device_memory())
    summary = capsjax.train(tiny_config(pictures, SETTINGS | {"train.max_steps": 1}), tmp_path)
    assert (summary["steps"], calls) == (1, [])
