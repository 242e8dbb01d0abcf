"""`model.spatial_transformer`, from its sampling to its export."""

import types

import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import ndimage

import capsjax
from capsjax.analysis import Study, figures
from capsjax.analysis.maps import over_pixels
from capsjax.config.overrides import override
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.spatial_transformer import SpatialTransformer, resampled
from capsjax.training.flops import multiply_adds
from tests.analysis.fakes import changed_record, study_of
from tests.tiny import shapes, tiny_config

ON = {"model.spatial_transformer": True}
IMAGES = shapes(2, seed=5)[0]
IDENTITY = np.eye(2, 3, dtype="f")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("transformer") / "run"
    capsjax.train(tiny_config(pictures, ON), folder)
    return capsjax.load(folder)


def test_samples_are_scipys():
    random = np.random.default_rng(0)
    images = random.normal(size=(3, 7, 10, 2)).astype("f")
    transforms = IDENTITY + random.normal(0, 0.3, (3, 2, 3)).astype("f")
    grid = np.stack([*np.mgrid[-1:1:7j, -1:1:10j], np.ones((7, 10))])
    results = jax.jit(resampled)(images, transforms)
    for image, transform, result in zip(images, transforms, results, strict=True):
        places = (np.tensordot(transform, grid, 1) + 1) * np.reshape([3, 4.5], (2, 1, 1))
        expected = ndimage.map_coordinates(image[..., 1], places, order=1, mode="nearest")
        assert_allclose(result[..., 1], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 9, 3), (1, 40, 2), (224, 224, 1)])
def test_it_starts_small_and_changes_nothing(shape):
    factory = LayerFactory("float32", "lax", nnx.Rngs(0), is_signal=shape[0] == 1)
    transformer = SpatialTransformer(shape, factory)
    images = np.random.default_rng(0).random((2, *shape), "f")
    assert_allclose(nnx.jit(SpatialTransformer.__call__)(transformer, images), images, atol=1e-4)
    assert transformer.change.in_features <= 512


@pytest.mark.slow
def test_training_gives_each_image_its_own_transform(trained):
    study = Study(trained)
    assert study.maps.transforms.shape == (len(study.shown), 2, 3)
    assert np.ptp(study.maps.transforms, axis=0).min() > 1e-4
    assert len(figures.evidence(study).axes) == 2 * len(study.shown) + 1


def test_stored_weights_keep_their_names_and_meaning(run):
    def edit(weights):
        weights["spatial_transformer/change/kernel"][:] = 0
        weights["spatial_transformer/change/bias"][:] = range(6)
        assert weights["spatial_transformer/layers/2/conv/kernel"].shape == (3, 3, 32, 32)

    transforms = study_of(run, ON, edit).maps.transforms
    assert_allclose(transforms[0], [[1, 0.04, 0.08], [0.12, 1.16, 0.2]], atol=1e-6)


def test_in_bfloat16_the_samples_are_placed_in_float32():
    transformer = SpatialTransformer((8, 8, 1), LayerFactory("bfloat16", "lax", nnx.Rngs(0)))
    transformer.eval()
    assert jax.eval_shape(transformer.transforms, np.ones((2, 8, 8, 1), "f")).dtype == "float32"


@pytest.mark.slow
def test_fine_tuning_without_it_is_warned_of(trained, pictures, tmp_path, caplog):
    changes = {"train.init_from": str(trained.folder), "train.max_steps": 1}
    capsjax.train(tiny_config(pictures, changes), tmp_path / "run")
    assert "model.spatial_transformer=true" in caplog.text


@pytest.mark.slow
@pytest.mark.oldest
def test_an_export_has_it(trained, tmp_path):
    capsjax.export(trained, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for images in IMAGES, IMAGES[:1]:
        (scores,) = session.run(["scores"], {"images": images})
        assert_allclose(scores, trained.predict(images).scores, atol=1e-4)
    capsjax.export(trained, tmp_path / "model.jaxexport")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jaxexport").read_bytes()))
    assert_allclose(exported.call(IMAGES), trained.predict(IMAGES).scores, atol=1e-5)


def test_a_map_is_drawn_where_the_transformer_looked(run):
    classifier, cells = study_of(run, ON).classifier, np.array([[[0.0, 1.0], [0.0, 0.0]]])
    transform = np.array([[[0, 0.5, 0.25], [-1, 0, -4 / 11]]])
    drawn = over_pixels(classifier, cells, transform)[0]
    row, column = np.unravel_index(drawn.argmax(), drawn.shape)
    marked = np.zeros((1, 12, 12, 1), "f")
    marked[0, row, column] = 1
    seen = resampled(marked, transform)[0, ..., 0]
    assert np.unravel_index(seen.argmax(), seen.shape) == (0, 8)  # the centre of that cell
    everywhere = over_pixels(classifier, np.ones_like(cells), transform)[0]
    assert everywhere[4:9, :9].all()
    assert not everywhere[:3].any()  # the window spans rows 4 to 10


def test_a_signals_map_moves_along_its_length_alone(run):
    classifier = study_of(run, ON).classifier
    classifier.preprocessing = types.SimpleNamespace(network_shape=(1, 33, 3))
    transform = np.array([[[0.7, 0.2, 0.3], [0.25, 0.5, 0.5]]])
    drawn = over_pixels(classifier, np.array([[[0.0, 1.0, 0.0, 0.0, 0.0]]]), transform)
    seen = resampled(drawn[..., None].astype("f"), transform)
    assert (drawn.argmax(), seen.argmax()) == (16, 8)


def test_its_products_are_counted(run):
    plain, larger = (multiply_adds(changed_record(run, changes)) for changes in ({}, ON))
    convolutions = 9 * (36 * 3 * 16 + 9 * 16 * 32 + 4 * 32 * 32)
    assert larger - plain == convolutions + 4 * 32 * 6


def test_features_cannot_be_cached_behind_it(pictures, tmp_path):
    changes = {"model.freeze_backbone": True, "train.views": 1}
    with pytest.raises(capsjax.CapsjaxError, match=r"spatial_transformer.*set train.views=None"):
        capsjax.train(override(tiny_config(pictures, ON), changes), tmp_path / "run")
