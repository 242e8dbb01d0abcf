"""Other TFDS datasets, and mistyped sources."""

import importlib.util
import io
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from numpy.testing import assert_array_equal
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from tests.data.samples import load, noise, refusal

PICTURES = noise(6, 10, 12, 3)
FEATURES = {
    "photo": tfds.features.Image(shape=(10, 12, 3)),
    "kind": tfds.features.ClassLabel(names=["ant", "bee"]),
}


def examples(rows, labelled=True):
    for row in rows:
        png = io.BytesIO()
        Image.fromarray(PICTURES[row]).save(png, "PNG")
        yield row, {"photo": png.getvalue(), "kind": row % 2 if labelled else -1}


class CapsjaxTestInsects(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(FEATURES),
            supervised_keys=("photo", "kind"),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        return {
            "train": examples([0, 1, 2]),
            "validation": examples([3, 4]),
            "test": examples([5], labelled=False),
        }

    def _generate_examples(self):
        raise NotImplementedError


def test_a_registered_dataset_works_by_name(caplog):
    dataset = load("capsjax_test_insects")
    assert dataset.class_names == ("ant", "bee")
    assert_array_equal(dataset.train.images, PICTURES[:3])
    assert_array_equal(dataset.test.labels, [1, 0])  # its own test split has no labels
    assert "Left out the test split" in caplog.text
    assert "6 images in capsjax_test_insects: 3 train, 2 test, 1 left out" in caplog.text
    assert load("capsjax_test_insects", image_size=8).train.images.shape == (3, 8, 8, 3)


def test_prepared_tfrecord_files_are_read_without_tensorflow():
    folder = Path(os.environ["TFDS_DATA_DIR"]) / "old_insects/1.0.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict(FEATURES)
    shard = folder / "old_insects-train.tfrecord-00000-of-00001"
    writer = RecordWriter(str(shard))
    for _, example in examples(range(6)):
        writer.write(features.serialize_example(example))
    writer.close()
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=[tfds.core.SplitInfo("train", shard_lengths=[6], num_bytes=0)],
        supervised_keys=("photo", "kind"),
        check_data=False,
    )
    dataset = load("old_insects")
    assert_array_equal(dataset.train.images, PICTURES)
    assert_array_equal(dataset.train.labels, np.arange(6) % 2)
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"Cannot read {folder}" in refusal(load, "old_insects", image_size=8)


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="it would download")
def test_the_error_names_the_tensorflow_extra():
    assert "tensorflow extra" in refusal(load, "kmnist")
    assert "tensorflow extra" in refusal(load, "emnist/letters")


def test_a_set_that_is_not_for_classification_is_refused(monkeypatch):
    monkeypatch.setitem(FEATURES, "kind", tfds.features.Text())
    assert "not a set of images" in refusal(load, "capsjax_test_insects")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gtrsb", "'gtsrb'"),
        ("Fashion-MNIST", "'fashion_mnist'"),
        ("eurosta", "'eurosat'"),
        ("my_pest", "'my_pets'"),
        ("my_pets/trian", "my_pets/train?"),
        ("./my_pet/train", "my_pets/train?"),
        ("emnist/lettres", "mean 'emnist/letters'"),
        ("qqqqqq", "gtsrb, gtsrb_final"),
        ("", "gtsrb, gtsrb_final"),
    ],
)
def test_a_mistyped_source_gets_the_nearest_choice(tmp_path, monkeypatch, typed, meant):
    (tmp_path / "my_pets/train").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert meant in refusal(load, typed)
