"""A backbone, a loss, an augmentation, a network and a task, as a user would write them."""

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax.models import Output
from capsjax.tasks import Task
from capsjax.training import Batch

CONCENTRATION = 1.0


class Backbone(nnx.Module):
    """Its map is not square, and it has Flax's own statistics and random state."""

    def __init__(self, input_shape, *, rngs):
        self.conv = nnx.Conv(input_shape[-1], 6, (3, 3), strides=(3, 4), rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, images):
        return self.dropout(nnx.relu(self.norm(self.conv(images) + 5)))


class Flat(Backbone):
    def __call__(self, images):
        return super().__call__(images).mean((1, 2))


class Network(nnx.Module):
    def __init__(self, spec, rngs):
        self.body = Backbone(spec.inputs.shape, rngs=rngs)
        self.head = nnx.Linear(4 * 3 * 6, len(spec.class_names), rngs=rngs)

    def __call__(self, images):
        logits = self.head(jax.lax.collapse(self.body(images), 1))
        return Output(jax.nn.softmax(logits), logits)


class Bare(Network):
    def __call__(self, images):
        return super().__call__(images).logits


class Transposed(Network):
    def __call__(self, images):
        return Output(*(x.T for x in super().__call__(images)[:2]))


def loss(output, labels):
    return 3 + jnp.square(output.scores - jax.nn.one_hot(labels, 3)).sum(-1)


def mean_loss(output, labels):
    return loss(output, labels).mean()


def mixup(key, batch):
    share = jax.random.beta(key, CONCENTRATION, CONCENTRATION)
    soft = Batch(batch.inputs, jax.nn.one_hot(batch.targets, 3))
    return jax.tree.map(lambda x: share * x + (1 - share) * x[::-1], soft)


class Shifted(Task):
    """It teaches the score after each label's, so only its own `predict` is ever right."""

    def loss(self, output, labels, default):
        return default(output, (labels + 1) % 3)

    def predict(self, scores):
        return (scores.argmax(-1) - 1) % 3

    def metrics(self, labels, predictions, scores):
        return {"error": (labels != predictions).mean(), "undefined": float("nan")}


def task_with(**methods):
    return type("Odd", (Task,), methods)()
