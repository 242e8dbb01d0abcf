"""The step benchmark's own side. Each run of it checks PyTorch's losses against capsjax's."""

import copy
import importlib
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import benchmarks
from benchmarks.trainer import Case, DeviceTrainer, Trainer

SMALL = {"model.width": 4, "model.capsules": 3, "model.convolution": "lax", "train.batch_size": 4}


@pytest.fixture
def step(monkeypatch):
    """`benchmarks.step`, with a stand-in for the module that needs PyTorch."""
    monkeypatch.setattr(benchmarks, "torch_step", SimpleNamespace(), raising=False)
    yield importlib.import_module("benchmarks.step")
    del sys.modules["benchmarks.step"], benchmarks.step


@pytest.mark.slow
def test_each_baseline_that_trains_as_capsjax_does_gets_a_row(step, monkeypatch, capsys):
    def replayed(ours):
        twin = copy.copy(ours)
        twin.state = jax.tree.map(jnp.copy, ours.state)
        return lambda: twin()  # no `Trainer`, whose losses would not be checked

    step.torch_step.plain = replayed
    step.torch_step.best_forms = lambda ours, _: {"eager": lambda: replayed(ours)}
    monkeypatch.setattr(step, "_CPU_TURN_SECONDS", 0)
    case = step.CASES["gtsrb_modified"].changed(*SMALL.items())
    case = case._replace(shape=(20, 20, 3), classes=3)
    rows = list(step.compare("gtsrb", case, repeats=1))
    assert tuple(row.against for row in rows) == case.against
    step.print_table(rows, rate=1e11)
    assert capsys.readouterr().out.count("gtsrb") == len(rows)


@pytest.mark.slow
def test_a_stretch_on_the_device_takes_the_same_steps():
    case = Case("gtsrb_modified", (20, 20, 3), 3).changed(*SMALL.items())
    trainer = Trainer(case)
    singly, together = [trainer() for _ in range(3)], DeviceTrainer(case).stretch(3)[:3]
    assert together.tolist() == pytest.approx([float(loss) for loss in singly], rel=1e-5)


def test_a_baseline_with_another_loss_is_refused(step):
    with pytest.raises(RuntimeError, match="one form's losses"):
        step.check_agreement("row", [0.8, 0.7], [0.8, 0.72], "float32")
