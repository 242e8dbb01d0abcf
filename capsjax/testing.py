"""Checks that a routing layer keeps the contract. The built-in layers pass them; so should yours.

from capsjax.testing import check_routing

def test_my_routing():
    check_routing(MyRouting, iterations=2)
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from capsjax.layers.capsules import takes_mask
from capsjax.layers.description import Sizes, bare_weights_fault, build_layer
from capsjax.layers.methods import find_method
from capsjax.routing import RoutingOutput

__all__ = ["check_routing"]


_BATCH = (2, 3)
_KEPT = 3  # the inputs that the mask test keeps, out of 7


def check_routing(
    routing: str | type, *, couplings_sum_to_one: bool = True, **options: Any
) -> None:
    """Raises an `AssertionError` that names the first rule that the layer breaks.

    The layer gets random weights, and axes that all differ in size. The rules:

    - Its weights are not all bare arrays, which training would leave as they are.
    - It returns a `RoutingOutput` of the right shapes, for any leading axes or none.
    - Each input's couplings sum to 1 over the outputs, unless `couplings_sum_to_one` is off.
    - As a class layer, its activations lie between 0 and 1, however long the poses are.
    - In evaluation mode, an example scores the same alone and in a batch, a call changes no
      state, and `jit`, `vmap` and eager calls agree.
    - Values and gradients are finite for zero poses, identical votes, one active input and no
      active input, in float32 and in bfloat16.
    - If it takes `mask`, its outputs are those of the kept inputs alone, whatever the others hold,
      and their couplings are 0. Values and gradients stay finite, even if no input is kept.

    Args:
        routing: A layer class, `module:Class`, or the name of a built-in method.
        couplings_sum_to_one: Turn it off for a method that does not promise this.
        **options: For the layer's constructor.
    """
    method = find_method(routing)
    sizes = Sizes(7, 4, 5, 4 if method.matrix_poses else 6)
    random = np.random.default_rng(0)
    poses = random.standard_normal((*_BATCH, sizes.inputs, sizes.in_dim), np.float32)
    activations = random.random(poses.shape[:-1], np.float32)

    def build(sizes: Sizes, fixed: Mapping[str, Any] | None = None) -> Any:
        return build_layer(method, sizes, options, fixed=fixed, rngs=nnx.Rngs(0))

    layer = nnx.jit(lambda: build(sizes))()
    _require(not (fault := bare_weights_fault(layer)), fault)
    # Weights that start at zero would hide faults.
    _map_parameters(layer, lambda x: x + 0.2 * random.standard_normal(x.shape, np.float32))
    layer.eval()
    out = _check_calls(layer, sizes, poses, activations)
    last = nnx.jit(lambda: build(sizes, method.class_fixed))() if method.class_fixed else layer
    scores = _differentiate(last, 100 * poses, activations)[1].activations
    _require(not (abs(scores - 0.5) > 0.501).any(), "Class scores must lie between 0 and 1.")
    if couplings_sum_to_one:
        sums = np.sum(out.couplings, axis=-1)
        _require(
            np.allclose(sums, 1, atol=1e-4),
            "Couplings must sum to 1 over the outputs. If your method does not promise that, pass "
            "couplings_sum_to_one=False to check_routing.",
        )
    if takes_mask(layer.__call__):
        _check_mask(layer, poses, activations, out)
        smaller = nnx.eval_shape(lambda: build(sizes._replace(inputs=_KEPT)))
        _check_kept_alone(layer, smaller, poses, activations)
    layer.train()
    for dtype in (jnp.float32, jnp.bfloat16):
        _check_finite(layer, sizes, poses.astype(dtype), activations)


def _check_calls(layer: Any, sizes: Sizes, poses: Any, activations: Any) -> RoutingOutput:
    poses, activations = jnp.asarray(poses), jnp.asarray(activations)
    before = _snapshot(layer)
    out = layer(poses, activations)
    _require(isinstance(out, RoutingOutput), "A call must return a RoutingOutput.")
    expected = ((sizes.outputs, sizes.out_dim), (sizes.outputs,), (sizes.inputs, sizes.outputs))
    for name, array, trailing in zip(out._fields, out, expected, strict=True):
        shape, found = (*_BATCH, *trailing), getattr(array, "shape", None)
        _require(found == shape, f"The {name} must have shape {shape}, not {found}.")
    _require(_close(_snapshot(layer), before), "A call in evaluation mode must change no state.")

    @nnx.jit
    def together_and_alone(layer: Any, poses: Any, activations: Any) -> Any:
        alone = jax.vmap(jax.vmap(lambda *example: nnx.clone(layer)(*example)))
        return layer(poses, activations), alone(poses, activations)

    together, alone = together_and_alone(layer, poses, activations)
    _require(_close(together, out), "A call must give the same result with and without jit.")
    _require(_close(alone, out), "An example must score the same alone (by vmap) and in a batch.")
    return out


def _check_finite(layer: Any, sizes: Sizes, poses: Any, activations: Any) -> None:
    tied = nnx.clone(layer)
    _map_parameters(tied, lambda x: x[[0] * len(x)] if x.shape[:1] == (sizes.inputs,) else x)
    first_only = activations * (np.arange(sizes.inputs) == 0)
    cases = {
        "random inputs": (layer, poses, activations),
        "zero poses": (layer, np.zeros_like(poses), activations),
        "identical votes": (tied, poses[..., [0] * sizes.inputs, :], activations),
        "one active input": (layer, poses, first_only),
        "no active input": (layer, poses, 0 * activations),
    }
    for case, arguments in cases.items():
        gradients, out = _differentiate(*arguments)
        for name, tree in (("Values", out), ("Gradients", gradients)):
            _require(_is_finite(tree), f"{name} must be finite for {case} in {poses.dtype}.")


def _check_mask(layer: Any, poses: Any, activations: Any, unmasked: RoutingOutput) -> None:
    mask = np.random.default_rng(1).random(activations.shape) < 0.6
    mask[0, 0], mask[0, 1] = True, False
    _, out = _differentiate(layer, poses, activations, mask=mask)
    first, expected = jax.tree.map(lambda x: np.asarray(x)[0, 0], (out, unmasked))
    _require(_close(first, expected), "A mask that keeps every input must change nothing.")
    _require(not np.asarray(out.couplings)[~mask].any(), "Masked inputs' couplings must be 0.")
    spoilt = np.where(mask[..., None], poses, np.nan), np.where(mask, activations, np.nan)
    gradients, again = _differentiate(layer, *spoilt, mask=mask)
    _require(_close(again, out), "What a masked input holds, even NaN, must not matter.")
    _require(_is_finite((gradients, again)), "Values and gradients must be finite under a mask.")


def _check_kept_alone(layer: Any, smaller: Any, poses: Any, activations: Any) -> None:
    """Compares a masked call with `smaller`, if its weights can be sliced from `layer`'s."""
    inputs, states = poses.shape[-2], (nnx.state(layer), nnx.state(smaller))
    if jax.tree.structure(states[0]) != jax.tree.structure(states[1]):
        return
    for whole, part in zip(*map(jax.tree.leaves, states), strict=True):
        if part.shape != tuple(_KEPT if size == inputs else size for size in whole.shape):
            return
    nnx.update(smaller, jax.tree.map(lambda x, part: x[tuple(map(slice, part.shape))], *states))
    smaller.eval()
    alone = nnx.jit(lambda layer, *inputs: layer(*inputs))(
        smaller, poses[..., :_KEPT, :], activations[..., :_KEPT]
    )
    mask = np.broadcast_to(np.arange(inputs) < _KEPT, activations.shape)
    _, out = _differentiate(layer, poses, activations, mask=mask)
    out = out._replace(couplings=np.asarray(out.couplings)[..., :_KEPT, :])
    _require(
        _close(out, alone), "Under a mask, the outputs must be those of the kept inputs alone."
    )


@nnx.jit
def _differentiate(layer: Any, poses: Any, activations: Any, **mask: Any) -> Any:
    def total(layer: Any, poses: Any, activations: Any) -> tuple[Any, Any]:
        out = layer(poses, activations, **mask)
        return sum(jnp.sum(jnp.sin(x)) for x in out), out

    return nnx.grad(total, argnums=(0, 1, 2), has_aux=True)(layer, poses, activations)


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(tree))


def _map_parameters(layer: Any, change: Any) -> None:
    changed = jax.tree.map(
        lambda x: jnp.asarray(change(np.asarray(x))), nnx.state(layer, nnx.Param)
    )
    nnx.update(layer, changed)


def _snapshot(layer: Any) -> list[np.ndarray]:
    leaves = jax.tree.leaves(nnx.state(layer))
    return [np.array(x) for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def _close(left: Any, right: Any) -> bool:
    left, right = jax.tree.leaves(left), jax.tree.leaves(right)
    return len(left) == len(right) and all(
        x.shape == y.shape and np.allclose(x, y, rtol=1e-3, atol=1e-4, equal_nan=True)
        for x, y in zip(left, right, strict=True)
    )


def _require(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
