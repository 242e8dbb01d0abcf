"""The parts of a run that its caller passes as objects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from capsjax.config import Config
from capsjax.errors import CapsjaxError
from capsjax.importing import name_of
from capsjax.models.spec import BuildNetwork
from capsjax.runs.metrics import Line

Callback = Callable[[Line], object]


@dataclasses.dataclass(frozen=True)
class OwnParts:
    """`capsjax.train`'s arguments of these names."""

    network: BuildNetwork | None = None
    optimizer: Any = None
    callbacks: Sequence[Callback] = ()

    @property
    def names(self) -> dict[str, str]:
        """What a run records of the parts that it cannot be resumed without."""
        names = {} if self.network is None else {"network": name_of(self.network)}
        return names if self.optimizer is None else names | {"optimizer": "own"}

    def check(self, config: Config) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise CapsjaxError("callbacks must be a list of functions, each of one logged line.")
        methods = (getattr(self.optimizer, name, None) for name in ("init", "update"))
        if self.optimizer is not None and not all(map(callable, methods)):
            raise CapsjaxError(
                "optimizer must be an Optax transformation, such as optax.lion(1e-4)."
            )
        if self.network is None:
            return
        if isinstance(self.network, nnx.Module) or not callable(self.network):
            raise CapsjaxError(
                "network must be a function or class that builds it, as network(spec, rngs)."
            )
        if config.model.pretrained or config.model.freeze_backbone:
            raise CapsjaxError(
                "model.pretrained and model.freeze_backbone are for the config's own backbone, "
                "which `network` replaces: unset them."
            )
