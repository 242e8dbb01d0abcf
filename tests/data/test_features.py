"""Tables of named numbers: every column is read rightly, or is named."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import capsjax
from tests.data.samples import answer, answers, load, refusal
from tests.tiny import tiny_config

ROWS, NAMES = 60, ["age", "height", "weight", "bmi", "pulse", "sleep", "steps", "sugar"]
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(50, 10, (ROWS, 8)).round(1), columns=NAMES)
LABELS, INCOME = np.arange(ROWS) // 30, RANDOM.integers(200, 3000, ROWS)
ONE_STEP = {"train.max_steps": 1}


@pytest.fixture
def saved(tmp_path):
    def write(table, name="t.csv", **options):
        path, table = tmp_path / name, table.assign(label=LABELS)
        (table.to_parquet if name.endswith("parquet") else table.to_csv)(path, **options)
        return path

    return write


def assert_features(dataset, table):
    assert [[*x] for x in dataset.layout] == [[x] for x in table]
    assert_allclose(dataset.train.images[:, 0, 0], table.astype(float), rtol=1e-6)


@pytest.mark.parametrize(("mark", "decimal"), [",.", ".,"])
def test_thousands_are_not_read_as_decimals(mark, decimal, saved):
    table = TABLE.assign(income=[f"{x:,}".replace(",", mark) for x in INCOME])
    assert "may part thousands" in refusal(load, saved(table, sep=";", decimal=decimal))
    table = TABLE.assign(income=1.001 + INCOME // 10 / 100)
    assert_features(load(saved(table.round(3), sep=";", decimal=decimal)), table)


@pytest.mark.parametrize(
    ("heading", "values"),
    [("uric_acid", INCOME // 200), ("Amount paid", INCOME // 200), ("mid", INCOME // 200 / 4)],
)
def test_a_measurement_is_no_id_of_a_group(heading, values, saved):
    dataset = load(saved(table := TABLE.assign(**{heading: values})))
    assert_features(dataset, table)
    assert dataset.train.groups is None


def test_columns_that_are_no_input_are_named(saved, caplog):
    caplog.set_level("INFO")
    dataset = load(saved(TABLE.assign(shopid=INCOME // 200, region=["north", "south"] * 30)))
    assert_features(dataset, TABLE)
    assert "'shopid' gives the groups" in caplog.text
    assert "are no input: region." in caplog.text


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_yes_and_no_are_inputs_and_so_is_a_measured_usage(name, saved):
    table = TABLE.assign(smoker=INCOME > 999, owner=INCOME % 2, usage=INCOME)
    words = table.assign(owner=np.where(table.owner, "Yes", "No"))
    assert_features(load(saved(words, name)), table)
    assert_features(load(saved(words, name), path_column="age,owner"), table[["age", "owner"]])


@pytest.mark.parametrize("row", [0, 5, 55])
def test_a_stray_cell_does_not_lose_its_column(row, saved):
    cells = ["<200" if at == row else str(x) for at, x in enumerate(INCOME)]
    message = refusal(load, saved(TABLE.assign(income=cells)))
    assert "'<200'" in message
    assert "'income'" in message


@pytest.mark.parametrize(
    "leak",
    [1001 + np.arange(ROWS), 7 * np.arange(ROWS), 500 + RANDOM.permutation(ROWS), 1 - LABELS],
)
def test_ids_and_targets_are_asked_about_under_any_heading(leak, saved):
    path = saved(table := TABLE.assign(code=leak))
    assert_features(answer("the other", path), TABLE)
    for found in (answers(path), answers(arrays=(table, LABELS))):
        assert_features(found["all as inputs"], table)


def test_a_frame_that_still_holds_its_numeric_target_is_asked_about():
    assert "a target in bmi" in refusal(load, arrays=(TABLE, TABLE.bmi))


def test_a_few_numbered_columns_do_not_push_out_the_named_ones(saved):
    table = TABLE.set_axis(["age", "bmi", "s1", "s2", "s3", "s4", "s5", "s6"], axis=1)
    assert_features(load(saved(table)), table)


def test_a_number_beside_a_signal_keeps_its_own_scale(saved):
    table = pd.DataFrame(RANDOM.normal(size=(ROWS, 20))).add_prefix("t").assign(income=INCOME)
    assert load(saved(table)).picture_format.shape == (1, 20, 1)
    for dataset in (load(saved(table), path_column="*"), load(arrays=(table, LABELS))):
        assert_features(dataset, table)


def test_a_narrow_table_is_read_on_request_and_then_predicted(saved, tmp_path):
    path = saved(table := TABLE[NAMES[:4]])
    assert "list their headings" in refusal(load, path)
    assert_features(load(path, path_column=",".join(table)), table)
    capsjax.train(tiny_config("", ONE_STEP), run := tmp_path / "run", data=(table, LABELS))
    model = capsjax.load(run)
    assert_array_equal(model.predict(path).scores, model.predict(table).scores)


def test_fine_tuning_gives_no_column_another_s_weights(saved, tmp_path):
    capsjax.train(tiny_config(saved(TABLE), ONE_STEP), run := tmp_path / "run")
    renamed = (TABLE + 1).rename(columns={"age": "years"})

    def tune(table):
        config = tiny_config(saved(table, "new.csv"), ONE_STEP | {"train.init_from": run})
        return capsjax.train(config, tmp_path / "tuned")

    assert "columns age where this data has years" in refusal(tune, renamed.iloc[:, ::-1])
    assert tune(renamed)["steps"] == 1


def test_a_frame_of_pixels_is_read_as_its_file_is(saved, tmp_path):
    table = pd.DataFrame(RANDOM.integers(0, 17, (ROWS, 64)), dtype=float).add_prefix("pixel")
    capsjax.train(tiny_config(path := saved(table), ONE_STEP), tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    assert_array_equal(model.predict(table).scores, model.predict(path).scores)


@pytest.mark.parametrize("heading", ["clip_id", "clipid", "EvalID"])
def test_an_id_that_ends_like_a_word_gives_groups(heading, saved):
    assert len({*load(saved(TABLE.assign(**{heading: np.arange(ROWS) // 3}))).train.groups}) == 20


@pytest.mark.parametrize("form", ["−{}", "({})", "{}-", "1 {:0>5}", "${}", "{}%"])
def test_formatted_numbers_are_refused_unless_they_are_left_out(form, saved):
    path = saved(TABLE.assign(**{"sum, [$]": TABLE.age.map(form.format)}))
    assert "leave it out with '!sum* [$]'" in refusal(load, path)
    assert_features(load(path, path_column="!sum* [$]"), TABLE)


def test_three_decimals_throughout_are_no_thousands(saved):
    path = saved(
        table := TABLE.assign(visits=INCOME % 9), sep=";", decimal=",", float_format="%.3f"
    )
    assert_features(load(path), table)


def test_marks_beside_a_signal_are_labels_or_no_input(tmp_path):
    signals = pd.DataFrame(RANDOM.normal(size=(ROWS, 20))).add_prefix("t")
    tags = pd.DataFrame(np.where(RANDOM.random((ROWS, 4)) < 0.5, "yes", "no")).add_prefix("tag")
    signals.join(tags).to_csv(path := tmp_path / "t.csv", index=False)
    assert load(path).class_names == tuple(tags)
    signals.join(tags).assign(label=LABELS).to_csv(path, index=False)
    assert load(path).picture_format.shape == (1, 20, 1)


def test_a_frame_of_yes_and_no_is_read_as_its_file_is(saved, tmp_path):
    path = saved(TABLE.assign(owner=np.where(INCOME % 2, "Yes", "No")))
    capsjax.train(tiny_config(path, ONE_STEP), tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    assert_array_equal(model.predict(pd.read_csv(path)).scores, model.predict(path).scores)


def test_other_targets_do_not_stand_in_for_images_that_are_not_found(tmp_path):
    votes = pd.DataFrame(RANDOM.random((ROWS, 12))).add_prefix("Class1.")
    votes.assign(GalaxyID=100_000 + INCOME).to_csv(path := tmp_path / "t.csv", index=False)
    keys = {"label_column": "Class1.1", "task": "regression"}
    assert "If GalaxyID names images" in refusal(load, path, **keys)
    assert answer("those numbers", path, **keys).picture_format.shape == (1, 11, 1)
    assert "names an image in data.image_dir" in refusal(
        load, path, image_dir=str(tmp_path), **keys
    )


def test_faulty_labels_of_a_frame_are_named():
    assert "differ in length" in refusal(load, arrays=(TABLE, [["a"], ["a", "b"]] * 30))


def test_a_signal_s_last_lag_needs_no_number():
    frame = pd.DataFrame(TABLE.to_numpy(), columns=[*(f"t-{x}" for x in range(7, 0, -1)), "t"])
    assert load(arrays=(frame, LABELS)).picture_format.shape == (1, 8, 1)


def test_a_frame_may_mix_numbers_as_text_with_truth_values():
    table = TABLE.assign(old=TABLE.age > 50)
    assert_features(load(arrays=(table.astype({"bmi": str}), LABELS)), table)
