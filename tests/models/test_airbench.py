import itertools

import jax
import numpy as np
import pytest
import scipy.fft
from flax import nnx

from capsjax.models.backbones.airbench import Airbench, Stage, Whitening
from capsjax.models.backbones.base import LayerFactory
from tests.interpreter import interpret


def factory(is_signal=False):
    return LayerFactory("float32", "lax", nnx.Rngs(0), is_signal)


def test_whitening_is_each_patchs_cosine_transform_standardised():
    images = np.random.default_rng(0).normal(size=(4, 5, 6, 3)).astype("f")
    padded = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)], "edge")
    expected = np.zeros((4, 5, 6, 12))
    for y, x in itertools.product(range(5), range(6)):
        patch = padded[:, y : y + 2, x : x + 2]
        expected[:, y, x] = scipy.fft.dctn(patch, axes=(1, 2, 3), norm="ortho").reshape(4, 12)
    expected = (expected - expected.mean((0, 1, 2))) / np.sqrt(expected.var((0, 1, 2)) + 5e-4)
    np.testing.assert_allclose(
        jax.jit(lambda x: Whitening(3, factory())(x))(images), expected, atol=1e-5
    )


def test_a_stage_with_more_inputs_than_outputs_starts_with_a_weight_for_each():
    assert np.abs(Stage(8, 2, factory()).conv.kernel[...]).sum((0, 1, 3)).all()


@pytest.mark.parametrize("sides", [(4, 6), (5, 7), (1, 9)])
def test_a_new_stage_passes_on_the_maxima_of_its_inputs(sides):
    features = np.random.default_rng(0).uniform(size=(2, *sides, 3)).astype("f")
    stage = Stage(3, 5, factory(is_signal=sides[0] == 1))
    stage.eval()
    maxima = nnx.max_pool(features, (2, 2), (2, 2), "SAME")
    np.testing.assert_allclose(interpret(stage)(features)[..., :3], maxima, rtol=1e-4)


def test_a_position_of_the_map_is_centred_on_the_pixels_that_it_sees():
    backbone = Airbench((1, 400, 1), 2, factory(is_signal=True))
    backbone.eval()
    nnx.update(backbone, jax.tree.map(np.ones_like, nnx.state(backbone, nnx.Param)))
    pulses = np.eye(400, dtype="f")[:, None, :, None]
    response, rest = (interpret(backbone)(size * pulses)[:, 0, 25, 0] for size in (1e6, 0))
    seen = np.flatnonzero(response != rest)
    first, step = backbone.centres((1, 400))
    assert seen.mean() == first + 25 * step
