"""With its defaults, every method learns 32 real images, with a hidden layer of its own kind."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from capsjax import losses
from capsjax.config.schema import DataConfig
from capsjax.data import load_dataset
from capsjax.layers import ClassCapsules, ConvCapsules
from capsjax.layers.methods import METHODS, find_method
from capsjax.layers.norm import BatchNorm
from capsjax.routing import squash
from tests.layers.own_routing import GatedRouting

SIDE, TYPES, DIM = 2, 4, 16
LOSSES = {
    "margin": losses.margin_loss,
    "spread": losses.spread_loss,
    "cross_entropy": lambda scores, labels: losses.cross_entropy(jnp.log(scores + 1e-30), labels),
}


class Small(nnx.Module):
    """Batch-normalised primary capsules from each quarter of the image, then routing."""

    def __init__(self, method, rngs):
        self.method = method
        self.linear = nnx.Linear(14 * 14, TYPES * (DIM + 1), rngs=rngs)
        self.norm = BatchNorm(TYPES * (DIM + 1), rngs=rngs)
        geometry = {"window": method.window, "padding": method.window // 2}
        sizes = (TYPES, DIM, TYPES, DIM)
        self.hidden = ConvCapsules(method, *sizes, **geometry, rngs=rngs)
        self.hidden_norm = BatchNorm(TYPES * DIM, rngs=rngs)
        self.classes = ClassCapsules(method, (SIDE, SIDE, TYPES), DIM, 10, DIM, rngs=rngs)

    def __call__(self, quarters):
        channels = self.norm(self.linear(quarters)).reshape(-1, SIDE, SIDE, TYPES, DIM + 1)
        poses, activations = channels[..., 1:], jax.nn.sigmoid(channels[..., 0])
        if self.method.primary == "squashed":
            poses, activations = squash(poses), None
        poses, activations, _ = self.hidden(poses, activations)
        if self.method.hidden_norm:
            poses = self.hidden_norm(jax.lax.collapse(poses, 3)).reshape(poses.shape)
        return self.classes(poses, activations).activations


@pytest.mark.slow
@pytest.mark.parametrize("name", [*METHODS, GatedRouting])
def test_overfits_32_images(name):
    train = load_dataset(DataConfig("fashion_mnist_sample")).train
    rows = np.linspace(0, len(train) - 1, 32).astype(int)
    pixels, labels = np.float32(train.images[rows]) / 255, train.labels[rows]
    quarters = pixels.reshape(32, SIDE, 14, SIDE, 14).swapaxes(2, 3).reshape(32, SIDE, SIDE, -1)
    # At the higher rate EM can stall on one class, and rounding decides whether it does.
    method, optimizer = find_method(name), optax.adam(1e-3 if name == "em" else 3e-3)
    network = nnx.jit(lambda: Small(method, nnx.Rngs(0)))()
    graph, parameters, statistics = nnx.split(network, nnx.Param, ...)

    def loss(parameters):
        scores = nnx.merge(graph, parameters, statistics, copy=True)(quarters)
        return LOSSES[method.loss](scores, labels).mean(), scores

    @jax.jit
    def step(parameters, state):
        gradients, scores = jax.grad(loss, has_aux=True)(parameters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, scores

    state, accuracies = jax.jit(optimizer.init)(parameters), []
    while len(accuracies) < 600 and accuracies[-5:] != [1] * 5:
        parameters, state, scores = step(parameters, state)
        assert 0 <= np.min(np.asarray(scores)) <= np.max(np.asarray(scores)) <= 1
        accuracies.append(np.mean(np.asarray(scores).argmax(-1) == labels))
    print(f"{len(accuracies)} steps:", accuracies[::50])
    assert accuracies[0] < 0.5
    assert accuracies[-5:] == [1] * 5
