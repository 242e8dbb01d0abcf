"""Arrays and rows of values: each input keeps its own label, its channels and its subject."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import capsjax
from capsjax.data import PictureFormat, as_pictures, load_labelled
from tests.data.samples import answer, answers, load, refusal
from tests.tiny import tiny_config

pytestmark = pytest.mark.oldest

SUBJECTS, LABELS = np.arange(48) // 4, np.arange(48) % 2
SIGNALS = np.random.default_rng(0).normal(size=(48, 10)).astype(np.float32)
SIGNALS[:, 0] = SUBJECTS


def values(prefix="t", signals=SIGNALS):
    return pd.DataFrame(signals).add_prefix(prefix)


def assert_subjects_whole(dataset):
    train, held = ({*x.images[:, 0, 0, 0]} for x in (dataset.train, dataset.validation))
    assert (len(train), len(held), len(train | held)) == (9, 3, 12)


def each_subject():
    return [(at, SIGNALS[at == SUBJECTS], LABELS[at == SUBJECTS]) for at in range(12)]


@pytest.mark.parametrize("form", ["npz", "npy", "h5", "scalar", "sessions"])
def test_a_file_for_each_subject_is_a_group(form, tmp_path):
    for at, x, y in each_subject():
        if form == "npy":
            np.save(tmp_path / f"X_{at}.npy", x)
            np.save(tmp_path / f"y_{at}.npy", y)
        elif form == "h5":
            with h5py.File(tmp_path / "all.h5", "a") as file:
                file.update({f"S{at}/x": x, f"S{at}/y": y})
        elif form == "npz":
            np.savez(tmp_path / f"SC{at}.npz", x=x, y=y)
        else:
            name, more = (
                ("night{1}_{0}", {"subject": at}) if form == "scalar" else ("sub-{}_{}", {})
            )
            for half in (0, 1):
                part = slice(2 * half, 2 * half + 2)
                np.savez(tmp_path / name.format(at, half), x=x[part], y=y[part], **more)
    assert_subjects_whole(load(tmp_path, validation_fraction=0.25))


def test_a_table_for_each_subject_is_offered_whole(tmp_path):
    for at, x, y in each_subject():
        values(signals=x).assign(label=y).to_csv(tmp_path / f"S{at}.csv", index=False)
    assert_subjects_whole(answer("all of them", tmp_path, validation_fraction=0.25))


def test_shards_are_no_groups_and_take_no_pattern(tmp_path):
    for at, x, y in each_subject():
        np.savez(tmp_path / f"train-{at:02}.npz", x=x, y=y)
    np.savez(tmp_path / "test.npz", x=-SIGNALS, y=LABELS)
    assert load(tmp_path).train.groups is None
    assert "would do nothing" in refusal(load, tmp_path, pattern="{group}.npz")


def test_an_array_of_any_ids_gives_groups(tmp_path):
    np.savez(tmp_path / "a.npz", x=SIGNALS, y=LABELS, mouse_id=SUBJECTS, trial_id=np.arange(48))
    assert_subjects_whole(load(tmp_path / "a.npz", validation_fraction=0.25))


@pytest.mark.parametrize("name", ["subject", "mouse_id"])
def test_ids_of_another_type_in_the_test_split_are_the_same_ids(name, tmp_path):
    arrays = {"x": SIGNALS, "y": LABELS, name: SUBJECTS}
    test = {f"{key}_test": 1.0 * x[::4] for key, x in arrays.items()}
    train = {f"{key}_train": np.delete(x, np.s_[::4], 0) for key, x in arrays.items()}
    np.savez(tmp_path / "a.npz", **test, **train)
    assert "also trained on" in refusal(load, tmp_path / "a.npz")


@pytest.mark.parametrize(
    "arrays",
    [
        {"Xtrain": SIGNALS[:8], "ytrain": LABELS[:8], "Xtest": SIGNALS[8:], "ytest": LABELS[8:]},
        {"trainx": SIGNALS[:8], "trainy": LABELS[:8], "testx": SIGNALS[8:], "testy": LABELS[8:]},
    ],
)
def test_ways_to_name_the_splits(arrays, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    dataset = load(tmp_path / "a.npz")
    assert_array_equal(dataset.train.images[:, 0, :, 0], SIGNALS[:8])
    assert_array_equal(dataset.test.labels, LABELS[8:])


def test_a_test_array_without_labels_is_left_out(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=SIGNALS, y_train=LABELS, x_test=-SIGNALS)
    assert load(tmp_path / "a.npz").test is None
    np.savez(tmp_path / "a.npz", x=SIGNALS, y=LABELS, test_idx=np.arange(8))
    assert_array_equal(load(tmp_path / "a.npz").test.images[:, 0, :, 0], SIGNALS[:8])


@pytest.mark.parametrize(
    "names", [("acc", "gyro", "y"), ("segments", "times", "y"), ("x1_train", "x2_train", "y_train")]
)
def test_of_two_like_arrays_neither_is_dropped_unasked(names, tmp_path):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (SIGNALS, -SIGNALS, LABELS), strict=True)))
    first, second = answers(tmp_path / "a.npz").values()
    assert_array_equal(first.train.images[:, 0, :, 0], SIGNALS)
    assert_array_equal(second.train.images[:, 0, :, 0], -SIGNALS)
    assert "is 'ac'" in refusal(load, tmp_path / "a.npz", path_column="ac")


def test_two_versions_in_one_file_keep_their_own_labels(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"raw/x": SIGNALS, "raw/y": LABELS, "new/x": -SIGNALS, "new/y": 1 - LABELS})
    assert_array_equal(answer("raw/x", tmp_path / "a.h5").train.labels, LABELS)


def test_named_groups_of_different_sizes_are_all_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, rows in (("ann", np.s_[:30]), ("bo", np.s_[30:])):
            file.update({f"{name}/x": SIGNALS[rows], f"{name}/y": LABELS[rows]})
    assert_array_equal(load(tmp_path / "a.h5").train.images[:, 0, :, 0], SIGNALS)


def test_subjects_who_are_the_classes_are_no_groups(tmp_path):
    for at, x, _ in each_subject():
        np.savez(tmp_path / f"subject{at}.npz", x=x, y=[at] * len(x))
    assert len(load(tmp_path, validation_fraction=0.25).validation) == 12


def test_a_parquet_file_s_row_numbers_are_no_input(tmp_path):
    table = pd.DataFrame(SIGNALS, pd.Index(np.arange(48) % 20, name="row"), [*"abcdefghij"])
    table.assign(label=LABELS).set_index("label", append=True, drop=False).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_array_equal(load(tmp_path / "t.parquet").train.images[:, 0, 0], SIGNALS)


def test_one_array_beside_a_table_is_not_one_example(tmp_path):
    np.save(tmp_path / "X.npy", SIGNALS)
    pd.DataFrame({"label": LABELS}).to_csv(tmp_path / "labels.csv")
    assert "labels must be an array" in refusal(load, tmp_path)
    assert len(answer("without labels", tmp_path).train) == 48


@pytest.mark.parametrize(
    "arrays",
    [
        {"ECG": {"Data": SIGNALS, "Labels": LABELS}, "fs": 250},
        {"x": SIGNALS, "y": LABELS, "info": {"label": "Cz", "trainRatio": 0.7}},
        {"x": SIGNALS.T, "y": np.eye(2)[LABELS].T},
    ],
)
def test_matlab_s_structs_and_columns(arrays, tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    train = load(tmp_path / "a.mat").train
    assert_array_equal(train.images[:, 0, :, 0], SIGNALS)
    assert_array_equal(train.labels, LABELS)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_columns_of_lists_are_channels(name, tmp_path):
    table = pd.DataFrame({"acc_x": SIGNALS.tolist(), "acc_y": (-SIGNALS).tolist(), "label": LABELS})
    (table.to_csv if name == "t.csv" else table.to_parquet)(tmp_path / name, index=False)
    found = answers(tmp_path / name)
    both = np.stack([SIGNALS, -SIGNALS], -1)
    assert_allclose(found["all, as channels"].train.images[:, 0], both)
    assert_allclose(found["acc_y"].train.images[:, 0], both[..., 1:])
    nested = pd.DataFrame({"signal": both.swapaxes(1, 2).tolist(), "label": LABELS})
    (nested.to_csv if name == "t.csv" else nested.to_parquet)(tmp_path / name, index=False)
    assert_allclose(answer("length 10", tmp_path / name).train.images[:, 0], both)


def test_a_sheet_for_each_channel_is_refused(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for axis, signals in (("x", SIGNALS), ("y", -SIGNALS)):
            values(axis, signals).assign(label=LABELS).to_excel(book, sheet_name=axis, index=False)
    assert "on the sheets 'x' and 'y'" in refusal(load, tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("table", "label"),
    [
        (pd.DataFrame(SIGNALS, columns=[*"abcdefghij"]).assign(id=7 * np.arange(48)), ""),
        (pd.DataFrame(SIGNALS, columns=[*"abcdefghij"]).assign(code=5 + LABELS), ""),
        (values().join(values("is_", np.eye(2)[LABELS].repeat(2, 1))), ""),
        (values().join(values("Y", SIGNALS[:, 1:6] ** 2)), "Y0"),
    ],
)
def test_an_id_or_a_target_is_no_input_unasked(table, label, tmp_path):
    table.assign(label=LABELS).to_csv(tmp_path / "t.csv", index=False)
    without, together = answers(tmp_path / "t.csv", label_column=label).values()
    assert_allclose(without.train.images.squeeze(), SIGNALS, rtol=1e-6)
    assert "an ID or a target" in refusal(
        load, tmp_path / "t.csv", label_column=label, path_column="!z"
    )
    assert together.train.images[0].size > 10


def test_the_columns_of_values_can_be_listed(tmp_path):
    values().assign(age=50 + SUBJECTS, label=LABELS).to_csv(tmp_path / "t.csv", index=False)
    images = load(tmp_path / "t.csv", path_column="t*,AGE,!t9").train.images
    assert_allclose(images[:, 0, 0], np.c_[SIGNALS[:, :9], 50 + SUBJECTS], rtol=1e-6)
    assert "lists 'u*'" in refusal(load, tmp_path / "t.csv", path_column="t*,u*")


def test_the_splits_columns_of_labels_must_agree():
    marks = pd.DataFrame({"a": LABELS, "b": SUBJECTS % 2, "c": 1 - LABELS})
    data = {"train": (SIGNALS, marks), "test": (-SIGNALS, marks[[*"cab"]])}
    assert "has the targets ('c', 'a', 'b')" in refusal(load, arrays=data)
    data = {"train": (SIGNALS, marks.to_numpy()), "test": (-SIGNALS, marks.to_numpy()[:, :2])}
    assert "have 2, 3 columns" in refusal(load, arrays=data)


@pytest.mark.parametrize(("name", "width"), [("subject", 10), ("code", 11)])
def test_a_new_table_gets_the_run_s_columns(name, width, tmp_path):
    more = {"subject": 7, "code": 5 + LABELS}[name]  # as only this table happens to have them
    table = pd.DataFrame(SIGNALS, columns=[*"abcdefghij"]).assign(**{name: more}, label=LABELS)
    table.to_csv(tmp_path / "t.csv", index=False)
    to, layout = PictureFormat(1, width, 1, values="raw"), [[*"abcdefghij", name][:width]]
    split = load_labelled(tmp_path / "t.csv", to, "01", layout=layout)
    assert_allclose(split.images[:, 0, :10, 0], SIGNALS, rtol=1e-6)


def test_a_run_finds_its_features_by_their_headings(tmp_path):
    def saved(table):
        table.assign(label=LABELS).to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv"

    table = pd.DataFrame(SIGNALS, columns=[*"abcdefghij"])
    capsjax.train(tiny_config(saved(table), {"train.max_steps": 1}), tmp_path / "run")
    model, new = capsjax.load(tmp_path / "run"), table + 0.25
    for columns in (new, new[[*"jihgfedcba"]], new.assign(k=3.5).rename(columns=str.upper)):
        assert_allclose(model.split(saved(columns)).images[:, 0, 0], new, rtol=1e-6)
    assert "training data's inputs c" in refusal(model.split, saved(new.drop(columns="c")))


@pytest.mark.parametrize("length", [10, 8])
def test_channels_keep_their_order_in_another_table(length, tmp_path):
    x, y = values("x", np.ones((48, 10)) / 2), values("y", SIGNALS)
    pd.concat([x, y], axis=1).assign(label=LABELS).to_csv(tmp_path / "train.csv", index=False)
    swapped = pd.concat([y.iloc[:, :length] + 0.25, x.iloc[:, :length]], axis=1)
    swapped.assign(label=LABELS).to_csv(tmp_path / "test.csv", index=False)
    assert_allclose(load(tmp_path, resize="stretch").test.images[..., 0], 0.5, rtol=1e-6)


def test_headings_that_differ_only_in_case_are_two_channels(tmp_path):
    small, large = values("x", np.ones((48, 10)) / 2), values("X")
    for name, parts in {"train": [small, large], "test": [large + 0.25, small]}.items():
        pd.concat(parts, axis=1).assign(label=LABELS).to_csv(tmp_path / f"{name}.csv", index=False)
    assert_allclose(load(tmp_path).test.images[:, 0], np.dstack([small, large + 0.25]), rtol=1e-6)


@pytest.mark.parametrize(
    ("lengths", "near", "far"), [([100], 104, 200), ([100], 97, 90), ([90, 100, 110], 140, 200)]
)
def test_a_signal_is_not_stretched_far_beyond_the_training_lengths(lengths, near, far):
    signals = [np.sin(np.arange(lengths[at % len(lengths)]) / (at + 1)) for at in range(48)]
    to = load(arrays=(signals, LABELS)).picture_format
    assert as_pictures(np.ones(near), to).shape == (1, 1, 100, 1)
    assert f"It has {far} samples" in refusal(as_pictures, np.ones(far), to)
    stretching = load(arrays=(signals, LABELS), resize="stretch").picture_format
    assert as_pictures(np.ones(far), stretching).shape == (1, 1, 100, 1)


def test_a_split_with_as_many_examples_as_samples_is_stacked_as_the_training_split_is(tmp_path):
    arrays = {"x_train": SIGNALS.T, "y_train": LABELS, "x_test": SIGNALS[:10].T + 1}
    scipy.io.savemat(path := tmp_path / "a.mat", arrays | {"y_test": LABELS[:10]})
    assert_allclose(load(path).test.images[:, 0, :, 0], SIGNALS[:10] + 1)
    scipy.io.savemat(path, {"x": SIGNALS[:10].T, "y": LABELS[:10]})
    assert "the first or the last axis" in refusal(load, path)


def write_splits(folder, train, test, **options):
    for name, rows in (("train", train), ("test", test)):
        table = pd.DataFrame(rows)
        table.insert(0, "label", LABELS[: len(rows)] + 1)
        table.to_csv(folder / f"{name}.csv", index=False, **options)
    return load(folder)


@pytest.mark.parametrize("header", [True, False])
def test_a_smooth_first_signal_is_an_example_like_any_other(header, tmp_path):
    test = np.vstack([np.exp(-np.arange(10) / 4), SIGNALS[:5] + 1])
    dataset = write_splits(tmp_path, SIGNALS, test, header=header)
    assert_allclose(dataset.test.images[:, 0, :, 0], test, rtol=1e-6)


@pytest.mark.parametrize("header", [True, False])
def test_a_blank_last_column_does_not_stretch_a_split_s_signals(header, tmp_path):
    train, test = np.tile(SIGNALS, 3), np.tile(SIGNALS[:6] + 1, 3)
    test[:, -1] = np.nan
    dataset = write_splits(tmp_path, train, test, header=header)
    assert_allclose(dataset.test.images[:, 0, :-1, 0], test[:, :-1], rtol=1e-6)


def test_one_is_white_also_in_a_table_that_has_no_grey(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16)) / 255
    headings = [f"pixel{at}" for at in range(16)]
    splits = (pd.DataFrame(x, columns=headings) for x in (pixels[:8], pixels[8:].round()))
    images = write_splits(tmp_path, *splits).test.images
    assert_array_equal(images.reshape(4, 16), 255 * pixels[8:].round())


def test_a_marker_that_one_split_shows_is_left_out_of_all():
    train, test = np.array([999, 262.5, *np.linspace(20, 240, 38)]), [999, *np.linspace(9, 99, 7)]
    arrays = {"train": (SIGNALS[:40], train), "test": (SIGNALS[40:], test)}
    dataset = answer("leaving out", arrays=arrays)
    assert (dataset.train.labels.max(), dataset.test.labels.max()) == (262.5, 99)


def test_times_are_headings_though_the_signals_start_at_zero(tmp_path):
    signals = np.hstack([np.zeros((48, 1)), SIGNALS])
    pd.DataFrame(signals, columns=np.arange(11) / 4).to_csv(tmp_path / "t.csv", index=False)
    config = capsjax.default_config().data
    config.source, config.validation_fraction = str(tmp_path / "t.csv"), 0.0
    assert len(capsjax.data.load_dataset(config, task="reconstruction").train) == 48


def test_a_price_of_999_is_no_marker_among_higher_prices():
    train = np.array([999, *np.linspace(100, 2000.5, 39)])
    arrays = {"train": (SIGNALS[:40], train), "test": (SIGNALS[40:43], [999, 120.5, 80])}
    assert len(answer("leaving out", arrays=arrays).train) == 40
