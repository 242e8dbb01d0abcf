"""Modified routing without votes.

The logits do not depend on i. So U_j = Σ_i W_ij u_i is formed once, and the iterations
v_j = squash(c_j U_j) work on one logit an output.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import summed_votes


def route(
    poses: Array, weights: Array, iterations: int, squash: Squash, read: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The output poses and the couplings."""
    total = summed_votes(poses, weights)
    outputs = total.shape[-2]

    def reassign(unroll: bool, _: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        logits, _couplings, out = state
        logits = logits + read(out)
        couplings = jax.nn.softmax(logits, axis=-1)
        if unroll:  # or XLA's GPU compiler spends minutes on fusing one iteration with the next
            couplings = jax.lax.optimization_barrier(couplings)
        return logits, couplings, squash(couplings[..., None] * total)

    logits = jnp.zeros_like(total[..., 0])
    first = (logits, logits + 1 / outputs, squash(total / outputs))

    def iterate(unroll: bool) -> tuple[Array, ...]:
        return jax.lax.fori_loop(1, iterations, partial(reassign, unroll), first, unroll=unroll)

    # A loop stacks each small array that the gradient needs, and a GPU launches a kernel for each.
    _, couplings, out = by_platform(iterate, cpu=False, default=True)
    return out, jnp.broadcast_to(couplings[..., None, :], (*poses.shape[:-1], outputs))
