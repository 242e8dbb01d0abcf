"""Cropping, standardising and augmenting."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

from capsjax.config.schema import AugmentConfig, DataConfig
from capsjax.data import PictureFormat, Preprocessing
from tests.data.samples import load, noise, refusal
from tests.interpreter import interpret

IMAGES = noise(6, 8, 12, 3)
FORMAT = PictureFormat(8, 12, 3)
EVERYTHING = AugmentConfig(0.7, 2, True, 20, 0.2, 0.1, 0.2, 0.3, 0.3, 0.3, 0.3, 0.3)


def augmented(image, count=200, crop_size=None, **changes):
    """Many draws for one image, on the scale of 0 to 255."""
    augment = Preprocessing(PictureFormat(*image.shape), crop_size).augment
    images = np.broadcast_to(image, (count, *image.shape))
    draw = jax.jit(lambda keys, x: augment(keys, x, AugmentConfig(**changes)))
    return np.asarray(draw(jax.random.split(jax.random.key(0), count), images)) * 255


def maps(**changes):
    """The affine maps from an output pixel to its source, read off an image of coordinates."""
    rows, columns = np.mgrid[:21, :31]
    result = augmented(np.stack([8 * rows, 8 * columns, 0 * rows], -1).astype(np.uint8), **changes)
    centre = result[:, 10, 15, :2] / 8
    down, right = result[:, 11, 15, :2] / 8 - centre, result[:, 10, 16, :2] / 8 - centre
    return np.stack([down, right], axis=-1), centre - [10, 15]


def assert_spans(values, low, high):
    slack = (high - low) / 10
    assert low - 1e-3 <= values.min() < low + slack
    assert high - slack < values.max() <= high + 1e-3


def test_pixels_are_the_central_crop():
    preprocessing = Preprocessing(FORMAT, crop_size=4)
    assert preprocessing.network_shape == (4, 4, 3)
    assert_allclose(jax.jit(preprocessing.pixels)(IMAGES), IMAGES[:, 2:6, 4:8] / 255, rtol=1e-6)
    assert "uint8" in refusal(preprocessing.pixels, IMAGES / 255)
    assert "images are 8x12" in refusal(Preprocessing, FORMAT, crop_size=9)


@pytest.mark.parametrize(
    ("normalize", "axes"), [("unit", None), ("per_image", (1, 2, 3)), ("per_channel", (0, 1, 2))]
)
def test_standardising_survives_json_and_export(normalize, axes):
    dataset = load(arrays={"train": (IMAGES, [0, 1] * 3), "test": (IMAGES // 9, [0, 1] * 3)})
    fitted = Preprocessing.fit(DataConfig(normalize=normalize), dataset)
    saved = Preprocessing.from_json(json.loads(json.dumps(fitted.to_json())))
    assert {saved} == {fitted}
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 12, 3"), np.uint8)
    exported = jax.export.export(jax.jit(lambda x: saved.standardize(saved.pixels(x))))(shape)
    expected = IMAGES / 255
    if axes:
        expected -= expected.mean(axes, keepdims=True)
        expected /= expected.std(axes, keepdims=True)
    assert_allclose(exported.call(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize("normalize", ["per_image", "per_channel", "local", "local_log"])
def test_a_blank_image_has_finite_values_and_gradients(normalize):
    blank = np.zeros_like(IMAGES)
    fitted = Preprocessing.fit(DataConfig(normalize=normalize), load(arrays=(blank, [0, 1] * 3)))
    total = jax.jit(jax.value_and_grad(lambda x: fitted.standardize(x).sum()))
    value, gradient = total(blank.astype(np.float32))
    assert value == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("normalize", "values"), [("local", IMAGES / 255), ("local_log", np.log(IMAGES / 255 + 0.01))]
)
def test_local_standardising_is_by_a_gaussian_window_and_exports(normalize, values):
    def mean(x):
        blur = partial(gaussian_filter, sigma=(0, 0.8, 1.2, 0), mode="constant", truncate=20)
        return (blur(x) / blur(np.ones_like(x))).mean(-1, keepdims=True)

    centred = values - mean(values)
    local = Preprocessing(FORMAT, normalize=normalize)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 12, 3"), np.uint8)
    exported = jax.export.export(jax.jit(lambda x: local.standardize(local.pixels(x))))(shape)
    assert_allclose(exported.call(IMAGES), centred / np.sqrt(mean(centred**2)), atol=1e-5)


def test_logarithms_keep_more_of_a_dark_pattern_beside_the_sky():
    image = np.ones((1, 32, 32, 1), np.float32)
    image[:, :, 16:] = np.array([0.03, 0.09] * 16)[:, None, None]

    def contrast(normalize):
        values = interpret(Preprocessing(FORMAT, normalize=normalize).standardize)(image)
        return values[0, 17, 19, 0] - values[0, 16, 19, 0]

    assert contrast("local_log") > 3 * contrast("local") > 0


def test_logarithms_read_values_below_0_as_black():
    standardize = jax.jit(Preprocessing(FORMAT, normalize="local_log").standardize)
    noisy = IMAGES / 255 - 0.2
    assert_allclose(standardize(noisy), standardize(noisy.clip(0)), equal_nan=False)


def test_the_defaults_change_nothing_and_draw_nothing():
    keys = jax.random.split(jax.random.key(0), 6)
    augment = jax.jit(lambda k, x: Preprocessing(FORMAT).augment(k, x, AugmentConfig()))
    assert_allclose(augment(keys, IMAGES), IMAGES / 255, rtol=1e-6)
    assert "xor" not in augment.lower(keys, IMAGES).compile().as_text()
    flip = jax.jit(lambda k, x: Preprocessing(FORMAT).augment(k, x, AugmentConfig(flip=True)))
    assert "xor" in flip.lower(keys, IMAGES).compile().as_text()  # which random draws need


def test_an_example_is_changed_alike_in_any_batch():
    keys = jax.random.split(jax.random.key(0), 6)
    augment = jax.jit(lambda k, x: Preprocessing(FORMAT, 6).augment(k, x, EVERYTHING))
    whole = np.asarray(augment(keys, IMAGES))
    assert_allclose(augment(keys[4:], IMAGES[4:]), whole[4:], atol=1e-5)
    assert (whole.shape, whole.dtype) == ((6, 6, 6, 3), np.float32)
    assert 0 <= whole.min() < whole.max() <= 1


# A zoom too small to see sends the same crops through the resampling paths.
@pytest.mark.parametrize("changes", [{}, {"zoom": 1e-9}, {"rotation": 1e-9}])
def test_pad_crop_and_flip_give_exactly_the_possible_windows(changes):
    image = noise(4, 5, 1)
    results = augmented(image, 500, crop_size=4, pad=1, flip=True, **changes)
    assert_allclose(results, np.round(results), atol=1e-2)
    windows = {
        np.pad(version, [(1, 1), (1, 1), (0, 0)])[top : top + 4, left : left + 4].tobytes()
        for version in (image, image[:, ::-1])
        for top in range(3)
        for left in range(4)
    }
    assert {result.round().astype(np.uint8).tobytes() for result in results} == windows


def test_a_resized_crop_keeps_its_share_of_the_area_and_stays_inside():
    matrices, offsets = maps(crop_scale=0.5)
    sides = matrices[:, [0, 1], [0, 1]]
    assert_spans(sides.prod(axis=1), 0.5, 1)
    assert_spans(sides[:, 0] / sides[:, 1], 3 / 4, 4 / 3)
    room = (1 - sides) * [21, 31] / 2
    assert (np.abs(offsets) <= room + 1e-3).all()
    assert_spans((offsets / room)[room > 0.5], -1, 1)
    assert_allclose(augmented(np.full((9, 9, 1), 255, np.uint8), crop_scale=0.5), 255, atol=1e-3)


def test_rotation_is_rigid_about_the_centre():
    matrices, offsets = maps(rotation=30)
    assert_allclose(matrices @ matrices.swapaxes(1, 2), [np.eye(2)] * 200, atol=1e-3)
    assert_allclose(offsets, 0, atol=1e-3)
    assert_spans(np.degrees(np.arcsin(matrices[:, 1, 0])), -30, 30)


def test_zoom_shift_and_shear_span_their_ranges():
    matrices, _ = maps(zoom=0.2)
    assert_spans(1 / matrices[:, 0, 0], 0.8, 1.2)
    assert_allclose(matrices[:, 0, 0], matrices[:, 1, 1], atol=1e-3)
    _, offsets = maps(shift=0.1)
    assert_spans(offsets[:, 0], -2.1, 2.1)
    assert_spans(offsets[:, 1], -3.1, 3.1)
    assert_spans(maps(shear=0.3)[0][:, 1, 0], -0.3, 0.3)


@pytest.mark.parametrize("change", ["brightness", "contrast", "saturation"])
def test_colour_jitter_scales_the_distance_from_a_reference(change):
    image = np.array([[[150, 100, 60], [70, 120, 160]]], np.uint8)
    grey = image @ [[0.299], [0.587], [0.114]]
    reference = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[change]
    factors = ((augmented(image, **{change: 0.3}) - reference) / (image - reference)).reshape(
        200, 6
    )
    assert np.ptp(factors, axis=1).max() < 1e-3
    assert_spans(factors, 0.7, 1.3)


def test_gamma_raises_every_pixel_to_one_power():
    image = np.array([[[150, 100, 60], [70, 120, 160]]], np.uint8)
    powers = (np.log(augmented(image, gamma=0.5) / 255) / np.log(image / 255)).reshape(200, 6)
    assert np.ptp(powers, axis=1).max() < 1e-3
    assert_spans(np.log(powers), -0.5, 0.5)


def test_erasing_fills_one_box_anywhere_with_a_grey_of_the_images_range():
    image = np.broadcast_to(np.array([50, 100, 200], np.uint8), (20, 40, 3))
    results = augmented(image, 1000, erase=0.5)
    covered = np.abs(results - image).max(-1) > 1e-3
    rows, columns = covered.any(2), covered.any(1)
    assert (covered == rows[:, :, None] & columns[:, None, :]).all()
    assert (rows.sum(1).max(), columns.sum(1).max()) == (10, 20)
    assert rows.any(0).all()
    assert columns.any(0).all()
    assert np.ptp(results[covered], axis=-1).max() == 0
    assert_spans(results[covered], 50, 200)
