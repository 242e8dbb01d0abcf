"""The named datasets, from small files in their official formats."""

import gzip
import io
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import capsjax.data
from capsjax.data import load_labelled
from capsjax.data.named import DATASETS
from tests.data import samples
from tests.data.samples import load, pack, refusal


def assert_holds(dataset, expected):
    for name in ("train", "test"):
        split, (images, labels) = getattr(dataset, name), expected[name]
        assert_array_equal(split.images, images)
        assert_array_equal(split.labels, labels)
        assert (split.images.dtype, split.labels.dtype) == (np.uint8, np.int32)


def prepared():
    return list(Path(os.environ["TFDS_DATA_DIR"]).rglob("*.array_record*"))


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("mnist", samples.write_mnist, {}),
        ("fashion_mnist", samples.write_mnist, {"packed": False}),
        ("gtsrb", samples.write_gtsrb, {}),
        ("gtsrb_final", samples.write_gtsrb, {"training": "Final_Training/Images"}),
        ("cifar10", samples.write_cifar10, {}),
        ("svhn", samples.write_svhn, {}),
        ("imagewoof", samples.write_imagewoof, {}),
    ],
)
def test_pixels_labels_and_order_are_the_files(tmp_path, caplog, capsys, name, write, options):
    expected = write(tmp_path / "somewhere below", **options)
    assert_holds(load(name, raw_dir=tmp_path), expected)
    assert f"{DATASETS[name].counts['train']:,} train" in caplog.text  # this is only a part
    assert capsys.readouterr().out == ""


def test_archives_give_what_their_content_gives(tmp_path):
    loose, packed = tmp_path / "loose", tmp_path / "packed"
    expected = {
        "gtsrb": samples.write_gtsrb(loose),
        "cifar10": samples.write_cifar10(loose),
        "imagewoof": samples.write_imagewoof(loose),
    }
    pack(packed / "GTSRB-Training_fixed.zip", loose, "GTSRB/Training")
    pack(packed / "GTSRB_Final_Test_Images.zip", loose, "GTSRB/Final_Test")
    pack(packed / "GTSRB_Final_Test_GT.zip", loose, "GT-final_test.csv")
    pack(packed / "cifar-10-binary.tar.gz", loose, "cifar-10-batches-bin")
    pack(packed / "imagewoof2-320.tgz", loose, "imagewoof2-320")
    before = sorted(packed.rglob("*"))
    inner = {"gtsrb": "GTSRB", "cifar10": "cifar-10-batches-bin", "imagewoof": "imagewoof2-320"}
    for name, splits in expected.items():
        assert_holds(load(name, raw_dir=packed), splits)
        assert_holds(load(name, raw_dir=loose / inner[name]), splits)
    assert sorted(packed.rglob("*")) == before
    assert not list(Path(os.environ["TFDS_DATA_DIR"]).rglob("unpacked*"))


def test_gtsrb_is_stretched_from_its_originals_without_antialiasing(tmp_path):
    originals = samples.write_gtsrb(tmp_path, side=96)["train"][0]
    dataset = load("gtsrb", raw_dir=tmp_path)
    assert_array_equal(dataset.train.images, originals[:, 1::3, 1::3])
    assert_array_equal(load("gtsrb", raw_dir=tmp_path, image_size=96).train.images, originals)
    assert len(set(dataset.class_names)) == 43
    assert [dataset.class_names[n] for n in (14, 25, 38)] == ["stop", "road works", "keep right"]
    path = tmp_path / "GTSRB/Training/00000/00000_00000.ppm"
    assert_array_equal(
        capsjax.data.read_pictures([path], dataset.picture_format), dataset.train.images[:1]
    )


def test_a_gtsrb_track_stays_on_one_side(tmp_path):
    samples.write_gtsrb(tmp_path)
    dataset = load("gtsrb", raw_dir=tmp_path, validation_fraction=0.25)
    assert_array_equal(dataset.validation.labels, [0, 0, 14, 14, 42, 42])
    assert len(set(dataset.validation.groups)) == 3
    assert not set(dataset.validation.groups) & set(dataset.train.groups)


def test_svhn_extra_joins_the_training_split(tmp_path):
    expected = samples.write_svhn(tmp_path)
    dataset = load("svhn_extra", raw_dir=tmp_path)
    assert_array_equal(dataset.train.labels, [1, 0, 9, 0, 4, 7])
    assert_array_equal(dataset.train.images[5:], expected["extra"][0])


def test_smallnorb_has_an_example_for_each_camera_with_its_pose(tmp_path):
    expected = samples.write_smallnorb(tmp_path)
    assert_holds(load("smallnorb", raw_dir=tmp_path, image_size=96), expected)
    load("smallnorb", raw_dir=tmp_path)
    dataset = load("smallnorb", raw_dir=tmp_path, validation_fraction=0.5)  # from the cache
    assert dataset.test.images.shape == (20, 48, 48, 1)
    poses = {name: values[4:8].tolist() for name, values in dataset.test.attributes.items()}
    assert poses == {
        "source_row": [4, 5, 6, 7],
        "instance": [0, 0, 0, 0],
        "elevation": [40, 40, 45, 45],
        "azimuth": [40, 40, 60, 60],
        "lighting": [2, 2, 3, 3],
        "camera": [0, 1, 0, 1],
        "is_new_view": [True] * 4,  # the training images with these angles went to validation
    }
    train, validation = (
        set(zip(split.labels, split.attributes["instance"], strict=True))
        for split in (dataset.train, dataset.validation)
    )
    assert len(train) == len(validation) == 5
    assert not train & validation


def test_a_run_on_imagewoof_can_be_scored_on_its_official_folders(tmp_path):
    samples.write_imagewoof(tmp_path)
    dataset = load("imagewoof", raw_dir=tmp_path)
    split = load_labelled(tmp_path / "imagewoof2-320", dataset.picture_format, dataset.class_names)
    assert [dataset.class_names[label] for label in split.labels] == ["Shih-Tzu", "dingo"]
    assert_array_equal(split.images, dataset.test.images)


def test_other_or_changed_raw_files_are_prepared_again(tmp_path):
    for folder, seed in (("a", 1), ("b", 2), ("a", 3)):
        expected = samples.write_mnist(tmp_path / folder, seed=seed)
        assert_holds(load("mnist", raw_dir=tmp_path / folder), expected)
    assert len(prepared()) == 4  # two splits of two folders: the stale copy is gone


def test_a_whole_copy_that_was_prepared_spares_the_download(tmp_path, monkeypatch):
    from capsjax.data.builders import BUILDERS

    whole = replace(DATASETS["mnist"], counts={"train": 20, "test": 10})
    monkeypatch.setitem(DATASETS, "mnist", whole)
    monkeypatch.setattr(BUILDERS["mnist"], "dataset", whole)
    expected = samples.write_mnist(tmp_path / "raw")
    load("mnist", raw_dir=tmp_path / "raw")
    shutil.rmtree(tmp_path / "raw")
    assert_holds(load("mnist"), expected)


def test_tfds_reads_what_was_prepared(tmp_path):
    import tensorflow_datasets as tfds

    images, labels = samples.write_mnist(tmp_path)["test"]
    load("mnist", raw_dir=tmp_path)
    example = tfds.builder_from_directory(prepared()[0].parent).as_data_source("test")[3]
    assert_array_equal(example["image"], images[3])
    assert example["label"] == labels[3]


def test_missing_or_doubtful_files_are_named(tmp_path):
    samples.write_mnist(tmp_path / "digits")
    assert "Did you mean" in refusal(load, "mnist", raw_dir=tmp_path / "digist")
    assert "cifar-10-binary.tar.gz" in refusal(load, "cifar10", raw_dir=tmp_path)
    samples.write_mnist(tmp_path / "clothes")
    assert "Found both" in refusal(load, "mnist", raw_dir=tmp_path)
    (tmp_path / "digits/t10k-labels-idx1-ubyte.gz").unlink()
    message = refusal(load, "mnist", raw_dir=tmp_path / "digits")
    assert "t10k-labels-idx1-ubyte.gz" in message
    assert "train-labels" not in message


def test_mnist_is_not_taken_for_fashion_mnist(tmp_path):
    samples.write_mnist(tmp_path, packed=False)
    labels = bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4]).ljust(60_000, b"\0")
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 60_000) + labels)
    with (tmp_path / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">4i", 2051, 60_000, 28, 28))
        file.truncate(16 + 60_000 * 784)
    assert "holds mnist, not fashion_mnist" in refusal(load, "fashion_mnist", raw_dir=tmp_path)


@pytest.mark.parametrize("keep", [0, 0.6])
@pytest.mark.parametrize(
    ("name", "write", "victim"),
    [
        ("mnist", samples.write_mnist, "t10k-images-idx3-ubyte.gz"),
        ("gtsrb", samples.write_gtsrb, "00002.ppm"),
        ("cifar10", samples.write_cifar10, "data_batch_3.bin"),
        ("svhn", samples.write_svhn, "test_32x32.mat"),
        ("smallnorb", samples.write_smallnorb, "*testing-dat.mat.gz"),
        ("imagewoof", samples.write_imagewoof, "n02115641_1.JPEG"),
    ],
)
def test_a_cut_file_is_named_and_leaves_nothing_half_made(tmp_path, name, write, victim, keep):
    write(tmp_path)
    path = next(tmp_path.rglob(victim))
    whole = path.read_bytes()
    path.write_bytes(whole[: int(keep * len(whole))])
    assert f"{path} is cut short or corrupt" in refusal(load, name, raw_dir=tmp_path)
    assert not prepared()
    path.write_bytes(whole)
    assert len(load(name, raw_dir=tmp_path).test)


def test_labels_must_fit_the_pictures_and_the_classes(tmp_path):
    samples.write_mnist(tmp_path, packed=False)
    path = tmp_path / "t10k-labels-idx1-ubyte"
    path.write_bytes(struct.pack(">2i", 2049, 9) + bytes(9))
    assert "9 rows for 10 images" in refusal(load, "mnist", raw_dir=tmp_path)
    path.write_bytes(struct.pack(">2i", 2049, 10) + bytes([26] * 10))
    assert "beyond its 10 classes" in refusal(load, "mnist", raw_dir=tmp_path)


def test_an_archive_with_a_flipped_bit_is_refused(tmp_path):
    samples.write_cifar10(tmp_path)
    archive = pack(tmp_path / "raw/cifar-10-binary.tar.gz", tmp_path, "cifar-10-batches-bin")
    stored = bytearray(gzip.compress(gzip.decompress(archive.read_bytes()), compresslevel=0))
    stored[5000] ^= 1
    archive.write_bytes(stored)
    assert "corrupt" in refusal(load, "cifar10", raw_dir=archive.parent)


@pytest.mark.parametrize("kind", ["up", "absolute", "link", "zip"])
def test_an_archive_may_not_leave_its_folder(tmp_path, kind):
    target = tmp_path / "escaped"
    if kind == "zip":
        name = "gtsrb"
        samples.write_gtsrb(tmp_path)
        (tmp_path / "GT-final_test.csv").unlink()
        with zipfile.ZipFile(tmp_path / "GTSRB_Final_Test_GT.zip", "w") as zipped:
            zipped.writestr("../../escaped", "")
    else:
        name = "cifar10"
        member = tarfile.TarInfo({"up": "../../escaped", "absolute": str(target)}.get(kind, "link"))
        if kind == "link":
            member.type, member.linkname = tarfile.SYMTYPE, str(target)
        with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as tar:
            tar.addfile(member, io.BytesIO())
    assert "leaves its folder" in refusal(load, name, raw_dir=tmp_path)
    assert not target.exists()
    assert not list(Path(os.environ["TFDS_DATA_DIR"]).rglob("escaped"))


def test_the_sample_ships_small_balanced_and_credited():
    dataset = load("fashion_mnist_sample", validation_fraction=0.1)
    for split, count in ((dataset.train, 648), (dataset.validation, 72), (dataset.test, 150)):
        assert np.bincount(split.labels).tolist() == [count] * 10
        assert split.images.shape[1:] == (28, 28, 1)
    assert dataset.class_names[dataset.test.labels[0]] == "Ankle boot"
    hashes = [{one.tobytes() for one in s.images} for s in (dataset.train, dataset.test)]
    assert not hashes[0] & hashes[1]
    folder = Path(capsjax.data.__file__).parent / "named/sample"
    assert sum(path.stat().st_size for path in folder.iterdir()) < 4_000_000
    assert "Zalando" in (folder / "LICENSE").read_text()


@pytest.mark.slow
def test_tfds_is_imported_only_to_prepare(tmp_path):
    samples.write_mnist(tmp_path)
    load("mnist", raw_dir=tmp_path)
    script = (
        "import sys; from capsjax.data import load_dataset;"
        "from capsjax.config.schema import DataConfig;"
        "load_dataset(DataConfig('fashion_mnist_sample'));"
        "load_dataset(DataConfig('mnist', sys.argv[1]));"
        "assert not {'tensorflow_datasets', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)
