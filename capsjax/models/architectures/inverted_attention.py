"""The network of Tsai, Srivastava, Goh and Salakhutdinov (2020), with its concurrent routing."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.config.schema import ModelConfig
from capsjax.layers import ClassCapsules
from capsjax.layers.description import Method
from capsjax.layers.options import cast
from capsjax.models.architectures.base import Architecture
from capsjax.models.backbones.base import ConvNorm, LayerFactory
from capsjax.models.backbones.resnet import Block, stages
from capsjax.models.heads import Capsules, Output, logit_scores, stack_output
from capsjax.models.spec import Spec
from capsjax.routing import RoutingOutput
from capsjax.routing.numerics import layer_norm, widen


class InvertedAttentionCapsules(Architecture):
    """A residual network, primary capsules, two 3x3 capsule layers, and the classes.

    The first iteration is a forward pass. In each later one, all layers at once read their inputs
    and their own outputs from the iteration before.
    """

    routing = "inverted_attention"
    least_side = 13
    default_width = 64

    def build(self, spec: Spec, config: ModelConfig, method: Method, factory: LayerFactory) -> None:
        width, types, dim = config.width or self.default_width, config.capsules, config.capsule_dim
        self.stem = ConvNorm(spec.inputs.shape[2], width, 3, factory)
        self.blocks = stages(Block, width, (3, 4), factory)
        self.primary = factory.conv(2 * width, types * dim, 1, use_bias=False)
        self.scale, self.shift = nnx.Param(jnp.ones(dim)), nnx.Param(jnp.zeros(dim))
        common = {"options": config.layer_options, "dtype": factory.dtype, "rngs": factory.rngs}
        hidden = partial(factory.capsules, method, config.layer_options, types, dim, types, dim)
        self.hidden, sides = nnx.data([]), [math.ceil(side / 2) for side in spec.inputs.shape[:2]]
        for stride in (2, 1):
            self.hidden.append(layer := hidden(window=3, stride=stride))
            sides = layer.window.positions(*sides)
        grid = (sides[0], sides[1], types)
        self.classes = ClassCapsules(method, grid, dim, len(spec.class_names), dim, **common)

    def capsules(self, images: Float[Array, "batch height width channels"]) -> Output:
        features = nnx.relu(self.stem(images))
        for block in self.blocks:
            features = block(features)
        channels = widen(self.primary(features))
        primary = layer_norm(channels.reshape(*channels.shape[:3], *self.hidden[0].in_shape))
        primary = primary * self.scale[None, None, None, None] + self.shift[None, None, None, None]

        def iterate(place: int, inputs: Any, outputs: Array | None) -> RoutingOutput:
            if place == len(self.hidden):
                layer, inputs = self.classes.layer, jax.lax.collapse(inputs, 1, 4)
            else:
                layer, inputs = self.hidden[place].layer, self.hidden[place].window.gather(inputs)
            inputs, weights = cast(inputs, layer.dtype), layer.weights()
            return routing.inverted_attention_routing(
                inputs, weights, iterations=1, outputs=outputs, path=layer.path
            )

        routed, places = [], range(len(self.hidden) + 1)
        for place in places:
            routed.append(iterate(place, routed[-1].poses if routed else primary, None))
        for _ in range(self.classes.layer.iterations - 1):
            poses = [primary, *(out.poses for out in routed)]
            routed = [iterate(place, *poses[place : place + 2]) for place in places]
        logits = self.classes.layer.readout(routed[-1].poses)[..., 0]
        scores = logit_scores(logits, exclusive=self.exclusive)
        routed[-1] = routed[-1]._replace(activations=scores[0])
        return stack_output(scores, Capsules.of_poses(primary), routed, self.hidden)
