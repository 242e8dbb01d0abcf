"""Raw values and signals reach the network as they are stored."""

import logging

import imagecodecs
import jax
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from capsjax.config.schema import AugmentConfig, DataConfig
from capsjax.data import PictureFormat, Preprocessing, as_pictures, assembling, load_labelled
from tests.data.samples import load, noise, refusal, save

pytestmark = pytest.mark.oldest

RANDOM = np.random.default_rng(0)
LABELS = ["a", "a", "b", "b"]
BANDS = RANDOM.integers(300, 4000, (4, 9, 8, 5)).astype(np.uint16)


def by_band(path, values):
    with tifffile.TiffWriter(path) as tiff:
        for band in np.moveaxis(values, 2, 0):
            tiff.write(band)


def folder_of(root, stack, ending, write):
    for index, (label, values) in enumerate(zip(LABELS, stack, strict=True)):
        (root / label).mkdir(parents=True, exist_ok=True)
        write(root / label / f"{index}.{ending}", values)
    return root


def tiff(axes=(0, 1, 2), **options):
    return lambda path, x: tifffile.imwrite(path, x.transpose(axes), **options)


BAND_FILES = {
    "interleaved": ("tif", tiff(photometric="minisblack", planarconfig="contig")),
    "planes": ("tif", tiff((2, 0, 1), photometric="minisblack", planarconfig="separate")),
    "lzw": ("tif", tiff(photometric="minisblack", planarconfig="contig", compression="lzw")),
    "an array": ("tif", tiff()),
    "an array, channels first": ("tif", tiff((2, 0, 1))),
    "pages": ("tif", tiff((2, 0, 1), metadata=None)),
    "band by band": ("tif", by_band),
    "npy": ("npy", np.save),
    "npy, channels first": ("npy", lambda path, x: np.save(path, x.transpose(2, 0, 1))),
}


@pytest.mark.parametrize("form", BAND_FILES)
@pytest.mark.parametrize("dtype", ["u2", "i4", "f8"])
def test_every_band_of_a_file_is_kept(form, dtype, tmp_path):
    root = folder_of(tmp_path, BANDS.astype(dtype), *BAND_FILES[form])
    for _ in ("decoded", "cached"):
        dataset = load(root, values="raw")
        assert_array_equal(dataset.train.images, BANDS.astype(np.float32), strict=True)
    again = load_labelled(root, dataset.picture_format, dataset.class_names)
    assert_array_equal(again.images, BANDS)


@pytest.mark.parametrize("form", BAND_FILES)
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_unasked_they_are_kept_or_their_loss_is_named(form, dtype, tmp_path, caplog):
    dataset = load(folder_of(tmp_path, BANDS.astype(dtype), *BAND_FILES[form]))
    if dataset.picture_format.values == "raw":
        assert_array_equal(dataset.train.images, BANDS)
    else:
        assert dtype == "u2"
        assert "data.values=raw" in caplog.text


def png(path, values):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


@pytest.mark.parametrize(
    ("stack", "ending", "write", "words"),
    [
        (BANDS[..., :1], "png", png, "more than 8 bits"),
        (BANDS[..., :3], "png", png, "more than 8 bits"),
        (BANDS[..., :3], "tif", tiff(photometric="rgb"), "more than 8 bits"),
        (BANDS[..., :1] % 2, "png", png, "more than 8 bits"),
        (noise(4, 9, 8, 4), "png", png, "opacity"),
        (noise(4, 9, 8, 4), "tif", tiff(photometric="rgb", extrasamples=[0]), "opacity"),
    ],
)
def test_what_could_be_either_stays_pixels_with_a_warning(
    stack, ending, write, words, tmp_path, caplog
):
    root = folder_of(tmp_path, stack, ending, write)
    told = load(root, values="pixels")
    assert "data.values" not in caplog.text
    for _ in ("decoded", "cached"):
        caplog.clear()
        assert load(root).fingerprint == told.fingerprint
        assert words in caplog.text
        assert "data.values=raw" in caplog.text
    assert_array_equal(load(root, values="raw").train.images, stack)


@pytest.mark.parametrize(
    ("stack", "warns"),
    [
        (noise(4, 9, 8, 4), True),
        (BANDS[..., :3], True),
        (BANDS[..., :3] / 40_000, True),
        (BANDS[..., :3] * 16, False),
        (np.insert(noise(4, 9, 8, 3), 3, 255, axis=3), False),
        (noise(4, 9, 8, 3) / 255, False),
    ],
)
def test_so_do_arrays(stack, warns, tmp_path, caplog):
    np.savez(tmp_path / "a.npz", images=stack, labels=LABELS)
    for source in ({"arrays": (stack, LABELS)}, {"source": tmp_path / "a.npz"}):
        caplog.clear()
        assert load(**source).train.images.dtype == np.uint8
        assert ("data.values=raw" in caplog.text) == warns
        assert_allclose(load(**source, values="raw").train.images, stack, rtol=1e-7)


@pytest.mark.parametrize(
    ("stack", "shape"),
    [
        (BANDS, (9, 8, 5)),
        (BANDS[..., :2] > 900, (9, 8, 2)),
        (BANDS[..., 0] - np.int32(2000), (9, 8, 1)),
        (BANDS[..., :3] / 7, (9, 8, 3)),
        (BANDS.reshape(4, -1) / 4000, (1, 360, 1)),
        (BANDS.reshape(4, 1, 72, 5), (1, 72, 5)),
    ],
)
def test_what_can_only_be_raw_is_raw_in_every_source(stack, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(assembling, "MEMORY_LIMIT", 0)
    np.savez(tmp_path / "a.npz", x=stack, y=LABELS)
    (folder := tmp_path / "npy").mkdir()
    np.save(folder / "X_train.npy", stack)
    np.save(folder / "y_train.npy", LABELS)
    mapped = np.load(folder / "X_train.npy", mmap_mode="r")
    found = [load(arrays=(x, LABELS)) for x in (stack, list(stack), mapped)]
    for dataset in [*found, load(tmp_path / "a.npz"), load(folder)]:
        assert_allclose(dataset.train.images[:], stack.reshape(4, *shape), rtol=1e-7)
        assert dataset.fingerprint == found[0].fingerprint
    assert "data.values=raw" in refusal(load, arrays=(stack, LABELS), values="pixels")


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 28, 28), (13, 16, 20), (3, 16, 24), (200, 9, 9)])
def test_channels_that_may_be_first_are_never_guessed(shape):
    arrays = (RANDOM.normal(size=(4, *shape)), LABELS)
    assert "channels first" in refusal(load, arrays=arrays)
    assert load(arrays=arrays, values="raw").picture_format.shape == shape


def test_axes_that_are_likely_meant_otherwise_are_named(caplog, tmp_path):
    load(folder_of(tmp_path, RANDOM.normal(size=(4, 187, 1)), "npy", np.save))
    assert "0.npy is read as grey pictures of 187x1" in caplog.text
    caplog.clear()
    load(arrays=(RANDOM.normal(size=(4, 200, 6)), LABELS))
    assert "[1, length, channels]" in caplog.text
    load(arrays=(noise(4, 1, 48, 32), LABELS))
    assert "signals of 32 channels" in caplog.text
    load(arrays=(noise(4, 784), LABELS))
    assert "flattened pictures" in caplog.text


def test_what_raw_values_cannot_be_is_named(tmp_path):
    for value, words in [(np.nan, "NaN"), (1e300, "infinite"), (1j, "real and imaginary")]:
        assert words in refusal(load, arrays=(BANDS * value, LABELS))
    root = folder_of(tmp_path, BANDS, "npy", np.save)
    np.save(root / "b/odd.npy", BANDS[0, ..., :2])
    assert "odd.npy has 2 channels, where the data has 5" in refusal(load, root)


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("values", ["pixels", "raw"])
def test_each_resize_rule(resize, values):
    wide = np.repeat([[0, 5, 5, 9]], 8, 1).repeat(16, 0).astype(np.uint8) * 20
    (image,) = as_pictures(wide, PictureFormat(8, 8, 1, resize, values=values))[..., 0]
    ends = (100, 100) if resize == "crop" else (0, 180)
    assert_allclose(image[4, [0, -1]], ends, atol=13)
    border = 0 if values == "pixels" else wide.mean()
    assert (image[:2] == border).all() == (resize == "pad")


def test_a_crop_that_discards_much_is_named_unless_it_was_chosen(tmp_path, caplog):
    for shape, resize, warns in [
        ((30, 120), None, 1),
        ((30, 120), "crop", 0),
        ((99, 132), None, 0),
    ]:
        root = folder_of(tmp_path / str(shape), noise(4, *shape), "png", save)
        caplog.clear()
        load(root, resize=resize)
        load(arrays=(noise(4, *shape), LABELS), resize=resize, image_size=16)
        assert caplog.text.count("cuts off 75% of 4 pictures") == 2 * warns
        assert len([x for x in caplog.records if x.levelno >= logging.WARNING]) == 2 * warns


def test_signals_of_several_lengths_and_in_every_form_of_one():
    signals = [RANDOM.normal(size=length) for length in (50, 60, 60, 90)]
    dataset = load(arrays=(signals, LABELS), resize="pad")
    assert_allclose(dataset.train.images[0, 0, 5:55, 0], signals[0], rtol=1e-6)
    assert load(arrays=(signals, LABELS), image_size=32).picture_format.shape == (1, 32, 1)
    one, several = signals[1], BANDS[0].reshape(-1, 5)
    for form in (one, [one], one[None], one[:, None], [one[:, None]], one[None, None, :, None]):
        assert_allclose(as_pictures(form, dataset.picture_format).ravel(), one, rtol=1e-6)
    for form in (several, [several], several[None], several[None, None]):
        assert_array_equal(as_pictures(form, PictureFormat(1, 72, 5, values="raw"))[0, 0], several)


def prepared(stack):
    dataset = load(arrays=(stack, LABELS), values="raw")
    return dataset.train.images, Preprocessing.fit(DataConfig(), dataset)


def test_each_channel_is_standardised_by_the_training_split():
    stack = BANDS * [1, 1e-9, 1, 1e3, 0] + [0, 0, 1e6, 0, 7]
    images, preprocessing = prepared(stack)
    expected = (stack - stack.mean((0, 1, 2))) / np.append(stack.std((0, 1, 2))[:4], 1)
    keys = jax.random.split(jax.random.key(0), 4)
    augment = jax.jit(lambda images: preprocessing.augment(keys, images, AugmentConfig()))
    for pixels in (jax.jit(preprocessing.pixels)(images), augment(images)):
        assert_allclose(jax.jit(preprocessing.standardize)(pixels), expected, atol=1e-4)


def augmented(stack, **changes):
    images, preprocessing = prepared(stack)
    keys = jax.random.split(jax.random.key(0), 4)

    @jax.jit
    def changed(keys, images):
        pixels = preprocessing.augment(keys, images, AugmentConfig(**changes))
        return preprocessing.standardize(pixels)

    return np.asarray(changed(keys, images)) * preprocessing.std + preprocessing.mean


def test_augmentation_clips_no_raw_value():
    gains = augmented(BANDS, brightness=0.5, gamma=1, saturation=0.5) / BANDS
    assert np.ptp(gains, (1, 2, 3)).max() < 1e-4 < np.ptp(gains)
    assert augmented(BANDS, rotation=1e-3).max() == pytest.approx(BANDS.max(), rel=1e-3)


def test_a_signal_is_changed_only_along_its_length():
    signals = BANDS.reshape(4, 1, 72, 5)
    assert_allclose(augmented(signals, rotation=45, shear=0.5), signals, rtol=1e-4)
    shifted = augmented(signals, pad=3)
    for before, after in zip(signals, shifted, strict=True):
        moved = (np.roll(before, by, 1)[:, 3:-3] for by in range(-3, 4))
        assert any(np.allclose(x, after[:, 3:-3], rtol=1e-4) for x in moved)
    assert not np.allclose(shifted, signals, rtol=1e-4)
    assert (np.ptp(augmented(signals, crop_scale=0.2, shift=0.2), 2) > 500).all()


def test_pillow_images_give_their_values():
    images = [Image.fromarray(band) for band in BANDS[..., 0]]
    assert_array_equal(load(arrays=(images, LABELS), values="raw").train.images, BANDS[..., :1])
