"""Holds a routing function's named tuple of weights as parameters."""

from typing import Any

from flax import nnx


class WeightsModule(nnx.Module):
    """One parameter for each field of a named tuple. Calling it gives the tuple back."""

    def __init__(self, initial: Any) -> None:
        self.kind = type(initial)
        for name, array in initial._asdict().items():
            setattr(self, name, None if array is None else nnx.Param(array))

    def __call__(self) -> Any:
        held = (getattr(self, name) for name in self.kind._fields)
        return self.kind(*(None if weight is None else weight[...] for weight in held))
