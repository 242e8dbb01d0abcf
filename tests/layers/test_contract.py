"""One contract for all routings, and proof that its checks can fail."""

import jax.numpy as jnp
import pytest
from flax import nnx

from capsjax.layers.methods import METHODS
from capsjax.testing import check_routing
from tests.own_routings import FixedRouting

# Each compiles three gradients. In the quick suite, tests/routing covers the others.
QUICK = ("modified", "prototype", "uniform")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in METHODS]
)
def test_built_in_routings_keep_the_contract(name):
    # Attention adds its learned priors after the softmax.
    check_routing(name, couplings_sum_to_one=name != "attention")


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_so_do_their_plain_paths(name):
    check_routing(name, couplings_sum_to_one=name != "attention", path="plain")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dynamic", "modified", "uniform"])
def test_so_do_shared_transforms(name):
    check_routing(name, shared=True)


def test_a_users_routing_keeps_the_contract():
    check_routing(FixedRouting, scale=0.1)


class WrongSoftmaxAxis(FixedRouting):
    def __call__(self, poses, activations=None):
        out = super().__call__(poses)
        return out._replace(couplings=out.couplings / out.couplings.sum(-2, keepdims=True))


def test_the_switch_that_the_message_names_lifts_the_rule():
    check_routing(WrongSoftmaxAxis, couplings_sum_to_one=False)


class MixesTheBatch(FixedRouting):
    def __call__(self, poses, activations=None):
        return super().__call__(poses + poses.mean())


class Remembers(FixedRouting):
    def __call__(self, poses, activations=None):
        self.weights = nnx.Param(self.weights[...] + 1)
        return super().__call__(poses)


class UnsafeNorm(FixedRouting):
    def __call__(self, poses, activations=None):
        return super().__call__(poses * jnp.linalg.norm(poses, axis=-1, keepdims=True))


class Transposed(FixedRouting):
    def __call__(self, poses, activations=None):
        out = super().__call__(poses)
        return out._replace(couplings=out.couplings.mT)


class Unbounded(FixedRouting):
    def __call__(self, poses, activations=None):
        out = super().__call__(poses)
        return out._replace(activations=out.activations * abs(poses).mean((-2, -1))[..., None])


class BareWeights(FixedRouting):
    def __init__(self, *sizes, rngs):
        self.weights = rngs.params.normal(sizes)


class Masks(FixedRouting):
    def __call__(self, poses, activations=None, mask=None):
        if mask is None:
            return super().__call__(poses)
        out = super().__call__(self.clear(poses, mask[..., None]))
        return out._replace(couplings=out.couplings * mask[..., None])

    def clear(self, poses, keep):
        return jnp.where(keep, poses, 0)


class IgnoresTheMask(FixedRouting):
    def __call__(self, poses, activations=None, mask=None):
        return super().__call__(poses)


class MultipliesByTheMask(Masks):
    def clear(self, poses, keep):
        return poses * keep


class CountsMaskedInputs(Masks):
    def __call__(self, poses, activations=None, mask=None):
        return super().__call__(poses / poses.shape[-2], mask=mask)


def test_a_users_routing_with_a_mask_keeps_the_contract():
    check_routing(Masks)


@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (WrongSoftmaxAxis, "sum to 1.*pass couplings_sum_to_one=False"),
        (BareWeights, "nnx.Param"),
        (Unbounded, "between 0 and 1"),
        (MixesTheBatch, "same alone"),
        (Remembers, "change no state"),
        (UnsafeNorm, "Gradients must be finite for zero poses"),
        (Transposed, "couplings must have shape"),
        (IgnoresTheMask, "couplings must be 0"),
        (MultipliesByTheMask, "even NaN"),
        (CountsMaskedInputs, "kept inputs alone"),
    ],
)
def test_the_checks_catch_known_faults(layer, rule):
    with pytest.raises(AssertionError, match=rule):
        check_routing(layer)
