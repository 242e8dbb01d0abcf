"""What a table's columns may hold: findings, splits, and the inputs themselves."""

import io

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from capsjax.config.schema import DataConfig
from capsjax.data.labelled import load_labelled
from tests.data.samples import answer, answers, load, named_labels, noise, refusal, save

pytestmark = pytest.mark.oldest

IMAGES, KINDS = noise(12, 4, 4), ["cat", "dog", "owl"] * 4
NAMES = [f"im{chr(97 + at)}.png" for at in range(12)]
SIGNALS = np.random.default_rng(0).normal(size=(12, 20)).round(4)


@pytest.fixture
def table(tmp_path):
    for name, image in zip(NAMES, IMAGES, strict=True):
        save(tmp_path / name, image)

    def write(name="t.csv", **columns):
        frame, path = pd.DataFrame({"file": NAMES} | columns), tmp_path / name
        writers = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
        writers[path.suffix](path)  # with pandas' own index
        return path

    return write


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_every_format_gives_the_same(name, table):
    dataset = load(table(name, grade=[0.0, 2.0, 10.0] * 4, is_valid=[False] * 9 + [True] * 3))
    assert (named_labels(dataset), len(dataset.test)) == (["0", "2", "10"] * 3, 3)
    assert_array_equal(dataset.train.images[..., 0], IMAGES[:9])
    lists = answer("several", table(name, tags=[["a", "b"], ["b"], []] * 4))
    assert named_labels(lists) == [{"a", "b"}, {"b"}, set()] * 4


@pytest.mark.parametrize(("yes", "no"), [("YES", "NO"), (1.0, None), (True, False), ("x", "")])
def test_columns_of_findings(yes, no, table):
    dataset = load(table(fluid=[yes, yes, no] * 4, scar=[yes, no, no] * 4))
    assert named_labels(dataset) == [{"fluid", "scar"}, {"fluid"}, set()] * 4


@pytest.mark.parametrize("unsure", [-1.0, "uncertain"])
def test_an_uncertain_finding_is_asked_about(unsure, table):
    path = table(age=range(30, 42), fluid=[1, 1, unsure] * 4, scar=[1, None, 0] * 4)
    no, yes, dropped = map(named_labels, answers(path, label_column="fluid,scar").values())
    assert dropped == [{"fluid", "scar"}, {"fluid"}] * 4
    assert (no[2], yes[2]) == (set(), {"fluid"})


def test_a_column_that_is_no_finding_is_asked_about(table):
    path = table(mel=[1, 0] * 6, nv=[0, 1] * 6, male=[1, 1, 0] * 4)
    assert named_labels(answer("mel,nv alone", path)) == ["mel", "nv"] * 6


def test_a_row_for_each_label(table):
    path = table(label=KINDS, reader=["A", "B"] * 6)
    path.write_text(path.read_text() + f"12,{NAMES[0]},owl,B\n13,{NAMES[0]},cat,C\n")
    assert named_labels(answer("all the labels", path))[:2] == [{"cat", "owl"}, {"dog"}]


@pytest.mark.parametrize("marker", ["", "?", "N/A", "Unknown", "-1", "999"])
def test_a_marker_of_a_missing_label_is_asked_about(marker, table):
    dataset = answer("leaving out", table(label=["0", "1", marker, "2"] * 3))
    assert named_labels(dataset) == ["0", "1", "2"] * 3


@pytest.mark.parametrize(
    ("heading", "names", "asks"),
    [
        ("Usage", ["Training", "PublicTest", "PrivateTest"], False),
        ("phase", ["TRAIN", "dev", "test set"], False),
        ("partition", [0, 2, 1], True),
    ],
)
def test_a_column_of_splits(heading, names, asks, table):
    path = table(label=KINDS, **{heading: np.repeat(names, [7, 2, 3])})
    dataset = answer("its splits", path) if asks else load(path)
    assert_array_equal(dataset.validation.images[..., 0], IMAGES[7:9])
    assert_array_equal(dataset.test.images[..., 0], IMAGES[9:])


def rows(values, labels, last=False):
    frame = pd.DataFrame(values)
    frame.insert(frame.shape[1] if last else 0, "kind", labels)
    return frame


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("labels", [KINDS, [1, 2, 3] * 4])
@pytest.mark.parametrize(
    "options",
    [
        {"header": False, "index": False, "sep": "\t"},
        {"header": False, "index": False, "sep": " ", "float_format": "%12.7e", "quotechar": "\0"},
        {"index": False, "sep": ";", "decimal": ","},
        {},
    ],
)
def test_signals_in_a_table(last, labels, options, tmp_path):
    path = tmp_path / "t.txt"
    path.write_text(rows(SIGNALS, labels, last).to_csv(**options).replace("\0", ""))
    dataset = load(path)
    assert named_labels(dataset) == list(map(str, labels))
    assert_allclose(dataset.train.images[:, 0, :, 0], SIGNALS, rtol=1e-6)


def test_a_folder_with_a_table_of_signals_for_each_split(tmp_path):
    for name, part in (("Pump_TRAIN.tsv", slice(9)), ("Pump_TEST.tsv", slice(9, 12))):
        frame = rows(SIGNALS, [1, 2, 3] * 4)[part]
        frame.to_csv(tmp_path / name, sep="\t", header=False, index=False)
    assert_allclose(load(tmp_path).test.images[:, 0, :, 0], SIGNALS[9:], rtol=1e-6)


def test_named_columns_of_values_are_channels_and_others_are_not_inputs(tmp_path):
    frame = pd.DataFrame(SIGNALS, columns=[f"{x}{at}" for at in range(10) for x in "xy"])
    frame.assign(subject=np.arange(12) // 2, label=KINDS).to_csv(tmp_path / "t.csv")
    train = load(tmp_path / "t.csv").train
    assert_allclose(train.images[:, 0], SIGNALS.reshape(12, 10, 2), rtol=1e-6)
    assert len(set(train.groups)) == 6


def test_a_short_list_of_long_numbers_is_no_signal(tmp_path):
    times = [", ".join(str(10**18 + 7 * row + at) for at in range(7)) for row in range(12)]
    cells = [" ".join(map(str, row)) for row in SIGNALS]
    pd.DataFrame({"events": times, "wave": cells, "label": KINDS}).to_csv(tmp_path / "t.csv")
    assert_allclose(load(tmp_path / "t.csv").train.images[:, 0, :, 0], SIGNALS, rtol=1e-6)


def test_pixels_in_a_table(tmp_path):
    flat, path = IMAGES.reshape(12, -1), tmp_path / "t.csv"
    rows(pd.DataFrame(flat).add_prefix("pixel"), KINDS).to_csv(path, index=False)
    found = [load(path)]
    rows(flat, [0, 1, 2] * 4).to_csv(path, header=False, index=False)
    found.append(answer("grey", path))
    rows({"pixels": [" ".join(map(str, x)) for x in flat]}, KINDS).to_csv(path, index=False)
    found.append(load(path))
    for dataset in found:
        assert_array_equal(dataset.train.images[..., 0], IMAGES, strict=True)
        assert dataset.train.labels.tolist() == [0, 1, 2] * 4


def test_images_inside_parquet(tmp_path):
    cells = []
    for image in IMAGES:
        Image.fromarray(image).save(content := io.BytesIO(), "PNG")
        cells.append({"bytes": content.getvalue(), "path": "gone.png"})
    pd.DataFrame({"image": cells, "label": KINDS}).to_parquet(tmp_path / "train-00000.parquet")
    assert_array_equal(load(tmp_path).train.images[..., 0], IMAGES)


def test_arrays_in_hdf5_and_matlab_files(tmp_path):
    labels = np.arange(12) % 3
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for split, part in (("train", slice(9)), ("test", slice(9, 12))):
            file[f"{split}/data"], file[f"{split}/ans"] = IMAGES[part], labels[part]
    splits = np.repeat(["train", "test"], [9, 3])
    scipy.io.savemat(
        tmp_path / "a.mat", {"X": IMAGES.transpose(1, 2, 0), "y": labels, "split": splits}
    )
    for name in ("a.h5", "a.mat"):
        dataset = load(tmp_path / name)
        assert_array_equal(dataset.train.images[..., 0], IMAGES[:9])
        assert_array_equal(dataset.test.labels, labels[9:])


@pytest.mark.parametrize(
    "headings",
    [
        [*range(20)],
        [f"{400 + at / 2:g}" for at in range(20)],
        [*"abcdefghijklmnop", "mfcc0", "mfcc1", "mfcc2", "mfcc3"],
    ],
)
def test_every_value_is_kept_in_its_place_and_a_shuffled_index_is_none(headings, tmp_path):
    frame = pd.DataFrame(SIGNALS, np.arange(12) * 5 % 12, headings)
    frame.assign(label=KINDS).to_csv(tmp_path / "t.csv")
    expected = SIGNALS[:, None, None] if headings[0] == "a" else SIGNALS[:, None, :, None]
    assert_allclose(load(tmp_path / "t.csv").train.images, expected, rtol=1e-6)


def test_columns_that_only_late_rows_fill_are_kept(tmp_path):
    values = np.tile(SIGNALS, (6, 1))
    values[:60, 10:] = np.nan
    rows(values, KINDS * 6).to_csv(tmp_path / "t.csv", index=False)
    assert_allclose(load(tmp_path / "t.csv").train.images[-1, 0, :, 0], SIGNALS[-1], rtol=1e-6)


def test_each_column_of_signals_has_its_own_cache(tmp_path):
    cells = {x: [" ".join(map(str, row + at)) for row in SIGNALS] for at, x in enumerate("uv")}
    pd.DataFrame(cells | {"label": KINDS}).to_csv(tmp_path / "t.csv")
    for at, heading in enumerate("uv"):
        train = load(tmp_path / "t.csv", path_column=heading).train
        assert_allclose(train.images[:, 0, :, 0], SIGNALS + at, atol=1e-6)


def test_of_several_columns_of_images_a_mask_is_no_input_and_others_are_asked_about(table):
    path = table(label=KINDS)
    for headings in (["mask_path", "scan"], ["left", "right"]):
        frame = pd.DataFrame({headings[0]: NAMES[::-1], headings[1]: NAMES, "#": 1, "%": 2})
        frame.assign(label=KINDS).to_csv(path)
        dataset = load(path) if "scan" in headings else answer("right", path)
        assert_array_equal(dataset.train.images[..., 0], IMAGES)


def test_tables_for_each_split_overrule_the_images_folders(tmp_path):
    paths = [f"{'train' if at % 2 else 'val'}/{name}" for at, name in enumerate(NAMES)]
    for path, image in zip(paths, IMAGES, strict=True):
        save(tmp_path / path, image)
    frame = pd.DataFrame({"path": paths, "label": KINDS})
    frame[:9].to_csv(tmp_path / "train.csv")
    frame[9:].to_csv(tmp_path / "test.csv")
    assert_array_equal(load(tmp_path, image_dir=str(tmp_path)).test.images[..., 0], IMAGES[9:])


def test_one_broken_image_with_a_rare_set_of_labels_is_left_out(table, tmp_path):
    path = table(label=["a;c", *["a", "b;c"] * 5, "a;b"])
    (tmp_path / NAMES[0]).write_bytes(b"broken")
    assert_array_equal(load(path, label_separator=";").train.images[..., 0], IMAGES[1:])


def test_the_column_keys_name_arrays_too(tmp_path):
    path, more = tmp_path / "a.npz", {"donor": np.arange(12) // 2, "split": np.arange(12) // 9}
    np.savez(path, images=IMAGES, labels=KINDS, **more)
    stated, merged = answers(path, group_column="none").values()
    assert (len(stated.test), len(merged.train)) == (3, 12)
    assert_array_equal(
        load(path, split_column="none", group_column="donor").train.groups, more["donor"]
    )
    assert "'nurse'" in refusal(load, path, group_column="nurse")


@pytest.fixture
def in_folders(tmp_path):
    paths = [f"{kind}/{name}" for kind, name in zip(KINDS, NAMES, strict=True)]
    for path, image in zip(paths, IMAGES, strict=True):
        save(tmp_path / path, image)

    def write(name="t.csv", rows=slice(None), header=True, **columns):
        frame = pd.DataFrame({"file": paths} | columns)
        frame[rows].to_csv(tmp_path / name, index=False, header=header)
        return tmp_path / name

    return write


@pytest.mark.parametrize("heading", ["site", "view"])
def test_a_lone_column_across_class_folders_is_asked_about(heading, in_folders):
    path = in_folders(**{heading: ["left", "right"] * 6})
    assert named_labels(answer("the folders cat", path)) == KINDS
    assert named_labels(answer(f"the column {heading}", path)) == ["left", "right"] * 6


def test_folders_give_the_classes_of_every_table(in_folders, tmp_path):
    in_folders("train.csv", slice(9), site=["left", "right"] * 6)
    in_folders("test.csv", slice(9, None), site=["left", "right"] * 6)
    assert named_labels(answer("the table, with the folders", tmp_path), "test") == KINDS[9:]


def test_a_column_that_is_surely_the_label_is_not_asked_about(in_folders):
    coarse, sides = ["pet", "pet", "bird"] * 4, ["left", "right"] * 6
    assert named_labels(load(in_folders(sort=coarse))) == coarse
    assert named_labels(load(in_folders(label=sides))) == sides
    assert named_labels(load(in_folders(header=False, site=sides))) == sides


def test_a_folder_s_table_still_chooses_the_images(in_folders, tmp_path):
    in_folders(rows=slice(6), site=["left", "right"] * 6)
    assert named_labels(answer("the table, with the folders", tmp_path)) == KINDS[:6]


def test_classes_cannot_come_from_a_single_folder(table):
    assert "several folders" in refusal(load, table(label=KINDS), label_column="none")


def test_a_run_of_folder_classes_heeds_another_table_s_labels(in_folders):
    run = load(in_folders(site=["left", "right"] * 6), label_column="none")

    def scored(path, names=run.class_names):
        return load_labelled(path, run.picture_format, names, DataConfig(label_column="none"))

    assert_array_equal(scored(in_folders(site=["left", "right"] * 6)).labels, [0, 1, 2] * 4)
    assert_array_equal(scored(in_folders(label=["x", "y"] * 6), ["x", "y"]).labels, [0, 1] * 6)
    (table := in_folders()).unlink()
    assert sorted(scored(table.parent).labels) == sorted([0, 1, 2] * 4)
    assert "give different classes" in refusal(scored, in_folders(label=["owl"] * 12))


@pytest.mark.parametrize(
    ("columns", "offered"),
    [
        ({"Group": KINDS, "Sex": ["F", "M"] * 6}, ["Group", "Sex"]),
        ({"group": [0] * 6 + [1] * 6, "male": [0, 1] * 6}, ["group", "male"]),
        ({"male": [True, False] * 6, "weight": 50.5 + 1.3 * np.arange(12)}, ["male", "weight"]),
        ({"category": ["near", "far"] * 6, "target": [0, 1, 2] * 4}, ["category", "target"]),
    ],
)
def test_a_column_with_a_rival_is_not_taken_unasked(columns, offered, table):
    assert [x.label_column for x in answers(table(**columns)).values()] == offered


def test_category_and_target_may_say_the_same(table):
    assert named_labels(load(table(category=KINDS, target=[0, 1, 2] * 4))) == KINDS


def test_person_is_a_class_among_other_classes(table):
    marks = {"cat": [1, 0] * 6, "dog": [1, 1, 0] * 4, "person": [0, 0, 1, 1] * 3}
    dataset = load(table(**marks))
    assert (dataset.class_names, dataset.train.groups) == ((*marks,), None)
    assert_array_equal(dataset.train.labels.T, [*marks.values()])


def test_r_writes_no_heading_above_its_row_numbers(table):
    rows = [f'"{at}"\t"{x}"\t"{y}"' for at, (x, y) in enumerate(zip(NAMES, KINDS, strict=True), 1)]
    (path := table()).write_text("\n".join(['"file"\t"label"', *rows]))
    assert named_labels(load(path)) == KINDS


def test_a_second_column_of_splits_is_not_passed_over(table):
    path = table(label=KINDS, is_val=[0] * 9 + [1] * 3, is_test=[1] * 3 + [0] * 9)
    assert [*answers(path)] == ["is_val alone", "is_test alone"]
    path = table(label=KINDS, split=["train"] * 9 + ["test"] * 3, is_valid=[1, 0] * 6)
    assert len(load(path).test) == 3


def test_a_flat_list_beside_an_image_s_id_is_asked_about(table):
    lists = [" ".join(map(str, range(at, at + 8))) for at in range(12)]
    found = answers(table(file=[x[:-4] for x in NAMES], polygon=lists, label=KINDS))
    by_lists, by_files = (x.train.images for x in found.values())
    assert_array_equal(by_lists[:, 0, 0, 0], range(12))
    assert_array_equal(by_files[..., 0], IMAGES)


def test_an_outline_beside_an_image_s_id_is_no_signal(table):
    path = table(file=[x[:-4] for x in NAMES], outline=[str([[*range(8)]])] * 12, label=KINDS)
    assert_array_equal(load(path).train.images[..., 0], IMAGES)


def test_the_first_of_three_codes_is_trained_on_though_the_test_split_is_larger(table):
    dataset = answer("its splits", table(label=KINDS, split=np.repeat([0, 1, 2], [4, 3, 5])))
    assert_array_equal(dataset.train.images[..., 0], IMAGES[:4])
    assert_array_equal(dataset.test.images[..., 0], IMAGES[7:])
    dataset = answer("its splits", table(label=KINDS, split=np.repeat([0, 1, 2], [3, 7, 2])))
    assert_array_equal(dataset.train.images[..., 0], IMAGES[3:10])


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("yes", "no")])
@pytest.mark.parametrize("rule", ["negative", "positive"])
def test_a_single_column_of_marks_takes_a_rule_for_its_unsure_ones(yes, no, rule, table):
    dataset = load(table(label=[yes, no, "-1", ""] * 3), unknown_labels=rule)
    assert named_labels(dataset) == [yes, no, yes if rule == "positive" else no, no] * 3


def test_a_mark_named_group_gives_groups_only_on_request(table):
    path = table(label=KINDS, Group=(marks := [0, 0, 1, 1] * 3))
    assert load(path).train.groups is None
    assert load(path, group_column="Group").train.groups.tolist() == marks


def test_a_trait_does_not_stand_in_for_the_run_s_labels(table):
    to = load(table(target=[0, 1] * 6)).picture_format
    path = table("unlabelled.csv", sex=[0, 0, 1] * 4)
    assert "has 'sex'" in refusal(load_labelled, path, to, "01", column="target")


def test_a_fault_that_every_reading_has_comes_before_the_question(table, tmp_path):
    path = table(label=KINDS, usage=["Sports", "Casual"] * 6)
    (tmp_path / NAMES[3]).unlink()
    assert refusal(load, path).startswith(f"{path}, line 5: the image")


def test_a_test_table_without_marks_gets_no_labels_from_the_rule(table, tmp_path):
    pd.DataFrame({"file": NAMES[:8], "label": [0, 1] * 4}).to_csv(tmp_path / "train.csv")
    pd.DataFrame({"file": NAMES[8:], "label": ""}).to_csv(tmp_path / "test.csv")
    assert "has no label" in refusal(load, tmp_path, unknown_labels="negative")


ROWS = np.arange(64)


@pytest.mark.parametrize(
    ("name", "heading", "cells"),
    [
        ("patient{0:03}/{1}.png", "Study", ROWS % 2),
        ("patient{0:03}/{1}.png", "study_id", np.where(ROWS < 48, ROWS // 2, 99 + ROWS // 4)),
        ("clip{0}/person_{1}.png", "video_id", ROWS // 4),
    ],
)
def test_neither_a_column_nor_the_paths_divide_the_larger_groups(name, heading, cells, tmp_path):
    paths = [name.format(*divmod(at, 4)) for at in ROWS]
    for path, image in zip(paths, noise(64, 4, 4), strict=True):
        save(tmp_path / "all" / path, image)
    frame = pd.DataFrame({"path": paths, "label": ROWS // 4 % 2, heading: cells})
    frame.path = "all/" + frame.path
    frame[:48].to_csv(tmp_path / "train.csv", index=False)
    frame[48:].to_csv(tmp_path / "test.csv", index=False)
    assert_array_equal(answer("the table", tmp_path).train.groups, ROWS[:48] // 4)


def groups_of(paths, labels, studies, folder, **keys):
    for path, image in zip(paths, noise(len(paths), 4, 4), strict=True):
        save(folder / path, image)
    pd.DataFrame({"path": paths, "label": labels, "study_id": studies}).to_csv(folder / "t.csv")
    return load(folder / "t.csv", **keys).train.groups


def test_a_column_groups_the_images_whose_paths_name_no_patient(tmp_path):
    paths = [f"patient{x // 4}_{x % 4}.png" if x < 32 else f"{1000 + x}.png" for x in ROWS]
    studies = np.where(ROWS < 32, ROWS // 2, 99 + ROWS // 4)
    assert_array_equal(groups_of(paths, ROWS // 4 % 2, studies, tmp_path), ROWS // 4)


def test_a_study_of_one_class_stays_whole_though_it_numbers_many_subjects(tmp_path):
    slides, tiles = np.divmod(np.arange(120), 12)
    paths = [f"s{x}_sub{y}.png" for x, y in zip(slides, tiles, strict=True)]
    assert_array_equal(groups_of(paths, slides % 2, slides, tmp_path), slides)


@pytest.mark.parametrize("task", ["", "reconstruction"])
def test_patients_stay_whole_though_the_label_follows_their_study(task, tmp_path):
    paths = [f"{'patient' if x % 3 else 'pat'}{x // 4}/{x % 4}.png" for x in ROWS]
    assert_array_equal(groups_of(paths, ROWS % 2, ROWS % 2, tmp_path, task=task), ROWS // 4)


def test_patients_stay_whole_though_many_studies_make_up_each_class(tmp_path):
    patients, studies = np.divmod(np.arange(60), 6)
    paths = [f"patient{x}/{y}.png" for x, y in zip(patients, studies, strict=True)]
    assert_array_equal(groups_of(paths, studies % 2, studies, tmp_path), patients)
