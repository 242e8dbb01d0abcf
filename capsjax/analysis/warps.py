"""Rotations, shifts and changes of scale, to test a trained network with."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float
from scipy import ndimage

from capsjax.data.images.stacks import OneImage
from capsjax.data.transforms.preprocessing import ImageBatch

# Each tuple includes the amount that leaves the image unchanged.
AMOUNTS = {
    "rotation": (-45, -30, -15, 0, 15, 30, 45),  # degrees, anticlockwise
    "shift": (-0.1, -0.05, 0, 0.05, 0.1),  # share of the side, down and to the right
    "scale": (0.6, 0.8, 1, 1.2, 1.4),
}
UNCHANGED = {"rotation": 0, "shift": 0, "scale": 1}
FULL_FRAME_SHIFT = 0.1  # of the side, either way

Origins = Float[np.ndarray | Array, "2 height width"]


def origins(
    size: tuple[int, ...], *, rotation: float = 0, shift: float = 0, scale: float = 1
) -> Origins:
    """The row and column that each pixel of the changed image comes from."""
    sides = np.reshape(size, (2, 1, 1))
    centre = (sides - 1) / 2
    down, right = (np.indices(size) - centre - shift * sides) / scale
    cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
    turned = np.stack([cos * down + sin * right, cos * right - sin * down])
    return (centre + turned).astype(np.float32)


@jax.jit
def warp(images: ImageBatch, origins: Origins) -> ImageBatch:
    """Bilinear. The edge is repeated: a black border would be a second change to a photograph."""

    def plane(pixels: Array) -> Array:
        return map_coordinates(pixels, list(origins), order=1, mode="nearest")

    warped = jax.vmap(jax.vmap(plane, 2, 2))(jnp.asarray(images, jnp.float32))
    return jnp.round(warped).astype(jnp.uint8) if images.dtype == jnp.uint8 else warped


def affine(image: OneImage, random: np.random.RandomState) -> OneImage:
    """A random affNIST rotation, shear and scaling, with a shift that keeps the ink in frame.

    Ink is what differs from the corner's colour. Where it cannot fit, it is centred. Ink that
    spans the frame, as a photograph's or a noisy background's does, is shifted all the same.
    """
    turn, shear, *scales = random.uniform(-1, 1, 4) * (math.radians(20), 0.2, 0.2, 0.2)
    cos, sin, sides = math.cos(turn), math.sin(turn), np.array(image.shape[:2])
    forward = np.diag(np.add(1, scales)) @ [[1, 0], [shear, 1]] @ [[cos, -sin], [sin, cos]]
    ink = np.argwhere((image != image[0, 0]).any(-1))
    ink = ink if len(ink) else np.array([[0, 0], sides - 1])
    least, most = -(ink @ forward.T).min(0), sides - 1 - (ink @ forward.T).max(0)
    spans_frame = np.ptp(ink, axis=0) + 1 >= 0.9 * sides
    room = np.maximum(most - least, 2 * FULL_FRAME_SHIFT * sides * spans_frame)
    shift = (least + most) / 2 + (random.uniform(size=2) - 0.5) * room
    back = np.linalg.inv(forward)
    planes = [
        ndimage.affine_transform(plane, back, (-back @ shift).tolist(), order=1, mode="nearest")
        for plane in np.moveaxis(image, -1, 0)
    ]
    return np.stack(planes, -1)
