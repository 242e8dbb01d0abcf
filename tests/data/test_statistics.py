"""The default standardisation hides nothing that the targets depend on."""

import json
from dataclasses import asdict, replace

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import capsjax
from capsjax.config.schema import DataConfig
from capsjax.data import Preprocessing
from capsjax.data.segmentation.cases import read_cases
from capsjax.data.segmentation.formats import format_from_json
from capsjax.data.segmentation.scans import gridded, read_scan
from capsjax.data.transforms.statistics import joined_bounds, separability
from tests.data import test_masks
from tests.data.samples import load, refusal
from tests.tiny import tiny_config

CLASSES = np.arange(60) % 2


def fitted(images, labels=CLASSES, **keys):
    return Preprocessing.fit(DataConfig(**keys), load(arrays=(images, labels)))


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def pixels(values):
    return np.clip(values, 0, 255).astype(np.uint8)


def test_separability_runs_from_chance_to_one_whatever_the_classes_sizes():
    classes, cases = np.arange(2000) % 10 == 0, np.arange(2000)
    assert separability(noise(2000, 1) + 20 * classes[:, None], classes, cases) == 1
    assert abs(separability(noise(2000, 1), classes, cases)) < 0.1
    by_case = np.repeat(noise(200, 1), 10, 0), cases // 10 % 2, cases // 10
    assert abs(separability(*by_case)) < 0.2, "a case's own points are no evidence"


@pytest.mark.parametrize("labels", [CLASSES, np.c_[np.arange(60) % 3 == 0, CLASSES]])
def test_classes_that_differ_in_brightness_or_contrast_keep_them(labels):
    grain, second = noise(60, 8, 8), CLASSES[:, None, None]
    for images in (90 + 60 * second + 15 * grain, 120 + (10 + 30 * second) * grain):
        assert fitted(pixels(images), labels).normalize == "per_channel"
        assert fitted(pixels(images), labels, normalize="per_image").normalize == "per_image"
    exposed = 120 + 30 * noise(60, 1, 1) + 15 * grain
    assert fitted(pixels(exposed), labels).normalize == "per_image"


def test_tiles_of_one_class_keep_their_level():
    columns = np.broadcast_to(np.arange(16), (24, 16, 16))

    def mean_for(widths, offsets=0):
        masks = np.uint8(columns < np.resize(widths, 24)[:, None, None])
        images = pixels(60 + offsets + 100 * masks + 5 * noise(24, 16, 16))
        return test_masks.load("", (images, masks)).picture_format.mean

    assert mean_for([0, 16, 8]) == pytest.approx([110], abs=1)
    assert mean_for([4, 8, 12]) == ()
    assert mean_for([0, 16, 8], 80 * noise(24, 1, 1)) == (), "then the level tells nothing"


@pytest.mark.parametrize("marker", [-9999, -999.99, 65535, -3.4e38])
@pytest.mark.parametrize("every", [2, 500])
def test_a_marker_does_not_flatten_its_channel(marker, every):
    signals = np.float32(noise(60, 1, 32, 2))
    signals.reshape(-1, 2)[1::every, 0] = marker
    preprocessing = fitted(signals)
    assert Preprocessing.from_json(json.loads(json.dumps(preprocessing.to_json()))) == preprocessing
    seen = np.asarray(preprocessing.standardize(preprocessing.pixels(signals)))
    is_marker = signals == np.float32(marker)
    assert seen[..., 0][~is_marker[..., 0]].std() > 0.15
    assert seen[is_marker][0] not in seen[~is_marker]
    restored = preprocessing.restored(preprocessing.pixels(signals))
    assert_allclose(restored[~is_marker], signals[~is_marker], atol=1e-4)


def test_peaks_and_two_valued_signals_are_not_clipped():
    peaks = np.float32(noise(60, 32))
    peaks[:, 9] = 5000 + 500 * noise(60)
    assert fitted(peaks).bounds == fitted(np.float32(noise(60, 32) > 2) * 9999).bounds == ()


@pytest.mark.parametrize("levels", [(0, 1, 50), (0, 1000, 1080), (-1, 0, 500)])
def test_a_far_value_that_is_too_small_for_a_marker_is_kept(levels):
    assert fitted(np.float32(np.random.default_rng(0).choice(levels, (60, 32)))).bounds == ()


def test_an_export_reads_a_marker_as_its_run_does(tmp_path, tmp_path_factory):
    signals = np.float32(noise(60, 1, 32, 1))
    signals[::5, 0, 3] = -9999
    capsjax.train(tiny_config("", {"train.max_steps": 2}), tmp_path, data=(signals, CLASSES))
    model = capsjax.load(tmp_path)
    capsjax.export(model, tmp_path / "m.onnx")
    scores = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["scores"], {"images": signals})
    assert_allclose(scores[0], model.predict(signals).scores, atol=1e-4)
    assert_array_equal(model.predict(signals).scores, model.predict(signals.clip(-99)).scores)
    config = tiny_config("", {"train.max_steps": 2, "train.init_from": str(tmp_path)})
    capsjax.train(
        config,
        tuned := tmp_path_factory.mktemp("tuned"),
        data=(signals[:, :, ::-1].clip(-3), CLASSES),
    )
    assert capsjax.load(tuned).preprocessing.bounds == model.preprocessing.bounds != ()


def test_a_patient_s_own_brightness_is_no_evidence():
    patients = np.arange(360) // 12
    images = pixels(120 + 40 * noise(30)[patients, None, None] + noise(360, 8, 8))
    dataset = load(arrays=(images, patients % 2))
    grouped = replace(dataset, train=replace(dataset.train, groups=patients))
    assert Preprocessing.fit(DataConfig(), grouped).normalize == "per_image"


def test_a_few_labelled_points_are_enough_to_load():
    masks = np.full((2, 512, 512), 255, np.uint8)
    masks[:, 5, 5:7] = 0, 1
    data = pixels(120 + 9 * noise(2, 512, 512)), masks
    assert test_masks.load("", data, ignore_label="255").picture_format.mean == ()


def tiles(background, foreground, grain, widths=(0, 0, 16, 16, 8)):
    columns = np.broadcast_to(np.arange(16), (40, 16, 16))
    masks = np.uint8(columns < np.resize(widths, 40)[:, None, None])
    return np.where(masks, foreground, background) + grain * noise(40, 16, 16), masks


def seen(image, to):
    scan = gridded(read_scan(image, 2), to)
    return (scan.values - scan.mean) / scan.deviation


def test_a_run_of_shared_levels_reads_float_copies_of_its_noisy_tiles():
    images, masks = tiles(90, 140, 20)
    to = test_masks.load("", (images := pixels(images), masks)).picture_format
    copy = images[4] / 255
    copy[0, :2] = -0.01, 1.01  # as after resizing
    assert to.mean
    assert_allclose(seen(copy, to)[1:], seen(images[4], to)[1:], atol=1e-5)
    assert "negative values" in refusal(seen, 2 * copy - 1.2, to)


def test_dark_fields_are_on_their_own_run_s_scale_and_an_8_bit_copy_is_not():
    images, masks = tiles(30, 30_000, 3)
    to = test_masks.load("", (images := np.uint16(images), masks)).picture_format
    assert seen(images[0], to).max() < 0 < seen(images[2], to).min()
    assert "another scale" in refusal(seen, images[2] / 65535, to)
    assert refusal(seen, np.uint8(images[4] / 128), to)


@pytest.mark.parametrize(("marker", "kind"), [(-9999, "f4"), (-32768, "i2"), (-3.4e38, "f4")])
def test_an_undeclared_no_data_value_of_a_tile_counts_as_nan(marker, kind):
    heights = (500 + 50 * noise(8, 8)).astype(kind)
    marked, gaps = heights.copy(), np.float32(heights)
    marked[0], gaps[0] = marker, np.nan
    assert_array_equal(
        read_scan(marked, 2).values, read_scan(gaps, 2).values.astype(kind), strict=True
    )
    marked[1] = 0.9 * marker  # a deep sea
    assert_array_equal(read_scan(marked, 2).values[..., 0], marked)


def test_a_copy_in_0_to_1_of_bright_float_tiles_is_refused():
    images, masks = tiles(120, 190, 8)
    to = test_masks.load("", (np.float32(images), masks)).picture_format
    assert "another scale" in refusal(seen, images[4] / 255, to)


@pytest.mark.parametrize("gap", [np.nan, -9999])
def test_a_tile_without_data_is_shown_as_the_mean(gap):
    images, masks = tiles(290, 296, 0.5)
    to = test_masks.load("", (np.float32(images), masks)).picture_format
    assert_array_equal(seen(np.full((16, 16), gap, "f"), to), 0)


def test_markers_in_every_training_tile_leave_clean_tiles_readable():
    images, masks = tiles(500, 700, 8)
    marked = np.int16(images)
    marked[:, 0, 0] = -32768
    to = test_masks.load("", (marked, masks)).picture_format
    assert_allclose(seen(np.int16(images[4]), to)[1:], seen(marked[4], to)[1:])


def test_a_run_that_learned_on_markers_keeps_seeing_them():
    images, masks = tiles(500, 700, 8)
    images[:, 0, 0] = -32768
    data, config = (np.int16(images), masks), DataConfig(normalize="per_image")
    to = read_cases(config, data, None).picture_format
    old = format_from_json({key: x for key, x in asdict(to).items() if key != "fills_markers"})
    new_hashes, old_hashes = (read_cases(config, data, x).splits["train"].hashes for x in (to, old))
    assert (new_hashes != old_hashes).all()
    assert read_scan(data[0][0], 2, old.fills_markers).values.min() == -32768


def test_fine_tuning_keeps_the_bounds_of_both_runs_markers():
    signals = np.float32(noise(3, 60, 1, 32, 2))
    signals[:2, 0, 0, 0, 0] = signals[1:, 0, 0, 0, 1] = -9999
    first, both, second = (fitted(x).bounds for x in signals)
    assert joined_bounds(first, second)[0] == (first[0][0], second[0][1])
    assert joined_bounds(both, second) == joined_bounds((), both) == both
