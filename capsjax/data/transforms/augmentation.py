"""Random changes to one training image, in JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from capsjax.config.schema import AugmentConfig
from capsjax.fusion import materialized

Pixels = Float[Array, "height width channels"]
Pair = Float[Array, "2"]  # down, then right


def augment(
    key: PRNGKeyArray,
    pixels: Pixels,
    size: tuple[int, int],
    config: AugmentConfig,
    zero: Float[np.ndarray, " channels"] | None = None,
) -> Float[Array, "rows columns channels"]:
    """Jitters the colours, resamples a window of `size` once for all geometric changes, and erases.

    With `zero`, `pixels` are standardised raw values, and `zero` is a stored 0 after standardising.
    """
    # Each change has its own draws, so turning one on leaves the others as they were.
    draws = jax.random.uniform(key, (15,))
    # These use a separate stream, since stored runs must resume with the same draws above.
    gamma_draw, erase_draws = jnp.split(jax.random.uniform(jax.random.fold_in(key, 0), (6,)), [1])
    if config.gamma and zero is None:
        pixels = pixels ** jnp.exp(config.gamma * (2 * gamma_draw[0] - 1))
    colour_draws, geometry_draws = 2 * draws[:3] - 1, draws[3:]
    if zero is None:
        pixels = _warp(_jitter(pixels, colour_draws, config), geometry_draws, size, config, 1)
    else:
        pixels = _jitter_raw(pixels, colour_draws, config, zero)
        pixels = _warp(pixels, geometry_draws, size, config, math.inf)
    return _erase(pixels, erase_draws, config.erase) if config.erase else pixels


def _jitter(pixels: Pixels, draws: Float[Array, "3"], config: AugmentConfig) -> Pixels:
    """Each change scales the distance from a reference: black, the mean grey, the pixel's grey."""
    coloured = pixels.shape[-1] == 3

    def grey(pixels: Pixels) -> Array:
        if not coloured:
            return pixels
        red, green, blue = jnp.split(pixels, 3, axis=-1)  # quicker than a sum over so short an axis
        return 0.299 * red + 0.587 * green + 0.114 * blue

    def scale(pixels: Pixels, reference: Array | float, change: Array) -> Pixels:
        return jnp.clip(reference + (pixels - reference) * (1 + change), 0, 1)

    if config.brightness:
        pixels = scale(pixels, 0.0, config.brightness * draws[0])
    if config.contrast:
        pixels = scale(pixels, grey(pixels).mean(), config.contrast * draws[1])
    if config.saturation and coloured:
        pixels = scale(pixels, grey(pixels), config.saturation * draws[2])
    return pixels


def _jitter_raw(
    values: Pixels, draws: Float[Array, "3"], config: AugmentConfig, zero: np.ndarray
) -> Pixels:
    """Brightness is a sensor's gain, and contrast scales each channel about its own mean."""
    if config.brightness:
        values += config.brightness * draws[0] * (values - zero)
    if config.contrast:
        values += config.contrast * draws[1] * (values - values.mean((0, 1)))
    return values


def _warp(
    pixels: Pixels,
    draws: Float[Array, "12"],
    size: tuple[int, int],
    config: AugmentConfig,
    most: float,
) -> Array:
    """Applies the geometric changes, by mapping each output pixel back into the image."""
    corner_draws, shift_draws, box_draws = draws[0:2], 2 * draws[2:4] - 1, draws[4:8]
    flip, zoom, rotation, shear = 2 * draws[8:] - 1
    sides, window = jnp.array(pixels.shape[:2]), jnp.array(size)

    is_signal = pixels.shape[0] == 1  # a signal is only changed along its length
    pads = np.array([0 if is_signal else config.pad, config.pad])
    if config.flip:
        pixels = jnp.where(flip > 0, pixels[:, ::-1], pixels)
    choices = sides + 2 * pads - window + 1
    corner = jnp.minimum((corner_draws * choices).astype(int), choices - 1)
    turns = (config.rotation or config.shear) and not is_signal
    if not (turns or config.zoom or config.shift or config.crop_scale < 1):
        if not config.pad and size == pixels.shape[:2]:
            return pixels
        padded = jnp.pad(pixels, [(pad, pad) for pad in (*pads.tolist(), 0)])
        return jax.lax.dynamic_slice(padded, (*corner, 0), (*size, pixels.shape[2]))

    centre = (sides - 1) / 2
    start = corner - pads - centre - (config.shift or 0) * shift_draws * sides
    scale, middle = _resized_crop(box_draws, config.crop_scale)
    scale, middle = scale / (1 + config.zoom * zoom), centre + middle * sides
    down = scale[0] * (start[0] + jnp.arange(size[0]))
    right = scale[1] * (start[1] + jnp.arange(size[1]))
    if not turns:
        rows = pixels if is_signal else jnp.minimum(_sample_axis(pixels, middle[0] + down, 0), most)
        return jnp.minimum(_sample_axis(rows, middle[1] + right, 1), most)
    down, right = down[:, None], right[None, :] + config.shear * shear * down[:, None]
    angle = math.radians(config.rotation) * rotation
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    down, right = middle[0] + cos * down - sin * right, middle[1] + sin * down + cos * right
    return jnp.minimum(_sample(pixels, down, right), most)


def _erase(pixels: Pixels, draws: Float[Array, "5"], largest: float) -> Pixels:
    """Fills a random box with a random grey, between the darkest and the lightest of `pixels`."""

    def covered(axis: int) -> Array:
        length, side = pixels.shape[axis], largest * draws[axis]
        offsets = (jnp.arange(length) + 0.5) / length - draws[2 + axis] * (1 - side)
        return (length == 1) | (offsets >= 0) & (offsets < side)

    grey = pixels.min() + draws[4] * jnp.ptp(pixels)
    return jnp.where(covered(0)[:, None, None] & covered(1)[None, :, None], grey, pixels)


def _resized_crop(draws: Float[Array, "4"], least_area: float) -> tuple[Pair, Pair]:
    """The sides of a random box inside the image, and its offset, as shares of the image's sides.

    Its proportions differ from the image's by up to 4:3, or by as much as fits.
    """
    if least_area == 1:
        return jnp.ones(2), jnp.zeros(2)
    area = least_area + (1 - least_area) * draws[0]
    stretch = jnp.minimum(4 / 3, 1 / area) ** (2 * draws[1] - 1)
    sides = jnp.sqrt(area * jnp.stack([1 / stretch, stretch]))
    return sides, (draws[2:] - 0.5) * (1 - sides)


def _neighbours(positions: Array, length: int) -> tuple[Array, Array, Array]:
    """The pixel before each position, its weight, and the next pixel's weight (both 0 outside)."""
    inside = jnp.abs(positions - (length - 1) / 2) <= length / 2
    positions = jnp.clip(positions, 0, length - 1)
    before = positions.astype(int)
    share = positions - before
    return before, (inside * (1 - share))[..., None], (inside * share)[..., None]


def _sample_axis(pixels: Pixels, positions: Float[Array, "count"], axis: int) -> Array:
    index, first, second = _neighbours(positions, pixels.shape[axis])
    blend = jnp.take(pixels, index, axis, mode="clip") * jnp.expand_dims(first, 1 - axis)
    blend += jnp.take(pixels, index + 1, axis, mode="clip") * jnp.expand_dims(second, 1 - axis)
    return blend


def _sample(pixels: Pixels, down: Array, right: Array) -> Array:
    """Bilinear, like `map_coordinates`, but one gather of 2x2 blocks is far cheaper than four."""
    height, width, channels = pixels.shape
    # Otherwise XLA repeats the colour changes and the rotation for each value that it gathers.
    pixels, down, right = map(materialized, (pixels, down, right))
    rows, upper, lower = _neighbours(down, height)
    columns, near, far = _neighbours(right, width)
    padded = jnp.pad(pixels, [(0, 1), (0, 1), (0, 0)])

    def block(row: Array, column: Array) -> Array:
        return jax.lax.dynamic_slice(padded, (row, column, 0), (2, 2, channels))

    blocks = jax.vmap(jax.vmap(block))(rows, columns)
    top, bottom = (near * blocks[:, :, row, 0] + far * blocks[:, :, row, 1] for row in (0, 1))
    return upper * top + lower * bottom
