"""Input in another unit than the training data's is refused, and an unusual image is not."""

import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import capsjax
from capsjax import CapsjaxError
from capsjax.config.schema import DataConfig
from capsjax.data import Preprocessing, load_dataset
from tests.data.samples import save
from tests.tiny import CLASSES, shapes

IMAGES, LABELS = shapes(4)
UNIT = IMAGES / 255
STROKES = IMAGES * (IMAGES > 200)  # on a black ground


def fitted(images, values="raw", **splits):
    config = DataConfig(values=values, normalize="per_channel", validation_fraction=0)
    arrays = {name: (x, LABELS) for name, x in {"train": images, **splits}.items()}
    found = Preprocessing.fit(config, load_dataset(config, arrays))
    assert Preprocessing.from_json(json.loads(json.dumps(found.to_json()))) == found
    return found


def now_and_earlier(preprocessing):
    """An earlier release stored only the means and deviations."""
    saved = preprocessing.to_json()
    del saved["scale"]
    return preprocessing, Preprocessing.from_json(saved)


def check(preprocessing, images):
    preprocessing.check_scale(images.astype(preprocessing.picture_format.dtype))


@pytest.mark.parametrize(
    ("values", "one", "other"),
    [
        ("raw", 2 * UNIT - 1, IMAGES),
        ("raw", STROKES / 127.5 - 1, STROKES),
        ("raw", IMAGES, 257.0 * IMAGES),
        ("raw", UNIT - 0.5, 1000 * (UNIT - 0.5)),
        ("raw", 10 * UNIT, 10 * UNIT + 273),
        ("pixels", np.uint8(IMAGES > 128), IMAGES),
    ],
    ids=["centred", "sparse", "16 bits", "millivolts", "kelvin", "0 and 1"],
)
def test_another_unit_is_refused_in_both_directions(values, one, other):
    for trained, given in ((one, other), (other, one)):
        for preprocessing in now_and_earlier(fitted(trained, values)):
            for count in (1, 12):
                check(preprocessing, trained[:count])
                with pytest.raises(CapsjaxError, match="another scale"):
                    check(preprocessing, given[:count])


@pytest.mark.parametrize("values", ["pixels", "raw"])
def test_dark_bright_and_blank_images_pass(values):
    glitch = IMAGES.copy() // 6
    glitch[:, 0, 0] = 255
    blank = np.zeros_like(IMAGES)
    for trained, given in [
        (IMAGES, IMAGES // 40),
        (IMAGES // 4, 255 - IMAGES // 40),
        (IMAGES // 20, glitch),
        (IMAGES, blank),
        (IMAGES // 20, blank + 255),
        (IMAGES, IMAGES * np.uint8([1, 0, 0])),
    ]:
        for preprocessing in now_and_earlier(fitted(trained, values)):
            check(preprocessing, given)


@pytest.mark.parametrize("values", ["pixels", "raw"])
def test_a_faint_image_passes_among_others_or_if_training_had_its_like(values):
    mixed = np.concatenate([IMAGES[:1] // 200, IMAGES[1:]])
    check(fitted(IMAGES, values), mixed)
    check(fitted(mixed, values), IMAGES // 200)


def test_one_image_far_outside_is_named_in_whichever_batch():
    batches = [np.float32(x) for x in (UNIT, UNIT[:3], IMAGES[:1])]
    with pytest.raises(CapsjaxError, match="1 of 16 images, from number 16"):
        list(fitted(UNIT).checking_scale(batches))


def test_a_test_split_in_another_unit_stops_training():
    with pytest.raises(CapsjaxError, match=r"In the test split.*another scale"):
        fitted(2 * UNIT - 1, test=np.float32(IMAGES))


def test_12_bits_do_not_pass_for_dark_pixels(run, tmp_path):
    model, deep = capsjax.load(run), np.uint16(IMAGES[..., 0]) * 16
    for given in (deep, save(tmp_path / "deep.png", deep[0])):
        with pytest.raises(CapsjaxError, match="16-bit values no higher than"):
            model.predict(given)
    dark = IMAGES // 20
    assert_array_equal(*(model.predict(x).scores for x in (dark, np.uint16(dark) * 257)))
    with pytest.raises(CapsjaxError, match=r"reach only 1[56] of 255"):
        fitted(deep, "pixels")
    assert fitted(np.int64(dark), "pixels").scale.high == (dark.max(),)


def test_each_command_refuses_it(run, tmp_path):
    model, faint = capsjax.load(run), np.uint8(IMAGES > 128)
    np.savez(path := tmp_path / "faint.npz", images=faint, labels=np.take(CLASSES, LABELS))
    for command, given in ((model.predict, faint), (model.evaluate, path), (model.calibrate, path)):
        with pytest.raises(CapsjaxError, match="another scale"):
            command(given)
    model.preprocessing = dataclasses.replace(model.preprocessing, scale=None)
    assert len(model.predict(faint).labels) == 12  # its record then says nothing of the scale


@pytest.mark.parametrize("deep", [16.0 * IMAGES, 10.0 * IMAGES - 1000], ids=["12 bits", "CT"])
def test_an_8_bit_copy_of_a_deeper_image_is_refused(deep):
    preprocessing = fitted(deep)
    check(preprocessing, deep[:1] / 3)
    with pytest.raises(CapsjaxError, match="another scale"):
        check(preprocessing, IMAGES[:1])
