"""A run meets more of its own kind of data: later visits, another batch, or a grown folder."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import capsjax
from capsjax import analysis
from capsjax.cli import main
from capsjax.config.overrides import override
from capsjax.data.named import names
from capsjax.runs.record import RECORD, Record
from tests.data.samples import noise, refusal, save
from tests.tiny import shapes, tiny_config

ONE_STEP = {"train.max_steps": 1}


def visits(folder, patients, seed, heading="patient", shape=(12, 12)):
    """A table of two images for each patient, whose names restart in every folder."""
    rows = [(f"{at}.png", patient % 2, f"P{patient}") for at, patient in enumerate([*patients] * 2)]
    for (name, *_), image in zip(rows, noise(len(rows), *shape, seed=seed), strict=True):
        save(folder / "images" / name, image)
    (folder / "labels").mkdir()
    table = pd.DataFrame(rows, columns=["path", "label", heading])
    table.to_csv(folder / "labels/t.csv", index=False)
    return folder / "labels/t.csv"


def config_of(table, changes=None):
    keys = {"data.image_dir": table.parents[1] / "images"} | ONE_STEP
    return tiny_config(table, keys | (changes or {}))


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A run that has trained on 12 of the patients 0 to 15."""
    folder = tmp_path_factory.mktemp("clinic")
    capsjax.train(config_of(visits(folder, range(16), 0)), folder / "run")
    return folder / "run"


def test_later_visits_of_trained_and_validation_patients_are_not_scored(clinic, tmp_path):
    table, reading = visits(tmp_path, range(20), 1), {"image_dir": str(tmp_path / "images")}
    assert capsjax.load(clinic, reading=reading).evaluate(table).examples == 2 * 4
    everyone = capsjax.load(clinic, reading=reading | {"group_column": "none"})
    assert everyone.evaluate(table).examples == 2 * 20


def test_validation_images_are_scored_only_by_their_split_s_name(clinic):
    model = capsjax.load(clinic)
    assert "name the split: validation" in refusal(model.evaluate, clinic.parent / "labels/t.csv")
    assert model.evaluate("validation").examples == 8


def test_predict_asks_for_the_images_of_a_label_table(clinic):
    assert "is a table" in refusal(capsjax.load(clinic).predict, clinic.parent / "labels/t.csv")


def test_stated_keys_apply_or_are_refused(clinic, tmp_path):
    table, other = (visits(tmp_path / x, range(20, 24), ord(x)) for x in "ab")
    shutil.copytree(tmp_path / "a/images", table.parent, dirs_exist_ok=True)
    reading = {"image_dir": str(other.parents[1] / "images")}
    assert capsjax.load(clinic, reading=reading).split(table).paths[0].endswith("b/images/0.png")
    mistyped = capsjax.load(clinic, reading={"group_column": "patinet"})
    assert "'patinet'" in refusal(mistyped.split, table)
    assert "image_size cannot" in refusal(capsjax.load, clinic, reading={"image_size": 8})


def test_a_counter_is_no_id_in_other_data(clinic, tmp_path):
    table = visits(tmp_path, range(16), 1, "fold")
    model = capsjax.load(clinic, reading={"image_dir": str(tmp_path / "images")})
    assert model.evaluate(table).examples == 32


def test_other_images_of_the_same_patients_keep_their_own_format(clinic, tmp_path):
    table = visits(tmp_path, range(16), 1, shape=(16, 16))
    capsjax.train(config_of(table, {"train.init_from": clinic}), tmp_path / "child")
    assert capsjax.load(tmp_path / "child").preprocessing.picture_format.shape == (16, 16, 1)


def test_fine_tuning_holds_out_no_trained_patient(clinic, tmp_path):
    table, changes = visits(tmp_path, range(16), 1), {"train.init_from": clinic}
    capsjax.train(config_of(table, changes), tmp_path / "child")
    before, now = (capsjax.load(x).split("validation").paths for x in (clinic, tmp_path / "child"))
    assert [x.rpartition("/")[2] for x in now] == [x.rpartition("/")[2] for x in before]

    folds = changes | {"data.folds": 4, "data.fold": 0}
    assert "nothing to score" in refusal(capsjax.train, config_of(table, folds), tmp_path / "fold")
    others = config_of(table, folds | {"data.group_column": "per_split"})
    assert capsjax.train(others, tmp_path / "others")["test_examples"] == 8


def test_another_table_does_not_get_the_run_s_images_unasked(clinic, tmp_path, capsys):
    table = visits(tmp_path, range(20, 36), 1)
    assert "Set data.image_dir" in refusal(capsjax.load(clinic).evaluate, table)
    main(["evaluate", str(clinic), str(table), f"--config.data.image_dir={tmp_path / 'images'}"])
    assert "on 32 images" in capsys.readouterr().out
    assert "All 8 images" in refusal(capsjax.load(clinic).evaluate, clinic.parent / "labels/t.csv")


def test_new_images_in_a_trained_patient_s_folder_are_not_scored(tmp_path):
    def add(patients, name):
        for at in patients:
            path = tmp_path / "data" / "ab"[at % 2] / f"case{at}" / f"{name}.png"
            save(path, noise(12, 12, seed=100 * ord(name) + at))

    for name in "xy":
        add(range(16), name)
    capsjax.train(tiny_config(tmp_path / "data", ONE_STEP), tmp_path / "run")
    add(range(18), "z")
    paths = capsjax.load(tmp_path / "run").split(tmp_path / "data").paths
    assert [x.rpartition("/")[2] for x in paths] == ["z.png"] * 2


def scans(folder, patients, seed, place="{label}/patient_{at:02}/{image}.png"):
    for at, image in itertools.product(patients, range(2)):
        path = folder / place.format(label="ab"[at % 2], at=at, image=image)
        save(path, noise(12, 12, seed=1000 * seed + 2 * at + image))
    return folder


def test_a_patient_s_number_in_a_path_is_known_in_data_of_new_images_alone(tmp_path):
    run = tmp_path / "run"
    capsjax.train(tiny_config(scans(tmp_path / "first", range(16), 0), ONE_STEP), run)
    later = scans(tmp_path / "subject3" / "later", range(20), 1, "{label}/Patient{at}-{image}.png")
    assert capsjax.load(run).evaluate(later).examples == 2 * 4
    assert "share a group" in refusal(capsjax.load(run).evaluate, scans(tmp_path / "one", [3], 2))
    assert capsjax.load(run, reading={"group_column": "none"}).evaluate(later).examples == 2 * 20


def test_a_patient_of_a_path_is_known_in_another_class_and_in_a_table(tmp_path):
    capsjax.train(tiny_config(scans(tmp_path / "first", range(16), 0), ONE_STEP), tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    for name, place, count in (
        ("class", "b/patient_{at}/{image}.png", 1 + 2 * 2),
        ("study", "b/sub-{at}/{image}.png", 1 + 2 * 10),
    ):
        later = scans(tmp_path / name, range(0, 20, 2), 1, place)
        save(later / "a/other/0.png", noise(12, 12, seed=9999))
        assert len(model.split(later)) == count
    for at, (path, patient) in enumerate([("patient_{}/x.png", "{}"), ("{}.png", "Patient {}")]):
        rows = [(path.format(x), "ab"[x % 2], patient.format(x)) for x in range(20)]
        for (name, *_), image in zip(rows, noise(20, 12, 12, seed=at), strict=True):
            save(tmp_path / f"{at}" / name, image)
        table = tmp_path / f"{at}/t.csv"
        pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(table, index=False)
        assert len(model.split(table)) == 4


def test_a_number_in_another_class_is_another_person_if_each_class_counts_its_own(tmp_path):
    for seed, (label, count) in enumerate([("a", 12), ("b", 8)]):
        scans(tmp_path / "first", range(2 * seed, count), seed, label + "/patient_{at}-{image}.png")
    capsjax.train(tiny_config(tmp_path / "first", ONE_STEP), tmp_path / "run")
    later = scans(tmp_path / "later", range(6, 12), 2, "b/patient_{at}-{image}.png")
    save(later / "a/other.png", noise(12, 12, seed=9999))
    assert len(capsjax.load(tmp_path / "run").split(later)) == 1 + 2 * 4


@pytest.mark.parametrize("place", ["person_{0}/{1}.png", "{2}/{2}_{0}{1}.png"])
def test_people_who_are_the_classes_are_scored_again(place, tmp_path):
    def faces(folder, seed):
        for at, image in itertools.product(range(7), range(5)):
            path = folder / place.format(at, image, ["car", "person"][at % 2])
            save(path, noise(12, 12, seed=seed + 5 * at + image))
        return folder

    capsjax.train(tiny_config(faces(tmp_path / "first", 0), ONE_STEP), tmp_path / "run")
    assert capsjax.load(tmp_path / "run").evaluate(faces(tmp_path / "later", 100)).examples == 35


def test_a_grown_folder_keeps_the_run_s_format_and_validation_images(run, pictures, tmp_path):
    data, parent = shutil.copytree(pictures, tmp_path / "data"), run
    save(data / "train/down/larger.png", noise(20, 20, 3))
    held = {x.removeprefix(str(pictures)) for x in capsjax.load(run).split("validation").paths}
    for child in (tmp_path / "child", tmp_path / "grandchild"):
        capsjax.train(tiny_config(data, ONE_STEP | {"train.init_from": parent}), child)
        split = capsjax.load(parent := child).split("validation")
        assert {x.removeprefix(str(data)) for x in split.paths} == held
        assert split.images.shape[1:] == (12, 12, 3)


def test_grey_images_fine_tune_a_colour_run(run, tmp_path):
    images, labels = shapes(8, seed=5)
    config = tiny_config("", ONE_STEP | {"train.init_from": run})
    capsjax.train(config, tmp_path, data=(images[:, None, :, :, 0], labels))  # channels first
    assert capsjax.load(tmp_path).preprocessing.picture_format.shape == (12, 12, 3)


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_copied_readout_keeps_its_scale_unless_the_unit_changes(unit, tmp_path):
    (images, _), widths = shapes(8), np.linspace(2, 14, 24)
    once = ONE_STEP | {"data.validation_fraction": 0.0}
    capsjax.train(tiny_config("", once), tmp_path / "a", data=(images, widths))
    config = tiny_config("", once | {"train.init_from": tmp_path / "a"})
    capsjax.train(config, tmp_path / "b", data=(images[14:], unit * widths[14:]))
    (mean,) = capsjax.load(tmp_path / "b").task.spec.statistics["mean"]
    assert_allclose(mean, 8 if unit == 1 else unit * widths[14:].mean(), 1e-5)


@pytest.mark.parametrize("size", [None, 10])
def test_arrays_keep_their_validation_images_at_another_size(size, tmp_path):
    data = shapes(8)
    capsjax.train(tiny_config("", ONE_STEP | {"data.image_size": 8}), tmp_path / "a", data=data)
    changes = ONE_STEP | {"train.init_from": tmp_path / "a", "data.image_size": size}
    summary = capsjax.train(tiny_config("", changes), tmp_path / "b", data=data)
    assert summary["validation_examples"] == 6
    assert capsjax.load(tmp_path / "b").preprocessing.picture_format.width == (size or 8)


def test_signals_of_another_length_fine_tune_a_run(tmp_path):
    signals, labels = np.random.default_rng(0).normal(size=(24, 48)), np.arange(24) % 2
    capsjax.train(tiny_config("", ONE_STEP), tmp_path / "a", data=(signals[:, :32], labels))
    config = tiny_config("", ONE_STEP | {"train.init_from": tmp_path / "a"})
    capsjax.train(config, tmp_path / "b", data=(signals, labels))
    assert capsjax.load(tmp_path / "b").preprocessing.picture_format.width == 48


@pytest.mark.parametrize("groups", ["", "none"])
def test_an_earlier_release_s_fold_is_averaged_only_if_it_was_drawn_alike(groups, tmp_path):
    table, folds = visits(tmp_path, range(16), 0), {"data.folds": 2, "data.fold": 0}
    first = tmp_path / "cv" / "fold_0"
    capsjax.train(config_of(table, folds | {"data.group_column": groups}), first)
    record = Record.read(first)
    config = override(record.config, {"data.group_column": ""})
    dataclasses.replace(record, config=config, first_format=1).write(first)
    config = config_of(table, {"data.folds": 2})
    if groups:
        assert "divided the images in another way" in refusal(capsjax.train, config, first.parent)
    else:
        assert capsjax.train(config, first.parent)["test_examples"] == 32
    assert len(analysis.compare(first.parent).cross_validations) == (not groups)


@pytest.fixture(scope="module")
def sensor(tmp_path_factory):
    """A run on a table of twelve measurements, and that table."""
    folder, values = (
        tmp_path_factory.mktemp("sensor"),
        np.random.default_rng(0).normal(size=(24, 12)),
    )
    table = pd.DataFrame(values, columns=[*"abcdefghijkl"]).assign(label=[0, 1] * 12)
    table.to_csv(folder / "t.csv", index=False)
    capsjax.train(tiny_config(folder / "t.csv", ONE_STEP), folder / "run")
    return folder / "run", table


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.iloc[:, ::-1],
        lambda x: x.iloc[:, ::-1].rename(columns=str.upper),
    ],
    ids=["order", "capitals"],
)
def test_fine_tuning_knows_a_table_s_columns_and_rows(change, sensor, tmp_path):
    run, table = sensor
    change(table).to_csv(tmp_path / "t.csv", index=False)
    child = tmp_path / "child"
    capsjax.train(tiny_config(tmp_path / "t.csv", ONE_STEP | {"train.init_from": run}), child)
    before, now = (capsjax.load(x).split("validation").images[:, 0, 0] for x in (run, child))
    assert_allclose(np.sort(now, 0), np.sort(before, 0))


def test_fine_tuning_needs_as_many_features(sensor, tmp_path):
    sensor[1].assign(m=0.5).to_csv(tmp_path / "t.csv", index=False)
    config = tiny_config(tmp_path / "t.csv", ONE_STEP | {"train.init_from": sensor[0]})
    assert "12 channels and not 13" in refusal(capsjax.train, config, tmp_path / "child")


def test_fine_tuning_knows_the_rows_of_a_table_that_lacks_a_column(sensor, tmp_path):
    table, path, run = sensor[1], tmp_path / "t.csv", tmp_path / "run"
    table.to_csv(path, index=False)
    capsjax.train(tiny_config(path, ONE_STEP), run)
    changed = table.drop(columns="l").assign(m=0.5)[::-1]
    changed.to_csv(other := tmp_path / "other.csv", index=False)
    capsjax.train(tiny_config(other, ONE_STEP | {"train.init_from": run}), child := tmp_path / "b")
    before, now = (capsjax.load(x).split("validation").images[:, 0, 0, :11] for x in (run, child))
    assert_allclose(np.sort(now, 0), np.sort(before, 0))
    changed.to_csv(path, index=False)
    config = tiny_config(path, ONE_STEP | {"train.init_from": run})
    assert "has lost the inputs 'l'" in refusal(capsjax.train, config, tmp_path / "c")


def test_fine_tuning_loads_no_dataset_that_only_the_run_names(sensor, tmp_path, monkeypatch):
    run = shutil.copytree(sensor[0], tmp_path / "run")
    saved = json.loads((run / RECORD).read_text())
    saved["config"]["data"]["source"] = "a_builder"
    (run / RECORD).write_text(json.dumps(saved))
    monkeypatch.setattr(names, "load", lambda name, *_: pytest.fail(f"{name} was loaded"))
    sensor[1].drop(columns="l").assign(m=0.5).to_csv(path := tmp_path / "t.csv", index=False)
    capsjax.train(tiny_config(path, ONE_STEP | {"train.init_from": run}), tmp_path / "child")
    assert "l" not in itertools.chain(*Record.read(tmp_path / "child").layout)


@pytest.mark.parametrize(
    "headings", [[f"x{x}" for x in range(13)], [str(x) for x in range(400, 413)]], ids=["x", "nm"]
)
def test_numbered_columns_are_known_by_their_headings(headings, sensor, tmp_path):
    table = sensor[1].drop(columns="label").assign(m=np.arange(24) / 7).set_axis(headings, axis=1)
    for name, values, start in (("a", table.iloc[:, :12], ""), ("b", table[::-1], tmp_path / "a")):
        values.assign(label=sensor[1].label).to_csv(path := tmp_path / f"{name}.csv", index=False)
        capsjax.train(tiny_config(path, ONE_STEP | {"train.init_from": start}), tmp_path / name)
    first, second = (capsjax.load(tmp_path / x) for x in "ab")
    before, now = (x.split("validation").images[:, 0, :12, 0] for x in (first, second))
    assert_allclose(np.sort(now, 0), np.sort(before, 0))
    table.iloc[:, ::-1].to_csv(path, index=False)
    assert_allclose(*(second.predict(x).scores for x in (path, table.to_numpy())), rtol=1e-5)
    table.iloc[:, 1:].to_csv(path, index=False)
    assert "under the same headings" in refusal(first.predict, path)


def test_predicting_for_a_table_s_rows(sensor, tmp_path, capsys):
    (run, table), path = sensor, tmp_path / "new.csv"
    model, values = capsjax.load(run), table.drop(columns="label")
    expected = model.predict(values.to_numpy()).scores
    for new in (table, values, values.iloc[:, ::-1].assign(id=range(7, 31), note="x")):
        new.to_csv(path, index=False, sep=";")
        assert_allclose(model.predict(path).scores, expected, rtol=1e-5)
    main(["predict", str(run), str(path)])
    assert capsys.readouterr().out.startswith(f"{path}:2: ")
    values.drop(columns="c").to_csv(path, index=False)
    assert "lacks the training data's inputs c" in refusal(model.predict, path)
    values.to_csv(path, index=False, header=False)
    assert "under the same headings" in refusal(model.predict, path)


def test_a_table_without_headings_is_predicted_only_without_its_label(sensor, tmp_path):
    table, path = sensor[1].iloc[:, ::-1], tmp_path / "t.tsv"
    table.to_csv(path, index=False, header=False, sep="\t")
    capsjax.train(tiny_config(path, ONE_STEP), tmp_path / "run")
    model, values = capsjax.load(tmp_path / "run"), table.drop(columns="label")
    assert "no other numbers" in refusal(model.predict, path)
    for header in (False, range(12)):
        values.to_csv(path, index=False, header=header and [*header], sep="\t")
        assert_allclose(*(model.predict(x).scores for x in (path, values.to_numpy())), rtol=1e-5)


@pytest.mark.parametrize("key", ["group_column", "label_column"])
def test_fine_tuning_asks_about_a_column_that_the_run_named(key, tmp_path):
    table, flag = visits(tmp_path, range(16), 0, "wafer"), f"--config.data.{key}=grade"
    grades = [f"{x % 8 if key == 'group_column' else x // 8 % 2}th" for x in range(32)]
    pd.read_csv(table).assign(grade=grades).to_csv(table, index=False)
    capsjax.train(config_of(table, {f"data.{key}": "grade"}), tmp_path / "run")
    changes = {"train.init_from": tmp_path / "run"}
    assert refusal(capsjax.train, config_of(table, changes), tmp_path / "a").endswith(flag)
    other = visits(tmp_path / "other", range(16), 1)
    assert capsjax.train(config_of(other, changes), tmp_path / "b")["steps"] == 1


def test_whole_numbers_do_not_end_a_regression_unasked(tmp_path):
    config = tiny_config("", ONE_STEP | {"train.task": "regression"})
    capsjax.train(config, tmp_path / "a", data=shapes(8))
    config = tiny_config("", ONE_STEP | {"train.init_from": tmp_path / "a"})
    assert "train.task=regression" in refusal(capsjax.train, config, tmp_path / "b", data=shapes(8))


def test_fine_tuning_does_not_validate_on_one_class(clinic, tmp_path, caplog):
    table = visits(tmp_path, [*range(16), 16, 18], 1)
    rows = pd.read_csv(table)
    held = {int(x.rpartition("/")[2][:-4]) for x in capsjax.load(clinic).split("validation").paths}
    rows[~rows.patient.isin([f"P{x}" for x in held])].to_csv(table, index=False)
    summary = capsjax.train(config_of(table, {"train.init_from": clinic}), tmp_path / "child")
    assert summary["validation_examples"] == 0
    assert "per_split" in caplog.text


def test_a_grey_run_is_fine_tuned_on_grey_images_saved_as_colour(clinic, tmp_path):
    (images, labels), config = shapes(8), tiny_config("", ONE_STEP | {"train.init_from": clinic})
    message = refusal(capsjax.train, config, tmp_path, data=(images, labels))
    assert "1 channels and not 3" in message
    images[1:] = images[1:, ..., :1]
    capsjax.train(config, tmp_path, data=(images, labels))
    assert capsjax.load(tmp_path).preprocessing.picture_format.channels == 1


def test_a_batch_of_single_labels_does_not_end_a_multi_label_run_unasked(tmp_path):
    images, labels = shapes(8)
    rows = np.eye(3, dtype=int)[labels]
    capsjax.train(tiny_config("", ONE_STEP), tmp_path / "a", data=(images, rows | rows[::-1]))
    config = tiny_config("", ONE_STEP | {"train.init_from": tmp_path / "a"})
    assert "predicts several" in refusal(capsjax.train, config, tmp_path / "b", data=(images, rows))
    config = override(config, {"train.task": "classification"})
    capsjax.train(config, tmp_path / "b", data=(images, rows))
    assert capsjax.load(tmp_path / "b").record.most_labels == 1


@pytest.mark.slow
def test_a_segmenter_s_ignored_value_does_not_become_a_class_unasked(tmp_path):
    masks = np.tile(np.repeat([0, 0, 1, 2], 4), (6, 16, 1)).astype(np.uint8)
    data, small = (noise(6, 16, 16), masks), ONE_STEP | {"model.routing": "pooling"}
    config = override(capsjax.load_config("segment"), small | {"model.width": 2})
    capsjax.train(override(config, {"data.ignore_label": "2"}), tmp_path / "a", data=data)
    for at in range(2):
        save(tmp_path / f"new/images/{at}.png", noise(16, 16, seed=at + 1))
        save(tmp_path / f"new/masks/{at}.png", masks[0] // 2 * 2)
    assert "ignores their value 2" in refusal(
        capsjax.load(tmp_path / "a").evaluate, tmp_path / "new"
    )
    config = override(config, {"train.init_from": tmp_path / "a"})
    assert "ignore_label=2" in refusal(capsjax.train, config, tmp_path / "b", data=data)


@pytest.mark.parametrize("form", ["arrays", "table", "file with splits"])
def test_a_report_names_an_example_by_its_place_in_the_user_s_data(form, tmp_path):
    values, targets = np.random.default_rng(0).normal(size=(40, 12)), np.arange(40) + 0.5
    source, arrays = "", (values, targets)
    if form == "table":
        frame = pd.DataFrame(values).add_prefix("x").assign(target=targets)
        frame.to_csv(source := tmp_path / "t.csv", index=False)
    elif form != "arrays":
        np.savez(source := tmp_path / "a.npz", x=values, y=targets, split=["test", "train"] * 20)
    arrays = None if source else arrays
    capsjax.train(tiny_config(source, ONE_STEP), tmp_path / "run", data=arrays)
    rows = [*analysis.tables.errors(analysis.Study(tmp_path / "run", "validation", source=arrays))]
    places = [int([*row.values()][2]) for row in rows]
    names = [f"t.csv:{x + 2}" for x in places] if form == "table" else places
    assert [row["image"] for row in rows] == names != []

    np.savez(later := tmp_path / "later.npz", x_test=values + 0.1, y_test=targets)
    assert capsjax.load(tmp_path / "run").evaluate(later).examples == 40


def test_stated_ids_overrule_the_numbers_in_paths(tmp_path):
    def site(name):
        rows = [(f"patient_{x}/a.png", "ab"[x % 2], f"{name}_patient_{x}") for x in range(16)]
        for (path, *_), image in zip(rows, noise(16, 12, 12, seed=ord(name)), strict=True):
            save(tmp_path / name / path, image)
        frame = pd.DataFrame(rows, columns=["path", "label", "patient"])
        frame.to_csv(table := tmp_path / name / "t.csv", index=False)
        return table

    capsjax.train(tiny_config(site("M"), ONE_STEP), tmp_path / "run")
    assert len(capsjax.load(tmp_path / "run").split(site("U"))) == 16


@pytest.mark.parametrize(("rule", "kept"), [("per_image", "per_channel"), ("unit", "unit")])
def test_a_classifier_s_normalisation_hides_no_brightness_from_a_regression(rule, kept, tmp_path):
    images, labels = shapes(24)
    run, tuned = tmp_path / "run", tmp_path / "tuned"
    capsjax.train(tiny_config("", ONE_STEP | {"data.normalize": rule}), run, data=(images, labels))
    data = (images, np.arange(len(images)) + 0.5)
    capsjax.train(tiny_config("", ONE_STEP | {"train.init_from": run}), tuned, data=data)
    assert capsjax.load(tuned).preprocessing.normalize == kept


@pytest.mark.parametrize(
    ("form", "size"),
    [("{0}/{1}", 1), ("{0}/{0}_{1}_{2}", 2), ("{0}/video{1}/{2}", 2), ("{0}/patient{1}_{2}", 2)],
)
def test_classes_that_count_afresh_share_no_group(form, size, tmp_path):
    seeds = itertools.count()

    def add(label, groups, frames):
        for name in itertools.starmap(form.format, itertools.product([label], groups, frames)):
            save(tmp_path / f"data/{name}.png", noise(12, 12, seed=next(seeds)))

    add("cat", range(16), range(size))
    add("dog", range(8), range(size))
    config = tiny_config(tmp_path / "data", ONE_STEP | {"data.pattern": "{class}/**"})
    capsjax.train(config, tmp_path / "run")
    add("dog", range(8, 12), range(size))
    add("dog", range(8), range(2, 2 + size - 1))  # later frames of known groups
    assert capsjax.load(tmp_path / "run").evaluate(tmp_path / "data").examples == 4 * size


def test_the_images_that_chose_the_starting_weights_are_never_tested_on(tmp_path):
    images, labels = noise(72, 12, 12), np.arange(72) % 2
    train, chose, new, more = (
        (images[x], labels[x]) for x in np.split(np.arange(72), [24, 32, 48])
    )
    capsjax.train(
        tiny_config("", ONE_STEP), tmp_path / "a", data={"train": train, "validation": chose}
    )
    tuning = ONE_STEP | {"train.init_from": str(tmp_path / "a")}

    data = {"train": more, "test": (images[24:48], labels[24:48])}
    for _ in ("trained", "resumed"):
        summary = capsjax.train(tiny_config("", tuning), tmp_path / "b", data=data)
        assert summary["test_examples"] == len(new[0])
    (tmp_path / "b/image_hashes.npz").unlink()
    for _ in ("listed anew", "resumed"):
        assert capsjax.train(tiny_config("", tuning), tmp_path / "b", data=data) == summary
    np.savez(tmp_path / "t.npz", x_test=data["test"][0], y_test=data["test"][1])
    assert capsjax.load(tmp_path / "b").evaluate(tmp_path / "t.npz").examples == len(new[0])

    folds = tiny_config("", tuning | {"data.folds": 2})
    for _ in ("trained", "resumed"):
        summary = capsjax.train(folds, tmp_path / "c", data=(images, labels))
        assert summary["test_examples"] == 72 - 32
    same = images[:32], labels[:32]
    assert "nothing to score" in refusal(capsjax.train, folds, tmp_path / "d", data=same)


def test_a_fine_tuned_fold_has_no_later_frame_of_a_validated_video(tmp_path):
    def add(videos, frames):
        for video, frame in itertools.product(videos, frames):
            image = noise(12, 12, seed=10 * video + frame)
            save(tmp_path / f"data/{'ab'[video % 2]}/video{100 + video}/{frame}.png", image)

    add(range(16), (0, 1))
    capsjax.train(tiny_config(tmp_path / "data", ONE_STEP), tmp_path / "a")
    validated = {Path(x).parent for x in capsjax.load(tmp_path / "a").split("validation").paths}
    add(range(28), (2,))
    changes = ONE_STEP | {"train.init_from": str(tmp_path / "a"), "data.folds": 2}
    capsjax.train(tiny_config(tmp_path / "data", changes), tmp_path / "b")
    tests = (capsjax.load(tmp_path / f"b/fold_{x}").split("test") for x in (0, 1))
    assert validated
    assert validated.isdisjoint(Path(x).parent for test in tests for x in test.paths)


def test_later_frames_of_a_rare_class_s_few_videos_are_not_scored(tmp_path):
    def add(label, videos, frames):
        for video, frame in itertools.product(videos, frames):
            image = noise(12, 12, seed=10 * video + frame)
            save(tmp_path / f"data/{label}/video{video}/{frame}.png", image)

    add("cat", range(10), (0, 1))
    add("dog", range(20, 24), (0, 1))
    capsjax.train(tiny_config(tmp_path / "data", ONE_STEP), tmp_path / "run")
    add("dog", range(20, 24), (2,))
    add("cat", [10], (0, 1))
    assert capsjax.load(tmp_path / "run").evaluate(tmp_path / "data").examples == 2
