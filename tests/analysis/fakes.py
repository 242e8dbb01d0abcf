"""Runs that cost no training: networks with made-up weights, and folders with made-up results."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
from flax import nnx

import capsjax
from capsjax.analysis import Study
from capsjax.config.overrides import override
from capsjax.recipe.own_parts import OwnParts
from capsjax.routing import RoutingOutput, squash
from capsjax.runs.checkpoints import Checkpoint
from capsjax.runs.classifier import Classifier
from capsjax.runs.record import Record

OWN = "tests.analysis.fakes:Gated"


class Gated(nnx.Module):
    """A user's routing of one pass, which gives each input wholly to one output."""

    def __init__(self, in_capsules, in_dim, out_capsules, out_dim, *, rngs):
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = nnx.Param(0.1 * rngs.params.normal(shape))

    def __call__(self, poses, activations=None):
        votes = jnp.einsum("bid,idje->bije", poses, self.weights[...])
        couplings = nnx.one_hot(votes[..., 0].argmax(-1), votes.shape[2])
        out = squash(jnp.einsum("bij,bije->bje", couplings, votes))
        return RoutingOutput(out, jnp.sqrt(jnp.sum(out**2, -1) + 1e-12), couplings)


class Broken(Gated):
    def __call__(self, poses, activations=None):
        raise RuntimeError("a bug\nof the user's")


def changed_record(run, changes):
    record = Record.read(run)
    return dataclasses.replace(record, config=override(record.config, changes))


def study_of(run, changes, edit=lambda weights: None, class_names=None):
    """`run` with another config. Weights that it has no match for are random."""
    record, trained = changed_record(run, changes), capsjax.load(run).weights
    record = dataclasses.replace(record, class_names=class_names or record.class_names)
    random, weights = np.random.default_rng(0), {}
    for name, shape in record.blueprint().shapes.items():
        if name in trained and trained[name].shape == shape.shape:
            weights[name] = np.array(trained[name])
        elif name.endswith("var"):
            weights[name] = np.ones(shape.shape, shape.dtype)
        else:
            weights[name] = random.normal(0, 0.3, shape.shape).astype(shape.dtype)
    edit(weights)
    return Study(Classifier(run, record, Checkpoint(1, weights, {}, {}), OwnParts()))


def write_run(run, folder, changes, by_class=(1.0, 0.5, 0.0), **summary):
    """The JSON files of a finished run like `run`."""
    folder.mkdir(parents=True)
    record = changed_record(run, changes)
    record.write(folder)
    (folder / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes())
    pairs = zip(record.class_names, by_class, strict=True)
    per_class = {name: {"examples": 7, "accuracy": accuracy} for name, accuracy in pairs}
    real = json.loads((run / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(real | {"test_per_class": per_class} | summary))
    return folder
