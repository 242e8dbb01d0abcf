"""Sliding windows over a map of capsules, which make any routing convolutional."""

import math
from dataclasses import dataclass, replace
from numbers import Integral

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError


@dataclass(frozen=True)
class Window:
    """A square window that slides over a map with `padding` empty cells on each side."""

    size: int
    stride: int = 1
    padding: int = 0

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("stride", 1), ("padding", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise CapsjaxError(
                    f"A window's {name} must be an integer of at least {least}, not {value!r}."
                )

    @property
    def sides(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def paddings(self) -> tuple[int, int]:
        return self.padding, self.padding

    def positions(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the output map."""
        rows, columns = (x - 2 * pad for x, pad in zip(self.sides, self.paddings, strict=True))
        if height < rows or width < columns:
            raise CapsjaxError(
                f"A {height}x{width} map of capsules is too small for a {self.sides[0]}x"
                f"{self.size} window with padding {self.padding}: it must be at least "
                f"{rows}x{columns}."
            )
        return (height - rows) // self.stride + 1, (width - columns) // self.stride + 1

    def cells(
        self, capsules: Float[Array, "batch height width *rest"]
    ) -> list[Float[Array, "batch new_height new_width *rest"]]:
        """What each cell of the window sees at every position, row by row."""
        rows, columns = self.positions(*capsules.shape[1:3])
        border = [(0, 0), *[(pad, pad) for pad in self.paddings], *[(0, 0)] * (capsules.ndim - 3)]
        padded = jnp.pad(capsules, border)

        def every(x: Array, start: int, count: int, axis: int) -> Array:
            stop = start + (count - 1) * self.stride + 1
            return jax.lax.slice_in_dim(x, start, stop, self.stride, axis)

        return [
            every(every(padded, row, rows, axis=1), column, columns, axis=2)
            for row in range(self.sides[0])
            for column in range(self.size)
        ]

    def gather(
        self, capsules: Float[Array, "batch height width types *rest"]
    ) -> Float[Array, "batch new_height new_width inputs *rest"]:
        """Each position's inputs, ordered by window row, window column and type."""
        return jnp.concatenate(self.cells(capsules), axis=3)

    def logsumexp(
        self, values: Float[Array, "batch new_height new_width inputs"]
    ) -> Float[Array, "batch new_height new_width inputs"]:
        """For each input of each window, the log-sum-exp over all windows that hold that input."""
        # Not -inf: a stride beyond the window leaves gaps, whose gradient must stay finite.
        lowest = jnp.array(jnp.finfo(values.dtype).min, values.dtype)
        placed = []
        for index, cell in enumerate(jnp.split(values, math.prod(self.sides), axis=3)):
            # Each goes back to where it was gathered from, in the padded map.
            places = zip(divmod(index, self.size), self.sides, strict=True)
            borders = [(at, side - 1 - at, self.stride - 1) for at, side in places]
            placed.append(jax.lax.pad(cell, lowest, [(0, 0, 0), *borders, (0, 0, 0)]))
        return replace(self, padding=0).gather(jax.nn.logsumexp(jnp.stack(placed), axis=0))


class SignalWindow(Window):
    """A window of one row, for a map of height 1."""

    @property
    def sides(self) -> tuple[int, int]:
        return 1, self.size

    @property
    def paddings(self) -> tuple[int, int]:
        return 0, self.padding
