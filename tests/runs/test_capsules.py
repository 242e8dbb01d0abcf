"""A loaded model's capsules, layer by layer."""

import jax
import numpy as np
import pytest

import capsjax
from capsjax import CapsjaxError
from capsjax.data import PictureFormat, Preprocessing
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Checkpoint
from capsjax.runs.classifier import Classifier
from capsjax.runs.record import Record
from tests.tiny import CLASSES, shapes, tiny_config

IMAGES = shapes(1, side=20)[0]


def untrained(changes, folder):
    preprocessing = Preprocessing(PictureFormat(20, 20, 3))
    record = Record(tiny_config(changes=changes), CLASSES, preprocessing, "")
    weights = {
        name: np.random.default_rng(0).uniform(0.01, 0.3, x.shape).astype(x.dtype)
        for name, x in record.blueprint().shapes.items()
    }
    return Classifier(folder, record, Checkpoint(1, weights, {}, {}), OwnParts())


def test_the_layers_of_files_end_in_what_predict_gives(run, pictures):
    model = capsjax.load(run)
    layers, predictions = model.capsules(pictures / "test"), model.predict(pictures / "test")
    assert list(layers) == ["primary", "class"]
    primary, classes = layers.values()
    np.testing.assert_allclose(classes.activations, predictions.scores, atol=1e-6)
    np.testing.assert_allclose(classes.poses, predictions.poses, atol=1e-6)
    np.testing.assert_allclose(primary.activations, np.linalg.norm(primary.poses, axis=-1), 1e-5)
    assert primary.couplings is None
    assert classes.couplings.shape == (21, primary.activations[0].size, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "hidden"),
    [
        ({"model.depth": 3, "model.routing": "uniform", "train.dtype": "bfloat16"}, 2),
        ({"model.depth": 2, "model.routing": "self"}, 1),
        ({"model.architecture": "matrix_capsules", "model.routing": "em"}, 2),
        ({"model.architecture": "efficient_capsnet", "model.routing": "attention"}, 0),
    ],
)
def test_the_layers_come_in_order_with_the_manuals_axes(changes, hidden, tmp_path):
    layers = untrained(changes, tmp_path).capsules(IMAGES)
    assert list(layers) == ["primary", *["hidden 1", "hidden 2"][:hidden], "class"]
    *maps, classes = layers.values()
    for layer in maps:
        assert layer.poses.shape == (3, *layer.activations.shape[1:3], 2, 4)
    for layer in maps[1:]:
        assert layer.couplings.shape == (*layer.activations.shape[:3], 3 * 3 * 2, 2)
    assert classes.couplings.shape == (3, maps[-1].activations[0].size, 3)
    assert (classes.poses is None) == (changes["model.routing"] == "self")
    assert {x.dtype.name for x in jax.tree.leaves(layers)} == {"float32"}


def test_the_pooling_head_has_none(tmp_path):
    with pytest.raises(CapsjaxError, match="gives no capsule layers"):
        untrained({"model.routing": "pooling"}, tmp_path).capsules(IMAGES)
