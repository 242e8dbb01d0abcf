"""Any image gives what a clean file of it gives."""

import dataclasses
import itertools
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from capsjax.data import PictureFormat, as_pictures, find_pictures, read_pictures
from capsjax.data.images import portable
from tests.data.samples import load, noise, refusal, save, with_palette

COLOUR, GREY = noise(6, 10, 3), noise(6, 10)
ENTRIES = np.arange(60, dtype=np.uint8).reshape(6, 10)  # Pillow's `quantize` may merge colours
FORMAT = PictureFormat(6, 10, 3)
ROWS, COLUMNS = np.mgrid[:48, :64]
SMOOTH = np.stack([4 * ROWS, 3 * COLUMNS, ROWS + COLUMNS], axis=-1).astype(np.uint8)

pytestmark = pytest.mark.oldest


def read(path, picture_format=FORMAT):
    return read_pictures([path], picture_format)[0]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"a.{ending}", Image.fromarray(COLOUR)) for ending in ("PNG", "bmp", "tif", "ppm")),
        ("a.gif", with_palette(ENTRIES, COLOUR)),
        ("palette.png", with_palette(ENTRIES, COLOUR)),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA")),
        ("cmyk.tiff", Image.fromarray(COLOUR).convert("CMYK")),
    ],
)
def test_lossless_colour_files(tmp_path, name, image):
    assert_array_equal(read(save(tmp_path / name, image)), COLOUR)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", Image.fromarray(GREY)),
        ("alpha.png", Image.fromarray(GREY).convert("LA")),
        ("colour.png", Image.fromarray(GREY).convert("RGB")),
        *((f"16.{e}", Image.fromarray(GREY * np.uint16(257))) for e in ("png", "tif", "pgm")),
        ("float.tif", Image.fromarray(GREY / np.float32(255))),
    ],
)
def test_lossless_grey_files(tmp_path, name, image, channels):
    pixels = read(save(tmp_path / name, image), PictureFormat(6, 10, channels))
    assert_array_equal(pixels, np.stack([GREY] * channels, axis=-1))


@pytest.mark.parametrize(("name", "mode"), [("a.JPG", "RGB"), ("a.jpg", "CMYK"), ("a.webp", "RGB")])
def test_lossy_files(tmp_path, name, mode):
    path = save(tmp_path / name, Image.fromarray(SMOOTH).convert(mode), quality=95)
    assert np.abs(read(path, PictureFormat(48, 64, 3)).astype(int) - SMOOTH).mean() < 2


@pytest.mark.parametrize("ending", ["png", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, COLOUR[:, ::-1]),
        (3, COLOUR[::-1, ::-1]),
        (4, COLOUR[::-1]),
        (5, COLOUR.swapaxes(0, 1)),
        (6, np.rot90(COLOUR)),
        (7, COLOUR[::-1, ::-1].swapaxes(0, 1)),
        (8, np.rot90(COLOUR, -1)),
    ],
)
def test_exif_orientation_is_applied_once(tmp_path, ending, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{ending}", stored, exif=exif)
    assert_array_equal(read(path), COLOUR)
    with Image.open(path) as image:
        assert_array_equal(as_pictures(image, FORMAT)[0], COLOUR)


@pytest.mark.parametrize(("name", "checksum"), [("level", 2083295556), ("upright", 1682702688)])
def test_heic_files_keep_the_pixels_that_fingerprints_hash(name, checksum):
    """Both hold `SMOOTH`, the second turned and with EXIF. The sums are of pillow-heif's pixels."""
    pixels = read(Path(__file__).parent / "heic" / f"{name}.heic", PictureFormat(48, 64, 3))
    assert np.abs(pixels.astype(int) - SMOOTH).mean() < 2
    assert zlib.crc32(pixels) == checksum


def test_a_phone_held_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "a.jpg", np.rot90(SMOOTH), exif=exif.tobytes(), quality=95)
    assert np.abs(read(path, PictureFormat(48, 64, 3)).astype(int) - SMOOTH).mean() < 2


@pytest.mark.parametrize("interpolation", ["bilinear", "lanczos"])
@pytest.mark.parametrize("imitated", [False, True])
def test_resizing_gives_this_pillows_pixels_and_so_would_the_other(
    interpolation, imitated, monkeypatch
):
    monkeypatch.setattr(portable, "IS_PILLOW_13", not portable.IS_PILLOW_13)
    picture_format = PictureFormat(
        16, 16, 3, "crop", interpolation + portable.OTHER_PILLOW * imitated
    )
    for height, width in itertools.product((9, 16, 20, 24, 25, 61), repeat=2):
        image = Image.fromarray(noise(height, width, 3))
        expected = ImageOps.fit(image, (16, 16), Image.Resampling[interpolation.upper()])
        assert_array_equal(as_pictures(image, picture_format)[0], expected)


def test_what_is_transparent_becomes_white(tmp_path):
    pixels = np.array([[[9, 9, 9, 0], [0, 0, 0, 51], [1, 2, 3, 255]]], np.uint8)
    expected, picture_format = [[[255] * 3, [204] * 3, [1, 2, 3]]], PictureFormat(1, 3, 3)
    assert read(save(tmp_path / "a.png", pixels), picture_format).tolist() == expected
    assert as_pictures(pixels, picture_format).tolist() == [expected]
    path = save(tmp_path / "b.gif", Image.new("P", (10, 6)), transparency=0)
    assert (read(path) == 255).all()


def test_other_proportions_keep_the_centre():
    wide = np.zeros((40, 120, 3), np.uint8)
    wide[:, 36:84] = 200
    assert (as_pictures(wide, PictureFormat(10, 10, 3)) == 200).all()
    assert (as_pictures(wide.swapaxes(0, 1), PictureFormat(10, 10, 3)) == 200).all()
    assert (as_pictures(wide, PictureFormat(10, 10, 3, "stretch"))[0, :, 0] == 0).all()


def test_every_interpolation_but_opencvs_antialiases():
    stripes = np.tile(np.array([0, 255, 0], np.uint8), (30, 10))
    assert_allclose(as_pictures(stripes, PictureFormat(10, 10, 1)), 85, atol=12)
    assert_allclose(as_pictures(stripes, PictureFormat(10, 10, 1, "stretch")), 85, atol=12)
    assert (as_pictures(stripes, PictureFormat(10, 10, 1, "stretch", "opencv")) == 255).all()
    doubled = as_pictures(
        np.array([[0, 100]], np.uint8), PictureFormat(1, 4, 1, "stretch", "opencv")
    )
    assert doubled.ravel().tolist() == [0, 25, 75, 100]


def test_lanczos_stretches_the_whole_picture():
    stretched = as_pictures(GREY, PictureFormat(20, 20, 1, "stretch", "lanczos")).squeeze()
    assert_array_equal(stretched, Image.fromarray(GREY).resize((20, 20), Image.Resampling.LANCZOS))


@pytest.mark.parametrize(("size", "resize"), [((150, 100), "pad"), ((400, 100), "stretch")])
def test_by_default_both_ends_of_a_wide_image_are_kept(size, resize, tmp_path):
    for at in range(4):
        image = Image.new("L", size, 100 + at)
        for left in (0, size[0] - 10):
            image.paste(255, (left, 0, left + 10, size[1]))
        save(tmp_path / "ab"[at % 2] / f"{at}.png", image)
    dataset = load(tmp_path)
    assert dataset.picture_format.resize == resize
    assert (dataset.train.images[:, 32, [0, -1]] == 255).all()


def test_the_quick_decoding_of_a_large_jpeg_changes_little(tmp_path):
    path = save(tmp_path / "a.jpg", Image.fromarray(noise(9, 12, 3)).resize((640, 480)))
    small = PictureFormat(16, 16, 3)
    with Image.open(path) as image:
        assert_allclose(
            read(path, small), as_pictures(np.asarray(image), small)[0].astype(int), atol=2
        )


def test_arrays_of_every_form_agree():
    stack, small = noise(3, 6, 10, 3), PictureFormat(4, 4, 1)
    expected = as_pictures(stack, small)
    floats = stack / 255
    forms = [floats, floats.astype(np.float16), stack.astype(int), list(stack), tuple(floats)]
    for form in [*forms, [Image.fromarray(picture) for picture in stack]]:
        assert_array_equal(as_pictures(form, small), expected)
    assert_array_equal(as_pictures(stack[1], small), expected[1:2])
    assert as_pictures(noise(5, 6, 10), small).shape == (5, 4, 4, 1)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (COLOUR.astype(float), "Divide by 255"),
        (COLOUR / 128 - 1, "standardising"),
        (np.full((6, 10), np.nan), "NaN"),
        (COLOUR.astype(int) * 2, "Scale them to 0 to 255"),
        (COLOUR.astype(np.uint16), "16-bit"),
        (noise(2, 3, 6, 10), "channels to the last axis"),
        (noise(60), "shape"),
        (["a.png"], "not the path a.png"),
    ],
)
def test_unclear_arrays_are_refused(images, cause):
    assert cause in refusal(as_pictures, images, FORMAT)


def test_every_unreadable_file_is_named(tmp_path):
    good = save(tmp_path / "good.png", COLOUR)
    cut = save(tmp_path / "cut.jpg", SMOOTH)
    cut.write_bytes(cut.read_bytes()[:-200])
    (tmp_path / "empty.png").touch()
    floats = save(tmp_path / "floats.tif", GREY.astype(np.float32))
    script = save(tmp_path / "script.png", COLOUR, format="EPS")
    broken = [cut, tmp_path / "empty.png", tmp_path / "gone.png", floats, script]
    message = refusal(read_pictures, [good, *broken], FORMAT)
    assert all(str(path) in message for path in broken)
    assert "good.png" not in message


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_the_pixel_limit_is_stated_before_decoding(tmp_path, side):
    path = save(tmp_path / "huge.png", GREY)
    stored = bytearray(path.read_bytes())
    stored[16:24] = struct.pack(">2I", side, side)
    stored[29:33] = struct.pack(">I", zlib.crc32(stored[12:29]))
    path.write_bytes(stored)
    assert "huge.png is beyond the limit of 150,000,000 pixels" in refusal(read, path)


def test_many_files_keep_their_order(tmp_path):
    pictures = noise(300, 6, 10, 3)
    paths = [save(tmp_path / f"{index}.bmp", one) for index, one in enumerate(pictures)]
    assert_array_equal(read_pictures(paths, FORMAT), pictures)


def test_finding_pictures(tmp_path):
    for name in ("b/2.PNG", "b/._2.png", "a.jpg", "b/deep/1.png", "__MACOSX/a.jpg", "no ending"):
        save(tmp_path / name, COLOUR, format="PNG")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "b/back").symlink_to(tmp_path)
    found = [str(path.relative_to(tmp_path)) for path in find_pictures([tmp_path])]
    assert found == ["a.jpg", "b/2.PNG", "b/deep/1.png", "no ending"]
    assert len(find_pictures([tmp_path / "b", str(tmp_path / "a.jpg")])) == 3
    assert f"Did you mean {tmp_path / 'a.jpg'}?" in refusal(find_pictures, [tmp_path / "a.jpeg"])
    (tmp_path / "empty").mkdir()
    assert "no images" in refusal(find_pictures, [tmp_path / "empty"])


def test_a_format_survives_json_and_is_checked():
    stretch = PictureFormat(3, 4, 1, "stretch")
    assert PictureFormat(**json.loads(json.dumps(dataclasses.asdict(stretch)))) == stretch
    assert "'stretch'" in refusal(PictureFormat, 3, 4, 1, "strech")
    assert "1 or 3 channels" in refusal(PictureFormat, 3, 4, 2)
