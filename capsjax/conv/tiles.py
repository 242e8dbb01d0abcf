"""Cuts maps into overlapping tiles, and joins the tiles of the output."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.geometry import Axis, Tiling, folded
from capsjax.fusion import materialized

Tiles = Float[Array, "row column tiles channels"]


def cut_into_tiles(images: Array, rows: Axis, columns: Axis, down: Tiling, across: Tiling) -> Tiles:
    """The tiles of the `folded` images. A tile's pixels come first, for a wide matrix product."""
    pixels = folded(images, rows, columns, (_whole_steps(down), _whole_steps(across)))
    tiles = _cut(_cut(pixels, 2, across), 1, down).transpose(2, 4, 0, 1, 3, 5)
    return lax.collapse(materialized(tiles), 2, 5)


def joined_tiles(
    tiles: Tiles, batch: int, rows: Axis, columns: Axis, down: Tiling, across: Tiling
) -> Float[Array, "batch height width channels"]:
    shape = (down.step, across.step, batch, down.count, across.count, tiles.shape[-1])
    out = materialized(tiles.reshape(shape))
    out = lax.collapse(lax.collapse(out.transpose(2, 3, 0, 4, 1, 5), 3, 5), 1, 3)
    return materialized(out[:, : rows.outputs, : columns.outputs])


def _whole_steps(tiles: Tiling) -> int:
    """The pixels that `_cut` reads."""
    return tiles.extent if tiles.count == 1 else tiles.extent + -tiles.extent % tiles.step


def _cut(pixels: Array, axis: int, tiles: Tiling) -> Array:
    """Splits an axis into [tile, pixel]. A tile is its own step and the start of the next ones."""
    if tiles.count == 1:
        return jnp.expand_dims(pixels, axis)
    count, step, length = tiles.count, tiles.step, tiles.length
    shape = pixels.shape
    steps = pixels.reshape(*shape[:axis], shape[axis] // step, step, *shape[axis + 1 :])
    before = (slice(None),) * axis
    parts = [
        steps[*before, shift : shift + count, : length - shift * step]
        for shift in range(-(-length // step))
    ]
    return jnp.concatenate(parts, axis + 1)
