"""The mirror view and the spatial transformer, around whole networks."""

import dataclasses

import jax
import numpy as np
import pytest

import capsjax
from capsjax.config.overrides import override
from capsjax.data import PictureFormat, Preprocessing
from capsjax.models.spatial_transformer import resampled
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.record import Record
from tests.tiny import CLASSES, shapes, tiny_config
from tests.training.own_parts import Network

BOTH = {"model.spatial_transformer": True, "model.test_flip": True}
EFFICIENT = {"model.architecture": "efficient_capsnet", "model.primary_dim": None}


@pytest.mark.parametrize(("changes", "own"), [(EFFICIENT, None), ({}, Network)])
def test_scores_are_the_plain_networks_mean_over_both_aligned_views(changes, own):
    plain = Record(tiny_config("", changes), CLASSES, Preprocessing(PictureFormat(12, 12, 3)), "")
    wrapped = dataclasses.replace(plain, config=override(plain.config, BOTH))
    plain, wrapped = (x.blueprint(OwnParts(network=own)) for x in (plain, wrapped))
    added = wrapped.shapes.keys() - plain.shapes.keys()
    assert {name.partition("/")[0] for name in added} == {"spatial_transformer"}

    random = np.random.default_rng(0)
    weights = {
        name: random.normal(0, 0.5, x.shape).astype(x.dtype) for name, x in wrapped.shapes.items()
    }
    variance = 50 if own else 1  # so that the scores do not saturate, and hide a wrong view
    weights |= {
        name: np.full_like(x, variance) for name, x in weights.items() if name.endswith("var")
    }
    weights["spatial_transformer/change/kernel"][:] = 0
    weights["spatial_transformer/change/bias"][:] = (0, 0, 0, 0, 0, 10)  # a shift of 0.4
    images = random.normal(size=(2, 12, 12, 3)).astype("f")

    @jax.jit
    def scores(weights):
        shift = np.tile([[1, 0, 0], [0, 1, 0.4]], (4, 1, 1))
        views = resampled(np.concatenate([images, images[:, :, ::-1]]), shift)
        return wrapped.network(weights)(images).scores, plain.network(weights)(views).scores

    both, each = jax.device_get(scores(weights))
    assert not np.allclose(each[:2], each[2:], atol=1e-4)
    np.testing.assert_allclose(both, (each[:2] + each[2:]) / 2, atol=1e-5)


@pytest.mark.slow
def test_a_wrapped_network_of_ones_own_trains_resumes_and_exports(tmp_path):
    for steps in (1, 2):
        config = tiny_config("", BOTH | {"train.max_steps": steps})
        capsjax.train(config, tmp_path, data=shapes(4), network=Network)
    model, images = capsjax.load(tmp_path, network=Network), shapes(1)[0]
    assert model.weights["spatial_transformer/change/kernel"].any()
    mirrored = model.predict(images[:, :, ::-1]).scores
    np.testing.assert_allclose(model.predict(images).scores, mirrored, atol=1e-5)
    capsjax.export(model, tmp_path / "model.onnx")  # which checks itself
