"""Stores a run of the installed release with a user's own parts: store_own.py ARCHIVE"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import capsjax
from capsjax import layers, routing
from capsjax.config.overrides import override
from capsjax.models import Output


class Halved(layers.HeinsenRouting):
    def __call__(self, poses, activations=None):
        out = super().__call__(poses, activations)
        return out._replace(poses=out.poses / 2)


class Scaled(nnx.Module):
    def __init__(self, *sizes, rngs, init_length=0.5):
        self.inner, self.gain = layers.UniformRouting(*sizes, rngs=rngs), init_length

    def __call__(self, poses, activations=None):
        return self.inner(20 * self.gain * poses)


class Stacked(nnx.Module):
    """Each of its layers has other defaults or equations in a new run."""

    def __init__(self, spec, rngs):
        self.primary = nnx.Linear(spec.inputs.shape[-1], 4, rngs=rngs)
        self.first = layers.ConvCapsules(Halved, 1, 4, 2, 4, window=2, stride=2, rngs=rngs)
        self.second = layers.ConvCapsules(Scaled, 2, 4, 2, 4, window=2, rngs=rngs)
        self.classes = layers.ClassCapsules("em", (2, 2, 2), 4, 3, 4, rngs=rngs)

    def __call__(self, images):
        poses = routing.squash(self.primary(images))[..., None, :]
        out = self.classes(self.second(self.first(poses).poses).poses)
        return Output(out.activations, jnp.log(out.activations), out.poses)


class Doubled(capsjax.tasks.Task):
    def loss(self, output, labels, default):
        return 2 * default(output, labels)


PARTS = {"network": Stacked, "task": Doubled(), "optimizer": optax.adam(0.01)}
DATA = np.random.RandomState(0).randint(0, 256, (24, 6, 6, 3), np.uint8), np.arange(24) % 3
CONFIG = {"train.batch_size": 8, "train.log_every": 1}


def store(archive):
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "stored", "run")
        capsjax.train(override({}, CONFIG | {"train.max_steps": 2}), run, data=DATA, **PARTS)
        predictions = capsjax.load(run, network=Stacked, task=Doubled()).predict(DATA[0])
        resumed = shutil.copytree(run, Path(scratch, "resumed"))
        capsjax.train(override({}, CONFIG | {"train.max_steps": 4}), resumed, data=DATA, **PARTS)
        lines = (resumed / "metrics.jsonl").read_text().splitlines()
        known = {"scores": predictions.scores, "poses": predictions.poses}
        np.savez(run.parent / "known.npz", losses=[json.loads(x)["loss"] for x in lines], **known)
        for events in run.glob("events.out.tfevents.*"):  # named after the host
            events.unlink()
        for marker in run.rglob("commit_success.txt"):  # it names a temporary folder
            marker.write_text("")
        shutil.make_archive(archive, "zip", run.parent)


if __name__ == "__main__":
    from tests.runs import store_own  # so that the run names its parts as the tests do

    store_own.store(sys.argv[1])
