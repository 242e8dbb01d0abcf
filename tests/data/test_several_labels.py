"""Several labels an image, and the datasets that are made from others."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from capsjax.config.schema import DataConfig
from capsjax.data import BatchOrder, load_labelled
from capsjax.data.viewpoints import NEW_VIEW
from tests.data.samples import answer, load, noise, refusal, save, write_mnist, write_smallnorb

PICTURES = noise(4, 4, 4, 3)
ROWS = np.array([[1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 1]])


@pytest.fixture
def table(tmp_path):
    for index, picture in enumerate(PICTURES):
        save(tmp_path / f"{index}.png", picture)

    def write(heading, cells, delimiter=","):
        rows = [f"{index}.png{delimiter}{cell}" for index, cell in enumerate(cells)]
        (tmp_path / "labels.csv").write_text("\n".join([f"path{delimiter}{heading}", *rows]))
        return tmp_path / "labels.csv"

    return write


@pytest.mark.parametrize(
    ("cells", "separator", "delimiter"),
    [
        (["cat|dog", "owl", "", "owl|cat"], "|", ","),
        (["dog; cat;", " owl ", "", "cat;owl;cat"], ";", ","),
        (["cat  dog", "owl", "", "cat\u00a0owl"], " ", ","),
        (['"cat,dog"', "owl", "", '"cat, owl"'], ", ", ","),
        (["cat,dog", "owl", "", "cat,owl"], ",", ";"),
        (["\"['cat', 'dog']\"", "['owl']", "[]", "\"('cat', 'owl')\""], ",", ","),
    ],
)
def test_a_cell_lists_its_labels(table, cells, separator, delimiter, caplog):
    path = table("labels", cells, delimiter)
    dataset = load(path, label_separator=separator)
    assert dataset.class_names == ("cat", "dog", "owl")
    assert_array_equal(dataset.train.labels, ROWS)
    assert "1 examples have no label" in caplog.text
    config = DataConfig(label_separator=separator)
    again = load_labelled(path, dataset.picture_format, ("owl", "elk", "cat", "dog"), config)
    assert again.labels.tolist() == [[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]]


def test_numbers_in_a_cell_are_not_a_decimal(table):
    dataset = load(table("labels", ["1,0", "10", "", "0,10"], ";"), label_separator=",")
    assert dataset.class_names == ("0", "1", "10")
    assert_array_equal(dataset.train.labels, ROWS)


def test_columns_of_ones_may_have_several_in_a_row(table, caplog):
    dataset = load(table("cat,dog,owl", [",".join(map(str, row)) for row in ROWS]))
    assert_array_equal(dataset.train.labels, ROWS)
    assert "are cat,dog,owl" in caplog.text


@pytest.mark.parametrize(
    ("cells", "separator", "words"),
    [
        (["cat|dog", "owl", "cat", "dog"], ";", "No image of"),
        (["cat|dog", "owl", "NA", "dog"], "|", "line 4 has the label 'NA'"),
        (["cat|dog", "owl", "Cat", "dog"], "|", "'Cat' and 'cat'"),
        (["cat,dog", "owl", "cat", "dog"], ",", "more cells than headings"),
        (["cat", "", "cat", "dog"], "|", "0 labels for its image 1"),
    ],
)
def test_an_unclear_list_is_refused(table, cells, separator, words):
    assert words in refusal(load, table("labels", cells), label_separator=separator)


@pytest.mark.parametrize(
    "slip", ["sea lion.", "sea lion,", "ｓｅａ lion", "sea_lion", "Sea-Lion", "“sea lion”"]
)
def test_labels_that_are_nearly_alike_are_asked_about(table, slip):
    path = table("label", ["sea lion", slip, "owl", "owl"], "\t")
    assert f"{slip!r}" in refusal(load, path)
    assert set(answer("separate classes", path).class_names) == {"sea lion", slip, "owl"}


def test_so_are_those_in_a_list_of_labels(table):
    path = table("label", ["cat|owl", "owl|cat.", "owl", "cat"])
    assert "'cat.'" in refusal(load, path, label_separator="|")
    dataset = answer("separate classes", path, label_separator="|")
    assert dataset.class_names == ("cat", "cat.", "owl")


@pytest.mark.parametrize("cells", [["A+", "A-", "A", "a"], ["1-2", "12", "v1.5", "v15"]])
def test_signs_and_digits_tell_classes_apart(table, cells):
    assert set(load(table("label", cells)).class_names) == set(cells)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_arrays_and_files_of_rows_are_alike(dtype, tmp_path):
    one_each = np.eye(3, dtype=dtype)[[2, 2]]
    arrays = {
        "train": (PICTURES, ROWS.astype(dtype)),
        "test": (noise(2, 4, 4, 3, seed=1), one_each),
    }
    named = {f"{role}_{x}": y for x in arrays for role, y in zip("xy", arrays[x], strict=True)}
    np.savez(tmp_path / "data.npz", **named)
    for dataset in (load(arrays=arrays), load(tmp_path / "data.npz"), load(tmp_path / "data.npz")):
        assert_array_equal(dataset.train.labels, ROWS)
        assert_array_equal(dataset.test.labels, one_each)


def test_rows_that_cannot_be_meant_are_refused(tmp_path):
    assert "differ in length" in refusal(load, arrays=(PICTURES, [[0, 1], [2], [], [0]]))
    assert "Empty class" in refusal(load, arrays=(PICTURES, np.pad(ROWS, [(0, 0), (0, 1)])))
    arrays = {"train": (PICTURES, [0, 1, 2, 0]), "test": (PICTURES, ROWS)}
    assert "test split of the arrays has 2 labels" in refusal(load, arrays=arrays)
    np.savez(tmp_path / "data.npz", images=PICTURES, labels=ROWS, class_names=list("abcd"))
    assert "have 3 columns" in refusal(load, tmp_path / "data.npz")


def test_a_rare_label_is_on_both_sides_of_a_split_and_is_drawn_as_often():
    rows = np.zeros((100, 3), int)
    rows[:, 0], rows[:50, 1], rows[45:55, 2] = 1, 1, 1
    arrays = (noise(100, 4, 4, 1), rows)
    dataset = load(arrays=arrays, validation_fraction=0.2)
    assert dataset.validation.labels[:, 2].sum() == 2
    assert load(arrays=arrays, folds=5, fold=1).test.labels[:, 2].sum() == 2
    assert rows[BatchOrder(rows, 102, 0, balanced=True).indices(0), 2].sum() == 34


@pytest.fixture
def digits(tmp_path, monkeypatch):
    """Digit i is two pixels of the value 130 + i, at its top left and bottom right corners."""

    def marked(count, *shape, seed):
        images = np.zeros((count, *shape), np.uint8)
        images[:, 0, 0, 0] = images[:, -1, -1, 0] = 130 + 30 * (count == 10) + np.arange(count)
        return images

    monkeypatch.setattr("tests.data.samples.noise", marked)
    write_mnist(tmp_path / "mnist")
    return tmp_path / "mnist"


def test_overlapping_digits_pair_two_classes_of_one_split(digits):
    dataset = load("multi_mnist", raw_dir=digits)
    own = {"validation": range(130, 135), "train": range(135, 150), "test": range(160, 170)}
    for name, values in own.items():
        split = getattr(dataset, name)
        assert split.images.shape == ((10 if name == "train" else 4) * len(values), 36, 36, 1)
        assert set(split.labels.sum(1)) == {2}
        assert split.labels.max() == 1
        for image, row in zip(split.images, split.labels, strict=True):
            seen = set(image.ravel().tolist()) - {0}
            assert seen == {255} or seen <= set(values)  # where they coincide, the sum is clipped
            assert seen == {255} or {x * 3 % 10 for x in seen} == set(np.flatnonzero(row))
    assert load("multi_mnist", raw_dir=digits).fingerprint == dataset.fingerprint
    assert load("multi_mnist", raw_dir=digits, image_size=18).train.images.shape[1:3] == (18, 18)


def test_shifted_digits_move_by_up_to_six_pixels(digits):
    train = load("shifted_mnist", raw_dir=digits).train
    corners = np.array([np.argwhere(image[..., 0])[[0, -1]] for image in train.images])
    assert train.images.shape == (15, 40, 40, 1)
    assert set((corners[:, 1] - corners[:, 0]).ravel()) == {27}
    assert (corners[:, 0].min(), corners[:, 0].max()) == (0, 12)
    assert_array_equal(train.labels, train.images.max((1, 2, 3)).astype(int) * 3 % 10)


@pytest.mark.parametrize(("angle", "seen"), [("azimuth", {0, 20, 40}), ("elevation", {30, 35, 40})])
def test_new_viewpoints_are_only_tested(angle, seen, tmp_path):
    write_smallnorb(tmp_path)
    dataset = load(f"smallnorb_{angle}s", raw_dir=tmp_path)
    assert set(dataset.train.attributes[angle]) == seen
    views, is_new = dataset.test.attributes[angle], dataset.test.attributes[NEW_VIEW]
    assert len(dataset.test) == 20
    assert set(views[~is_new]) == seen
    assert seen.isdisjoint(views[is_new])
