"""What turns a backbone's features into class scores: capsules, or pooling as the control."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.layers import ClassCapsules, ConvCapsules
from capsjax.layers.description import Method, Sizes
from capsjax.models.backbones.base import Backbone, FeatureMap, LayerFactory
from capsjax.models.capsule_layers import CapsuleLayer
from capsjax.routing import RoutingOutput, squash
from capsjax.routing.numerics import widen
from capsjax.routing.windows import Window

POOLING = "pooling"


class Capsules(NamedTuple):
    """A map of capsules, on its way into a routing layer."""

    poses: Float[Array, "batch height width types dim"]
    activations: Float[Array, "batch height width types"]

    @classmethod
    def of_poses(cls, poses: Float[Array, "batch height width types dim"]) -> Self:
        """With their lengths as activations."""
        return cls(poses, jnp.sqrt(jnp.square(widen(poses)).sum(-1) + 1e-30))


class Output(NamedTuple):
    """What a network says of a batch. Under `jit`, the fields that go unused cost nothing.

    Attributes:
        scores: from 0 to 1; the largest is the prediction. For a task without classes they have
            the shape `Spec.outputs`, and any values.
        logits: what cross-entropy reads. For several labels an image, the scores' log-odds.
        poses: of the class capsules, where the method has any.
        primary: the primary capsules.
        routed: each routing layer's result, the class layer's last.
        capsules: the named layers that reports draw, from the lowest up.
    """

    scores: Float[Array, "batch classes"]
    logits: Float[Array, "batch classes"]
    poses: Float[Array, "batch classes dim"] | None = None
    primary: Capsules | None = None
    routed: tuple[RoutingOutput, ...] = ()
    capsules: Sequence[CapsuleLayer] = ()


def stack_output(
    scores_and_logits: tuple[Array, Array],
    primary: Capsules,
    routed: Sequence[RoutingOutput],
    hidden: Sequence[ConvCapsules] = (),
) -> Output:
    """Of primary capsules, the `hidden` layers and a class layer, whose results are `routed`."""
    layers = [CapsuleLayer("primary", *primary)]
    for place, layer in enumerate(hidden):
        layers.append(CapsuleLayer(f"hidden {place + 1}", *routed[place], window=layer.window))
    layers.append(CapsuleLayer("class", *routed[-1]))
    return Output(*scores_and_logits, routed[-1].poses, primary, tuple(routed), tuple(layers))


def class_scores(out: RoutingOutput, *, exclusive: bool) -> tuple[Array, Array]:
    """A class layer's scores and logits. `exclusive` says that an image has one class."""
    scores = widen(out.activations)
    # The floors keep a score that has been rounded to 0 or 1 from making the loss infinite.
    logits = jnp.log(scores + 1e-30)
    return scores, logits if exclusive else logits - jnp.log(jnp.abs(1 - scores) + 1e-7)


def logit_scores(logits: Float[Array, "batch classes"], *, exclusive: bool) -> tuple[Array, Array]:
    return (jax.nn.softmax if exclusive else jax.nn.sigmoid)(logits), logits


class PoolingHead(nnx.Module):
    """Average pooling and a linear layer."""

    loss = "cross_entropy"

    def __init__(self, channels: int, classes: int, factory: LayerFactory) -> None:
        self.classes = factory.linear(channels, classes)

    def __call__(self, features: FeatureMap, *, exclusive: bool = True) -> Output:
        logits = widen(self.classes(features.mean((1, 2))))
        return Output(*logit_scores(logits, exclusive=exclusive))


class PrimaryCapsules(nnx.Module):
    """Reads a convolution's channels as capsules: every type's pose, then any activations."""

    def __init__(
        self, backbone: Backbone, types: int, dim: int, factory: LayerFactory, *, activated: bool
    ) -> None:
        # One convolution does the work of the papers' two branches.
        self.conv = backbone.primary_conv(types * (dim + activated), factory)
        self.types, self.dim, self.activated = types, dim, activated

    def __call__(self, features: FeatureMap) -> Capsules:
        channels, gates = jnp.split(self.conv(features), [self.types * self.dim], axis=-1)
        poses = channels.reshape(*channels.shape[:-1], self.types, self.dim)
        if self.activated:
            return Capsules(poses, jax.nn.sigmoid(widen(gates)))
        return Capsules.of_poses(squash(poses))


class HiddenCapsules(nnx.Module):
    """A convolutional capsule layer, and batch normalisation if the method calls for it."""

    def __init__(self, routing: ConvCapsules, channels: int | None, factory: LayerFactory) -> None:
        self.routing = routing
        self.norm = factory.batch_norm(channels) if channels else None

    def __call__(self, capsules: Capsules) -> RoutingOutput:
        out = self.routing(*capsules)
        if self.norm is None:
            return out
        assert out.poses is not None
        channels = out.poses.reshape(*out.poses.shape[:3], -1)
        return out._replace(poses=self.norm(channels).reshape(out.poses.shape))


def primary_dim(config: ModelConfig, method: Method, backbone: type[Backbone]) -> int:
    default = config.capsule_dim if method.matrix_poses else backbone.primary_dim
    return config.primary_dim or default


class CapsuleHead(nnx.Module):
    """Primary capsules, `depth - 1` hidden layers, and a class layer over the whole map."""

    def __init__(
        self,
        config: ModelConfig,
        method: Method,
        backbone: Backbone,
        image_shape: tuple[int, int, int],
        classes: int,
        factory: LayerFactory,
    ) -> None:
        types, out_dim = config.capsules, config.capsule_dim
        dim = primary_dim(config, method, type(backbone))
        window = config.window or method.window
        options = config.layer_options

        activated = method.primary == "activated"
        self.primary = PrimaryCapsules(backbone, types, dim, factory, activated=activated)
        sides = backbone.primary_sides(image_shape)
        maps = [(*sides, types, dim)]
        self.hidden = nnx.data([])
        for index in range(config.depth - 1):
            stride = backbone.first_capsule_stride if index == 0 and window > 1 else 1
            sliding = Window(window, stride, window // 2)
            if factory.is_signal:
                sliding = Window((1, window), stride, (0, window // 2))
            layer = factory.capsules(method, options, types, dim, types, out_dim, window=sliding)
            channels = types * out_dim if method.hidden_norm else None
            self.hidden.append(HiddenCapsules(layer, channels, factory))
            sides, dim = list(sliding.positions(*sides)), out_dim
            maps.append((*sides, types, dim))
        grid = (sides[0], sides[1], types)
        self.classes = ClassCapsules(
            method,
            grid,
            dim,
            classes,
            out_dim,
            needs_poses=config.decoder,
            scale_votes=config.scale_votes,
            options=options,
            dtype=factory.dtype,
            rngs=factory.rngs,
        )
        self.maps = tuple(maps)  # height, width, types and dim of each routing layer's input
        self.method = method

    def __call__(self, features: FeatureMap, *, exclusive: bool = True) -> Output:
        capsules = primary = self.primary(features)
        routed = []
        for layer in self.hidden:
            routed.append(layer(capsules))
            capsules = Capsules(routed[-1].poses, routed[-1].activations)
        out = self.classes(*capsules)
        hidden = [layer.routing for layer in self.hidden]
        return stack_output(class_scores(out, exclusive=exclusive), primary, [*routed, out], hidden)

    def routing_multiply_adds(self) -> int | None:
        """Of every routing layer's equations for one image; None for a user's own method."""
        if (cost := self.method.multiply_adds) is None:
            return None
        total = 0
        for hidden, source, out in zip(self.hidden, self.maps, self.maps[1:], strict=False):
            sizes = Sizes(math.prod(hidden.routing.window.sides) * source[2], source[3], *out[2:])
            total += math.prod(out[:2]) * cost(hidden.routing.layer, sizes)
        (*grid, in_dim), (classes, out_dim) = self.maps[-1], self.classes.out_shape
        sizes = Sizes(math.prod(grid), in_dim, classes, out_dim or 0)
        return total + cost(self.classes.layer, sizes)
