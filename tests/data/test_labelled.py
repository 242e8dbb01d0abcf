"""New labelled data is read from the columns that the run trained on."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import capsjax
from capsjax.config.schema import DataConfig
from capsjax.data import PictureFormat, load_labelled
from tests.data.samples import answers, class_folders, load, noise, refusal, save
from tests.tiny import tiny_config

FORMAT = PictureFormat(12, 12, 1)


@pytest.fixture
def table(tmp_path):
    def write(name="t", **columns):
        seeds = range(ord(name), ord(name) + len(next(iter(columns.values()))))
        paths = [save(tmp_path / f"{name}_{x}.png", noise(12, 12, seed=x)) for x in seeds]
        pd.DataFrame({"path": paths} | columns).to_csv(tmp_path / f"{name}.csv", index=False)
        return tmp_path / f"{name}.csv"

    return write


def test_a_run_remembers_the_column_that_it_found(table, tmp_path):
    config = tiny_config(table("A", tumour=["no", "yes"] * 20), {"train.epochs": 1})
    capsjax.train(config, tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    images = np.ones((1, 12, 12, 1), np.float32)
    traced = jax.jit(lambda x: model.network(x).scores)(images)
    assert_allclose(nnx.jit(lambda net, x: net(x).scores)(model.network, images), traced, 1e-5)
    smoker = ["no", "no", "yes", "yes"]
    split = model.split(table(smoker=smoker, tumour=["yes", "no", "no", "yes"]))
    assert_array_equal(split.labels, [1, 0, 0, 1])
    assert "'noo'" in refusal(model.split, table(smoker=smoker, tumour=["noo", "no", "no", "yes"]))
    assert "has 'smoker'" in refusal(model.split, table(smoker=smoker))
    assert_array_equal(model.split(table(label=smoker)).labels, [0, 0, 1, 1])
    paths = pd.read_csv(table(label=smoker)).path
    assert_array_equal(model.predict(paths).scores, model.predict([*paths]).scores)
    assert_array_equal(*(model.predict(x).scores for x in (paths[0], Path(paths[0]).read_bytes())))
    assert "No images" in refusal(model.predict, np.zeros((0, 12, 12, 1), np.uint8))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weight": ["63 g", 2, 3]}, "line 2 has '63 g'"),
        ({"weight": [-999, 2, 3]}, "may mark a missing one"),
        ({"weight_g": [7, 2, 3]}, "has label, weight_g"),
    ],
)
def test_no_other_column_stands_in_for_a_target(columns, message, table):
    path = table(label=[0, 1, 1], **columns)
    assert message in refusal(load_labelled, path, FORMAT, ["weight"], task="regression")


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"bird": [2, 0, 1]}, "line 2 has '2'"), ({}, "no column for the run's class 'bird'")],
)
def test_no_class_counts_as_absent_for_want_of_its_column(columns, message, table):
    path = table(cat=[1, 1, 0], dog=[1, 0, 1], **columns)
    classes = ["bird", "cat", "dog"]
    assert message in refusal(load_labelled, path, FORMAT, classes, task="multilabel")


def test_a_bad_cell_does_not_hand_the_target_to_another_column(table):
    path = table(temperature=[20, 25, 21, 30], weight=["<1", 2.5, 3.5, 7])
    assert "Which is the label?" in refusal(load, path, task="regression")


@pytest.mark.parametrize("currency", ["₹", "¥", "R$ ", "USD "])
def test_prices_are_not_taken_for_classes_unasked(currency, table):
    path = table(target=[f"{currency}{100 + 7 * at}" for at in range(20)])
    assert list(answers(path)) == ["a class for each label"]


def test_a_missing_column_is_named_although_a_neighbour_has_splits(table):
    path = table(diameter=[1.5, 2.5, 3.5])
    both = pd.read_csv(path).assign(weight=1, split=["train", "train", "test"])
    both.to_csv(path.with_name("all.csv"), index=False)
    keys = DataConfig(label_column="weight")
    message = refusal(load_labelled, path, FORMAT, ["weight"], keys, task="regression")
    assert message == f"data.label_column is 'weight', which {path} lacks (it has path, diameter)."


@pytest.mark.parametrize(
    ("task", "names", "message"),
    [("multilabel", "abc", "no column for the run's class 'c'"), ("regression", "ba", "has a, b")],
)
def test_an_array_file_s_columns_are_matched_by_name(task, names, message, tmp_path):
    labels = np.array([[1, 1], [0, 1], [1, 0]])
    np.savez(path := tmp_path / "a.npz", x=noise(3, 12, 12), y=labels, class_names=["a", "b"])
    assert_array_equal(load_labelled(path, FORMAT, ["a", "b"], task=task).labels, labels)
    assert message in refusal(load_labelled, path, FORMAT, [*names], task=task)


def test_what_serves_as_a_folder_s_test_split_never_calibrates(tmp_path):
    class_folders(tmp_path / "train", {"a": 2, "b": 2})
    class_folders(tmp_path / "val", {"a": 1, "b": 1}, seed=1)
    assert len(load_labelled(tmp_path, FORMAT, "ab")) == 2
    assert len(load_labelled(tmp_path, FORMAT, "ab", splits=("validation", "train"))) == 4


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_columns_of_marks_count_from_0_even_if_the_first_is_empty(task, tmp_path):
    rows = np.array([[0, 1, 0], [0, task == "multilabel", 1]])
    np.savez(path := tmp_path / "a.npz", x=noise(2, 12, 12), y=rows)
    assert "class '0'" in refusal(load_labelled, path, FORMAT, ["1", "2", "3"], task=task)
    labels = load_labelled(path, FORMAT, ["0", "1", "2"], task=task).labels
    assert_array_equal(labels, rows if task == "multilabel" else [1, 2])
