"""Cases whose channels are files of their own."""

import itertools
import json
import runpy

import nibabel
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import capsjax
from capsjax.cli import main
from capsjax.data.seen import Seen
from capsjax.data.segmentation.cases import CASES
from tests.data.samples import refusal
from tests.data.test_masks import blobs, load, masks_of
from tests.training.test_segmentation import config

BRATS = ("{0}/c_{0}_{1}.nii.gz", "{0}/c_{0}_seg.nii.gz", ["flair", "t1", "t1ce"])


def save(path, values, shift=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(values[..., 0]).save(path)
    else:
        affine = np.diag([-1.0, 1, 1, 1]) + shift * np.eye(4, k=3)
        nibabel.save(nibabel.Nifti1Image(values, affine), path)


def write(root, image, mask, modalities, numbers=range(6)):
    """Only the last modality shows the boxes. Returns each case's channels and mask."""
    cases = []
    for number in numbers:
        shown, labels = blobs(number, (16, 16, 8))
        random = np.random.default_rng(number)
        channels = [*random.integers(0, 99, (len(modalities) - 1, 16, 16, 8), np.uint8), shown]
        for modality, values in zip(modalities, channels, strict=True):
            save(root / image.format(f"{number:03}", modality), values)
        labels[:4, :4], labels[-4:, -4:] = 1, 2
        save(root / mask.format(f"{number:03}"), labels)
        cases.append((np.stack(channels, -1), labels))
    return cases


@pytest.mark.parametrize(
    "layout",
    [
        BRATS,
        (
            "B-{0}-000/B-{0}-000-{1}.nii",
            "B-{0}-000/B-{0}-000-seg.nii",
            ["t1c", "t1n", "t2f", "t2w"],
        ),
        ("imagesTr/c_{0}_{1}.nii.gz", "labelsTr/c_{0}.nii.gz", ["0000", "0001"]),
        ("imagesTr/c_{0}_{1}.png", "labelsTr/c_{0}.png", ["0000", "0001", "0002"]),
        ("{0}/{1}.nii.gz", "{0}/SEG.nii.gz", ["CT", "PET"]),
        ("imagesTr/c-{0}__{1}.nii", "labelsTr/c-{0}.nii", ["CT", "PT"]),
    ],
)
def test_a_case_s_files_are_its_channels(layout, tmp_path):
    turn = (lambda x: x[:, :, 0]) if layout[0].endswith("png") else (lambda x: x[::-1])
    channels, masks = ([*map(turn, x)] for x in zip(*write(tmp_path, *layout), strict=True))
    dataset = load(tmp_path)
    assert_array_equal([case.scan.values for case in dataset.train.attributes[CASES]], channels)
    assert_array_equal(masks_of(dataset.train), masks)
    assert dataset.picture_format.modalities == tuple(map(str.lower, layout[2]))
    assert dataset.picture_format.is_raw


def test_modalities_with_masks_of_their_own_stay_separate(tmp_path):
    for modality in ("t1", "t2"):
        write(tmp_path, "images/{}_{}.nii", f"masks/{{}}_{modality}.nii", [modality])
    dataset = load(tmp_path)
    assert (len(dataset.train), dataset.picture_format.channels) == (12, 1)


def test_a_pattern_leaves_a_modality_out(tmp_path):
    write(tmp_path, *BRATS)
    assert load(tmp_path, pattern="!_t1.").picture_format.modalities == ("flair", "t1ce")


def test_a_modality_that_is_missing_or_lies_elsewhere_is_named(tmp_path):
    write(tmp_path, *BRATS)
    (path := tmp_path / "003/c_003_t1.nii.gz").unlink()
    assert "c_003_flair.nii.gz has no file for t1." in refusal(load, tmp_path)
    save(path, np.ones((16, 16, 8), np.uint8), shift=3)
    assert "its t1 lies elsewhere" in refusal(load, tmp_path)
    save(path, np.ones((16, 16, 9), np.uint8))
    assert "its t1 is 16x16x9" in refusal(load, tmp_path)


def test_every_route_gives_a_case_the_same_mask(tmp_path):
    write(tmp_path / "data", *BRATS)
    capsjax.train(config(tmp_path / "data", train_epochs=1), run := tmp_path / "run")
    model, upper = capsjax.load(run), [x.upper() for x in BRATS[2]]
    ((channels, _),) = write(new := tmp_path / "new", "{}-{}.nii", "{}-seg.nii", upper, [9])
    (expected,) = model.predict(channels).masks
    assert len(np.unique(expected)) == 3
    assert_array_equal(model.predict(model.split(new)).masks, [expected])

    main(["predict", str(run), str(new), f"--output={tmp_path / 'out'}"])
    assert_array_equal(nibabel.load(tmp_path / "out/009.nii.gz").dataobj, expected)
    save(new / "stacked.nii", channels)
    save(new / "atlas.nii", channels[..., 0])
    assert_array_equal(model.predict(new).masks, [expected, expected])
    files = {x: new / f"009-{x}.nii" for x in reversed(upper)}
    for given in (files, [*files.values()]):
        assert_array_equal(model.predict(given).masks, [expected])
    assert "no file for flair, t1." in refusal(model.predict, files["T1CE"])
    assert "has the modalities t1, and" in refusal(model.predict, {"T1": files["T1"]})

    about = json.loads(capsjax.export(model, tmp_path / "m.onnx").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    segment = runpy.run_path(tmp_path / "m.onnx.reader.py")["segment"]
    served = segment(lambda x: session.run(None, {"images": x})[0], files, about)
    assert_array_equal(served, expected)

    write(other := tmp_path / "other", *BRATS[:2], ["t1c", "t1n", "t2f"], range(10, 16))
    for use in (model.predict, model.evaluate):
        assert "t1c, t1n, t2f, and the run needs flair, t1, t1ce" in refusal(use, other)


def test_a_case_is_known_by_any_of_its_modalities(tmp_path):
    write(tmp_path, *BRATS)
    sets = [load(tmp_path, pattern=x) for x in ("", "!_t1.", "!_t1. !_flair.")]
    for one, other in itertools.permutations(sets, 2):
        known = Seen.of(one.train.take(np.arange(2)), one.picture_format)
        assert known.among(other.train).tolist() == [True] * 2 + [False] * 4


def test_a_list_may_name_any_file_of_a_case(tmp_path):
    write(tmp_path, *BRATS)
    (tmp_path / "val.txt").write_text("c_001\nc_002")
    (tmp_path / "test.txt").write_text("c_004_t1ce.nii.gz\nc_005_t1.nii.gz")
    dataset = load(tmp_path)
    cases = [[x.split("/")[-2] for x in y.paths] for y in (dataset.validation, dataset.test)]
    assert cases == [["001", "002"], ["004", "005"]]


def test_numbered_slices_whose_masks_are_misnamed_are_no_modalities(tmp_path):
    for at in range(3):
        write(tmp_path, "images/{}_{}.png", f"masks/{{}}_{at}.png", [f"000{at}"], range(at, 6))
    assert "There is no mask for" in refusal(load, tmp_path)


def test_an_atlas_that_every_case_has_identifies_none(tmp_path):
    for name, numbers in (("a", range(6)), ("b", range(6, 12))):
        write(tmp_path / name, *BRATS, numbers)
        for path in (tmp_path / name).glob("*/*_t1.nii.gz"):
            save(path, blobs(99, (16, 16, 8))[0])
    first, later = load(tmp_path / "a"), load(tmp_path / "b")
    assert not Seen.of(first.train, first.picture_format).among(later.train).any()
