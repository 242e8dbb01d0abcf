"""Images and masks as people save them, and the windows that are cut from them."""

import dataclasses
import io
import itertools
import json
import re
import shlex

import nibabel
import numpy as np
import pytest
import tifffile
from matplotlib.image import imsave
from PIL import Image, ImageFilter, ImageOps

from capsjax import CapsjaxError
from capsjax.config.schema import AugmentConfig, DataConfig
from capsjax.data import PictureFormat, load_dataset, read_pictures
from capsjax.data.seen import Seen
from capsjax.data.segmentation.cases import CASES, read_cases
from capsjax.data.segmentation.drawing import random_window
from capsjax.data.segmentation.formats import format_from_json
from capsjax.data.segmentation.masks import mask_file
from capsjax.data.segmentation.pairing import pairs_in_folder
from capsjax.data.segmentation.scans import Scan, as_stored, gridded, oriented, read_scan
from capsjax.data.segmentation.windows import segmented, windows_of
from tests.data.samples import with_palette

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [200, 0, 0]], np.uint8)


def blobs(number, sides=(24, 32), classes=2):
    """A mask with a box of each class, and an image that shows it."""
    random, mask = np.random.default_rng(number), np.zeros(sides, np.uint8)
    for label in range(1, classes + 1):
        corner = [random.integers(side - 6) for side in sides]
        corner[0] = (label - 1) * 8 + number % 2
        mask[tuple(slice(x, x + 6) for x in corner)] = label
    return (60 * mask + random.integers(0, 20, sides)).astype(np.uint8), mask


def write(root, save=Image.fromarray, image="images/{}.png", mask="masks/{}.png", **options):
    masks = []
    for number in range(options.pop("count", 6)):
        pixels, labels = blobs(number + options.get("first", 0), classes=options.get("classes", 2))
        for name, content in ((image, Image.fromarray(pixels)), (mask, save(labels))):
            (path := root / name.format(f"{number:02}")).parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
        masks.append(labels)
    return masks


def load(root, arrays=None, **keys):
    config = DataConfig(**{"source": str(root), "validation_fraction": 0} | keys)
    return load_dataset(config, arrays, task="segmentation")


def masks_of(split):
    return [case.mask for case in split.attributes[CASES]]


def answers(root):
    """The keys of each reading that the load offers, parsed as a shell would."""
    with pytest.raises(CapsjaxError, match=r"\[1\]") as error:
        load(root)
    quoted = r"add ('--config[^']+'|--config[^\s']+(?:'[^']+')?)"
    flags = [shlex.split(x) for x in re.findall(quoted, str(error.value))]
    return [dict(x.removeprefix("--config.data.").split("=") for x in each) for each in flags]


def reordered(mask):
    order = np.roll(np.arange(3), int(mask.sum(0).argmax()))
    return with_palette(np.argsort(order).astype(np.uint8)[mask], COLOURS[order])


FORMS = {
    "counted": Image.fromarray,
    "greys": lambda mask: Image.fromarray(np.array([0, 128, 255], np.uint8)[mask]),
    "grey as colour": lambda mask: Image.fromarray(mask * 100).convert("RGB"),
    "16 bits": lambda mask: Image.fromarray(mask * np.uint16(1000)),
    "palette": lambda mask: with_palette(mask, COLOURS),
    "a palette for each file": reordered,
    "colours": lambda mask: Image.fromarray(COLOURS[mask]),
    "on white": lambda mask: Image.fromarray(np.where(mask[..., None], COLOURS[mask], 255)),
    "black on white": lambda mask: Image.fromarray(np.array([255, 0, 100], np.uint8)[mask]),
    "transparent": lambda mask: Image.fromarray(
        np.dstack([np.where(mask[..., None], COLOURS[mask], 9), (mask > 0) * np.uint8(255)])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mask_gives_the_same_classes_and_is_written_back(form, tmp_path):
    masks = write(tmp_path, FORMS[form])
    dataset = load(tmp_path)
    np.testing.assert_array_equal(masks_of(dataset.train), masks)
    written = tmp_path / "written.png"
    written.write_bytes(mask_file(masks[0], Scan(masks[0]), dataset.picture_format))
    with Image.open(written) as ours, Image.open(tmp_path / "masks/00.png") as theirs:
        if form in ("a palette for each file", "grey as colour"):
            ours, theirs = ours.convert("RGB"), theirs.convert("RGB")
        if form != "transparent":
            np.testing.assert_array_equal(ours, theirs)
            assert ours.mode == theirs.mode


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Images/{}.JPG", "Masks/{}.PNG"),
        ("images/img_{}.png", "labels/mask_{}.tif"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("seg_data/Training_Input/a{}.png", "seg_data/Training_GroundTruth/a{}_segmentation.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.gif"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("case{}/image.png", "case{}/gt.png"),
        ("images/train/{}.png", "annotations/training/{}.bmp"),
        ("ct/{}.png", "masks/{}.png"),
        ("train/CXR_png/{}.png", "train/masks/{}_mask.png"),
        ("img_dir/train/{}.png", "ann_dir/train/{}.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("imgs/{}.png", "gts/{}.png"),
        ("train_{}.bmp", "train_{}_anno.bmp"),
        ("images/ann/{}.png", "masks/ann/{}.png"),
    ],
)
def test_usual_layouts_pair_up(image, mask, tmp_path):
    masks = write(tmp_path, image=image, mask=mask)
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), masks)


def test_names_may_recur_between_splits_and_a_split_may_lack_masks(tmp_path):
    write(tmp_path / "train")
    validation = write(tmp_path / "val", first=10, count=2)
    test = write(tmp_path / "test", first=20, count=3)
    dataset = load(tmp_path)
    np.testing.assert_array_equal(masks_of(dataset.validation), validation)
    np.testing.assert_array_equal(masks_of(dataset.test), test)
    for path in (tmp_path / "test/masks").iterdir():
        path.unlink()
    np.testing.assert_array_equal(masks_of(load(tmp_path).test), validation)


def test_numbered_parts_of_a_split_may_repeat_their_names(tmp_path):
    write(tmp_path / "train_1")
    write(tmp_path / "train_2")
    pairs = pairs_in_folder(tmp_path, DataConfig())
    assert len(pairs) == 12
    assert all(pair.mask == pair.image.replace("/images/", "/masks/") for pair in pairs)


def test_a_test_image_is_not_trained_on(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "test", first=5, count=2)
    assert len(load(tmp_path).train) == 5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"no mask for \S+images/03.png"),
        (lambda path: Image.new("L", (9, 24)).save(path), r"24x32, and \S+masks/03.png is 24x9"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), r"Cannot use \S+masks/03.png"),
        (lambda path: Image.open(path).save(path.with_suffix(".bmp")), "has several masks"),
    ],
)
def test_a_faulty_mask_is_named(damage, message, tmp_path):
    write(tmp_path)
    damage(tmp_path / "masks/03.png")
    with pytest.raises(CapsjaxError, match=message):
        load(tmp_path)


def test_a_value_that_training_lacks_is_named(tmp_path):
    write(tmp_path / "train", classes=1)
    write(tmp_path / "test", first=10)
    with pytest.raises(CapsjaxError, match=r"test/masks/00.png: it has the value 2"):
        load(tmp_path)


def test_a_jpeg_mask_is_asked_about_and_the_answer_restores_it(tmp_path):
    masks = write(tmp_path, lambda x: Image.fromarray(255 * x), mask="masks/{}.jpg", classes=1)
    (keys,) = answers(tmp_path)
    np.testing.assert_array_equal(masks_of(load(tmp_path, **keys).train), masks)


def test_an_interpolated_mask_is_asked_about(tmp_path):
    def smeared(mask):
        image = Image.fromarray(255 * mask).resize((48, 36), Image.Resampling.NEAREST)
        return image.resize((32, 24), Image.Resampling.BILINEAR)

    write(tmp_path, smeared, classes=1)
    assert load(tmp_path, **answers(tmp_path)[0]).class_names == ("0", "255")


def test_255_beside_counted_classes_has_three_readings(tmp_path):
    masks = np.array(write(tmp_path, lambda x: Image.fromarray(np.where(x == 2, 255, x))))
    ignored, own, joined = (masks_of(load(tmp_path, **x).train) for x in answers(tmp_path))
    np.testing.assert_array_equal(ignored, np.where(masks == 2, 255, masks))
    np.testing.assert_array_equal(own, masks)
    np.testing.assert_array_equal(joined, masks > 0)
    with pytest.raises(CapsjaxError, match="255 may mark pixels without a label"):
        load(tmp_path, ignore_label="225")


def test_numbered_objects_are_asked_about(tmp_path):
    counts = iter(range(3, 9))
    columns = np.tile(np.arange(32, dtype=np.uint8) // 3, (24, 1))
    write(tmp_path, lambda _: Image.fromarray(columns * (columns <= next(counts))))
    assert [len(load(tmp_path, **keys).class_names) for keys in answers(tmp_path)] == [2, 9]


@pytest.mark.parametrize(
    "table",
    [
        "name,patient\n{rows}",
        "Our cases\n\nFile;Patient ID\n\n{rows}",
        "\ufeffimage\tscan\r\n{rows}",
    ],
)
def test_a_table_s_groups_stay_whole_in_folds(table, tmp_path):
    write(tmp_path, count=12)
    delimiter = next(x for x in ",;\t" if x in table)
    rows = "\n".join(f"{number:02}.png{delimiter}p{number % 4}" for number in range(12))
    (tmp_path / "cases.csv").write_text(table.format(rows=rows))
    for fold in range(4):
        paths = load(tmp_path, folds=4, fold=fold).test.paths
        assert len(paths) == 3
        assert len({int(path[-6:-4]) % 4 for path in paths}) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [("splits.csv", "id,split\n00,train\n01,Test\n04,test"), ("lists/test.txt", "01\n04\n")],
)
def test_a_split_in_a_table_or_a_list_is_honoured(name, text, tmp_path):
    write(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert [path[-6:-4] for path in load(tmp_path).test.paths] == ["01", "04"]


def test_a_list_is_honoured_among_many_other_tables(tmp_path):
    write(tmp_path)
    for number in range(12):
        (tmp_path / f"notes {number}.csv").write_text("scanner,year\nold,1999")
    (tmp_path / "test.txt").write_text("01\n04\n")
    assert [path[-6:-4] for path in load(tmp_path).test.paths] == ["01", "04"]


def test_an_image_with_a_list_s_name_does_not_hide_the_list(tmp_path):
    write(tmp_path)
    for kind in ("images", "masks"):
        (tmp_path / kind / "00.png").rename(tmp_path / kind / "test.png")
    (tmp_path / "test.txt").write_text("01\n04\n")
    assert [path[-6:-4] for path in load(tmp_path).test.paths] == ["01", "04"]


def test_the_fingerprint_follows_a_mask_that_has_only_moved(tmp_path):
    masks = write(tmp_path)
    before = load(tmp_path).fingerprint
    Image.fromarray(np.roll(masks[0], 1, 0)).save(tmp_path / "masks/00.png")
    assert load(tmp_path).fingerprint != before


TURNED = np.array([[0, 0, -1, 30], [1, 0, 0, -4], [0, -1, 0, 7], [0, 0, 0, 1]], float)


def write_volumes(root, affines, mask_affine=None):
    for folder in ("imagesTr", "labelsTr"):
        (root / folder).mkdir()
    for number, affine in enumerate(affines):
        values, mask = blobs(number, (16, 20, 24))
        name = f"scan_{number}.nii.gz"
        nibabel.Nifti1Image(values * np.float32(10**number), affine).to_filename(
            root / "imagesTr" / name
        )
        own = affine if mask_affine is None else mask_affine
        nibabel.Nifti1Image(mask.astype(">f4"), own).to_filename(root / "labelsTr" / name)


def test_volumes_of_any_orientation_spacing_and_scale_share_a_grid(tmp_path):
    write_volumes(tmp_path, [np.eye(4), TURNED, np.diag([2, 1, 1, 1])])
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "none", "1": "a", "2": "b"}})
    )
    dataset = load(tmp_path)
    to, cases = dataset.picture_format, dataset.train.attributes[CASES]
    assert dataset.class_names == ("none", "a", "b")
    assert [x.scan.values.shape[:3] for x in cases] == [(16, 20, 24), (24, 16, 20), (32, 20, 24)]
    for case in cases:
        standard = (case.scan.values - case.scan.mean) / case.scan.deviation
        np.testing.assert_allclose([standard.mean(), standard.std()], [0, 1], atol=1e-4)

    scan = read_scan(tmp_path / "imagesTr/scan_1.nii.gz", 3)
    (path := tmp_path / "mask.nii.gz").write_bytes(
        mask_file(as_stored(cases[1].mask, scan), scan, to)
    )
    np.testing.assert_array_equal(nibabel.load(path).dataobj, blobs(1, (16, 20, 24))[1])
    np.testing.assert_array_equal(nibabel.load(path).affine, TURNED)


def test_a_mask_that_lies_elsewhere_is_refused(tmp_path):
    write_volumes(tmp_path, [np.diag([-1, 1, 1, 1])], mask_affine=np.eye(4))
    with pytest.raises(CapsjaxError, match=r"labelsTr/scan_0.nii.gz lies elsewhere"):
        load(tmp_path)


@pytest.mark.parametrize("sides", [(40, 50), (20, 24, 28)])
def test_augmentation_moves_the_mask_with_its_image(sides):
    _, mask = blobs(0, sides)
    dataset = load("", ([100.0 * mask], [mask]), crop_size=16)
    (case,), to = dataset.train.attributes[CASES], dataset.picture_format
    changes, found = AugmentConfig(flip=True, rotation=90, zoom=0.4), 0
    for seed in range(40):
        values, labels = random_window(np.random.RandomState(seed), case, to, changes)
        levels = (values[..., 0] * case.scan.deviation + case.scan.mean) / 100
        assert {*np.unique(labels)} <= {-1, 0, 1, 2}
        is_flat = (abs(levels - levels.round()) < 1e-4) & (labels >= 0)
        assert (levels.round() == labels)[is_flat].mean() > 0.995
        assert is_flat.mean() > 0.3
        found += (labels > 0).any()
    assert found >= 20


def test_windows_favour_a_rare_foreground():
    mask = np.zeros((600, 600), np.uint8)
    mask[500:505, 30:35] = 1
    dataset = load("", ([mask], [mask]), crop_size=32)
    (case,), to = dataset.train.attributes[CASES], dataset.picture_format
    windows = [
        random_window(np.random.RandomState(x), case, to, AugmentConfig()) for x in range(60)
    ]
    assert 20 < sum(labels.any() for _, labels in windows) < 40


@pytest.mark.parametrize("sides", [(5, 9), (16, 16), (17, 100), (45, 16, 7)])
def test_windows_give_back_every_pixel_of_several_inputs(sides):
    random = np.random.default_rng(0)
    to = load("", [blobs(0, (24,) * len(sides))], crop_size=16).picture_format
    to = dataclasses.replace(to, mean=(0,), deviation=(1,))
    masks = [random.integers(0, 3, np.add(sides, extra)) for extra in (0, 20, 1)]

    def score(tiles):
        return -abs(windows_of(tiles, to, 3) - np.arange(3))

    found = segmented(score, [gridded(Scan(x[..., None]), to) for x in masks], to, 3)
    for mask, predicted in zip(masks, found, strict=True):
        np.testing.assert_array_equal(predicted, mask)


def test_large_structures_are_seen_smaller_and_predicted_on_their_own_grid():
    rows, columns = np.ogrid[:700, :900]
    mask = (np.hypot(rows - 300, columns - 500) < 200).astype(np.uint8)
    dataset = load("", ([255 * mask], [mask]))
    (case,), to = dataset.train.attributes[CASES], dataset.picture_format
    assert max(case.scan.values.shape) == 128

    def score(tiles):
        levels = windows_of(tiles, to, 2) * case.scan.deviation + case.scan.mean
        return np.concatenate([255 - levels, levels], -1)

    (predicted,) = segmented(score, [case.scan], to, 2)
    assert (predicted != mask).sum() < 0.005 * mask.sum()


@pytest.mark.parametrize("folder", ["1st_manual", "first [old] masks"])
def test_of_two_folders_of_masks_the_user_chooses(folder, tmp_path):
    vessels = write(tmp_path, mask=folder + "/{}.png")
    write(tmp_path, lambda x: Image.fromarray(x.clip(0, 1)), mask="mask/{}.png")
    first, second = (masks_of(load(tmp_path, **keys).train) for keys in answers(tmp_path))
    np.testing.assert_array_equal(first, vessels)
    np.testing.assert_array_equal(second, np.clip(vessels, 0, 1))


def test_a_second_mask_of_an_image_is_not_dropped(tmp_path):
    write(tmp_path, image="{}.png", mask="{}_mask.png")
    Image.new("L", (32, 24)).save(tmp_path / "02_mask_1.png")
    with pytest.raises(CapsjaxError, match=r"no image for .*02_mask_1.png"):
        load(tmp_path)


def test_patients_stay_whole_where_names_recur_and_all_have_a_blank_slice(tmp_path):
    lines = ["path,patient"]
    for number in range(8):
        write(tmp_path / f"visit{number}", count=3, first=10 * number)
        Image.new("L", (32, 24)).save(tmp_path / f"visit{number}/images/00.png")
        lines += [f"visit{number}/images/0{x}.png,{number // 2}" for x in range(3)]
    (tmp_path / "meta.csv").write_text("\n".join(lines))
    paths = load(tmp_path, validation_fraction=0.25).validation.paths
    assert len(paths) == 6
    assert len({int(re.search(r"visit(\d)", path)[1]) // 2 for path in paths}) == 1


def test_one_file_s_name_states_no_split_and_an_odd_split_is_asked_about(tmp_path):
    write(tmp_path)
    write(tmp_path, image="images/test{}.png", mask="masks/test{}.png", count=1, first=9)
    assert load(tmp_path).test is None
    (tmp_path / "cases.csv").write_text("name,split\n00,train\n01,external")
    assert answers(tmp_path) == [{"split_column": "none"}]


def test_a_rare_class_is_both_trained_on_and_validated():
    images, masks = zip(*(blobs(x, classes=max(2 - x // 2, 0)) for x in range(30)), strict=True)
    dataset = load("", (images, masks), validation_fraction=0.1)
    assert dataset.train.labels.sum(0).all()
    assert dataset.validation.labels.sum(0).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_photograph_is_read_as_a_viewer_shows_it(orientation, dtype, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    pixels = blobs(0)[0]
    Image.fromarray(pixels * dtype(np.iinfo(dtype).max // 255)).save(
        path := tmp_path / "a.png", exif=exif
    )
    shown = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(read_scan(path, 2).values[..., 0], shown)
    (as_pixels,) = read_pictures([path], PictureFormat(*shown.shape, 1))
    np.testing.assert_array_equal(as_pixels[..., 0], shown // (np.iinfo(dtype).max // 255))


def save_turned(path, orientation):
    """Stores the image so that a viewer shows it as before."""
    exif = Image.Exif()
    exif[274] = orientation
    stored = np.rot90(np.asarray(Image.open(path)), {3: 2, 6: 1}[orientation])
    Image.fromarray(stored).save(path, exif=exif)


def test_a_mask_that_fits_its_photograph_either_way_up_needs_a_witness(tmp_path):
    write(tmp_path)
    upright = [case.scan.values for case in load(tmp_path).train.attributes[CASES]]
    save_turned(tmp_path / "images/02.png", 3)
    with pytest.raises(CapsjaxError, match=r"EXIF tag turns or mirrors \S+02.png"):
        load(tmp_path)
    save_turned(tmp_path / "images/04.png", 6)
    cases = load(tmp_path).train.attributes[CASES]
    np.testing.assert_array_equal([case.scan.values for case in cases], upright)


def test_a_mask_with_its_photograph_s_orientation_turns_with_it(tmp_path):
    masks = write(tmp_path)
    for kind in ("images", "masks"):
        save_turned(tmp_path / kind / "02.png", 3)
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), masks)


@pytest.mark.parametrize("is_stray", [True, False])
def test_a_stray_pixel_or_a_second_white_is_asked_about(is_stray, tmp_path):
    masks = write(tmp_path, lambda x: Image.fromarray(255 * x), classes=1)
    odd = masks[0] * (255 if is_stray else 254)
    odd[20, 20] = 7 * is_stray
    Image.fromarray(odd).save(tmp_path / "masks/00.png")
    np.testing.assert_array_equal(masks_of(load(tmp_path, **answers(tmp_path)[0]).train), masks)


def test_a_table_that_lacks_some_images_groups_is_asked_about(tmp_path):
    write(tmp_path)
    (tmp_path / "cases.csv").write_text("name,patient\n00,a\n01,b\n02,b")
    assert answers(tmp_path) == [{"group_column": "none"}]


def stems(split):
    return [path.rpartition("/")[2].partition(".")[0] for path in split.paths]


def test_a_split_s_name_may_be_joined_to_its_masks_folder(tmp_path):
    write(tmp_path, image="train/{}.png", mask="trainannot/{}.png")
    test = write(tmp_path, image="test/{}.png", mask="testannot/{}.png", first=10, count=2)
    np.testing.assert_array_equal(masks_of(load(tmp_path).test), test)


def write_numbered(root, heading, row):
    """Images 0.png to 11.png, and a table in another order that holds out the first three."""
    write(root, count=12)
    for path in [*root.glob("*/*.png")]:
        path.rename(path.with_stem(str(int(path.stem))))
    rows = [
        row.format(at=at, next=at + 1, image=x) + (",test" if x < 3 else ",train")
        for at, x in enumerate(reversed(range(12)))
    ]
    (root / "meta.csv").write_text("\n".join([heading + ",split", *rows]))


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        (",image", "{at},{image}.png"),
        (",tile", "{at},{image}"),
        ("id,tile", "{next},{image}.png"),
        ("id,image_id", "{at},{image}"),
        ("", "{image}.png"),
    ],
)
def test_row_numbers_are_not_taken_for_names(heading, row, tmp_path):
    write_numbered(tmp_path, heading, row)
    assert stems(load(tmp_path).test) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("heading", "row", "message"),
    [
        ("id,tile", "{next},{image}", "Columns 1 and 2 .* name different images"),
        (",image", "{at},other{image}.png", "names none of the images"),
        (",image", "{next},other{image}.png", "names none of the images"),
    ],
)
def test_a_table_whose_images_are_in_doubt_is_refused(heading, row, message, tmp_path):
    write_numbered(tmp_path, heading, row)
    with pytest.raises(CapsjaxError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "name", "text"),
    [
        ("c_{}_0000", "c_{}", "test.txt", "c_01\nc_04"),
        ("case{}_slice0", "case{}_slice0", "test_ids.txt", "case1\ncase4"),
        ("case_{}_a", "case_{}_a", "meta.csv", "case,split\ncase_01,test\ncase_04,test"),
        ("0{}", "0{}", "meta.csv", "id,split\n0,train\n1,test\n4.0,test"),
        ("{}_sat", "{}_mask", "test.txt", "masks/01_mask.png\nmasks/04_mask.png"),
    ],
)
def test_a_list_may_shorten_the_names_or_give_the_masks(image, mask, name, text, tmp_path):
    write(tmp_path, image=f"images/{image}.png", mask=f"masks/{mask}.png", count=12)
    (tmp_path / name).write_text(text)
    assert stems(load(tmp_path).test) == [image.format("01"), image.format("04")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("my [lists]/test.txt", "x\ny"),
        ("meta.csv", "id,split\nx,train\ny,train\nz,test"),
        ("meta.csv", "id,patient\nx,a\ny,a\nz,b"),
    ],
)
def test_splits_or_patients_of_unknown_images_are_asked_about(name, text, tmp_path):
    write(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(CapsjaxError, match="names none of the images") as error:
        load(tmp_path)
    (keys,) = error.value.readings.values()
    assert len(load(tmp_path, **keys).train) == 6


def test_logs_and_lists_of_unlabelled_images_change_nothing(tmp_path):
    write(tmp_path)
    (tmp_path / "imagesTs").mkdir()
    Image.new("L", (32, 24)).save(tmp_path / "imagesTs/new.png")
    for name, text in {
        "test.txt": "new",
        "val_loss.csv": "1,0.5\n2,0.4",
        "log.csv": "epoch,phase\n7,train\n7,val\n8,train\n8,val",
        "sizes.csv": "split,images\ntrain,60\ntest,20",
    }.items():
        (tmp_path / name).write_text(text)
    assert len(load(tmp_path).train) == 6


@pytest.mark.parametrize("form", ["{part}/{kind}/p{patient}", "{kind}/{part}/p{patient}"])
def test_a_patient_s_folder_in_two_splits_is_asked_about(form, tmp_path):
    for patient in range(6):
        for at, part in enumerate(("train", "test")):
            own = form.format(part=part, patient=patient, kind="{kind}") + "/{{}}.png"
            names = {kind: own.format(kind=kind + "s") for kind in ("image", "mask")}
            write(tmp_path, count=2, first=4 * patient + 2 * at, **names)
    whole, regardless = answers(tmp_path)
    assert len((stated := load(tmp_path, **regardless)).test) == 12
    assert len(set(stated.train.groups)) == 6
    paths = load(tmp_path, **whole, folds=6, fold=0).test.paths
    assert len(paths) == 4
    assert len({path.split("/")[-2] for path in paths}) == 1
    for folder in [*tmp_path.glob("**/test/**/p?")]:
        folder.rename(folder.with_name(folder.name + "0"))
    assert len(load(tmp_path).test) == 12


@pytest.mark.parametrize("array", ["images", "masks"])
@pytest.mark.parametrize("affine", [TURNED, np.diag([-1, -1, 1, 1])])
def test_an_array_follows_the_voxel_order_of_its_nifti_partner(array, affine, tmp_path):
    mask = blobs(0, (16, 20, 24))[1]
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        if kind == array:
            np.save(tmp_path / kind / "a.npy", mask)
        else:
            nibabel.Nifti1Image(mask, affine).to_filename(tmp_path / kind / "a.nii.gz")
    (case,) = load(tmp_path).train.attributes[CASES]
    np.testing.assert_array_equal(case.scan.values[..., 0], case.mask)


@pytest.mark.parametrize("affine", [TURNED, np.diag([-1, 1, 1, 1])])
def test_an_array_has_the_voxel_order_of_the_training_files(affine, tmp_path):
    write_volumes(tmp_path, [affine, affine])
    dataset, file = load(tmp_path), tmp_path / "imagesTr/scan_1.nii.gz"
    to, case = dataset.picture_format, dataset.train.attributes[CASES][1]
    image, mask = np.asarray(nibabel.load(file).dataobj), blobs(1, (16, 20, 24))[1]
    scan = oriented(read_scan(image, 3), to)
    np.testing.assert_array_equal(scan.values, read_scan(file, 3).values)
    np.testing.assert_array_equal(as_stored(case.mask, scan), mask)
    again = read_cases(DataConfig(), ([image], [mask]), to).splits["train"]
    np.testing.assert_array_equal(masks_of(again), [case.mask])


def test_an_orientation_that_the_run_cannot_know_is_refused(tmp_path):
    write_volumes(tmp_path, [np.eye(4), TURNED])
    image, mask = blobs(0, (16, 20, 24))
    with pytest.raises(CapsjaxError, match="Give it as NIfTI"):
        oriented(read_scan(image, 3), load(tmp_path).picture_format)
    to = load("", ([image], [mask])).picture_format
    assert oriented(read_scan(tmp_path / "imagesTr/scan_0.nii.gz", 3), to).order == "RAS"
    with pytest.raises(CapsjaxError, match="trained on arrays"):
        oriented(read_scan(tmp_path / "imagesTr/scan_1.nii.gz", 3), to)


def test_arrays_beside_volumes_take_their_voxel_size_and_their_mask_s_order(tmp_path):
    write_volumes(tmp_path, [np.diag([-2, 1, 1, 1]), TURNED, TURNED])
    for number in (1, 2):
        image = nibabel.load(path := tmp_path / f"imagesTr/scan_{number}.nii.gz")
        np.save(tmp_path / f"imagesTr/scan_{number}.npy", np.asarray(image.dataobj))
        expected = read_scan(path, 3).values
        path.unlink()
    dataset = load(tmp_path)
    assert dataset.picture_format.spacing == (2, 1, 1)
    np.testing.assert_array_equal(dataset.train.attributes[CASES][2].scan.values, expected)


def test_a_volume_is_recognised_in_an_array_of_its_voxels(tmp_path):
    write_volumes(tmp_path, [TURNED])
    voxels = np.asarray(nibabel.load(tmp_path / "imagesTr/scan_0.nii.gz").dataobj)
    both = load(tmp_path), load("", ([voxels], [blobs(0, (16, 20, 24))[1]]))
    for one, other in (both, both[::-1]):
        assert Seen.of(one.train, one.picture_format).among(other.train).all()


def test_shared_statistics_convert_or_refuse_another_bit_depth():
    image, mask = blobs(0)
    to = load("", ([image], [mask]), normalize="per_channel").picture_format
    np.testing.assert_allclose(gridded(read_scan(image / 255, 2), to).values[..., 0], image, 1e-6)
    to = load("", ([image * np.uint16(257)], [mask]), normalize="per_channel").picture_format
    with pytest.raises(CapsjaxError, match="another scale"):
        gridded(read_scan(image, 2), to)


def test_a_pillow_image_of_a_tiff_on_its_side_is_read_as_its_file_is(tmp_path):
    Image.fromarray(blobs(0)[0]).save(path := tmp_path / "a.tif", tiffinfo={274: 6})
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_scan(image, 2).values[..., 0], np.rot90(blobs(0)[0], -1))
        assert image.filename == str(path)


def layer(*colours):
    return lambda mask: Image.fromarray(np.array(colours, np.uint8)[mask])


WHITE_LAYER = layer((255, 255, 255, 0), (255, 255, 255, 255))


def adaptive(mask):
    return Image.fromarray(255 * mask).convert("P", palette=Image.Palette.ADAPTIVE)


def grey(mask):
    return Image.fromarray(255 * mask)


@pytest.mark.parametrize(
    ("save", "other"),
    [(WHITE_LAYER, WHITE_LAYER), (layer((0, 0, 0, 0), (0, 0, 0, 255)),) * 2, (adaptive, grey)],
)
def test_masks_that_look_alike_or_empty_are_read_so(save, other, tmp_path):
    masks = write(tmp_path, save, classes=1)
    masks[0] = 0 * masks[0]
    for number in (0, 1):
        other(masks[number]).save(tmp_path / f"masks/0{number}.png")
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), masks)


def test_black_on_a_transparent_background_is_a_class(tmp_path):
    save = layer((0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 255))
    masks = write(tmp_path, save)
    masks[0] = masks[0] % 2
    save(masks[0]).save(tmp_path / "masks/00.png")
    dataset = load(tmp_path)
    np.testing.assert_array_equal(masks_of(dataset.train), masks)
    written = mask_file(masks[1], Scan(masks[1]), dataset.picture_format)
    np.testing.assert_array_equal(Image.open(io.BytesIO(written)), save(masks[1]))
    joined = load(tmp_path, mask_threshold="1")
    np.testing.assert_array_equal(masks_of(joined.train), np.clip(masks, 0, 1))
    Image.new("RGB", (32, 24)).save(tmp_path / "masks/00.png")
    with pytest.raises(CapsjaxError, match=r"may be the background of \S+00.png"):
        load(tmp_path)


def test_a_transparent_margin_leaves_black_the_background(tmp_path):
    save = layer((0, 0, 0, 255), (255, 255, 255, 255), (0, 0, 0, 0))
    masks = write(tmp_path, save)
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), np.equal(masks, 1))


def test_large_black_and_transparent_areas_are_asked_about(tmp_path):
    def save(mask):
        mask[:, :8] = 3
        return layer((0, 0, 0, 255), (0, 255, 0, 255), (255, 0, 0, 255), (9, 9, 9, 0))(mask)

    masks = np.array(write(tmp_path, save))
    ignored, black = (masks_of(load(tmp_path, **keys).train) for keys in answers(tmp_path))
    np.testing.assert_array_equal(ignored, np.array([0, 1, 2, 255])[masks])
    np.testing.assert_array_equal(black, np.array([1, 2, 3, 0])[masks])


@pytest.mark.parametrize("void", [3, 19, 255])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_palette_s_transparent_entry_can_be_ignored(void, is_named, tmp_path):
    def save(mask):
        mask[:, :2] = void
        image = with_palette(mask, np.pad(COLOURS, [(0, 253), (0, 0)], constant_values=99))
        image.info["transparency"] = void
        return image

    masks = np.array(write(tmp_path, save))
    found = load(tmp_path, ignore_label="transparent" if is_named else str(void))
    np.testing.assert_array_equal(masks_of(found.train), np.where(masks == void, 255, masks))


@pytest.mark.parametrize("hidden", [(0, 0, 0), (255, 255, 255), (71, 112, 76)])
@pytest.mark.parametrize("clear", [0, 1])
@pytest.mark.parametrize("threshold", ["", "1"])
def test_a_palette_s_transparent_entry_is_the_background(hidden, clear, threshold, tmp_path):
    def save(mask):
        colours = np.roll(np.array([hidden, (0, 0, 0)], np.uint8), clear, 0)
        image = with_palette(mask ^ clear, colours)
        image.info["transparency"] = clear
        return image

    masks = write(tmp_path, save, classes=1)
    np.testing.assert_array_equal(masks_of(load(tmp_path, mask_threshold=threshold).train), masks)


def test_colours_under_a_wholly_transparent_mask_count_only_if_no_mask_uses_alpha(tmp_path):
    masks = write(tmp_path, layer((0, 0, 0, 0), (255, 0, 0, 0)), classes=1)
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), masks)
    WHITE_LAYER(masks[0]).save(tmp_path / "masks/00.png")
    with pytest.raises(CapsjaxError, match="wholly transparent"):
        load(tmp_path)


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (200, 0, 0)])
def test_a_soft_transparent_edge_is_asked_about_and_cut_halfway(colour, tmp_path):
    def soft(mask):
        alpha = np.select([mask > 0, np.roll(mask, 1, 1) > 0], [255, 40]).astype(np.uint8)
        return Image.fromarray(np.dstack([np.full((*mask.shape, 3), colour, np.uint8), alpha]))

    masks = write(tmp_path, soft, classes=1)
    np.testing.assert_array_equal(masks_of(load(tmp_path, **answers(tmp_path)[0]).train), masks)


BINARY = [grey, adaptive, Image.fromarray, lambda mask: Image.fromarray(mask > 0), WHITE_LAYER]


@pytest.mark.parametrize("threshold", ["", "1", "128"])
@pytest.mark.parametrize("trained", BINARY[:3])
def test_a_binary_run_reads_any_two_valued_masks(trained, threshold, tmp_path):
    write(tmp_path / "own", trained, classes=1)
    to = load(tmp_path / "own").picture_format
    config = DataConfig(source=str(tmp_path / "new"), mask_threshold=threshold)
    for save in BINARY:
        masks = write(tmp_path / "new", save, classes=1)
        np.testing.assert_array_equal(masks_of(read_cases(config, None, to).splits["train"]), masks)


def test_a_binary_run_s_advice_on_more_values_works(tmp_path):
    write(tmp_path / "own", grey, classes=1)
    to, masks = load(tmp_path / "own").picture_format, write(tmp_path / "new")
    config = DataConfig(source=str(tmp_path / "new"))
    with pytest.raises(CapsjaxError, match="mask_threshold to the least foreground value"):
        read_cases(config, None, to)
    found = read_cases(dataclasses.replace(config, mask_threshold="1"), None, to)
    np.testing.assert_array_equal(masks_of(found.splits["train"]), np.clip(masks, 0, 1))


@pytest.mark.parametrize(
    "files",
    [
        {"test.csv": "id,name\nliver_01,liver\nlung_03,lung"},
        {"test.csv": "liver\nliver_01\nlung_03"},
        {"test.txt": "liver_01\nlung_03", "test_results.csv": "class,dice\nliver,0.8"},
        {"test.txt": "liver_01\nlung_03", "val.txt": "absent_1\nabsent_2"},
    ],
)
def test_a_word_that_many_names_start_with_moves_no_image(files, tmp_path):
    for first, organ in (0, "liver"), (4, "lung"):
        names = {"image": f"images/{organ}_{{}}.png", "mask": f"masks/{organ}_{{}}.png"}
        write(tmp_path, count=4, first=first, **names)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert stems(load(tmp_path).test) == ["liver_01", "lung_03"]


def test_grades_are_no_shortened_names(tmp_path):
    write(tmp_path)
    (tmp_path / "clinical.csv").write_text("patient,grade\nP0,1\nP1,2\nP2,1")
    assert load(tmp_path).train.groups is None


@pytest.mark.parametrize(("classes", "opacities"), [(1, [100, 161]), (2, [128, 255])])
def test_a_translucent_brush_and_the_soft_edges_of_classes_count_whole(
    classes, opacities, tmp_path
):
    def save(mask):
        alpha = np.resize(opacities, mask.shape) * (mask > 0)
        colours = np.array([(0, 0, 0), (0, 255, 0), (255, 0, 0)])[mask]
        return Image.fromarray(np.dstack([colours, alpha]).astype(np.uint8))

    masks = write(tmp_path, save, classes=classes)
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), masks)


def write_pair(root, image, mask):
    for folder, volume in (("images", image), ("masks", mask)):
        (root / folder).mkdir(exist_ok=True)
        volume.to_filename(root / folder / "a.nii.gz")


def test_a_mask_that_nibabel_stored_with_a_slope_keeps_its_classes(tmp_path):
    values, mask = blobs(0, (16, 20, 24))
    image, old = (nibabel.Nifti1Image(x, np.eye(4)) for x in (values, mask))
    write_pair(tmp_path, image, nibabel.Nifti1Image(old.get_fdata(), old.affine, old.header))
    assert load(tmp_path).class_names == ("0", "1", "2")


@pytest.mark.parametrize("kind", ["no orientation", "no units"])
def test_a_mask_whose_header_says_less_follows_its_image(kind, tmp_path):
    (values, mask), affine = blobs(0, (16, 20, 24)), np.eye(4)
    affine[:3, 3] = -7.5, -9.5, -11.5  # where NiBabel puts a volume without orientation, mirrored
    image = nibabel.Nifti1Image(values, affine)
    image.header["xyzt_units"] = 59 if kind == "no units" else 2  # microns, and an unknown time
    write_pair(tmp_path, image, nibabel.Nifti1Image(mask, affine if kind == "no units" else None))
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), [mask])


def test_a_volume_needs_every_modality_and_a_likely_voxel_size(tmp_path):
    values, mask = blobs(0, (16, 20, 24))
    three = nibabel.Nifti1Image(np.stack([values, values + 1, values + 2], -1), np.eye(4))
    write_pair(tmp_path, three, nibabel.Nifti1Image(mask, np.eye(4)))
    to = load(tmp_path).picture_format
    assert gridded(read_scan(three, 3), to).values.shape == three.shape
    with pytest.raises(CapsjaxError, match="1 channels, and the run has 3"):
        gridded(read_scan(values, 3), to)
    with pytest.raises(CapsjaxError, match="far less than the usual"):
        gridded(read_scan(nibabel.Nifti1Image(three.dataobj, np.diag([1e-3] * 3 + [1])), 3), to)


def test_a_class_that_dataset_json_calls_ignore_is_asked_about(tmp_path):
    write(tmp_path)
    labels = {"background": 0, "organ": 1, "ignore": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    with pytest.raises(CapsjaxError, match="ignore_label=2"):
        load(tmp_path)
    assert load(tmp_path, ignore_label="2").class_names == ("background", "organ")
    assert load(tmp_path, ignore_label="none").class_names == (*labels,)


def test_a_threshold_for_bytes_empties_no_mask_of_0_and_1(tmp_path):
    masks = write(tmp_path, lambda mask: Image.fromarray(255 * mask), classes=1)
    Image.fromarray(masks[0]).save(tmp_path / "masks/00.png")
    dataset = load(tmp_path, mask_threshold="128")
    np.testing.assert_array_equal(masks_of(dataset.train), masks)
    write(tmp_path, lambda mask: Image.fromarray(100 * mask), classes=1)
    keys = DataConfig(source=str(tmp_path), mask_threshold="128")
    with pytest.raises(CapsjaxError, match="No mask reaches"):
        read_cases(keys, None, dataset.picture_format)
    write(tmp_path, lambda mask: Image.fromarray(0 * mask))
    assert not read_cases(keys, None, dataset.picture_format).splits["train"].labels[:, 1].any()


def write_tiffs(root, save, **options):
    """Masks whose object covers 5/12 of the image, so that no area tells it from the background."""
    masks = np.array(write(root, mask="masks/{}.tif", classes=1))
    masks[:, 14:] = 1
    masks[:, :14] = 0
    for path, mask in zip(sorted((root / "masks").iterdir()), masks, strict=True):
        tifffile.imwrite(path, save(mask), **options)
    return masks


@pytest.mark.parametrize("threshold", ["", "1"])
@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda x: x > 0, {}),
        (lambda x: x * 255, {"photometric": "miniswhite"}),
        (lambda x: x.astype("u2"), {"photometric": "miniswhite"}),
        (lambda x: x * 255, {"colormap": np.tile(np.arange(256, dtype="u2")[::-1] * 257, (3, 1))}),
        (lambda x: x.astype("i2"), {"extratags": [(42113, "s", 0, "0", True)]}),
    ],
)
def test_a_tiff_mask_is_read_by_its_stored_values(save, options, threshold, tmp_path):
    masks = write_tiffs(tmp_path, save, **options)
    dataset = load(tmp_path, mask_threshold=threshold)
    np.testing.assert_array_equal(masks_of(dataset.train), masks)
    written = Image.open(io.BytesIO(mask_file(masks[0], Scan(masks[0]), dataset.picture_format)))
    np.testing.assert_array_equal(written, masks[0] if threshold else save(masks[0]))


@pytest.mark.parametrize("threshold", ["", "1"])
def test_a_fax_mask_is_read_as_it_is_displayed(threshold, tmp_path):
    masks = write_tiffs(tmp_path, lambda x: x)
    for path, mask in zip(sorted((tmp_path / "masks").iterdir())[::2], masks, strict=False):
        Image.fromarray(mask > 0).save(path, tiffinfo={262: 0}, compression="group4")
    np.testing.assert_array_equal(masks_of(load(tmp_path, mask_threshold=threshold).train), masks)


def test_a_run_that_read_masks_as_displayed_still_does(tmp_path):
    masks = write_tiffs(tmp_path, lambda x: x * 255, photometric="miniswhite")
    saved = dataclasses.asdict(load(tmp_path).picture_format) | {"mask_values": ["255", "0"]}
    del saved["uninverts_masks"]
    source = read_cases(DataConfig(source=str(tmp_path)), None, format_from_json(saved))
    np.testing.assert_array_equal(masks_of(source.splits["train"]), masks)


def test_a_float_no_data_value_can_be_ignored(tmp_path):
    def save(mask):
        return np.where(np.arange(32) < 4, np.finfo("f4").min, mask.astype("f4"))

    masks = write_tiffs(tmp_path, save, extratags=[(42113, "s", 0, "-3.4028234e+38", True)])
    masks[..., :4] = 255
    np.testing.assert_array_equal(masks_of(load(tmp_path, **answers(tmp_path)[0]).train), masks)


def test_mostly_white_masks_of_one_bit_are_asked_about(tmp_path):
    masks = write(tmp_path, lambda x: Image.fromarray(x == 0), classes=1)
    white, black = (masks_of(load(tmp_path, **keys).train) for keys in answers(tmp_path))
    np.testing.assert_array_equal(black, masks)
    np.testing.assert_array_equal(white, 1 - np.array(masks))


@pytest.mark.parametrize("tags", [[], [(42113, "s", 0, "65535", True)]])
def test_65535_may_be_ignored_as_255_may(tags, tmp_path):
    def save(mask):
        return np.where(np.arange(32) < 4, 65535, mask.astype("u2"))

    masks = write_tiffs(tmp_path, save, extratags=tags)
    masks[..., :4] = 255
    np.testing.assert_array_equal(masks_of(load(tmp_path, **answers(tmp_path)[0]).train), masks)


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("yes", [1, 255])
def test_one_hot_masks_are_no_volumes(axis, yes):
    one_hot = yes * np.moveaxis(np.eye(4)[blobs(0)[1]], 2, axis)
    with pytest.raises(CapsjaxError, match="one-hot"):
        load("", ([one_hot + 1], [one_hot]))


def test_one_number_in_two_colours_is_asked_about(tmp_path):
    masks = write(tmp_path, lambda x: with_palette(x, COLOURS), classes=1)
    with_palette(masks[0], COLOURS[::2]).save(tmp_path / "masks/00.png")
    by_colour, joined = (load(tmp_path, **keys) for keys in answers(tmp_path))
    assert by_colour.class_names == ("0", "0,128,0", "200,0,0")
    np.testing.assert_array_equal(masks_of(joined.train), masks)


def test_labelme_s_own_numbers_for_each_image_are_refused(tmp_path):
    write(tmp_path, image="{}_json/img.png", mask="{}_json/label.png")
    (tmp_path / "00_json/label_names.txt").write_text("_background_\ncat\ndog\n")
    (tmp_path / "01_json/label_names.txt").write_bytes(b"_background_\r\ncat")
    assert len(load(tmp_path).class_names) == 3
    (tmp_path / "02_json/label_names.txt").write_text("_background_\ndog\n")
    assert answers(tmp_path) == [{"mask_threshold": "1"}]


def test_a_sparse_fourth_channel_does_not_hide_the_others(tmp_path):
    image, mask = blobs(0)
    bands = np.dstack([image, image // 2, image // 3, 90 * mask])
    tifffile.imwrite(tmp_path / "a.tif", bands)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif", 2).values, bands)
    bands[..., :3] = 0  # now it is a faint drawing
    tifffile.imwrite(tmp_path / "a.tif", bands)
    assert (read_scan(tmp_path / "a.tif", 2).values[mask == 0] == 255).all()


def test_a_thin_cut_out_with_a_soft_edge_has_no_fourth_band():
    alpha = Image.new("L", (32, 24))
    alpha.paste(255, (12, 4, 19, 20))
    image = Image.fromarray(blobs(0)[0]).convert("RGB")
    image.putalpha(alpha.filter(ImageFilter.GaussianBlur(1)))
    assert (read_scan(image, 2).values[:, :6] == 255).all()
    image.putalpha(0)
    assert (read_scan(image, 2).values == 255).all()


@pytest.mark.parametrize("level", [0, 255])
def test_an_empty_or_saturated_fourth_band_is_kept_among_others(level, tmp_path):
    write(tmp_path, classes=1)
    for at, path in enumerate(sorted((tmp_path / "images").iterdir())):
        image, mask = blobs(at)
        bands = np.dstack([image, image // 2, image // 3, (90 if at else level) * (mask > 0)])
        Image.fromarray(bands.astype("u1")).save(path)
    case = load(tmp_path).train.attributes[CASES][0]
    np.testing.assert_array_equal(case.scan.values, Image.open(tmp_path / "images/00.png"))


@pytest.mark.parametrize("tag", ["-3.40282346639e+38", "-3.40282e+38", "-3.4028234663852886e+38"])
def test_a_rounded_no_data_value_does_not_spoil_the_scale(tag, tmp_path):
    values = np.full((8, 8), 7, np.float32)
    values[0] = np.finfo(np.float32).min
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, tag, True)])
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif", 2).values, 7)


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["{}/{}_4d", "{}/{}_frame1", "{}/{}_frame1_gt"], ["_frame1"]),
        (["{}/{}_rgb", "{}/{}_overlay", "{}/{}_seg"], ["_overlay", "_rgb"]),
        (["{}/img", "{}/label", "{}/label_viz"], ["img"]),
        (["img/{}_left", "gt/{}_gtFine_color", "gt/{}_gtFine_labelIds"], ["_left", "_left"]),
    ],
)
def test_kinds_of_file_that_have_no_partner_can_be_left_out(names, kept, tmp_path):
    for number, name in itertools.product(range(6), names):
        (path := tmp_path / f"{name.replace('{}', f'{number:03}')}.png").parent.mkdir(exist_ok=True)
        Image.fromarray(blobs(number)[1]).save(path)
    for keys, ending in zip(answers(tmp_path), kept, strict=True):
        paths = load(tmp_path, **keys).train.paths
        assert [path.endswith(f"{ending}.png") for path in paths] == [True] * 6


def test_no_kind_is_offered_for_leaving_out_where_one_mask_is_missing(tmp_path):
    for kind in "ab":
        write(tmp_path, image=f"images/{{}}_{kind}.png", mask=f"masks/{{}}_{kind}.png")
    (tmp_path / "masks/03_b.png").unlink()
    with pytest.raises(CapsjaxError, match=r"no mask for \S*03_b.png. An empty one"):
        load(tmp_path)


@pytest.mark.parametrize("colours", ["viridis", "gray"])
def test_masks_that_matplotlib_scaled_one_by_one_are_asked_about(colours, tmp_path):
    masks = [blobs(number, classes=1 + number % 2)[1] for number in range(6)]
    write(tmp_path)
    for number, mask in enumerate(masks):
        imsave(tmp_path / f"masks/{number:02}.png", mask, cmap=colours)
    assert answers(tmp_path) == [{"mask_threshold": "none"}]
    for number, mask in enumerate(masks):
        imsave(tmp_path / f"masks/{number:02}.png", mask, 0, 2, colours)
    found = masks_of(load(tmp_path, mask_threshold="none").train)
    np.testing.assert_array_equal(found, masks)


def test_a_masked_array_s_hidden_values_do_not_reach_the_network():
    values = np.ma.masked_equal(np.int16([[-9999, 2], [4, 6]]), -9999)
    np.testing.assert_array_equal(read_scan(values, 2).values[..., 0], [[4, 2], [4, 6]])


def test_an_empty_mask_with_a_transparent_margin_is_empty(tmp_path):
    def with_margin(mask):
        pixels = np.dstack([mask * 255] * 3 + [np.full_like(mask, 255)])
        pixels[:, -1] = 0
        return Image.fromarray(pixels)

    masks = write(tmp_path, with_margin, classes=1)
    with_margin(0 * masks[0]).save(tmp_path / "masks/00.png")
    np.testing.assert_array_equal(masks_of(load(tmp_path).train), [0 * masks[0], *masks[1:]])
    masks = write(tmp_path, lambda mask: Image.fromarray(mask * 255), classes=1)
    Image.fromarray(np.dstack([0 * masks[0]] * 3 + [masks[0] * 255])).save(
        tmp_path / "masks/00.png"
    )
    with pytest.raises(CapsjaxError, match="may be the background of"):
        load(tmp_path)


def test_white_of_one_bit_is_not_a_further_class(tmp_path):
    masks = write(tmp_path, FORMS["greys"])
    Image.fromarray(masks[0] == 2).save(tmp_path / "masks/00.png")
    with pytest.raises(CapsjaxError, match=r"00\.png has one bit"):
        load(tmp_path)


def test_a_shared_scale_of_floats_refuses_integers_such_as_a_dicom_file_stores():
    images, masks = map(np.array, zip(*map(blobs, range(6)), strict=True))
    stored = np.int16(images) * 10
    to = load("", (np.float32(stored) - 1024, masks), normalize="per_channel").picture_format
    with pytest.raises(CapsjaxError, match="int16 values"):
        gridded(read_scan(stored[0], 2), to)
    assert gridded(read_scan(stored[0] - 1024.0, 2), to).mean == to.mean


def test_only_a_header_with_a_form_states_an_orientation(tmp_path):
    for number, affine in enumerate([np.eye(4), None]):
        for name, values in zip(("images", "masks"), blobs(number, (16, 16, 8)), strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, affine), tmp_path / name / f"{number}.nii")
    assert [case.is_ras for case in load(tmp_path).train.attributes[CASES]] == [True, False]
