"""No held-out figure counts an image that a run or its ancestors have trained on."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import capsjax
from capsjax import CapsjaxError
from capsjax.config.schema import DataConfig
from capsjax.data import PictureFormat, Split, load_dataset
from capsjax.data.seen import Seen
from tests.tiny import CLASSES, shapes, tiny_config


def add(folder, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[label] / f"new{index}.png")
    return folder


def names(split):
    return {path.rpartition("/train/")[2] for path in split.paths}


def assert_only_validation_is_left(model, folder):
    with pytest.raises(CapsjaxError, match=r"All 24 images .* chose the checkpoint"):
        model.evaluate(folder)


def as_format_1(run):
    (run / "image_hashes.npz").unlink()
    content = json.loads((run / "config.json").read_text())
    for key in ("first_format", "starting_weights", "code"):
        del content[key]
    (run / "config.json").write_text(json.dumps(content | {"format_version": 1}))
    return run


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


@pytest.fixture(scope="module")
def model(run):
    return capsjax.load(run)


@pytest.mark.slow
@pytest.mark.parametrize("is_format_1", [False, True])
def test_fine_tuning_validates_on_nothing_that_an_ancestor_has_learned(
    is_format_1, model, copy, pictures, tmp_path
):
    trained, parent = names(model.split("train")), as_format_1(copy) if is_format_1 else copy
    data = shutil.copytree(pictures, tmp_path / "data")
    for seed in (2, 3):
        add(data / "train", *shapes(4 * seed, seed))  # which replaces the last generation's
        changes = {"train.init_from": parent, "train.max_steps": 1}
        capsjax.train(tiny_config(data, changes), child := tmp_path / f"child{seed}")
        shutil.rmtree(parent)
        held = names(capsjax.load(parent := child).split("validation"))
        assert held
        assert not held & trained
    assert_only_validation_is_left(capsjax.load(parent), pictures / "train")


def test_images_are_known_at_another_size():
    images, labels = shapes(20)
    first = load_dataset(DataConfig(image_size=8), (images[::2], labels[::2]))
    seen = Seen.of(first.train, first.picture_format)
    second = load_dataset(DataConfig(), (images, labels), seen=seen)
    rows = [(images == x).all((1, 2, 3)).argmax() for x in second.validation.images]
    small = load_dataset(DataConfig(image_size=8, validation_fraction=0), (images, labels)).train
    assert len(rows) == 6
    assert not seen.among(small.take(np.array(rows))).any()


def test_a_file_is_known_whatever_pixels_it_gives(pictures):
    small, large = (load_dataset(DataConfig(str(pictures), image_size=x)) for x in (8, 12))
    assert Seen.of(small.train, small.picture_format).among(large.train).all()
    assert not Seen.of(small.train, small.picture_format).among(large.test).any()


def seen_of(images):
    return Seen.of(Split(images, np.zeros(len(images), int)), PictureFormat(12, 12, 3))


def test_stated_splits_share_no_image_with_each_other_or_an_ancestor():
    (old, labels), (new, _), (fresh, _) = (shapes(2, seed) for seed in range(3))
    mixed = np.stack([old[0], new[1], fresh[2], fresh[3]]), labels[:4]
    data = {"train": (new, labels), "validation": (fresh[3:], labels[3:]), "test": mixed}
    dataset = load_dataset(DataConfig(), data, seen=seen_of(old))
    np.testing.assert_array_equal(dataset.test.images, mixed[0][1:])
    np.testing.assert_array_equal(dataset.validation.images, fresh[4:])
    np.testing.assert_array_equal(dataset.train.images, np.delete(new, 1, 0))


def test_a_group_with_one_learned_image_is_not_held_out(tmp_path):
    images, labels = shapes(24)
    np.savez(tmp_path / "a.npz", images=images, labels=labels, groups=np.arange(72) // 2)
    config = DataConfig(str(tmp_path / "a.npz"), validation_fraction=0.3)
    held = load_dataset(config, seen=seen_of(images[::4])).validation
    assert len(held) >= 12
    assert not seen_of(images[1::4]).among(held).any()


def test_copies_are_held_out_together():
    images, labels = (np.repeat(x, 2, 0) for x in shapes(10))
    dataset = load_dataset(DataConfig(), (images, labels))
    assert len(dataset.validation) == 6
    assert not seen_of(dataset.train.images).among(dataset.validation).any()


def test_folds_of_learned_images_are_refused():
    images, labels = shapes(4)
    with pytest.raises(CapsjaxError, match="nothing to score"):
        load_dataset(DataConfig(folds=2), (images, labels), seen=seen_of(images))


def test_evaluate_counts_only_what_is_new(model, pictures, tmp_path):
    assert_only_validation_is_left(model, pictures / "train")
    trained = model.split("train")
    with pytest.raises(CapsjaxError, match=r"All 72 images .* trained on"):
        model.evaluate(add(tmp_path / "renamed", trained.images, trained.labels))
    images, labels = shapes(1, seed=9)
    np.savez(
        tmp_path / "a.npz",
        images=np.concatenate([trained.images, images]),
        labels=np.array(CLASSES)[np.concatenate([trained.labels, labels])],
    )
    assert model.evaluate(tmp_path / "a.npz").examples == 3


def test_a_run_of_format_1_whose_data_has_changed_trusts_none_of_it(copy, pictures, tmp_path):
    data, record = shutil.copytree(pictures, tmp_path / "data"), as_format_1(copy) / "config.json"
    record.write_text(record.read_text().replace(str(pictures), str(data)))
    assert_only_validation_is_left(capsjax.load(copy), data / "train")
    add(data / "train", *shapes(1, seed=9))
    with pytest.raises(CapsjaxError, match="trained on"):
        capsjax.load(copy).evaluate(data / "train")
    assert capsjax.load(copy).evaluate(data / "test").examples == 21


def test_calibrate_never_fits_on_the_test_split(copy, pictures, tmp_path):
    model = capsjax.load(copy)
    on_validation = model.calibration.coefficients
    with pytest.raises(CapsjaxError, match="in the test split"):
        model.calibrate(shutil.copytree(pictures / "test", tmp_path / "held"))
    model.calibrate(pictures)  # of which only the validation images are left
    assert model.calibration.coefficients == pytest.approx(on_validation, rel=1e-2, abs=1e-2)

    for seed, part in enumerate(("train", "val", "test"), 5):
        add(tmp_path / "other" / part, *shapes(4, seed))
    model.calibrate(tmp_path / "other/val")
    expected = model.calibration.coefficients
    model.calibrate(tmp_path / "other")
    assert model.calibration.coefficients == expected


def test_numbers_are_not_taken_for_a_runs_named_classes(model, tmp_path):
    images, labels = shapes(1, seed=9)
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    with pytest.raises(CapsjaxError, match=r"label 0 is a number.*class_names"):
        model.evaluate(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", images=images, labels=2 - labels, class_names=CLASSES[::-1])
    assert model.split(tmp_path / "a.npz").labels.tolist() == labels.tolist()
