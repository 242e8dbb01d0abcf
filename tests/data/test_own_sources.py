"""A user's own source is read as needed, and never whole."""

import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import capsjax
from capsjax.runs.metrics import read_metrics
from tests.data.samples import load, named_labels, noise, refusal
from tests.tiny import tiny_config


class Counted:
    """Example i has the seed i and the label i % 3."""

    def __init__(self, count, item=lambda image, label: (image, label)):
        self.count, self.item, self.reads = count, item, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.reads += 1
        return self.item(noise(12, 12, 3, seed=index), index % 3)


@pytest.mark.parametrize(
    "item",
    [
        lambda image, label: (image, np.int64(label)),
        lambda image, label: [image.transpose(2, 0, 1) / np.float32(255), np.eye(3)[label]],
        lambda image, label: {"image": Image.fromarray(image), "label": str(label), "id": 7},
    ],
)
def test_each_row_is_read_once_when_it_is_asked_for(item):
    source = Counted(5000, item)
    train = load(arrays=source).train
    before, rows = source.reads, np.array([4001, 7, 2222])
    assert_array_equal(train.images[rows], [noise(12, 12, 3, seed=row) for row in rows])
    assert_array_equal(train.labels[rows], rows % 3)
    assert (len(train), source.reads - before) == (5000, 3)
    assert before < 1500


def test_the_fingerprint_follows_the_length_and_the_sample():
    inverted = Counted(900, lambda image, label: (~image, label))
    sources = (Counted(900), Counted(900), Counted(901), inverted)
    first, *others = (load(arrays=x, validation_fraction=0.1).fingerprint for x in sources)
    assert [first == other for other in others] == [True, False, False]
    random = Counted(900, lambda image, label: (np.random.permutation(image), label))
    assert load(arrays=random).fingerprint == load(arrays=random).fingerprint


def test_a_class_that_the_sample_lacks_is_named_or_can_be_stated():
    source = Counted(5000)
    train = load(arrays=source).train
    source.item = lambda image, label: (image, 3)
    assert "has the label 3 at 17" in refusal(train.labels.__getitem__, np.array([17]))
    source = Counted(5000)
    source.classes = ["cat", "dog", "owl", "yak"]
    dataset = load(arrays={"train": source, "test": source})
    assert dataset.class_names == ("cat", "dog", "owl", "yak")
    assert named_labels(dataset, "test")[:4] == ["cat", "dog", "owl", "cat"]


@pytest.mark.parametrize("named", ["train", "test"])
def test_one_splits_classes_name_the_targets_of_the_others(named):
    data = {
        "train": Counted(30),
        "test": Counted(6),
        "validation": (noise(3, 12, 12, 3), [0, 1, 2]),
    }
    data[named].classes = ["owl", "cat", "dog"]
    dataset = load(arrays=data)
    for split in data:
        assert named_labels(dataset, split)[:3] == ["owl", "cat", "dog"]


def test_what_is_no_source_is_named():
    assert "a length and an index" in refusal(load, arrays=iter([]))
    assert "(input, target)" in refusal(load, arrays=Counted(9, lambda *_: {"a": 1, "b": 2}))


def test_an_array_on_disk_stays_there(tmp_path):
    images, labels = noise(600, 4, 4), np.arange(600) // 200
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = images
        dataset = load(arrays=(file["x"], labels), validation_fraction=0.1)
        assert not isinstance(dataset.train.images, np.ndarray)
        assert np.bincount(dataset.validation.labels).tolist() == [20] * 3
        held = load(arrays=(images, labels), validation_fraction=0.1).validation
        assert_array_equal(dataset.validation.images, held.images)


@pytest.mark.slow
def test_a_huge_source_trains_resumes_exactly_and_is_evaluated(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSJAX_DATA_ON_DEVICE", "1")  # which would read it whole
    data = {"train": Counted(2_000_000), "test": Counted(20)}
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        changes = {"train.max_steps": steps, "train.log_every": 1, "data.validation_fraction": 1e-5}
        capsjax.train(tiny_config("", changes), tmp_path / folder, data=data)
    whole, parts = (
        [x["loss"] for x in read_metrics(tmp_path / x) if "loss" in x] for x in ("whole", "parts")
    )
    assert len(whole) == 4
    assert whole == parts
    assert data["train"].reads < 20_000
    summary = json.loads((tmp_path / "parts/summary.json").read_text())
    assert (
        capsjax.load(tmp_path / "parts").evaluate(source=data).accuracy == summary["test_accuracy"]
    )
