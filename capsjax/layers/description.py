"""All that capsjax knows of one routing method, and how it builds the method's layer."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax.errors import CapsjaxError, unknown

_NOT_OPTIONS = ("rngs", "dtype")

COUPLINGS_ARE_SCORES = (
    "reads its class scores from the same logits as its couplings, so there is no prediction "
    "with uniform couplings to compare with."
)


class Sizes(NamedTuple):
    """Of one set of inputs and outputs. `out_dim` is 0 in a layer without poses."""

    inputs: int
    in_dim: int
    outputs: int
    out_dim: int

    @property
    def votes(self) -> int:
        """How many numbers all the votes hold."""
        return self.inputs * self.outputs * self.out_dim


def first_iteration(layer: Any) -> Any:
    """An iterative method starts from uniform couplings, so its first iteration is its control."""
    if "iterations" in vars(layer):
        layer.iterations = 1
    return layer


@dataclass(frozen=True, eq=False)
class Method:
    """A routing layer, and what networks and reports must know of it.

    Attributes:
        name: The value of `model.routing`.
        layer: Built as `layer(in_capsules, in_dim, out_capsules, out_dim, *, rngs, **options)`.
        primary: Whether primary capsules are squashed vectors, or poses with activations.
        matrix_poses: Whether poses are square matrices, of one size in every layer.
        loss: The default loss.
        iterations: In place of the layer's own default, for a user's class that sets it.
        window: The default side of a hidden layer's window.
        hidden_norm: Whether batch normalisation of the poses follows each hidden layer.
        class_poses: Whether the class layer has poses. If not, it gets `out_dim=None`.
        hidden_options: Defaults of a hidden layer that differ from the layer's own.
        class_options: The same for the class layer.
        class_fixed: Options that the class layer has whatever the user sets.
        multiply_adds: From a layer and its sizes to the products that its equations sum, whichever
            path computes them. Elementwise work, such as softmax, does not count.
        control: From a layer to one with its weights and uniform couplings, or why there is none.
        sums_votes: Whether an output is a squashed sum of the votes, with W as `layer.weights`.
        from_sums: If it reads only the summed votes, from a layer and those sums to the output
            poses and the one row of couplings. The layer has `weights`, `gain`, `dtype` and `path`.
        shared_couplings: If all inputs have the same couplings, a layer's words for that.
    """

    name: str
    layer: type
    primary: Literal["squashed", "activated"] = "squashed"
    matrix_poses: bool = False
    loss: Literal["margin", "spread", "cross_entropy"] = "margin"
    iterations: int | None = None
    window: int = 3
    hidden_norm: bool = False
    class_poses: bool = True
    hidden_options: Mapping[str, Any] = field(default_factory=dict)
    class_options: Mapping[str, Any] = field(default_factory=dict)
    class_fixed: Mapping[str, Any] = field(default_factory=dict)
    multiply_adds: Callable[[Any, Sizes], int] | None = None
    control: Callable[[Any], nnx.Module] | str = first_iteration
    sums_votes: bool = False
    from_sums: Callable[[Any, Array], tuple[Array, Array]] | None = None
    shared_couplings: Callable[[Any], str] | None = None

    @property
    def scales_votes(self) -> bool:
        """Whether its weights can start smaller, to make up for larger inputs."""
        return self.names("init_length")

    @property
    def routes_maps(self) -> bool:
        """Whether it has a `route_map`, and no subclass has changed the `__call__` beside it."""
        for base in self.layer.__mro__:
            if "route_map" in vars(base):
                return True
            if "__call__" in vars(base):
                return False
        return False

    def takes(self, option: str) -> bool:
        """Whether the layer has a keyword of this name, or takes any."""
        named, takes_any = _keywords(self.layer)
        return option in named or takes_any

    def names(self, option: str) -> bool:
        """Whether the layer has a keyword of this name, or may hand it on to a base that has."""
        bases = (base for base in self.layer.__mro__ if "__init__" in vars(base))
        return self.takes(option) and any(option in _keywords(base)[0] for base in bases)


def build_layer(
    method: Method,
    sizes: tuple[Any, ...],
    options: Mapping[str, Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    dtype: DTypeLike | None = None,
    rngs: nnx.Rngs,
) -> Any:
    """The method's layer. The user's `options` override a role's `defaults`, but not `fixed`."""
    arguments = _chosen(method, options, defaults, fixed) | {"rngs": rngs}
    if method.names("dtype"):
        arguments["dtype"] = dtype
    try:
        inspect.signature(method.layer.__init__).bind(None, *sizes, **arguments)
    except TypeError as error:
        raise CapsjaxError(
            f"Cannot build {method.layer.__name__}(in_capsules, in_dim, out_capsules, out_dim, "
            f"*, rngs, **options): {error}."
        ) from error
    return method.layer(*sizes, **arguments)


def bare_weights_fault(layer: Any) -> str:
    """A message if the layer has arrays but no variable, which no optimiser would see. Else ""."""
    leaves = nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngState))).leaves
    if not leaves or any(isinstance(x, nnx.Variable) for x in leaves):
        return ""
    return (
        f"The weights of {type(layer).__name__} would not be trained. Wrap them in nnx.Param, or "
        "in nnx.Variable to fix them."
    )


def layer_options(
    method: Method,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """What `build_layer` would build with: all the options that JSON holds, defaults included."""
    own = {
        name: default
        for name, default in _keywords(method.layer)[0].items()
        if name not in _NOT_OPTIONS and type(default) in (bool, int, float, str, type(None))
    }
    return own | _chosen(method, options, defaults, fixed)


def _keywords(layer: type) -> tuple[dict[str, Any], bool]:
    """The defaults of a layer's arguments after its four sizes, and whether it takes any other."""
    parameters = list(inspect.signature(layer.__init__).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = positional[4:] + [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    return {p.name: p.default for p in named}, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _chosen(
    method: Method,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any] | None,
    fixed: Mapping[str, Any] | None,
) -> dict[str, Any]:
    named, takes_any = _keywords(method.layer)
    known = [name for name in named if name not in _NOT_OPTIONS]
    for name in options:
        if name in known or (takes_any and name not in _NOT_OPTIONS):
            continue
        if name == "iterations":
            raise CapsjaxError(
                f"The routing {method.name!r} makes one pass and has no iterations: "
                "leave model.iterations unset."
            )
        if not known:
            raise CapsjaxError(f"The routing {method.name!r} has no options, but got {name!r}.")
        raise unknown(f"{method.name} routing option", name, known)

    def accepted(given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in named or takes_any}

    iterations = {} if method.iterations is None else {"iterations": method.iterations}
    return accepted({**iterations, **(defaults or {})}) | dict(options) | accepted(fixed or {})
