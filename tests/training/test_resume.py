import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from PIL import Image

import capsjax
from capsjax import CapsjaxError
from capsjax.runs import checkpoints
from capsjax.runs.lock import RunLock
from capsjax.runs.metrics import read_metrics
from capsjax.training import Learner
from capsjax.training.compiled import CompiledLearner
from tests.tiny import tiny_config
from tests.training.runs import assert_identical, contents, latest


def fill_up(path, content):
    path.write_bytes(content[:5])
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def test_a_run_in_stages_equals_one_run_even_without_locks_and_renames(
    run, pictures, tmp_path, monkeypatch
):
    moved = shutil.copytree(pictures, tmp_path / "moved")
    folder = tmp_path / "drive" / "run"

    def failing(real):
        def call(target, *arguments, **keywords):
            place = Path(f"/dev/fd/{target}").resolve() if isinstance(target, int) else target
            if str(folder) in str(getattr(place, "name", "")) + str(place):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return real(target, *arguments, **keywords)

        return call

    for module, name in [(os, "rename"), (os, "replace"), (os, "link"), (fcntl, "flock")]:
        monkeypatch.setattr(module, name, failing(getattr(module, name)))
    # Orbax's storage layer locks and renames from C++, so it must never write there.
    targets, save = [], ocp.Checkpointer.save
    monkeypatch.setattr(ocp.Checkpointer, "save", lambda *x: targets.append(x[1]) or save(*x))
    capsjax.train(tiny_config(pictures, {"train.max_steps": 3}), folder)
    assert [line["step"] for line in read_metrics(folder)] == [2, 3]
    assert capsjax.train(tiny_config(pictures, {"train.epochs": 2}), folder)["resumed_from"] == 3
    assert capsjax.train(tiny_config(moved), folder)["resumed_from"] == 18
    assert targets
    assert not any(target.is_relative_to(folder) for target in targets)
    assert_identical(folder, run)


@pytest.mark.slow
def test_muon_resumes_exactly(pictures, tmp_path):
    changes = {"train.optimizer": "muon", "train.epochs": 1}
    capsjax.train(tiny_config(pictures, changes), tmp_path / "whole")
    capsjax.train(tiny_config(pictures, changes | {"train.max_steps": 4}), tmp_path / "staged")
    assert capsjax.train(tiny_config(pictures, changes), tmp_path / "staged")["resumed_from"] == 4
    assert_identical(tmp_path / "staged", tmp_path / "whole")


@pytest.mark.slow
def test_ctrl_c_in_an_evaluation_saves_first(run, pictures, tmp_path, monkeypatch):
    score, handler = CompiledLearner.score, signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(
            CompiledLearner, "score", lambda *x: signal.raise_signal(signal.SIGINT) or score(*x)
        )
        with pytest.raises(KeyboardInterrupt):
            capsjax.train(tiny_config(pictures), tmp_path)
    assert signal.getsignal(signal.SIGINT) == handler
    with monkeypatch.context() as patch:  # step 9 is evaluated again, but not written again
        patch.setattr(checkpoints, "write_durably", fill_up)
        with pytest.raises(CapsjaxError, match="Cannot save step 10"):
            capsjax.train(tiny_config(pictures), tmp_path)
    assert capsjax.train(tiny_config(pictures), tmp_path)["resumed_from"] == 9
    assert_identical(tmp_path, run)


def test_a_finished_run_is_left_as_it_is(copy, pictures):
    before = contents(copy)
    assert capsjax.train(tiny_config(pictures), copy)["steps"] == 36
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1, "model.width": 3}, r"seed \(0 then, 1 now\), model.width \(2 then, 3 now\)"),
        ({"train.learning_rate": 0.1}, r"another --workdir.*--config.train.init_from="),
        ({"train.init_from": "elsewhere"}, "train.init_from"),
        ({"train.max_steps": 7}, "already at step 36"),
    ],
)
def test_a_changed_config_is_refused(copy, pictures, changes, message):
    before = contents(copy)
    with pytest.raises(CapsjaxError, match=message):
        capsjax.train(tiny_config(pictures, changes), copy)
    assert contents(copy) == before


def test_a_schedule_of_fixed_length_cannot_be_extended(copy, pictures):
    record = copy / "config.json"
    record.write_text(record.read_text().replace("exponential", "one_cycle"))
    changes = {"train.schedule": "one_cycle", "train.epochs": 5}
    with pytest.raises(CapsjaxError, match="one_cycle schedule spans 4 epochs"):
        capsjax.train(tiny_config(pictures, changes), copy)


def test_changed_pictures_are_refused(copy, pictures, tmp_path):
    changed = shutil.copytree(pictures, tmp_path / "changed")
    Image.new("RGB", (12, 12), "red").save(changed / "train" / "down" / "040.png")
    with pytest.raises(CapsjaxError, match="images, labels or splits have changed"):
        capsjax.train(tiny_config(changed, {"train.epochs": 5}), copy)


def test_a_run_keeps_its_splits_when_its_data_shows_other_groups(pictures, tmp_path):
    rows = [f"{x},{x.parent.name}" for x in sorted((pictures / "train").glob("*/*.png"))]
    (table := tmp_path / "t.csv").write_text("\n".join(["path,label", *rows]))
    capsjax.train(tiny_config(table, {"train.epochs": 1}), tmp_path / "run")
    held_out = capsjax.load(tmp_path / "run").split("validation").paths

    rows = [f"{row},{at // 3}" for at, row in enumerate(rows)]
    table.write_text("\n".join(["path,label,patient", *rows]))
    assert capsjax.data.load_dataset(tiny_config(table).data).validation.paths != held_out
    assert capsjax.load(tmp_path / "run").split("validation").paths == held_out


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "image_hashes.npz"])
def test_another_programs_folder_is_refused(tmp_path, pictures, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(CapsjaxError, match=r"not a (capsjax )?run|not as capsjax wrote it"):
        capsjax.train(tiny_config(pictures), tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_busy_folder_is_refused(copy, pictures):
    with RunLock(copy), pytest.raises(CapsjaxError, match=f"in use .*process {os.getpid()}"):
        capsjax.train(tiny_config(pictures), copy)


def test_a_corrupt_checkpoint_falls_back_to_the_one_before(run, copy, pictures, caplog):
    for path in (copy / "checkpoints" / "36" / "optimizer").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])
    assert capsjax.train(tiny_config(pictures), copy)["resumed_from"] == 35
    assert "Checkpoint 36 is corrupt" in caplog.text
    assert_identical(copy, run)


def test_nothing_is_overwritten_when_every_checkpoint_is_corrupt(copy, pictures):
    for path in copy.glob("checkpoints/*/notes.json"):
        path.write_text("")
    before = contents(copy)
    with pytest.raises(CapsjaxError, match="no usable checkpoint"):
        capsjax.train(tiny_config(pictures), copy)
    assert contents(copy) == before


def test_a_full_disk_keeps_the_last_checkpoint(run, copy, pictures, monkeypatch):
    monkeypatch.setattr(checkpoints, "write_durably", fill_up)
    with pytest.raises(CapsjaxError, match=r"step 40 \(No space left on device\).*36 is kept"):
        capsjax.train(tiny_config(pictures, {"train.epochs": 5}), copy)
    assert not (copy / "checkpoints" / "40").exists()
    np.testing.assert_equal(latest(copy).weights, latest(run).weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poisoned", "message"),
    [(37, "loss is nan at step 38"), (40, "weights are not finite after step 40")],
)
def test_a_diverged_run_stops_and_keeps_its_good_weights(
    run, copy, pictures, monkeypatch, poisoned, message
):
    step = Learner.step

    def diverging(learner, state, batch):
        state, metrics = step(learner, state, batch)
        poison = jnp.where(state.step == poisoned, np.nan, 1)
        return state._replace(weights={n: x * poison for n, x in state.weights.items()}), metrics

    monkeypatch.setattr(Learner, "step", diverging)
    with pytest.raises(CapsjaxError, match=f"{message}.*learning_rate below 0.01.*36 is kept"):
        capsjax.train(tiny_config(pictures, {"train.epochs": 5}), copy)
    np.testing.assert_equal(latest(copy).weights, latest(run).weights)
    assert all(np.isfinite(line["loss"]) for line in read_metrics(copy))
