"""Matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018)."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.layers.description import Method, build_layer
from capsjax.models.architectures.base import Architecture
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.heads import Capsules, Output, class_scores, stack_output
from capsjax.models.spec import Spec
from capsjax.routing.em import route_votes
from capsjax.routing.mixtures import matrix_votes
from capsjax.routing.numerics import widen


class MatrixCapsules(Architecture):
    """A convolution, primary capsules, two 3x3 capsule layers, and the classes (section 4).

    The class layer shares its matrices over the positions, which it adds to their votes instead.
    """

    routing = "em"
    least_side = 17
    default_width = 32
    centres = (2, 2)

    def build(self, spec: Spec, config: ModelConfig, method: Method, factory: LayerFactory) -> None:
        width, types, dim = config.width or self.default_width, config.capsules, config.capsule_dim
        self.stem = factory.conv(spec.inputs.shape[2], width, 5, stride=2)
        self.primary = factory.conv(width, types * (dim + 1), 1)
        self.shape = (types, dim)
        common = {"options": config.layer_options, "dtype": factory.dtype, "rngs": factory.rngs}
        hidden = partial(factory.capsules, method, config.layer_options, *self.shape, *self.shape)
        self.hidden = nnx.data([hidden(window=3, stride=stride) for stride in (2, 1)])
        sizes = (types, dim, len(spec.class_names), dim)
        self.classes = build_layer(method, sizes, defaults=method.class_options, **common)

    def capsules(self, images: Float[Array, "batch height width channels"]) -> Output:
        channels = self.primary(nnx.relu(self.stem(images)))
        poses, gates = jnp.split(channels, [math.prod(self.shape)], axis=-1)
        poses = poses.reshape(*gates.shape, self.shape[1])
        activations = jax.nn.sigmoid(widen(gates))
        primary, routed = Capsules(poses, activations), []
        for layer in self.hidden:
            routed.append(out := layer(poses, activations))
            assert out.poses is not None
            poses, activations = out.poses, out.activations
        last = self.classes
        weights = last.weights()
        votes = matrix_votes(poses, weights.transforms)
        votes += coordinates(poses.shape[1], poses.shape[2], self.shape[1])[None, :, :, None, None]
        votes, activations = (jax.lax.collapse(x, 1, 4) for x in (votes, activations))
        options = (last.iterations, last.lambda_final, last.variance_floor, last.start)
        out = route_votes(votes, activations, weights, *options)
        scores = class_scores(out, exclusive=self.exclusive)
        return stack_output(scores, primary, [*routed, out], self.hidden)


def coordinates(height: int, width: int, dim: int) -> Float[np.ndarray, "height width dim"]:
    """Each position's row and column, from 0 to 1, atop the last column of a flat matrix."""
    side, added = math.isqrt(dim), np.zeros((height, width, dim), np.float32)
    rows, columns = np.indices((height, width)) + 0.5
    added[..., side - 1], added[..., min(2 * side, dim) - 1] = rows / height, columns / width
    return added
