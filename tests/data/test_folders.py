"""Folders of class folders, and their cache."""

import os
import shutil
import subprocess
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from capsjax.data import PictureFormat, assembling, load_labelled, padded_batches, storing
from capsjax.data.named.gtsrb import GTSRB
from tests.data.samples import class_folders, load, noise, refusal, save

PETS = {"cat": 4, "dog": 6}


def test_mixed_pictures_load_and_the_broken_one_is_named_every_time(tmp_path, caplog):
    save(tmp_path / "a/big.JPG", noise(256, 300, 3))
    save(tmp_path / "b/grey.png", noise(20, 9))
    save(tmp_path / "c/deeper/alpha.png", noise(40, 40, 4))
    save(tmp_path / "preview.png", noise(4, 4))
    (tmp_path / "b/broken.png").write_bytes(b"\x89PNG")
    (tmp_path / "b/notes.md").write_bytes(b"none")
    for _ in range(2):
        caplog.clear()
        dataset = load(tmp_path)
        assert dataset.train.images.shape == (3, 64, 64, 3)
        assert dataset.train.labels.tolist() == [0, 1, 2]
        assert [Path(p).name for p in dataset.train.paths] == ["big.JPG", "grey.png", "alpha.png"]
        assert all(name in caplog.text for name in ("broken.png", "notes.md", "preview.png"))
        assert f"5 images in {tmp_path}: 3 train, 2 left out; 3 classes, 64x64x3." in caplog.text


@pytest.mark.parametrize(
    ("shape", "image_size", "expected"),
    [
        ((8, 12), None, (8, 12, 1)),
        ((8, 12, 3), 5, (5, 5, 3)),
        ((8, 12, 3), (4, 6), (4, 6, 3)),
        ((8, 200), None, (64, 64, 1)),
    ],
)
def test_size_and_channels_follow_from_the_data(tmp_path, shape, image_size, expected):
    class_folders(tmp_path, {"a": 1, "b": 1}, shape)
    assert load(tmp_path, image_size=image_size).picture_format.shape == expected


def test_palettes_and_orientation_do_not_change_the_format(tmp_path):
    grey, exif = noise(6, 10), Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a/1.gif", Image.fromarray(grey).convert("P"))
    save(tmp_path / "b/1.png", np.rot90(grey), exif=exif)
    assert_array_equal(load(tmp_path).train.images[..., 0], [grey, grey])


def test_litter_and_a_move_change_nothing(tmp_path, caplog):
    pictures = class_folders(tmp_path / "clean", PETS)
    clean = load(tmp_path / "clean")
    assert_array_equal(clean.train.images, pictures)
    root = shutil.copytree(tmp_path / "clean", tmp_path / ".moved", copy_function=shutil.copy)
    for name in ("__MACOSX/cat/._0.png", "cat/.ipynb_checkpoints/0.png", "$RECYCLE.BIN/1.png"):
        save(root / name, noise(3, 3))
    for name in (".DS_Store", "._000.png", "Thumbs.db", "desktop.ini", "000.png:Zone.Identifier"):
        (root / "cat" / name).write_bytes(b"\0")
    before = sorted(root.rglob("*"))
    assert load(root).fingerprint == clean.fingerprint
    assert "WARNING" not in caplog.text
    assert sorted(root.rglob("*")) == before


def test_names_in_any_script_and_either_unicode_form(tmp_path):
    names = ["crème", "кот", "猫 [1]"]
    class_folders(tmp_path / "train", dict.fromkeys(names, 1))
    class_folders(tmp_path / "test", {unicodedata.normalize("NFD", "crème"): 2}, seed=1)
    dataset = load(tmp_path)
    assert dataset.class_names == tuple(names)
    assert dataset.test.labels.tolist() == [0, 0]


def test_numbered_classes_are_in_numeric_order(tmp_path):
    class_folders(tmp_path, {"1": 1, "10": 1, "2": 1})
    dataset = load(tmp_path)
    assert dataset.class_names == ("1", "2", "10")
    assert dataset.train.labels.tolist() == [0, 2, 1]


def test_a_class_may_be_called_train(tmp_path):
    class_folders(tmp_path, {"bus": 1, "train": 1})
    assert load(tmp_path).class_names == ("bus", "train")


@pytest.mark.parametrize(
    ("folders", "fraction", "sizes"),
    [
        (("train",), 0.0, (10, None, None)),
        (("train",), 0.2, (8, 2, None)),
        (("Train", "TEST"), 0.2, (8, 2, 3)),
        (("train", "val"), 0.2, (8, 2, 3)),
        (("training", "valid"), 0.0, (10, None, 3)),
        (("train", "validation", "test"), 0.2, (10, 3, 5)),
    ],
)
def test_which_folder_is_which_split(tmp_path, folders, fraction, sizes):
    for seed, (folder, counts) in enumerate(
        zip(folders, (PETS, {"cat": 3}, {"dog": 5}), strict=False)
    ):
        class_folders(tmp_path / folder, counts, seed=seed)
    dataset = load(tmp_path, validation_fraction=fraction)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert tuple(split and len(split) for split in splits) == sizes


def test_a_test_picture_that_is_also_in_training_is_named_and_not_trained_on(tmp_path, caplog):
    pictures = class_folders(tmp_path / "train", PETS)
    save(tmp_path / "test/cat/copy.bmp", pictures[7])
    save(tmp_path / "test/cat/new.bmp", ~pictures[7])
    dataset = load(tmp_path)
    assert len(dataset.test) == 2
    assert_array_equal(dataset.train.images, np.delete(pictures, 7, 0))
    assert "Left out 1 of the 10 train images, which are also in the test split" in caplog.text
    assert "dog/003.png" in caplog.text
    shutil.copytree(tmp_path / "train/cat", tmp_path / "test/cat", dirs_exist_ok=True)
    assert "All of the class 'cat' is also in the test split" in refusal(load, tmp_path)


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({}, "no images"),
        ({"cat": 0, "dog": 0}, "no images"),
        ({"cat": 2}, "only one class"),
        ({"cat": 2, "dog": 1, "emu": 0}, "Empty class in"),
        ({"train/cat": 1, "train/dog": 1, "test/emu": 1}, "'emu' is only in the test split"),
        ({"train/cat": 1, "train/dog": 1, "val/Cat": 1}, "Is it 'cat'?"),
        ({"val/cat": 1, "test/dog": 1}, "no training images"),
        ({"train": 1, "test": 1}, "have no labels"),
    ],
)
def test_refusals_come_before_any_decoding(tmp_path, monkeypatch, counts, cause):
    class_folders(tmp_path, counts)
    monkeypatch.delattr(storing, "Survey")
    assert cause in refusal(load, tmp_path)


def test_a_class_of_broken_pictures_is_refused(tmp_path):
    class_folders(tmp_path, {**PETS, "emu": 0})
    (tmp_path / "emu/cut.jpg").touch()
    message = refusal(load, tmp_path)
    assert "'emu'" in message
    assert "cut.jpg" in message


@pytest.mark.parametrize(("name", "mend"), [("a.zip", "Unpack it"), ("a.xls", "CSV UTF-8")])
def test_other_files_get_advice(tmp_path, name, mend):
    (tmp_path / name).touch()
    assert mend in refusal(load, tmp_path / name)


def test_a_second_load_decodes_nothing(tmp_path, monkeypatch):
    class_folders(tmp_path, PETS)
    first = load(tmp_path)
    monkeypatch.delattr(storing, "Survey")
    second = load(tmp_path)
    assert (second.fingerprint, second.train.paths) == (first.fingerprint, first.train.paths)
    assert_array_equal(second.train.images, first.train.images)


def test_the_cache_notices_every_change(tmp_path):
    class_folders(tmp_path, PETS)
    path = save(tmp_path / "cat/000.bmp", noise(8, 8, 3, seed=1))
    fingerprints = [load(tmp_path).fingerprint]

    status, pixels = path.stat(), noise(8, 8, 3, seed=2)
    save(path, pixels)  # of the same size, and then the same mtime
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(load(tmp_path).train.images[0], pixels)
    for change in (
        lambda: None,
        lambda: path.rename(tmp_path / "dog/000.bmp"),
        (tmp_path / "dog/001.png").unlink,
        lambda: (tmp_path / "dog").rename(tmp_path / "dogs"),
    ):
        change()
        fingerprints.append(load(tmp_path).fingerprint)
    assert len(set(fingerprints)) == 5
    assert len(list(Path(os.environ["CAPSJAX_CACHE_DIR"]).rglob("index.json"))) == 1


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["train", "train.npz", "index.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:192],
        lambda content: bytes(len(content)),
        lambda content: content[:200] + bytes([content[200] ^ 1]) + content[201:],
        lambda content: content.replace(b'"cat"', b'"cow"'),
        lambda content: b"[]",
    ],
)
def test_a_damaged_cache_is_made_again(tmp_path, name, damage):
    pictures = class_folders(tmp_path, PETS)
    sound = load(tmp_path)
    path = next(Path(os.environ["CAPSJAX_CACHE_DIR"]).rglob(name))
    path.write_bytes(damage(path.read_bytes()))
    again = load(tmp_path)
    assert_array_equal(again.train.images, pictures)
    assert (again.fingerprint, again.train.paths) == (sound.fingerprint, sound.train.paths)


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    class_folders(tmp_path, PETS)
    monkeypatch.setenv("CAPSJAX_CACHE_DIR", str(tmp_path / "cat/000.png"))
    assert "set CAPSJAX_CACHE_DIR" in refusal(load, tmp_path)


@pytest.mark.slow
def test_several_jobs_may_prepare_the_same_data(tmp_path):
    class_folders(tmp_path, {"cat": 200, "dog": 200})
    script = (
        "import sys; from capsjax.data import load_dataset;"
        "from capsjax.config.schema import DataConfig;"
        "print(flush=True); input(); print(load_dataset(DataConfig(sys.argv[1])).fingerprint)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) for _ in range(3)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:  # all start at once
        print(file=job.stdin, flush=True)
    printed = [job.communicate()[0].strip() for job in jobs]
    assert printed == [load(tmp_path, validation_fraction=0.1).fingerprint] * 3


def test_streamed_images_equal_those_in_memory(tmp_path, monkeypatch):
    class_folders(tmp_path, PETS)
    held = load(tmp_path, validation_fraction=0.3)
    monkeypatch.setattr(assembling, "MEMORY_LIMIT", 100)
    streamed = load(tmp_path, validation_fraction=0.3)
    shutil.rmtree(os.environ["CAPSJAX_CACHE_DIR"])  # which a running job survives
    assert streamed.fingerprint == held.fingerprint
    assert not isinstance(streamed.train.images, np.ndarray)
    assert streamed.train.images.shape == held.train.images.shape == (7, 8, 8, 3)
    for index in (slice(None), slice(5, 99), slice(0), np.array([6, 0, 0, -2]), 3):
        assert_array_equal(streamed.train.images[index], held.train.images[index], strict=True)
    assert_array_equal(streamed.validation.images, held.validation.images)


def test_streaming_never_holds_the_whole_set(tmp_path, monkeypatch):
    images = np.lib.stride_tricks.as_strided(noise(20_000), (4000, 64, 64, 3), (1, 192, 3, 1))
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "labels.npy", np.arange(4000) % 2)
    monkeypatch.setattr(assembling, "MEMORY_LIMIT", 100)
    tracemalloc.start()
    try:
        dataset = load(tmp_path, validation_fraction=0.1)
        assert sum(count for _, count in padded_batches(dataset.train.images, 64)) == 3600
        assert tracemalloc.get_traced_memory()[1] < images.size / 2
    finally:
        tracemalloc.stop()


def test_labelled_pictures_take_the_runs_classes_and_format(tmp_path):
    class_folders(tmp_path / "some", {"dog": 2, "emu": 1, "yak": 0}, shape=(9, 9))
    classes, picture_format = ("emu", "cat", "dog"), PictureFormat(4, 6, 3)
    split = load_labelled(tmp_path / "some", picture_format, classes)
    assert split.labels.tolist() == [2, 2, 0]
    assert split.images.shape == (3, 4, 6, 3)

    class_folders(tmp_path / "whole", {"train/yak": 1, "val/dog": 1, "test/cat": 2})
    assert load_labelled(tmp_path / "whole", picture_format, classes).labels.tolist() == [1, 1]
    class_folders(tmp_path / "typo", {"dogs": 1})
    assert "mean 'dog'?" in refusal(load_labelled, tmp_path / "typo", picture_format, classes)


def test_a_numbered_label_is_a_name_or_a_datasets_official_number(tmp_path):
    class_folders(tmp_path, {"00001": 1, "00002": 1})
    picture_format = PictureFormat(8, 8, 3)
    assert "is a number" in refusal(load_labelled, tmp_path, picture_format, ("a", "b", "c"))
    assert load_labelled(tmp_path, picture_format, GTSRB.class_names).labels.tolist() == [1, 2]
    assert load_labelled(tmp_path, picture_format, ("1", "2", "3")).labels.tolist() == [0, 1]
    assert "'00002'" in refusal(load_labelled, tmp_path, picture_format, ("1", "5", "9"))
