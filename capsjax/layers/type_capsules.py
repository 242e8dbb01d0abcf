"""SegCaps' capsule layer (LaLonde and Bagci, 2018)."""

from numbers import Integral

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError
from capsjax.fusion import materialized
from capsjax.layers.conv import Conv, VolumeConv
from capsjax.routing import RoutingOutput, length, squash
from capsjax.routing.contract import check_iterations
from capsjax.routing.numerics import widen


class TypeCapsules(nnx.Module):
    """A convolution sums the window, and dynamic routing weighs the types at one position.

    All input types share one kernel, which gives each a vote û_ij for every output type. From
    b_ij = 0, an iteration computes c_ij = softmax_j(b_ij), v_j = squash(Σ_i c_ij û_ij + β_j) and
    b_ij += û_ij·v_j. A map has two or three `axes`, and keeps its size but for `stride`.

    With `upsample`, the votes come from a transposed convolution of side 4, which doubles the map.
    """

    def __init__(
        self,
        in_dim: int,
        out_types: int,
        out_dim: int,
        *,
        window: int = 5,
        stride: int = 1,
        upsample: bool = False,
        iterations: int = 3,
        axes: int = 2,
        convolution: str = "auto",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(upsample, bool):
            raise CapsjaxError(f"upsample is True or False in TypeCapsules, not {upsample!r}.")
        is_odd = isinstance(window, Integral) and window % 2
        if axes not in (2, 3) or not is_odd or (upsample and stride > 1):
            raise CapsjaxError(
                "TypeCapsules needs 2 or 3 axes, an odd window, and no stride where it upsamples."
            )
        self.iterations, self.axes, self.upsample = check_iterations(iterations), axes, upsample
        # Each of a doubled cell's corners reads two cells along an axis, with its own weights.
        side, padding, corners = (2, 1, 2**axes) if upsample else (window, window // 2, 1)
        self.votes = (Conv if axes == 2 else VolumeConv)(
            *(in_dim, corners * out_types * out_dim, side),
            stride=stride,
            padding=padding,
            use_bias=False,
            kernel_init=nnx.initializers.he_normal(),
            method=convolution,
            dtype=dtype,
            rngs=rngs,
        )
        self.bias = nnx.Param(jnp.full((out_types, out_dim), 0.1, jnp.float32))

    def __call__(self, poses: Float[Array, "batch *space types in_dim"]) -> RoutingOutput:
        """The output map. Its couplings have the axes [batch, *new_space, types, out_types]."""
        if poses.ndim != self.axes + 3:
            raise CapsjaxError(
                f"poses must have axes [batch, {self.axes} of space, types, in_dim], not shape "
                f"{poses.shape}."
            )
        votes = self.votes(jax.lax.collapse(jnp.moveaxis(poses, -2, 0), 0, 2))
        cells = (poses.shape[0], *votes.shape[1:-1])
        votes = widen(votes).reshape(poses.shape[-2], -1, *self.bias.shape)
        out, couplings = _route(
            materialized(votes.transpose(1, 2, 0, 3)), self.bias[...], self.iterations
        )
        out, couplings = self._as_map(out, cells), self._as_map(couplings.mT, cells)
        return RoutingOutput(out, length(out), couplings)

    def _as_map(self, x: Float[Array, "positions rows columns"], cells: tuple[int, ...]) -> Array:
        """Puts any corners in their places only now, since the votes are the larger array."""
        doubled = range(1, 1 + self.axes) if self.upsample else ()
        x = x.reshape(*cells, *[2] * len(doubled), *x.shape[1:])
        for axis in doubled:
            x = jax.lax.collapse(jnp.moveaxis(x, len(cells), axis + 1), axis, axis + 2)
            x = jax.lax.slice_in_dim(x, 1, x.shape[axis] - 1, axis=axis)  # drops the outermost
        return x


def _route(
    votes: Float[Array, "positions outputs inputs dim"], bias: Array, iterations: int
) -> tuple[Float[Array, "positions outputs dim"], Float[Array, "positions outputs inputs"]]:
    """With these axes, each sum is a batch of small matrix products."""
    logits, outputs = jnp.zeros(votes.shape[:3], votes.dtype), votes.shape[1]
    couplings, out = logits + 1 / outputs, squash(votes.sum(2) / outputs + bias[None])
    for _ in range(iterations - 1 if outputs > 1 else 0):
        logits += jnp.einsum("pjid,pjd->pji", votes, out)
        couplings = jax.nn.softmax(logits, axis=1)
        out = squash(jnp.einsum("pji,pjid->pjd", couplings, votes) + bias[None])
    return out, couplings
