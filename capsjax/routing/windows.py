"""Sliding windows over a map of capsules, which make any routing convolutional."""

import math
from dataclasses import dataclass, replace
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError

PerAxis = int | tuple[int, ...]

_LEAST = {"size": 1, "stride": 1, "padding": 0, "upsample": 1}


@dataclass(frozen=True)
class Window:
    """A window that slides over a map with `padding` empty cells on each side.

    Each field is one number for all axes, or a tuple with one for each of 1 to 3 axes. Without any
    tuple the map has two. `upsample` first repeats each cell of the map so many times.
    """

    size: PerAxis
    stride: PerAxis = 1
    padding: PerAxis = 0
    upsample: PerAxis = 1

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, value := tuple(value))
            for each in value if isinstance(value, tuple) else [value]:
                if isinstance(each, bool) or not isinstance(each, Integral) or each < least:
                    raise CapsjaxError(
                        f"A window's {name} must be an integer of at least {least}, not {each!r}."
                    )
        if len(self._lengths) > 1 or not self._lengths <= {1, 2, 3}:
            raise CapsjaxError(f"The tuples of {self} need the same length, from 1 to 3.")

    @property
    def axes(self) -> int:
        return min(self._lengths, default=2)

    @property
    def sides(self) -> tuple[int, ...]:
        return self._each(self.size)

    @property
    def strides(self) -> tuple[int, ...]:
        return self._each(self.stride)

    @property
    def paddings(self) -> tuple[int, ...]:
        return self._each(self.padding)

    @property
    def upsamplings(self) -> tuple[int, ...]:
        return self._each(self.upsample)

    @property
    def centre(self) -> int:
        """The middle one's place among `cells`."""
        return int(np.ravel_multi_index([side // 2 for side in self.sides], self.sides))

    def positions(self, *sides: int) -> tuple[int, ...]:
        """The sides of the output map."""
        least = np.subtract(self.sides, np.multiply(2, self.paddings))
        if ((spare := np.multiply(sides, self.upsamplings) - least) < 0).any():
            given, own, needed = ("x".join(map(str, x)) for x in (sides, self.sides, least))
            raise CapsjaxError(
                f"A {given} map of capsules is too small for a {own} window with padding "
                f"{self.padding}: it must be at least {needed}."
            )
        return tuple((spare // self.strides + 1).tolist())

    def cells(
        self, capsules: Float[Array, "batch *space_and_rest"]
    ) -> list[Float[Array, "batch *new_space_and_rest"]]:
        """What each cell of the window sees at every position, row by row."""
        counts = self.positions(*capsules.shape[1 : 1 + self.axes])
        border = [(0, 0), *[(pad, pad) for pad in self.paddings]]
        border += [(0, 0)] * (capsules.ndim - len(border))
        padded = jnp.pad(repeated(capsules, self.upsamplings), border)

        def cell(corner: tuple[int, ...]) -> Array:
            x, along = padded, zip(corner, counts, self.strides, strict=True)
            for axis, (start, count, stride) in enumerate(along, 1):
                x = jax.lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis)
            return x

        return [cell(corner) for corner in np.ndindex(self.sides)]

    def gather(
        self, capsules: Float[Array, "batch *space_types_and_rest"]
    ) -> Float[Array, "batch *new_space_inputs_and_rest"]:
        """Each position's inputs, ordered by window row, window column and type."""
        return jnp.concatenate(self.cells(capsules), axis=1 + self.axes)

    def logsumexp(
        self, values: Float[Array, "batch *new_space inputs"]
    ) -> Float[Array, "batch *new_space inputs"]:
        """For each input of each window, the log-sum-exp over all windows that hold that input."""
        # Not -inf: a stride beyond the window leaves gaps, whose gradient must stay finite.
        lowest = jnp.array(jnp.finfo(values.dtype).min, values.dtype)
        cells, placed = jnp.split(values, math.prod(self.sides), axis=-1), []
        for corner, cell in zip(np.ndindex(self.sides), cells, strict=True):
            # Each goes back to where it was gathered from, in the padded map.
            places = zip(corner, self.sides, self.strides, strict=True)
            borders = [(at, side - 1 - at, stride - 1) for at, side, stride in places]
            placed.append(jax.lax.pad(cell, lowest, [(0, 0, 0), *borders, (0, 0, 0)]))
        inside = replace(self, size=self.sides, padding=0, upsample=1)
        return inside.gather(jax.nn.logsumexp(jnp.stack(placed), axis=0))

    @property
    def _lengths(self) -> set[int]:
        return {len(x) for x in vars(self).values() if isinstance(x, tuple)}

    def _each(self, value: PerAxis) -> tuple[int, ...]:
        return value if isinstance(value, tuple) else (value,) * self.axes


def repeated(x: Array, times: tuple[int, ...]) -> Array:
    """Nearest-neighbour upsampling of the axes that follow the batch."""
    for axis, count in enumerate(times, 1):
        x = jnp.repeat(x, count, axis) if count > 1 else x
    return x
