"""A masked input is as good as absent. `check_routing` holds this for the modules too."""

from functools import partial

import jax
import numpy as np
import pytest

from capsjax import routing
from capsjax.errors import CapsjaxError
from capsjax.layers import ClassCapsules, ConvCapsules
from tests.interpreter import interpret
from tests.own_routings import FixedRouting
from tests.routing.cases import INITIALISERS, assert_close, case, function, random_layer

MASK = np.array([[1, 0, 1, 1, 0, 0, 1], [0, 1, 1, 0, 1, 1, 0]], bool)


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("name", INITIALISERS)
def test_each_example_gets_the_outputs_of_its_kept_inputs_alone(name, path):
    u, a, w = case(name)
    u[~MASK], a[~MASK] = np.nan, np.inf
    route = interpret(partial(function(name), path=path))
    out = route(u, w, activations=a, mask=MASK)
    assert not out.couplings[~MASK].any()
    for index, keep in enumerate(MASK):
        fewer = jax.tree.map(lambda x, keep=keep: x[keep] if len(x) == 7 else x, w)
        expected = route(u[index, keep], fewer, activations=a[index, keep])
        found = (out.poses[index], out.activations[index], out.couplings[index, keep])
        assert_close(found, expected, 1e-3)


def test_a_masked_input_is_no_residual():
    u, _, w = case("prototype", (), (3, 5, 3, 5))
    keep = np.array([True, False, True])
    found, bare = (
        interpret(partial(routing.prototype_routing, residual=each))(u, w, mask=keep).poses
        for each in (True, False)
    )
    assert_close(found - bare, u * keep[:, None])


@pytest.mark.parametrize("name", ["modified", "prototype", "heinsen", "vb"])
def test_a_masked_column_of_a_map_is_as_good_as_absent(name):
    """One of the methods that the layer gathers for, and the three that route a map themselves."""
    u, a, _ = case(name, (2, 2, 4), (2, 4, 3, 4))
    mask = np.ones(a.shape, bool)
    mask[:, :, 2:] = False
    layer = random_layer(ConvCapsules, name, 2, 4, 3, 4, window=2, padding=1)
    layer.eval()
    run = interpret(lambda u, a, mask: layer(u, a, mask=mask))

    out = run(np.where(mask[..., None], u, np.nan), np.where(mask, a, np.nan), mask)
    assert_close(out, run(u, a, mask))
    # The first two columns of windows hold padding and kept inputs, the fourth masked ones.
    blank = run(u * mask[..., None], a * mask, None)
    assert_close(*([x[:, :, :2] for x in each] for each in (out, blank)))
    assert not out.couplings[:, 1, 3].any()
    assert out.couplings[:, 1, 2].any(-1).sum() == 2 * 4


def test_the_class_layer_masks_in_the_order_of_its_couplings():
    u, a, _ = case("self", (2, 2, 3), (2, 4, 3, 4))
    mask = a > 0.5
    out = interpret(random_layer(ClassCapsules, "self", (2, 3, 2), 4, 5, 4))(u, a, mask=mask)
    np.testing.assert_allclose(out.couplings.sum(-1), mask.reshape(2, 12), rtol=1e-5)


def test_a_mask_is_never_dropped_for_a_layer_that_takes_none():
    layer = random_layer(ClassCapsules, FixedRouting, (1, 1, 2), 4, 5, 4)
    with pytest.raises(CapsjaxError, match=r"FixedRouting\.__call__ has no keyword `mask`"):
        layer(np.ones((1, 1, 1, 2, 4), np.float32), mask=np.ones((1, 1, 1, 2), bool))


def test_examples_may_share_a_mask():
    u, _, w = case("uniform", (2, 2))
    route = interpret(lambda mask: routing.uniform_routing(u, w, mask=mask))
    assert_close(route(MASK[0]), route(np.broadcast_to(MASK[0], (2, 2, 7))))
    assert_close(route(MASK[:, None]), route(np.stack([MASK, MASK], 1)))


@pytest.mark.parametrize("name", INITIALISERS)
def test_a_mask_that_could_be_misread_is_refused(name):
    u, _, w = case(name, (2, 2))
    for mask, words in [
        (np.zeros((2, 2, 7), np.float32), "must be boolean"),
        (np.arange(7), "must be boolean"),
        (MASK, "must have axes"),  # for which of the two leading axes?
        (np.ones((2, 2, 1), bool), "must have axes"),
        (np.ones((3, 2, 7), bool), "must have axes"),
        (True, "must have axes"),
    ]:
        with pytest.raises(CapsjaxError, match=words):
            function(name)(u, w, mask=mask)
