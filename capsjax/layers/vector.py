"""The modules whose outputs are squashed sums of votes: dynamic, modified, uniform, attention."""

from typing import Literal

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.description import Method, Sizes
from capsjax.layers.options import cast, check_sizes, choice, find_squash, flag, positive
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput
from capsjax.routing.contract import RoutingPath, check_iterations, check_path
from capsjax.routing.fast.modified import from_sums
from capsjax.routing.masks import Mask
from capsjax.routing.modified import READINGS
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import INIT_LENGTH, vote_deviation


def _deviation(
    sizes: tuple[int, int, int, int], init_scale: float | None, init_length: float, gain: float = 1
) -> float:
    """`init_scale`, or else the deviation of W at which the first sums are `init_length` long."""
    inputs, _, outputs, out_dim = sizes
    length = positive("init_length", init_length) / gain
    if init_scale is None:
        return vote_deviation(inputs, outputs, out_dim, length)
    return positive("init_scale", init_scale)


def _normal(
    rngs: nnx.Rngs, sizes: tuple[int, int, int, int], scale: float, shared: bool
) -> nnx.Param:
    shared = flag("shared", shared)
    return nnx.Param(routing.init_vote_weights(rngs.params(), *sizes, scale=scale, shared=shared))


class DynamicRouting(nnx.Module):
    """`routing.dynamic_routing` with its weights."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        iterations: int = 3,
        squash: Squash | str = "squash",
        stop_gradient: bool = False,
        shared: bool = False,
        init_scale: float | None = None,
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.stop_gradient = flag("stop_gradient", stop_gradient)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _normal(rngs, sizes, _deviation(sizes, init_scale, init_length), shared)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.dynamic_routing(
            cast(poses, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            stop_gradient=self.stop_gradient,
            mask=mask,
            path=self.path,
        )


class ModifiedRouting(nnx.Module):
    """`routing.modified_routing` with its weights. `gain` multiplies the summed votes."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        iterations: int = 3,
        squash: Squash | str = "exp_squash",
        reading: Literal["norm", "sum"] = "norm",
        gain: float = 1.0,
        shared: bool = False,
        init_scale: float | None = None,
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.reading = choice("reading", reading, READINGS)
        self.gain = positive("gain", gain)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        scale = _deviation(sizes, init_scale, init_length, self.gain)
        self.weights = _normal(rngs, sizes, scale, shared)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.modified_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            reading=self.reading,
            mask=mask,
            path=self.path,
        )


class UniformRouting(nnx.Module):
    """`routing.uniform_routing` with its weights. `gain` multiplies the summed votes."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        squash: Squash | str = "squash",
        gain: float = 1.0,
        shared: bool = False,
        init_scale: float | None = None,
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.squash = find_squash(squash)
        self.gain = positive("gain", gain)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        scale = _deviation(sizes, init_scale, init_length, self.gain)
        self.weights = _normal(rngs, sizes, scale, shared)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.uniform_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            squash=self.squash,
            mask=mask,
            path=self.path,
        )


class AttentionRouting(nnx.Module):
    """`routing.attention_routing` with its weights."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        init_scale: float | None = None,
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        scale = _deviation(sizes, init_scale, init_length)
        self.weights = WeightsModule(
            routing.init_attention_weights(rngs.params(), *sizes, scale=scale)
        )

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.attention_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            mask=mask,
            path=self.path,
        )


class _SummedVotes(nnx.Module):
    """Attention routing with neither attention nor priors."""

    def __init__(self, layer: AttentionRouting) -> None:
        self.transforms = nnx.Param(layer.weights().transforms)

    def __call__(self, poses: Array, activations: Array | None = None) -> RoutingOutput:
        return routing.uniform_routing(poses, self.transforms[...], squash=routing.exp_squash)


def _modified_cost(layer: ModifiedRouting, sizes: Sizes) -> int:
    """The votes, a weighted sum in each iteration, and the outputs' norms between iterations."""
    norms = (layer.iterations - 1) * sizes.outputs * sizes.out_dim
    return sizes.votes * (sizes.in_dim + layer.iterations) + norms


def _modified_from_sums(layer: ModifiedRouting, sums: Array) -> tuple[Array, Array]:
    return from_sums(sums, layer.iterations, layer.squash, READINGS[layer.reading])


def _uniform_from_sums(layer: UniformRouting, sums: Array) -> tuple[Array, Array]:
    return from_sums(sums, 1, layer.squash, routing.length)


def _modified_couplings(layer: ModifiedRouting) -> str:
    effect = (
        " In the class layer they only favour the capsule that is longest already, which never "
        "changes the prediction."
    )
    return f"Modified routing's {_SHARED}{effect if layer.reading == 'norm' else ''}"


_SHARED = "couplings are the same for every input capsule, so they make no image."
# `squash` squares a short vector's length, so stacked layers fade unless they start long.
STACKABLE = {"init_length": 2.0}

DYNAMIC = Method(
    "dynamic",
    DynamicRouting,
    hidden_options=STACKABLE,
    # The votes, a weighted sum in each iteration, and the agreements between iterations.
    multiply_adds=lambda layer, sizes: sizes.votes * (sizes.in_dim + 2 * layer.iterations - 1),
    sums_votes=True,
)
MODIFIED = Method(
    "modified",
    ModifiedRouting,
    hidden_options={**STACKABLE, "squash": "squash"},
    multiply_adds=_modified_cost,
    sums_votes=True,
    from_sums=_modified_from_sums,
    shared_couplings=_modified_couplings,
)
UNIFORM = Method(
    "uniform",
    UniformRouting,
    hidden_options=STACKABLE,
    multiply_adds=lambda _, sizes: sizes.votes * (sizes.in_dim + 1),  # the votes and their sum
    control="Uniform routing's couplings are uniform already.",
    sums_votes=True,
    from_sums=_uniform_from_sums,
    shared_couplings=lambda _: f"Uniform routing's {_SHARED}",
)
ATTENTION = Method(
    "attention",
    AttentionRouting,
    hidden_options=STACKABLE,
    # The votes, their agreement with their sum, and the weighted sum.
    multiply_adds=lambda _, sizes: sizes.votes * (sizes.in_dim + 2),
    control=_SummedVotes,
)
