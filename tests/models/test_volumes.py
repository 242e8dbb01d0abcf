"""Classifying volumes."""

import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError
from capsjax.data import PictureFormat, Preprocessing, as_pictures, load_dataset
from capsjax.models.backbones import BACKBONES
from capsjax.models.backbones.base import LayerFactory
from tests.tiny import tiny_config

VOLUMES = {"model.backbone": "convnet3d", "data.axes": "depth,height,width"}


def test_moving_an_object_in_depth_moves_its_features():
    backbone = BACKBONES["convnet3d"]((9, 16, 61), 2, LayerFactory("float32", "lax", nnx.Rngs(0)))
    backbone.eval()
    volume = np.zeros((1, 9, 16, 61), np.float32)
    volume[..., 20:26] = np.random.default_rng(0).normal(size=(9, 16, 6))
    features = nnx.jit(lambda module, x: module(x))(
        backbone, np.concatenate([volume, np.roll(volume, backbone.stride, axis=3)])
    )
    assert features.shape == (2, 2, 2, backbone.out_channels)
    before, after = np.reshape(features, (2, 2, 2, 8, -1))
    assert before.any()
    np.testing.assert_allclose(after, np.roll(before, 1, axis=2), atol=1e-5)


@pytest.mark.parametrize("axes", ["", "length,channels", "depth,height,width,channels"])
def test_other_inputs_are_refused(axes, tmp_path):
    with pytest.raises(CapsjaxError, match="volumes that have no channel axis"):
        capsjax.train(tiny_config("./nowhere", VOLUMES | {"data.axes": axes}), tmp_path)


def test_slices_share_one_scale():
    volumes = np.zeros((20, 5, 6, 7), np.float32)
    volumes[:, 2] = np.random.default_rng(0).uniform(0, 500, (20, 6, 7))
    config = tiny_config("", VOLUMES | {"data.validation_fraction": 0.0})
    dataset = load_dataset(config.data, (volumes, np.arange(20) % 2))
    preprocessing = Preprocessing.fit(config.data, dataset)
    moved = np.roll(volumes, 2, axis=1)  # into a slice that was always empty
    stored = as_pictures(moved, dataset.picture_format)
    preprocessing.check_scale(stored)
    expected = np.moveaxis(moved - volumes.mean(), 1, 3) / volumes.std()
    inputs = preprocessing.standardize(preprocessing.pixels(stored))
    np.testing.assert_allclose(inputs, expected, atol=1e-4)
    np.testing.assert_array_equal(as_pictures(stored, dataset.picture_format), stored)
    with pytest.raises(CapsjaxError, match="4 slices, where 5 are expected"):
        as_pictures(volumes[:, :4], dataset.picture_format)


@pytest.mark.slow
def test_rods_along_the_depth_are_told_from_rods_across_it(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    volumes = random.normal(0, 0.02, (200, 12, 8, 8))
    for volume, label in zip(volumes, labels, strict=True):
        corner, sides = random.integers(0, [8, 4, 4]), [(5, 1, 1), (1, 5, 1)][label]
        volume[tuple(map(slice, corner, corner + sides))] += 1
    data = {"train": (volumes[:160], labels[:160]), "test": (volumes[160:], labels[160:])}
    config = tiny_config("", VOLUMES | {"train.epochs": 12, "model.width": 4})
    summary = capsjax.train(config, tmp_path, data=data)
    assert summary["test_accuracy"] > 0.9
    scores = capsjax.load(tmp_path).predict(volumes[160:]).scores
    assert np.mean(scores.argmax(-1) == labels[160:]) == summary["test_accuracy"]


def test_three_slices_of_bytes_are_not_a_colour_image():
    volumes = np.random.default_rng(0).integers(0, 256, (20, 3, 6, 7), np.uint8)
    dataset = load_dataset(tiny_config("", VOLUMES).data, (volumes, np.arange(20) % 2))
    assert dataset.picture_format.is_raw


@pytest.mark.parametrize("axes", ["depth,height,width", "channels,height,width"])
def test_a_volume_as_wide_as_the_run_is_deep_keeps_its_axes(axes):
    to = PictureFormat(8, 8, 8, values="raw", axes=axes)
    with pytest.raises(CapsjaxError, match=r"It has 7 \w+, where 8"):
        as_pictures(np.ones((2, 7, 8, 8)), to)


@pytest.mark.parametrize("axes", ["depth,height,width", "channels,height,width"])
def test_stored_cubes_are_not_reordered_again(axes, tmp_path):
    cubes, labels = np.random.default_rng(0).normal(size=(30, 8, 8, 8)), np.arange(30) % 2
    data = {"train": (cubes[:20], labels[:20]), "test": (cubes[20:], labels[20:])}
    capsjax.train(tiny_config("", {"data.axes": axes, "train.max_steps": 1}), tmp_path, data=data)
    model = capsjax.load(tmp_path)
    split, expected = model.split("test", source=data), model.predict(cubes[20:]).scores
    np.testing.assert_array_equal(model.predict(split).scores, expected)
    stored = split.images[:]
    mixed, held_out = (
        np.concatenate([cubes[:1] + 0.1, stored]),
        model.split("validation", source=data),
    )
    for images in stored, stored[0], [*stored], mixed, held_out.images:
        with pytest.raises(CapsjaxError, match="Pass the Split itself"):
            model.predict(images)
    turned = model.predict(np.moveaxis(cubes[20:], 1, 2)).scores
    assert not np.allclose(turned, expected)
