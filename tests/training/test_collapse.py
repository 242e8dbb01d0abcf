"""Class capsules that would saturate, and `model.scale_votes`."""

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import capsjax
from capsjax.config.overrides import override
from capsjax.layers import ClassCapsules
from capsjax.runs.metrics import read_metrics


def blotches(count, side):
    """One class is streaked sideways, and a little bluer."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    coarse = [random.normal(120, 40, (6, 6 - 3 * x, 3)) + np.array([0, 0, 30 * x]) for x in labels]
    images = (Image.fromarray(x.clip(0, 255).astype(np.uint8)) for x in coarse)
    return np.stack([image.resize((side, side)) for image in images]), labels


@pytest.mark.parametrize("routing", ["modified", "dynamic", "uniform"])
def test_scaled_votes_start_as_the_others_do(routing):
    poses = np.random.default_rng(0).standard_normal((2, 4, 4, 8, 4), np.float32)
    plain, scaled = (
        ClassCapsules(routing, (4, 4, 8), 4, 2, 4, scale_votes=each, rngs=nnx.Rngs(0))
        for each in (False, True)
    )
    assert scaled.gain == pytest.approx(0.2)
    np.testing.assert_allclose(scaled(poses).poses, plain(poses).poses, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "quickstart"])
def test_two_classes_of_large_images_are_learned(name, tmp_path):
    changes = {"train.epochs": 6, "train.batch_size": 16, "train.min_epoch_steps": None}
    base = capsjax.default_config() if name == "default" else capsjax.load_config(name)
    config = override(base, changes | {"model.width": 8})
    capsjax.train(config, tmp_path, data=blotches(100, 64))
    assert read_metrics(tmp_path)[-1]["accuracy"] > 0.85
