"""A network without its weights, which live in flat dicts that JAX and Orbax take as they are."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

Weights = dict[str, Any]
"""Arrays by the path of their variable, such as "backbone/conv/kernel"."""


def weights_of(network: nnx.Module) -> Weights:
    """The network's variables: its parameters and its batch statistics."""
    leaves = nnx.to_flat_state(nnx.state(network))
    values = {_name(path): _value(leaf) for path, leaf in leaves}
    # A user's own layer may keep random keys, which NumPy cannot hold.
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in values.items()}


class _Stream(nnx.RngStream):
    """The keys of `nnx.RngStream`, whose `count[...] += 1` makes tracing take quadratic time."""

    def __call__(self) -> Array:
        count = self.count.get_value()
        self.count.set_value(count + 1)
        return jax.random.fold_in(self.key.get_value(), count)


def _built(build: Callable[[nnx.Rngs], nnx.Module], seed: int | Array) -> nnx.Module:
    rngs = nnx.Rngs()
    rngs.default = _Stream(jax.random.key(seed), tag="default")  # pyright: ignore[reportAttributeAccessIssue]
    network = build(rngs)
    # Flax takes a plain array attribute for data, but not the tracer that stands in for one.
    for _, module in nnx.iter_modules(network):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.Array):
                setattr(module, name, nnx.data(value))
    return network


class Blueprint:
    """The structure of the network that `build` returns. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        self.abstract: Any = nnx.eval_shape(lambda: _built(build, 0))
        self.shapes: Weights = jax.eval_shape(weights_of, self.abstract)
        parameters = nnx.to_flat_state(nnx.state(self.abstract, nnx.Param))
        self.parameter_names = frozenset(_name(path) for path, _ in parameters)
        # Each running statistic's momentum, in an order that is the same in every process.
        self.momenta = {
            _name((*path, statistic)): module.momentum
            for path, module in nnx.iter_modules(self.abstract)
            if isinstance(module, nnx.BatchNorm)
            for statistic in ("mean", "var")
        }

    @property
    def parameter_count(self) -> int:
        return sum(self.shapes[name].size for name in self.parameter_names)

    def initial_weights(self, seed: int | Array) -> Weights:
        return weights_of(_built(self._build, seed))

    def traced_output(self, image_shape: tuple[int, ...]) -> Any:
        """What the network returns for one image, with shapes in place of arrays."""
        image = jax.ShapeDtypeStruct((1, *image_shape), "float32")
        return jax.eval_shape(lambda weights, x: self.network(weights)(x), self.shapes, image)

    def network(self, weights: Weights) -> Any:
        """A new network that holds `weights`, in evaluation mode."""

        def filled(path: tuple[Any, ...], leaf: Any) -> Any:
            value = weights[_name(path)]
            if is_key(_value(leaf)):
                value = jax.random.wrap_key_data(value)
            return leaf.replace(value) if isinstance(leaf, nnx.Variable) else value

        graph, state = nnx.split(self.abstract)
        network = nnx.merge(graph, nnx.map_state(filled, state), copy=True)
        network.eval()
        return network


def _name(path: tuple[Any, ...]) -> str:
    """Weights keep their names when a network is `Wrapped`, so either form can start the other."""
    return "/".join(map(str, path)).removeprefix("wrapped_network/")


def _value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def is_key(value: Any) -> bool:
    return jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
