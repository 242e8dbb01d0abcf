"""The summed votes of every window of a map, which are a convolution of its poses."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv import conv2d
from capsjax.conv.volumes import conv3d
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import widen
from capsjax.routing.votes import Transforms, is_shared, summed_votes
from capsjax.routing.windows import Window, repeated


def window_sums(
    poses: Float[Array, "batch *space types in_dim"],
    weights: Transforms,
    window: Window,
    method: str,
) -> Float[Array, "batch *new_space outputs out_dim"]:
    """U_j = Σ_i W_ij u_i over each window's inputs. A CPU never copies the windows out."""
    window.positions(*poses.shape[1:-2])  # refuses a map that is too small

    def sums(convolves: bool) -> Array:
        if not convolves:
            return summed_votes(window.gather(poses), weights)
        features = repeated(lax.collapse(widen(poses), -2), window.upsamplings)
        kernel = widen(jnp.asarray(weights, poses.dtype))
        kernel = kernel.reshape(*window.sides, features.shape[-1], -1)
        conv = conv2d if window.axes == 2 else conv3d
        steps = {"stride": window.strides[0], "padding": window.paddings[0]}
        out = conv(features, kernel, **steps, method=method)
        return out.reshape(*out.shape[:-1], *weights.shape[2:])

    is_even = window.axes > 1 and len({*window.strides}) == len({*window.paddings}) == 1
    on_cpu = is_even and method != "lax" and not is_shared(weights)
    return by_platform(sums, cpu=on_cpu, default=False)
