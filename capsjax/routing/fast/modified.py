"""Modified routing without votes.

The logits do not depend on i. So U_j = Σ_i W_ij u_i is formed once, and the iterations
v_j = squash(c_j U_j) work on one logit an output.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing import squashing
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import length
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import summed_votes


def route(
    poses: Array, weights: Array, iterations: int, squash: Squash, read: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The output poses and the couplings."""
    out, couplings = from_sums(summed_votes(poses, weights), iterations, squash, read)
    return out, jnp.broadcast_to(couplings[..., None, :], (*poses.shape[:-1], out.shape[-2]))


def from_sums(
    total: Float[Array, "*batch outputs out_dim"],
    iterations: int,
    squash: Squash,
    read: Callable[[Array], Array],
) -> tuple[Float[Array, "*batch outputs out_dim"], Float[Array, "*batch outputs"]]:
    """The output poses, and the couplings that all inputs share."""
    # Our squashes change only a vector's length, so the length alone can stand for it meanwhile.
    is_radial = read is length and squash in (squashing.squash, squashing.exp_squash)
    stand_in = length(total)[..., None] if is_radial else total

    def reassign(unroll: bool, _: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, couplings = state
        logits = logits + read(squash(couplings[..., None] * stand_in))
        couplings = jax.nn.softmax(logits, axis=-1)
        if unroll:  # or XLA's GPU compiler spends minutes on fusing one iteration with the next
            couplings = jax.lax.optimization_barrier(couplings)
        return logits, couplings

    def iterate(unroll: bool) -> tuple[Array, Array]:
        logits = jnp.zeros_like(total[..., 0])
        first = (logits, logits + 1 / total.shape[-2])
        return jax.lax.fori_loop(1, iterations, partial(reassign, unroll), first, unroll=unroll)

    # A loop stacks each small array that the gradient needs, and a GPU launches a kernel for each.
    _, couplings = by_platform(iterate, cpu=False, default=True)
    return squash(couplings[..., None] * total), couplings
