"""What a user's own network is told of the data, and what it must give back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.blueprint import Blueprint
from capsjax.models.capsule_layers import check_layers
from capsjax.models.wrappers import Wrapped


@dataclasses.dataclass(frozen=True)
class Spec:
    """One example, as a network meets it.

    Attributes:
        inputs: the shape and type of a standardised image, without a batch axis.
        targets: those of its target.
        class_names: in the order of the scores. For regression, the names of the numbers.
        is_signal: whether the inputs are raw values along one axis, with a height of 1.
        most_labels: of one training image. Above 1, a label is a row with a 0 or 1 for each class.
        outputs: the shape of the network's scores, unless it gives one for each class.
        statistics: of the training targets, such as the "mean" and "deviation" of numbers.
    """

    inputs: jax.ShapeDtypeStruct
    targets: jax.ShapeDtypeStruct
    class_names: tuple[str, ...]
    is_signal: bool = False
    most_labels: int = 1
    outputs: tuple[int, ...] | None = None
    statistics: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict, hash=False)


BuildNetwork = Callable[[Spec, nnx.Rngs], nnx.Module]


def own_blueprint(network: BuildNetwork, spec: Spec, config: ModelConfig, dtype: str) -> Blueprint:
    """The blueprint of what `network` builds, once a traced call has given a sound `Output`."""

    def build(rngs: nnx.Rngs) -> nnx.Module:
        if not isinstance(module := network(spec, rngs), nnx.Module):
            raise CapsjaxError(
                f"network(spec, rngs) must return a flax.nnx.Module, not {type(module).__name__}."
            )
        return module

    def wrapped(rngs: nnx.Rngs) -> nnx.Module:
        factory = LayerFactory(jnp.dtype(dtype), config.convolution, rngs, spec.is_signal)
        return Wrapped(build(rngs), config, spec.inputs.shape, factory)

    blueprint, has_classes = Blueprint(build), spec.outputs is None
    expected = (1, *((len(spec.class_names),) if spec.outputs is None else spec.outputs))
    axes = "[batch, classes]" if has_classes else "[batch, *spec.outputs]"
    output = blueprint.traced_output(spec.inputs.shape)
    if not {"scores", "logits"} <= {*getattr(output, "_fields", ())}:
        raise CapsjaxError(
            "A call of the network must return capsjax.models.Output(scores, logits), or a named "
            "tuple of your own with those fields."
        )
    for name in ("scores", "logits") if has_classes else ("scores",):
        if (shape := getattr(getattr(output, name), "shape", None)) != expected:
            raise CapsjaxError(
                f"The network's {name} must have axes {axes}, which for one image is "
                f"{expected}, not {shape}."
            )
    check_layers(getattr(output, "capsules", ()))
    return Blueprint(wrapped) if config.spatial_transformer or config.test_flip else blueprint
