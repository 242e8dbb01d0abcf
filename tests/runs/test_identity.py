"""Whatever decides a run's numbers decides whether it is reused."""

import dataclasses
import importlib
import json
import shutil
import sys

import jax
import numpy as np
import optax
import pytest

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
from capsjax.data import PictureFormat, Preprocessing
from capsjax.runs import identity
from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from capsjax.runs.record import Record
from tests.analysis.fakes import write_run
from tests.tiny import shapes, tiny_config
from tests.training.runs import contents

CODE = """
import pathlib
import numpy as np
from flax import nnx
from capsjax import routing, tasks

class Backbone(nnx.Module):
    def __init__(self, shape, *, rngs):
        self.layer = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        filters = np.load(pathlib.Path(__file__).with_name("filters.npy"))
        return self.layer(x.reshape(x.shape[0], 1, 1, -1) @ filters)

class Routing(nnx.Module):
    def __init__(self, m, d, n, e, *, rngs, heat=1.0):
        self.w, self.heat = nnx.Param(0.1 * rngs.params.normal((m, d, n, e))), heat

    def __call__(self, poses, activations=None):
        c = 0 * poses[..., :1] + np.full((1, 1, 3), self.heat, "f")
        out = routing.squash(routing.weighted_sum(poses, self.w[...], c) * 2)
        return routing.RoutingOutput(out, routing.length(out), c)

class Task(tasks.Task):
    def metrics(self, labels, predictions, scores):
        return {"figure": COST}

COST = 7

def loss(output, labels):
    return 3 * output.scores.sum(-1)
"""
OWN = {"model.backbone": "edited:Backbone", "model.routing": "edited:Routing", "model.width": None}
OWN |= {"model.scale_votes": True, "train.loss": "edited:loss", "train.max_steps": 1}
DATA, FILTERS = shapes(4), np.random.default_rng(0).standard_normal((432, 8), np.float32) / 20


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains with the user's code after one edit, as a new process would."""
    folder = tmp_path_factory.mktemp("code")

    def train(workdir, edit=("", ""), filters=FILTERS, rate=0.1, changes=None):
        np.save(folder / "filters.npy", filters)
        (folder / "edited.py").write_text(CODE.replace(*edit))
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(sys, "dont_write_bytecode", True)
            sys.modules.pop("edited", None)
            parts = {"task": importlib.import_module("edited").Task(), "optimizer": optax.sgd(rate)}
            return capsjax.train(
                tiny_config("", OWN | (changes or {})), workdir, data=DATA, **parts
            )

    return train


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished") / "run")
    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"edit": ("c) * 2", "c) * 4")},
        {"edit": ("0.1 * rngs", "0.2 * rngs")},
        {"edit": ("heat=1.0", "heat=2.0")},
        {"edit": ("3 * output", "4 * output")},
        {"edit": ("COST = 7", "COST = 8")},
        {"filters": np.where(np.arange(432)[:, None] == 200, 0, FILTERS)},
        {"rate": 0.2},
    ],
    ids=["equation", "first weights", "default", "loss", "metric", "constant", "optimizer"],
)
def test_a_run_is_not_reused_for_other_code(train, finished, change):
    before = contents(finished)
    with pytest.raises(CapsjaxError, match=r"your code \(.*edited:Routing.*has changed"):
        train(finished, **change)
    assert contents(finished) == before


@pytest.mark.oldest
def test_comments_and_names_are_no_change(train, finished):
    summary = json.loads((finished / "summary.json").read_text())
    assert train(finished, ("filters = np", "# A remark.\n        _ = filters = np")) == summary


@pytest.mark.slow
def test_under_other_packages_the_source_decides(train, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_packages", lambda: "newer")
    monkeypatch.setattr(identity, "program_digest", lambda traced: "traced otherwise")
    run = shutil.copytree(finished, tmp_path / "run")
    with pytest.raises(CapsjaxError, match="has changed"):
        train(run, ("c) * 2", "c) * 4"))
    assert train(run, changes={"train.max_steps": 2})["resumed_from"] == 1


@pytest.mark.slow
def test_only_the_same_code_is_pooled_as_seeds(train, finished, tmp_path):
    train(tmp_path / "same", changes={"seed": 1})
    train(tmp_path / "mended", ("c) * 2", "c) * 4"), changes={"seed": 2})
    variants = analysis.compare([finished, tmp_path]).variants
    assert [[run.folder.name for run in x.runs] for x in variants] == [["run", "same"], ["mended"]]
    assert all(x.name.startswith("code=") for x in variants)


@pytest.mark.slow
@pytest.mark.oldest
def test_cached_features_follow_a_backbones_constants(train, finished, tmp_path, caplog):
    frozen = {"model.freeze_backbone": True, "train.views": 1, "train.init_from": finished}
    frozen |= {"data.augment.pad": 0}
    for name, filters, is_new in [
        ("a", FILTERS, True),
        ("b", -FILTERS, True),
        ("c", FILTERS, False),
    ]:
        caplog.clear()
        train(tmp_path / name, filters=filters, changes=frozen)
        assert ("Running the backbone" in caplog.text) == is_new
    assert (
        read_metrics(tmp_path / "a") == read_metrics(tmp_path / "c") != read_metrics(tmp_path / "b")
    )


@pytest.mark.oldest
def test_a_programs_digest_covers_constants_at_any_depth():
    def digest(constant):
        inner = jax.jit(lambda x: x @ constant)
        outer = jax.jit(lambda x: jax.lax.cond(x.sum() > 0, inner, lambda x: x[:8], x))
        return identity.program_digest(outer.trace(np.ones(432, "f")))

    assert digest(FILTERS) == digest(FILTERS.copy()) != digest(-FILTERS)
    assert digest(jax.numpy.array(FILTERS)) != digest(jax.numpy.array(-FILTERS))


def test_runs_are_pooled_by_what_they_computed_with(run, tmp_path):
    def written(name, changes, **fields):
        folder = write_run(run, tmp_path / name, changes)
        dataclasses.replace(Record.read(folder), **fields).write(folder)

    resolved = Record.read(run).resolved
    written("a", {})
    written("b spelt out", {"seed": 1, "train.loss": "margin", "train.log_every": 7})
    cropping = Preprocessing(PictureFormat(12, 12, 3, "crop"))
    written("b the same pixels", {"seed": 6, "data.resize": "crop"}, preprocessing=cropping)
    written("c other default", {"seed": 2}, resolved=resolved | {"train.loss": "spread"})
    written("d", {"seed": 3, "train.init_from": "x"}, starting_weights="1")
    written("e moved", {"seed": 4, "train.init_from": "y"}, starting_weights="1")
    written("f replaced", {"seed": 5, "train.init_from": "x"}, starting_weights="2")
    assert [len(x.runs) for x in analysis.compare(tmp_path).variants] == [3, 1, 2, 1]


@pytest.mark.slow
def test_starting_weights_may_move_or_go_but_not_change(run, pictures, tmp_path):
    def train(start):
        config = tiny_config(pictures, {"train.init_from": tmp_path / start, "train.max_steps": 1})
        return capsjax.train(config, tmp_path / "run")

    for name in ("first", "moved", "other"):
        shutil.copytree(run, tmp_path / name)
    checkpoints = Checkpoints(tmp_path / "other")
    chosen = checkpoints.restore([capsjax.load(run).step])
    checkpoints.keep_only([])
    checkpoints.save(
        dataclasses.replace(chosen, weights={n: -x for n, x in chosen.weights.items()})
    )

    summary = train("first")
    with pytest.raises(CapsjaxError, match="started from other weights"):
        train("other")
    assert train("moved") == summary
    shutil.rmtree(tmp_path / "moved")
    assert train("moved") == summary
    (tmp_path / "other").rename(tmp_path / "moved")
    with pytest.raises(CapsjaxError, match=r"started from other weights.*--workdir alone"):
        train("moved")
    main(["train", f"--workdir={tmp_path / 'run'}"])


def test_a_finished_runs_record_keeps_the_settings_that_it_ran_with(run, pictures, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    capsjax.train(tiny_config(pictures, {"train.log_test": True, "train.max_steps": 99}), copy)
    assert Record.read(copy) == Record.read(run)
