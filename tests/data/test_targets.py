"""Numbers as targets, and data without labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from capsjax.data import load_labelled
from tests.data.samples import answer, answers, load, noise, refusal, save

COUNT = 24
IMAGES = noise(COUNT, 8, 8, 3)
AGES = 18 + np.arange(COUNT)
PRICES = np.round(1000.25 + 37.17 * np.arange(COUNT), 2)


def table(folder, separator=",", name="table.csv", **columns):
    for at, image in enumerate(IMAGES):
        save(folder / "images" / f"{at}.png", image)
    frame = pd.DataFrame({"image": [f"images/{at}.png" for at in range(COUNT)], **columns})
    frame.to_csv(
        folder / name, sep=separator, decimal="," if separator == ";" else ".", index=False
    )
    return folder / name


@pytest.mark.parametrize("shape", [(COUNT,), (COUNT, 1), (COUNT, 3)])
def test_fractional_numbers_are_regression_and_keep_their_shape(shape):
    targets = np.random.default_rng(0).normal(size=shape)
    dataset = load(arrays=(IMAGES, targets))
    assert dataset.task == "regression"
    assert_array_equal(dataset.train.labels, targets.astype("f"))


def sources_of(numbers, folder):
    np.savez(folder / "set.npz", images=IMAGES, labels=numbers)
    for image, number in zip(IMAGES, numbers, strict=True):
        save(folder / "folders" / str(number) / "image.png", image)
    return {
        "arrays": {"arrays": (IMAGES, numbers)},
        "floats": {"arrays": (IMAGES, numbers.astype(float))},
        "source": {"arrays": list(zip(IMAGES, numbers, strict=True))},
        "npz": {"source": folder / "set.npz"},
        "folders": {"source": folder / "folders"},
        "table": {"source": table(folder, label=numbers)},
    }


@pytest.mark.parametrize("form", ["arrays", "floats", "source", "npz", "folders", "table"])
def test_ages_are_asked_about(form, tmp_path):
    found = answers(**sources_of(AGES, tmp_path)[form])
    assert_array_equal(found["predicting the number"].train.labels[:], AGES)
    assert found["a class for each number"].class_names == tuple(map(str, AGES))


@pytest.mark.parametrize("first", [0, 1])
def test_numbers_that_count_classes_stay_classes(first, tmp_path):
    for given in sources_of(first + np.arange(COUNT), tmp_path).values():
        assert len(load(**given).class_names) == COUNT


def test_a_count_under_its_own_heading_is_asked_about(tmp_path):
    path = table(tmp_path, cells=np.arange(COUNT) % 20)
    assert answer("predicting", path).class_names == ("cells",)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_tables_columns_are_read_in_the_order_asked_for(separator, tmp_path):
    path = table(tmp_path, separator, age=AGES, price=PRICES)
    dataset = load(path, label_column="Price,age")
    assert (dataset.task, dataset.class_names) == ("regression", ("price", "age"))
    assert_allclose(dataset.train.labels, np.stack([PRICES, AGES], 1))


def test_a_column_of_numbers_is_offered_or_with_the_task_taken(tmp_path):
    path = table(tmp_path, price=PRICES)
    for dataset in (answer("price", path), load(path, task="regression")):
        assert_allclose(dataset.train.labels, PRICES)
    several = answers(table(tmp_path, price=PRICES, age=AGES), task="regression")
    assert sorted(x.class_names for x in several.values()) == [
        ("age",),
        ("price",),
        ("price", "age"),
    ]


def test_changed_numbers_are_not_taken_from_the_cache(tmp_path):
    first = load(table(tmp_path, label=PRICES))
    (tmp_path / "table.csv").write_text((tmp_path / "table.csv").read_text().replace(".25", ".26"))
    second = load(tmp_path / "table.csv")
    assert second.train.labels[0] == np.float32(1000.26)
    assert second.fingerprint != first.fingerprint


@pytest.mark.parametrize("marker", [np.nan, -999, 9999])
def test_a_missing_number_is_asked_about(marker, tmp_path):
    prices = np.where(np.arange(COUNT) == 3, marker, PRICES)
    for given in ({"source": table(tmp_path, label=prices)}, {"arrays": (IMAGES, prices)}):
        dataset = answer("leaving out", **given)
        assert_allclose(dataset.train.labels, np.delete(PRICES, 3))
        if "arrays" in given:
            assert_array_equal(dataset.train.images, np.delete(IMAGES, 3, 0))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"{x} kg" for x in AGES], "line 2 has '18 kg'"),
        ([f"{x},500" for x in AGES], "may part thousands or decimals"),
        ([f"1.0{x}" if x % 2 else f"6{x}" for x in AGES], "such as 1.019, whose '.' may part"),
    ],
)
def test_what_is_no_plain_number_is_named(cells, cause, tmp_path):
    assert cause in refusal(load, table(tmp_path, label=cells), task="regression")


def test_a_patient_stays_whole(tmp_path):
    path = table(tmp_path, label=PRICES, patient=[f"p{at // 3}" for at in range(COUNT)])
    dataset = load(path, validation_fraction=0.25)
    held, trained = (
        {*PRICES.astype("f").searchsorted(x.labels) // 3}
        for x in (dataset.validation, dataset.train)
    )
    assert len(held) == 2
    assert not held & trained


def test_another_column_does_not_stand_in_for_the_runs(tmp_path):
    form = load(table(tmp_path, price=PRICES), task="regression").picture_format
    read = lambda path: load_labelled(path, form, ["price"], task="regression")  # noqa: E731
    assert_allclose(read(table(tmp_path, name="new.csv", PRICE=2 * PRICES)).labels, 2 * PRICES)
    assert "price" in refusal(read, table(tmp_path, name="other.csv", age=AGES))


@pytest.mark.parametrize("place", ["{at}.png", "{kind}/{at}.png", "{split}/{kind}/{at}.png"])
def test_reconstruction_reads_every_image_and_keeps_the_splits(place, tmp_path):
    for at, image in enumerate(IMAGES):
        split = "test" if at < 6 else "train"
        save(tmp_path / place.format(at=at, kind="abcdef"[at % 6], split=split), image)
    dataset = load(tmp_path, task="reconstruction")
    assert (len(dataset.train), len(dataset.test or ())) == (
        (18, 6) if "split" in place else (24, 0)
    )
    assert dataset.train.groups is None


def test_unlabelled_images_are_offered_for_reconstruction(tmp_path):
    for at, image in enumerate(IMAGES):
        save(tmp_path / "images" / f"{at}.png", image)
    np.savez(tmp_path / "set.npz", images=IMAGES)
    for source in ("images", "set.npz"):
        assert len(answer("without labels", tmp_path / source).train) == COUNT


@pytest.mark.parametrize(
    "given",
    [IMAGES, (IMAGES, AGES), list(IMAGES), [(x,) for x in IMAGES], [{"image": x} for x in IMAGES]],
)
def test_reconstruction_takes_images_in_any_form(given):
    assert_array_equal(load(arrays=given, task="reconstruction").train.images[:], IMAGES)


def test_a_named_dataset_has_no_numbers():
    assert "has classes" in refusal(load, "fashion_mnist_sample", task="regression")


def test_detected_regression_is_read_as_the_stated_one(tmp_path):
    path = table(tmp_path, label=PRICES, tree_id=[f"t{at // 3}" for at in range(COUNT)])
    found, stated = (load(path, validation_fraction=0.25, task=x) for x in ("", "regression"))
    assert len(np.unique(found.train.groups)) == 6
    assert found.fingerprint == stated.fingerprint


def test_a_few_fractions_in_a_table_are_asked_about(tmp_path):
    grades = 1 + np.arange(COUNT) % 6 / 2
    assert_array_equal(answer("predicting", table(tmp_path, label=grades)).train.labels, grades)


def test_a_stated_task_is_offered_no_other():
    message = refusal(load, arrays=(IMAGES, PRICES), task="classification")
    assert message.endswith("a subclass of BaseTask.")


def test_thousands_beside_decimal_commas_are_refused_and_three_decimals_are_not(tmp_path):
    weights = [f"1.0{x}" for x in AGES]
    path = table(tmp_path, ";", weight=weights, price=PRICES)
    assert "such as 1.018" in refusal(load, path, label_column="weight,price")
    assert_allclose(load(table(tmp_path, label=weights)).train.labels, 1 + AGES / 1000)


@pytest.mark.parametrize("cells", [["<5", *PRICES[1:]], [f"{x} g" for x in PRICES]])
def test_dirty_numbers_do_not_become_classes_unasked(cells, tmp_path):
    assert len(answer("a class for each", table(tmp_path, label=cells)).class_names) == COUNT


def test_several_markers_are_all_left_out():
    dataset = answer("leaving out", arrays=(IMAGES, np.array([-999, -99, *PRICES[2:]])))
    assert_allclose(dataset.train.labels, PRICES[2:])


def test_new_data_is_read_by_the_names_of_the_runs_numbers(tmp_path):
    form = load(arrays=(IMAGES, PRICES)).picture_format
    path = table(tmp_path, age=AGES, other=2 * AGES, price=PRICES)
    split = load_labelled(path, form, ["price", "age"], task="regression")
    assert_allclose(split.labels, np.stack([PRICES, AGES], 1))


def test_decimal_commas_as_classes_are_not_parted(tmp_path):
    path = table(tmp_path, ";", label=PRICES)
    assert answer("a class for each", path).train.labels.ndim == 1


def test_a_whole_data_frame_is_refused():
    assert "as a pair" in refusal(load, arrays=pd.DataFrame({"file": ["a.png"] * 3, "label": 1}))
