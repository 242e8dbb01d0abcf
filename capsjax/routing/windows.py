"""Sliding windows over a map of capsules, which make any routing convolutional."""

from dataclasses import dataclass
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

    def positions(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the output map."""
        least = self.size - 2 * self.padding
        if min(height, width) < least:
            raise CapsjaxError(
                f"A {height}x{width} map of capsules is too small for a {self.size}x{self.size} "
                f"window with padding {self.padding}: it must be at least {least}x{least}."
            )
        return (height - least) // self.stride + 1, (width - least) // self.stride + 1

    def cells(
        self, capsules: Float[Array, "batch height width *rest"]
    ) -> list[Float[Array, "batch new_height new_width *rest"]]:
        """What each cell of the window sees at every position, row by row."""
        rows, columns = self.positions(*capsules.shape[1:3])
        border = [(0, 0), *[(self.padding, self.padding)] * 2, *[(0, 0)] * (capsules.ndim - 3)]
        padded = jnp.pad(capsules, border)

        def every(x: Array, start: int, count: int, axis: int) -> Array:
            stop = start + (count - 1) * self.stride + 1
            return jax.lax.slice_in_dim(x, start, stop, self.stride, axis)

        return [
            every(every(padded, row, rows, axis=1), column, columns, axis=2)
            for row in range(self.size)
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
        for index, cell in enumerate(jnp.split(values, self.size**2, axis=3)):
            # Each goes back to where it was gathered from, in the padded map.
            borders = [(k, self.size - 1 - k, self.stride - 1) for k in divmod(index, self.size)]
            placed.append(jax.lax.pad(cell, lowest, [(0, 0, 0), *borders, (0, 0, 0)]))
        return Window(self.size, self.stride).gather(jax.nn.logsumexp(jnp.stack(placed), axis=0))
