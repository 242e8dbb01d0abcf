"""Raw values and signals reach the network as they are stored."""

import imagecodecs
import jax
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from capsjax.config.schema import AugmentConfig, DataConfig
from capsjax.data import (
    PictureFormat,
    Preprocessing,
    as_pictures,
    assembling,
    load_labelled,
    read_pictures,
)
from tests.data.samples import answer, answers, load, noise, refusal, save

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
def test_unasked_they_are_kept_too(form, dtype, tmp_path):
    dataset = load(folder_of(tmp_path, BANDS.astype(dtype), *BAND_FILES[form]))
    assert_array_equal(dataset.train.images, BANDS)


def png(path, values):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


@pytest.mark.parametrize(
    ("stack", "ending", "write"),
    [
        (BANDS[..., :1], "png", png),
        (BANDS[..., :3], "png", png),
        (BANDS[..., :3], "tif", tiff(photometric="rgb")),
        (BANDS[..., :1] % 2, "png", png),
        (noise(4, 9, 8, 4), "png", png),
        (noise(4, 9, 8, 4) // 128 * 255, "tif", tiff(photometric="rgb", extrasamples=[0])),
        (noise(4, 9, 8, 3), "tif", tiff((2, 0, 1), photometric="minisblack", metadata=None)),
    ],
)
def test_files_are_pixels_only_if_that_loses_nothing(stack, ending, write, tmp_path):
    root = folder_of(tmp_path, stack, ending, write)
    assert load(root, values="pixels").train.images.dtype == np.uint8
    for _ in ("decoded", "cached"):
        assert_array_equal(load(root).train.images, stack)


@pytest.mark.parametrize(
    ("stack", "is_raw"),
    [
        (noise(4, 9, 8, 4), True),
        (BANDS[..., :3], True),
        (BANDS[..., :3] / 40_000, True),
        (BANDS[..., :3] * 16, True),
        (BANDS[..., :3] * 1e-9, True),
        (noise(4, 9, 8, 3) * np.uint16(257), False),
        (np.insert(noise(4, 9, 8, 3), 3, 255, axis=3), False),
        (noise(4, 9, 8, 3) / 255, False),
    ],
)
def test_so_are_arrays(stack, is_raw, tmp_path):
    np.savez(tmp_path / "a.npz", images=stack, labels=LABELS)
    for source in ({"arrays": (stack, LABELS)}, {"source": tmp_path / "a.npz"}):
        assert load(**source).picture_format.is_raw == is_raw
        assert_allclose(load(**source, values="raw").train.images, stack, rtol=1e-7)


def test_the_last_of_many_images_may_decide(tmp_path):
    stack = np.repeat(noise(4, 9, 8, 1), 10, 0) * np.uint16(257)
    stack[17, 0, 0] += 1
    assert_array_equal(load(arrays=(list(stack), LABELS * 10)).train.images, stack)


def test_files_of_two_depths_are_asked_about(tmp_path):
    root = folder_of(tmp_path, grey := noise(4, 9, 8), "png", save)
    png(root / "b/3.png", deep := grey[3] * np.uint16(257) ^ 1)
    assert_array_equal(answer("8-bit", root).train.images[..., 0], grey)
    assert_array_equal(answer("as it is stored", root).train.images[3, ..., 0], deep)


GREY, COLOUR = noise(9, 8), noise(9, 8, 3)


@pytest.mark.parametrize(
    ("stored", "options", "seen"),
    [
        (
            COLOUR.transpose(2, 0, 1) * np.uint16(257),
            {"photometric": "rgb", "planarconfig": 2},
            COLOUR,
        ),
        (np.rot90(GREY), {"extratags": [(274, "H", 1, 6, True)]}, GREY),
        (np.rot90(GREY, -1) * np.uint16(257), {"extratags": [(274, "H", 1, 8, True)]}, GREY),
        (~GREY, {"photometric": "miniswhite"}, GREY),
        (~GREY * np.uint16(257), {"photometric": "miniswhite"}, GREY),
        (1 - GREY / np.float32(255), {"photometric": "miniswhite"}, GREY),
        (
            ~GREY,
            {"colormap": np.tile(np.arange(256, dtype="u2")[::-1] * 257, (3, 1))},
            np.dstack([GREY] * 3),
        ),
    ],
)
def test_a_tiff_shows_the_same_as_pixels_and_as_raw_values(stored, options, seen, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    seen = np.atleast_3d(seen)
    assert_array_equal(read_pictures([path], PictureFormat(*seen.shape))[0], seen)
    (raw,) = read_pictures([path], PictureFormat(*seen.shape, values="raw"))
    assert_allclose(raw * seen.max() / raw.max(), seen, atol=1e-3)


def test_a_tiffs_mask_is_no_band(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(GREY, metadata=None)
        file.write(GREY > 9, subfiletype=4, photometric=4, metadata=None)
    assert_array_equal(read_pictures([path], PictureFormat(9, 8, 1, values="raw"))[0, ..., 0], GREY)


@pytest.mark.parametrize(
    ("dtype", "gap"), [("f4", -3.4028234663852886e38), ("i2", -9999), ("f8", np.nan)]
)
def test_a_gap_becomes_its_channels_mean(dtype, gap, tmp_path):
    stack, expected = BANDS.astype(dtype), BANDS.astype(float)
    stack[1, :2], expected[1, :2] = gap, BANDS[1, 2:].mean((0, 1))
    tags = [(42113, "s", 0, str(gap), True)]
    write = tiff(photometric="minisblack", planarconfig="contig", extratags=tags)
    assert_allclose(
        load(folder_of(tmp_path, stack, "tif", write)).train.images, expected, rtol=1e-5
    )
    masked = np.ma.masked_where(stack != BANDS, stack)
    assert_allclose(load(arrays=(masked, LABELS)).train.images, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("stack", "shape"),
    [
        (BANDS, (9, 8, 5)),
        (BANDS[..., :2] > 900, (9, 8, 2)),
        (BANDS[:, :8, :, 0] - np.int32(2000), (8, 8, 1)),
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
    if shape[0] > 1:
        assert "data.values=raw" in refusal(load, arrays=(stack, LABELS), values="pixels")


@pytest.mark.parametrize("shape", [(1, 48, 32), (13, 16, 20), (3, 16, 24), (200, 9, 9)])
def test_channels_that_may_be_first_are_asked_about(shape):
    stack = RANDOM.normal(size=(4, *shape)).astype("f")
    first, last = answers(arrays=(stack, LABELS)).values()
    assert_array_equal(first.train.images, stack.transpose(0, 2, 3, 1))
    assert_array_equal(last.train.images, stack)
    for given in (stack, stack[0], list(stack), first.train.images):
        assert_array_equal(as_pictures(given, first.picture_format)[0], first.train.images[0])


@pytest.mark.parametrize("channels", [1, 3])
def test_square_tensors_have_their_channels_first(channels):
    images = noise(4, 8, 8, channels)
    dataset = load(arrays=(images.transpose(0, 3, 1, 2) / np.float32(255), LABELS))
    assert_array_equal(dataset.train.images, images, strict=True)


@pytest.mark.parametrize("are_files", [False, True])
def test_two_axes_may_be_a_signal_or_an_image(are_files, tmp_path):
    stack = RANDOM.normal(size=(4, 20, 6)).astype("f")
    source = {"source": folder_of(tmp_path, stack, "npy", np.save)}
    long, wide, grey = answers(**(source if are_files else {"arrays": (stack, LABELS)})).values()
    assert_array_equal(long.train.images[:, 0], stack)
    assert_array_equal(wide.train.images[:, 0], stack.swapaxes(1, 2))
    assert_array_equal(grey.train.images[..., 0], stack)
    for dataset in (long, wide, grey):
        assert_array_equal(as_pictures(stack, dataset.picture_format), dataset.train.images)


def test_flat_rows_of_pixels_are_asked_about():
    grey, colour = noise(4, 6, 6, 1), noise(4, 4, 4, 3)
    for images, rows, words in [
        (grey, grey / 255, "grey"),
        (colour, colour, "by pixel"),
        (colour, colour.transpose(0, 3, 1, 2), "by plane"),
    ]:
        dataset = answer(words, arrays=(rows.reshape(4, -1), LABELS))
        assert_array_equal(dataset.train.images, images)
    assert "does not fit" in refusal(load, arrays=(noise(4, 35), LABELS), axes="height=6,width=6")
    assert "shape (6, 6, 1)" in refusal(load, arrays=(grey, LABELS), axes="length,channels")


def test_what_raw_values_cannot_be_is_named(tmp_path):
    for value, words in [(np.nan, "NaN"), (1e300, "infinite"), (1j, "real and imaginary")]:
        assert words in refusal(load, arrays=(BANDS * value, LABELS))
    root = folder_of(tmp_path, BANDS, "npy", np.save)
    np.save(root / "b/odd.npy", BANDS[0, ..., :2])
    assert "odd.npy has integer values in 2 channels" in refusal(load, root)


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("values", ["pixels", "raw"])
def test_each_resize_rule(resize, values):
    wide = np.repeat([[0, 5, 5, 9]], 8, 1).repeat(16, 0).astype(np.uint8) * 20
    (image,) = as_pictures(wide, PictureFormat(8, 8, 1, resize, values=values))[..., 0]
    ends = (100, 100) if resize == "crop" else (0, 180)
    assert_allclose(image[4, [0, -1]], ends, atol=13)
    border = 0 if values == "pixels" else wide.mean()
    assert (image[:2] == border).all() == (resize == "pad")


def test_by_default_every_part_of_a_wide_image_counts(tmp_path):
    stack = np.zeros((4, 30, 600), np.uint8)
    stack[[1, 2, 3], :, [0, 301, 599]] = 255  # thin lines, which sampling would miss
    for source in (
        {"source": folder_of(tmp_path, stack, "png", save)},
        {"arrays": (stack, LABELS)},
    ):
        images = load(**source, image_size=16).train.images
        assert images.any((1, 2, 3)).tolist() == [False, True, True, True]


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


def test_a_file_of_several_signals_is_not_averaged_into_one(tmp_path):
    signals = np.random.default_rng(0).normal(size=(6, 64))
    form = load(arrays=(signals, [0, 1] * 3)).picture_format
    np.save(tmp_path / "three.npy", signals[:3])
    assert "3 rows" in refusal(read_pictures, [tmp_path / "three.npy"], form)


@pytest.mark.parametrize(("ending", "write"), [("tif", tifffile.imwrite), ("npy", np.save)])
def test_a_saved_stack_whose_axes_all_differ_is_asked_about(ending, write, tmp_path):
    stacks = RANDOM.integers(0, 4000, (2, 18, 20, 24)).astype(np.uint16)
    for name, stack in zip("ab", stacks, strict=True):
        (tmp_path / name).mkdir()
        write(tmp_path / f"{name}/0.{ending}", stack)
    found = answers(tmp_path)
    assert_array_equal(found["volumes"].train.images, np.moveaxis(stacks, 1, -1))
    assert_array_equal(found["channels last"].train.images, stacks)


@pytest.mark.parametrize("kind", ["signed", "palette", "depth page"])
def test_no_value_of_a_tiff_is_lost(kind, tmp_path):
    for at, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        deep, colours, options = BANDS[at, ..., 0], noise(9, 8, 3, seed=at), {}
        pages = {"signed": [colours[..., 0].view(np.int8)], "palette": [deep]}
        if kind == "palette":
            options = {"colormap": np.tile(np.arange(2**16, dtype=np.uint16), (3, 1))}
        with tifffile.TiffWriter(tmp_path / f"{name}/0.tif") as tiff:
            for page in (pages := pages.get(kind, [colours, deep])):
                tiff.write(page, **options)
    assert_array_equal(load(tmp_path).train.images[1], np.dstack(pages))


def test_a_pillow_image_of_a_tiff_that_pillow_does_not_invert_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY * np.uint16(257), photometric="miniswhite")
    with Image.open(path) as image:
        assert "Give its path" in refusal(as_pictures, image, PictureFormat(*GREY.shape, 1))
