"""Whatever shows a group keeps it whole, in validation data and in folds."""

import itertools
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from numpy.testing import assert_array_equal

from capsjax.data import PictureFormat, load_labelled
from tests.data.samples import answers, load, noise, refusal, save

PEOPLE = ["ann", "bo", "cy", "dee", "eli", "flo", "gus", "hal", "ivy", "jo", "kit", "lu"]


def some_uuid(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def write(root, template):
    """Twelve groups of three, by file."""
    groups = {}
    for group, view in np.ndindex(12, 3):
        suffix = ["", "_flip", "_rot90"][view]
        about = {"who": PEOPLE[group], "id": some_uuid(group), "c": "ab"[group % 2]}
        name = template.format(g=group, v=view, suffix=suffix, **about)
        groups[
            str(save(root / "ab"[group % 2] / f"{name}.png", noise(4, 4, seed=3 * group + view)))
        ] = group
    return groups


def assert_whole(source, groups):
    for keys in ({}, {"folds": 3, "fold": 1}):
        dataset = load(source, validation_fraction=0.3, **keys)
        splits = (x for x in (dataset.train, dataset.validation, dataset.test) if x)
        found = [{groups[path] for path in split.paths} for split in splits]
        assert len(found) == 2 + bool(keys)
        assert sum(map(len, found)) == 12


@pytest.mark.parametrize(
    "template",
    [
        "person{g}_view_{v}",
        "{g:05}_{v:05}",
        "{who}{v}",
        "patient{g:02}slice{v}",
        "{c}_{who} ({v})",
        "img_{g:03}{suffix}",
        "photo{g}_jpg.rf.{v}a7c{g}f",
        "{who}/{v}",
        "kind/{who}/40X/slice_{v}",
        "{who}/case{v}",
        "case{v}_patient{g}",
    ],
)
def test_groups_in_names_and_folders(template, tmp_path):
    assert_whole(tmp_path, write(tmp_path, template))


@pytest.mark.parametrize(
    "template", ["img_{g}{v}", "dog.{g}{v}", "n0208_{g}{v}", "site{c}{v}/{c}{g}{v}", "{v}{g}"]
)
def test_plain_names_are_drawn_image_by_image(template, tmp_path):
    write(tmp_path, template)
    for index, name in enumerate(PEOPLE[:5]):
        save(tmp_path / f"a/{name}.png", noise(4, 4, seed=100 + index))
    dataset = load(tmp_path, validation_fraction=0.25)
    assert dataset.train.groups is None
    assert np.bincount(dataset.validation.labels).tolist() == [6, 5]


def test_a_few_other_names_do_not_join_the_classes_numbered_files(tmp_path):
    for seed, (label, name) in enumerate(itertools.product("ab", [*range(12), "new_0", "new_1"])):
        save(tmp_path / label / f"{name}.png", noise(4, 4, seed=seed))
    assert sorted(np.bincount(load(tmp_path).train.groups)) == [1] * 24 + [4]


def test_a_patient_in_two_classes_and_a_copy_join_their_groups(tmp_path):
    groups = write(tmp_path, "p{g}_{v}")
    save(tmp_path / "b/p0_7.png", noise(4, 4, seed=99))
    save(tmp_path / "a/p2_7.png", noise(4, 4, seed=12))  # p4's first image
    train = load(tmp_path).train
    by_name = {
        Path(path).stem: group for path, group in zip(train.paths, train.groups, strict=True)
    }
    assert (by_name["p0_7"], by_name["p2_0"]) == (by_name["p0_0"], by_name["p4_2"])
    assert len(set(train.groups)) == len(set(groups.values())) - 1


@pytest.mark.parametrize(
    "heading",
    [
        *("Patient ID", "subject", "lesion_id", "case no.", "eye_id", "id_patient", "Patients"),
        *("MRN", "subject_idx", "anon_patient_identifier"),
        *("Subj", "donor", "Patient ID (anon)"),
    ],
)
def test_groups_in_a_column(heading, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    rows = [f"{path},{x % 2},{x % 2},{PEOPLE[x]},{30 + x % 5}" for path, x in groups.items()]
    (tmp_path / "t.csv").write_text("\n".join([f"path,label,kind_id,{heading},Patient Age", *rows]))
    assert_whole(tmp_path / "t.csv", groups)


@pytest.mark.parametrize(
    ("heading", "cells", "count"),
    [
        ("session", np.arange(36) % 6, 12),
        ("group", np.arange(36) // 18, 12),
        ("group", np.arange(36) // 6, 6),
    ],
)
def test_another_column_wins_only_if_it_holds_patients_whole(heading, cells, count, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    rows = [f"{x},{y % 2},{y},{z}" for (x, y), z in zip(groups.items(), cells, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join([f"path,label,patient,{heading}", *rows]))
    assert len(set(load(tmp_path / "t.csv").train.groups)) == count
    assert_whole(tmp_path / "t.csv", groups)


@pytest.mark.parametrize(
    "columns",
    [
        {"mouse_id": np.arange(36) // 3, "slide_id": np.arange(36) // 1.5},
        {"lesion_id": np.arange(36) // 3, "user": np.arange(36) % 5},
        {"user": np.repeat(PEOPLE, 3)},
        {"Animal": np.arange(36) // 3},
        {"subject": 1 + np.arange(36), "family_id": np.arange(36) // 3},
        {"patient": [f"{at // 3:0{at % 3 + 1}}" for at in range(36)]},
        {"patient": [f"{['p', 'P0'][at % 2]}{at // 3}" for at in range(36)]},
    ],
)
def test_neither_a_finer_column_nor_a_spelling_divides_a_group(columns, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    table = pd.DataFrame({"path": [*groups], "label": np.arange(36) // 3 % 2} | columns)
    table.to_csv(tmp_path / "t.csv", index=False)
    assert_whole(tmp_path / "t.csv", groups)


@pytest.mark.parametrize("counter", ["session", "trial_id"])
def test_a_counter_that_each_user_restarts_does_not_divide_them_unasked(counter, tmp_path):
    paths = [*write(tmp_path, "{v}{g:02}")]
    table = {"path": paths, "label": 0, "user_id": np.arange(36) // 5, counter: np.arange(36) % 5}
    pd.DataFrame(table).assign(label=np.arange(36) % 7 % 2).to_csv(tmp_path / "t.csv", index=False)
    by_user, by_counter = (x.train.groups for x in answers(tmp_path / "t.csv").values())
    assert_array_equal([by_user, by_counter], np.divmod(np.arange(36), 5))
    assert load(tmp_path / "t.csv", group_column="none").train.groups is None


@pytest.mark.parametrize("form", ["images", "values", "arrays"])
@pytest.mark.parametrize("names", [range(1, 7), PEOPLE[:6]])
def test_users_that_may_be_something_else_are_asked_about(form, names, tmp_path):
    users, labels = np.array(names)[np.arange(36) % 6], np.arange(36) // 6 % 2
    values, path = np.random.default_rng(0).random((36, 8)), tmp_path / "t.csv"
    if form == "arrays":
        np.savez(path := tmp_path / "t.npz", x=values, y=labels, user=users)
    else:
        inputs = {"path": [*write(tmp_path, "{v}{g:02}")]} if form == "images" else values
        table = pd.DataFrame(inputs).rename(columns=lambda x: x if x == "path" else f"t{x}")
        table.assign(label=labels, user=users).to_csv(path, index=False)
    by_user, ungrouped = (x.train.groups for x in answers(path).values())
    assert len({*zip(by_user, users, strict=True)}) == len({*by_user}) == 6
    assert ungrouped is None


def test_a_fractional_measurement_named_user_is_no_group(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((36, 8)), columns=[*"abcdefgh"])
    table = table.assign(user=np.arange(36) % 6 / 4, label=np.arange(36) // 6 % 2)
    table.to_csv(tmp_path / "t.csv", index=False)
    train = load(tmp_path / "t.csv").train
    assert (train.groups, train.images.shape[3]) == (None, 9)


def test_an_image_s_several_annotators_are_no_groups(tmp_path):
    paths = write(tmp_path, "{v}{g:02}")
    rows = [(path, group % 2, user) for path, group in paths.items() for user in PEOPLE]
    pd.DataFrame(rows, columns=["path", "label", "user"]).to_csv(tmp_path / "t.csv", index=False)
    assert load(tmp_path / "t.csv").train.groups is None


@pytest.mark.parametrize("columns", [{"animal": PEOPLE[:6] * 6}, {"user": ["ann"] * 24 + PEOPLE}])
def test_species_and_a_main_annotator_are_no_groups(columns, tmp_path):
    table = {"path": [*write(tmp_path, "{v}{g:02}")], "label": np.arange(36) // 6 % 2}
    pd.DataFrame(table | columns).to_csv(tmp_path / "t.csv", index=False)
    assert load(tmp_path / "t.csv").train.groups is None


@pytest.mark.parametrize("index", ["path", "patient"])
def test_a_parquet_file_s_index_is_a_column(index, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    table = pd.DataFrame([(x, y % 2, y) for x, y in groups.items()])
    table.set_axis(["path", "label", "patient"], axis=1).set_index(index).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_whole(tmp_path / "t.parquet", groups)


@pytest.mark.parametrize("form", ["workbook", "sheet", "names", "study first", "own study", "big"])
def test_the_patients_of_any_second_table(form, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    table = pd.DataFrame({"path": [*groups], "study": np.arange(36) // 1.5})
    table = table.assign(label=np.arange(36) // 3 % 2, patient=[*groups.values()])
    labels = table[["path", "label", *["study"] * (form == "own study")]]
    people = table[["path", *["study"] * (form == "study first"), "patient"]][::-1]
    if form == "names":
        people = people.assign(path=[Path(x).stem for x in people.path])
    elif form == "big":
        people = people.assign(report="no finding " * 4000)
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        labels.to_excel(book, index=False)
        if form == "sheet":
            people.to_excel(book, sheet_name="people", index=False)
        elif form == "workbook":
            people.to_excel(tmp_path / "people.xlsx", index=False)
        else:
            people.to_csv(tmp_path / "people.csv", index=False)
    assert_whole(tmp_path / "t.xlsx", groups)


@pytest.mark.parametrize("heading", ["patient", "mouse_id"])
def test_a_test_table_with_one_row_for_each_group_is_checked(heading, tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    table = pd.DataFrame([(x, y % 2, y + 1) for x, y in groups.items()])
    table.columns = ["path", "label", heading]
    table[::3].to_csv(tmp_path / "test.csv", index=False)
    table.drop(table.index[::3]).to_csv(tmp_path / "train.csv", index=False)
    assert "also trained on" in refusal(load, tmp_path, image_dir=str(tmp_path))


@pytest.mark.parametrize("name", ["patient{}/slice{}", "slice{1}_case{0}", "patient{}_{}"])
def test_a_few_numbered_patients_are_groups(name, tmp_path):
    for at, (patient, view) in enumerate(np.ndindex(4, 6)):
        path = tmp_path / "ab"[patient % 2] / f"{name.format(patient, view)}.png"
        save(path, noise(4, 4, seed=at))
    assert np.bincount(load(tmp_path, pattern="{class}/**").train.groups).tolist() == [6] * 4


def test_many_copies_in_several_classes_are_refused_and_two_are_not(tmp_path):
    write(tmp_path, "{v}{g:02}")
    for count, seed in enumerate((0, 6, 12)):
        assert len(load(tmp_path).train) == 36 + count
        save(tmp_path / f"b/copy{seed}.png", noise(4, 4, seed=seed))
    assert "3 images of" in refusal(load, tmp_path)
    assert "several classes" in refusal(load_labelled, tmp_path, PictureFormat(4, 4, 1), "ab")


def test_a_rare_class_does_not_hide_a_column_of_ids(tmp_path):
    rows = [f"{x},{int(y < 3)},{y}" for x, y in write(tmp_path, "{v}{g:02}").items()]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,animal_id", *rows]))
    assert len(set(load(tmp_path / "t.csv").train.groups)) == 12


def test_a_patient_who_is_named_only_on_their_first_row(tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    rows = [f"{x},{y % 2},{PEOPLE[y] * (at % 3 == 0)}" for at, (x, y) in enumerate(groups.items())]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,patient", *rows]))
    assert_whole(tmp_path / "t.csv", groups)


def test_a_second_table_of_patients_may_lack_a_row(tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    rows = [(x, y % 2, PEOPLE[y]) for x, y in groups.items()]
    table = pd.DataFrame(rows, columns=["path", "label", "patient"])
    table[["path", "label"]].to_csv(tmp_path / "t.csv", index=False)
    table[["path", "patient"]][1:].to_csv(tmp_path / "people.csv", index=False)
    assert len(set(load(tmp_path / "t.csv").train.groups)) == 12 + 1


def test_among_arrays_the_subject_wins_over_the_session(tmp_path):
    at = np.arange(36)
    arrays = {"session": at % 18, "subject": at // 3, "x": noise(36, 4, 4), "y": at // 18}
    np.savez(tmp_path / "a.npz", **arrays)
    assert len({*zip(load(tmp_path / "a.npz").train.groups, at // 3, strict=True)}) == 12


def test_numbered_patients_win_over_the_folders_above_them(tmp_path):
    groups = {}
    for group, view in np.ndindex(12, 5):
        path = tmp_path / "ab"[group % 2] / f"{group % 2}view{view}" / f"pat{group}.png"
        groups[str(save(path, noise(4, 4, seed=5 * group + view)))] = group
    assert_whole(tmp_path, groups)


@pytest.mark.parametrize(
    ("template", "known", "new"),
    [
        ("{who}/{v}", "a/ann/0", "b/zed/0"),
        ("{who}_{v}", "a/ann_7", "b/zed_0"),
        ("{g:05}_{v:05}", "a/00002_00007", "b/00031_00000"),
        ("img_{g:03}{suffix}", "a/img_004_rot180", "b/img_099"),
        ("patient{g}_{v}", "b/Patient_004_0", "b/patient99_0"),
        ("{g}_{v}", "a/3_7", "b/99_0"),  # under another class
        ("{who}/{v}", "b/ann/0", "b/zed/0"),
        ("{g}_aug{v}", "a/4", "b/99"),  # only its copies are trained on
        ("clip{g}_{v}", "a/clip4_0", "b/clip99_0"),  # each split numbers the frames from 0
        ("{id}{suffix}", f"a/{some_uuid(4)}_rot180", f"b/{some_uuid(99)}"),
    ],
)
def test_a_path_s_group_on_both_sides_of_a_split_is_asked_about(template, known, new, tmp_path):
    write(tmp_path / "train", template)
    save(tmp_path / f"test/{new}.png", noise(4, 4, seed=99))
    assert len(load(tmp_path).test) == 1
    save(tmp_path / f"test/{known}.png", noise(4, 4, seed=98))
    found = answers(tmp_path)
    anew, stated = found["new splits of whole groups"], found["these splits regardless"]
    assert (len(anew.train), len(set(anew.train.groups)), anew.test) == (38, 13, None)
    assert (len(set(stated.train.groups)), len(stated.test)) == (12, 2)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{g}_{v}", "a/0_1"),  # the numbering restarts
        ("{g:05}_{v:05}", "a/00000"),
        ("s{v}{c}/{g}", "a/s0a/4"),  # a few folders, which each number their images
        ("train_{g}/{v}", "a/test_2/7"),
        ("{g}{v}_{v}", "a/20_7"),
    ],
)
def test_a_held_out_name_that_matches_by_chance_is_no_question(template, name, tmp_path):
    write(tmp_path / "train", template)
    save(tmp_path / f"test/{name}.png", noise(4, 4, seed=99))
    assert len(load(tmp_path).test) == 1


@pytest.mark.parametrize(
    "name",
    [
        some_uuid,
        lambda at: f"{2007 + at % 5}_{at:06}",
        lambda at: f"{PEOPLE[at % 5]}_breed_{at}",
        lambda at: f"n0144_{at}" if at % 9 else f"ILSVRC2012_val_{at:08}",
    ],
)
def test_random_names_years_and_breeds_on_both_sides_are_no_question(name, tmp_path):
    for at in range(330):
        save(
            tmp_path / ("test" if at % 11 == 0 else "train") / f"a/{name(at)}.png",
            noise(4, 4, seed=at),
        )
    save(tmp_path / "train/b/0.png", noise(4, 4, seed=999))
    assert len(load(tmp_path).test) == 30


def test_numbered_parts_of_one_split_keep_their_folders_apart(tmp_path):
    for at, (part, label, inner, frame) in enumerate(np.ndindex(3, 2, 4, 2)):
        save(
            tmp_path / f"train_{part}/{'ab'[label]}/{label}x{inner}/{frame}.png",
            noise(4, 4, seed=at),
        )
    assert len(set(load(tmp_path, pattern="*/{class}/**").train.groups)) == 24


@pytest.mark.parametrize("name", ["patient{}", "{}_{}"])
def test_each_class_may_number_its_own_patients_but_only_from_the_start(name, tmp_path):
    cases = itertools.product([1, 500], [*np.ndindex(2, 6), (0, 7), (1, 7), (1, 8)], range(2))
    for at, (start, (label, patient), view) in enumerate(cases):
        split = "test" if (label, patient) == (0, 7) else "train"
        path = f"{start}/{split}/{'ab'[label]}/{name.format(start + patient, view)}.png"
        save(tmp_path / path, noise(4, 4, seed=at))
    assert len(load(tmp_path / "1").test) == name.count("{}")
    assert "new splits of whole groups" in answers(tmp_path / "500")


def test_a_patient_with_one_image_on_each_side_is_asked_about(tmp_path):
    for at, (split, eye) in enumerate([("train", "l"), ("test", "r")] * 12):
        save(tmp_path / split / "ab"[at // 12] / f"patient{at // 2}{eye}.png", noise(4, 4, seed=at))
    assert len(set(answers(tmp_path)["new splits of whole groups"].train.groups)) == 12


def test_a_patient_on_both_sides_of_a_stated_split_is_asked_about(tmp_path):
    groups = write(tmp_path, "{v}{g:02}")
    rows = [
        f"{x},{y % 2},{y},{'test' if at % 3 else 'train'}"
        for at, (x, y) in enumerate(groups.items())
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    anew, stated = answers(tmp_path / "t.csv", validation_fraction=0.3).values()
    assert (len(anew.train), len(anew.validation), anew.test) == (24, 12, None)
    assert len({groups[path] for path in anew.validation.paths}) == 4
    assert len(stated.test) == 24


def dicom(path, values, patient, photometric="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    scan.set_pixel_data(values, photometric, 12)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return str(path)


@pytest.mark.oldest
def test_dicom_is_rescaled_upright_in_tone_and_grouped_by_patient(tmp_path):
    stack, groups = np.random.default_rng(0).integers(1, 4095, (36, 6, 6), np.uint16), {}
    for at, values in enumerate(stack):
        path = tmp_path / "ab"[at // 18] / f"IM{at:04}{'.dcm' * (at % 2)}"
        forms = [
            (values, "MONOCHROME2", {}),
            (4095 - values, "MONOCHROME1", {}),
            (
                values.astype("i2") - 2048,
                "MONOCHROME2",
                {"RescaleSlope": 1, "RescaleIntercept": 2048},
            ),
        ]
        stored, photometric, tags = forms[at % 3]
        groups[dicom(path, stored, f"P{at // 3}", photometric, **tags)] = at // 3
    assert_array_equal(load(tmp_path).train.images[..., 0], stack)
    assert_whole(tmp_path, groups)


@pytest.mark.parametrize(
    ("heading", "cells", "count"),
    [
        ("scanner_id", np.arange(36) % 5, 12),
        ("StudyInstanceUID", np.arange(36) // 2, 12),
        ("group", np.arange(36) // 6, 6),
    ],
)
def test_a_column_never_divides_the_patients_of_dicom_files(heading, cells, count, tmp_path):
    stack = np.random.default_rng(0).integers(1, 4095, (36, 6, 6), np.uint16)
    paths = [dicom(tmp_path / f"{at}.dcm", x, f"P{at // 3}") for at, x in enumerate(stack)]
    table = pd.DataFrame({"path": paths, "label": np.arange(36) // 18, heading: cells})
    table.to_csv(tmp_path / "t.csv", index=False)
    assert len(set(load(tmp_path / "t.csv").train.groups)) == count
    stated = load(tmp_path / "t.csv", group_column=heading)
    assert len(set(stated.train.groups)) == len(set(cells))


@pytest.mark.parametrize("where", ["Shared", "PerFrame"])
def test_an_enhanced_dicom_file_is_rescaled_too(where, tmp_path):
    groups = [pydicom.Dataset(), pydicom.Dataset()][: 1 + (where == "PerFrame")]
    for at, group in enumerate(groups):
        group.PixelValueTransformationSequence = [pydicom.Dataset()]
        group.PixelValueTransformationSequence[0].update(
            {"RescaleSlope": 1 + at, "RescaleIntercept": -1024}
        )
    stack = np.random.default_rng(0).integers(1, 4095, (2, 2, 6, 6), np.uint16)
    for name, frames in zip("ab", stack, strict=True):
        dicom(
            tmp_path / name / "0.dcm", frames, "P", **{f"{where}FunctionalGroupsSequence": groups}
        )
    expected = np.moveaxis(stack, 1, -1) * np.array([1.0, len(groups)]) - 1024
    assert_array_equal(load(tmp_path).train.images, expected)
