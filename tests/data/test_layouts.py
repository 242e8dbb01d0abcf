"""Folders as datasets are published: read rightly, or asked about with flags that work."""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_array_equal

from capsjax.config.schema import DataConfig
from capsjax.data import PictureFormat, load_labelled
from capsjax.runs.rereading import reread_format_1
from tests.data.samples import answer, answers, load, named_labels, noise, refusal, save

PETS = ("cat", "dog")


def write(root, template, **values):
    """An image of its own for every combination of the values."""
    for index in np.ndindex(*map(len, values.values())):
        name = template.format(**{x: values[x][at] for x, at in zip(values, index, strict=True)})
        save(root / name, noise(8, 8, seed=zlib.crc32(name.encode())))
    return root


def assert_true_to_paths(dataset, sizes, test="test"):
    assert dataset.class_names == PETS
    assert tuple(len(x or ()) for x in (dataset.train, dataset.validation, dataset.test)) == sizes
    for name in ("train", "test") if dataset.test else ("train",):
        for path, label in zip(
            getattr(dataset, name).paths, named_labels(dataset, name), strict=True
        ):
            own = path.partition("/root/")[2].lower()
            assert label in own
            assert (test in own) == (name == "test")


@pytest.mark.parametrize(
    "template",
    [
        "{s}/{c}/{i}.png",
        "{c}/{s}/{i}.png",
        "archive/pets/{s}/{c}/{i}.png",
        "{s}/images/{c}/{i}.png",
        "{s}/{s}/{c}/{i}.png",
        "{c}/40X/{s}_set/{i}.png",
        "{s}/{c}/images/{i}.png",
    ],
)
def test_a_split_folder_is_honoured_at_any_level(template, tmp_path):
    root = write(tmp_path / "root", template, s=("Train", "test"), c=PETS, i=range(3))
    assert_true_to_paths(load(root), (6, 0, 6))
    rows = (f"{x.relative_to(root)},{PETS['dog' in x.parts]}" for x in root.rglob("*.png"))
    (root / "t.csv").write_text("\n".join(["path,label", *rows]))
    assert_true_to_paths(load(root / "t.csv"), (6, 0, 6))
    assert_true_to_paths(load(root), (6, 0, 6))  # the table says no more than the folders


def test_splits_in_another_language(tmp_path):
    root = write(tmp_path / "root", "entrenamiento/{c}/{i}.png", c=PETS, i=range(3))
    write(root, "prueba/{c}/{i}.png", c=PETS, i=range(2))
    assert_true_to_paths(answer("cat, dog in splits", root), (6, 0, 4), "prueba")


@pytest.mark.parametrize("odd", ["extra/{c}", "pets/train/{c}"])
def test_labelled_images_beside_the_splits_are_not_dropped_unasked(odd, tmp_path):
    root = write(tmp_path / "root", "{s}/{c}/{i}.png", s=("train", "test"), c=PETS, i=range(2))
    write(root, odd + "/9.png", c=PETS)
    assert_true_to_paths(answer("leaving out", root), (4, 0, 4))


@pytest.mark.parametrize("odd", ["test/{c}", "{c}/test"])
def test_a_lone_test_folder_is_not_trained_on_unasked(odd, tmp_path):
    root = write(tmp_path / "root", "{c}/{i}.png", c=PETS, i=range(2))
    write(root, odd + "/9.png", c=PETS)
    assert_true_to_paths(answer("leaving it out", root), (4, 0, 0))


def test_people_above_the_classes_become_groups(tmp_path):
    root = write(tmp_path / "root", "{p}/{c}/{i}.png", p=range(100, 108), c=PETS, i=range(2))
    dataset = answer("cat, dog in groups", root, validation_fraction=0.25)
    assert_true_to_paths(dataset, (24, 8, 0))
    assert len({Path(path).parts[-3] for path in dataset.validation.paths}) == 2
    again = load_labelled(root, dataset.picture_format, PETS)  # whose classes settle the question
    assert np.bincount(again.labels).tolist() == [16, 16]


def test_classes_that_recur_two_levels_down_are_asked_about(tmp_path):
    root = write(tmp_path / "root", "{d}/images/{c}/{i}.png", d=("shop", "web"), c=PETS, i=range(2))
    assert_true_to_paths(answer("cat, dog in groups", root), (8, 0, 0))
    assert load(root, pattern="{class}/*/{class}/*").class_names[:2] == ("shop/cat", "shop/dog")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask.png"),
        ("{c}/scan{i}.png", "{c}/outline_scan{i}.png"),
        ("{c}/{i}.bmp", "{c}/{i}.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
    ],
)
def test_masks_are_not_trained_on_unasked(image, mask, tmp_path):
    root = write(tmp_path / "root", image, c=PETS, i=range(6))
    for pet in PETS:
        for index in range(6):
            outline = np.tri(8, k=index - 6 * (pet == "cat"), dtype=np.uint8) * 255
            save(root / mask.format(c=pet, i=index), outline)
    dataset = answer("leaving out the masks", root)
    assert_true_to_paths(dataset, (12, 0, 0))
    assert all(len(np.unique(x)) > 2 for x in dataset.train.images)


def test_people_who_wear_masks_are_images(tmp_path):
    write(tmp_path, "{c}/{c}_{i}.png", c=("mask", "plain"), i=range(6))
    assert len(load(tmp_path).train) == 12


def test_classes_in_the_names_of_files(tmp_path):
    root = write(tmp_path / "root", "train/{c}.{i}.jpg", c=PETS, i=range(3))
    assert_true_to_paths(answer("names", root), (6, 0, 0))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("{split}/{class}/{group}-*.PNG", 8),
        ("train/{class}", 12),
        ("**/{class}/a-[01].*", 6),
        ("*\\{class}\\* !.jpg !b-", 4),
        ("!.jpg", 8),
    ],
)
def test_a_pattern_leaves_out_what_does_not_match(pattern, count, tmp_path):
    write(tmp_path, "train/{c}/{g}-{i}.png", c=PETS, g="ab", i=range(2))
    write(tmp_path, "train/{c}/{g}-0.jpg", c=PETS, g="ab")
    dataset = load(tmp_path, pattern=pattern)
    assert (dataset.class_names, len(dataset.train)) == (PETS, count)
    assert (dataset.train.groups is not None) == ("{group}" in pattern)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("{label}/*", "{class}"), ("*/*", "needs {class}"), ("{class}/*.tif", "One is cat/0.png")],
)
def test_a_bad_pattern_is_named(pattern, cause, tmp_path):
    assert cause in refusal(load, write(tmp_path, "{c}/0.png", c=PETS), pattern=pattern)


@pytest.fixture
def parts(tmp_path):
    """Images in storage folders, and a table with several columns that could be the label."""
    root = write(tmp_path / "it's here", "part_{p}/im{p}{i}.png", p=(1, 2), i=range(10))
    rows = [
        f"P{at // 2},{x.stem},{PETS[at // 2 % 2]},{['male', 'unknown', 'female'][at % 3]}"
        for at, x in enumerate(sorted(root.rglob("*.png")))
    ]
    (root / "meta.csv").write_text("\n".join(["Patient ID,image_id,dx,sex", *rows]))
    return root


def test_storage_folders_beside_a_table(parts):
    found = answers(parts, validation_fraction=0.2)
    assert [x.class_names for x in found.values()] == [
        PETS,
        ("female", "male"),
        ("part_1", "part_2"),
    ]
    dataset = next(iter(found.values()))
    assert len({int(Path(x).stem[2:]) // 2 for x in dataset.validation.paths}) == 2
    assert len(dataset.validation) == 4


def test_patients_and_splits_in_a_second_table(parts):
    table = pd.read_csv(parts / "meta.csv")
    table[["image_id", "dx"]].to_csv(parts / "labels.csv", index=False)
    assert_array_equal(load(parts / "labels.csv").train.groups, np.arange(20) // 2)
    table.assign(split=["train"] * 16 + ["test"] * 4)[::-1].to_csv(parts / "meta.csv")
    stated, merged = answers(parts / "labels.csv").values()
    assert (stated.test.paths, merged.test) == (merged.train.paths[16:], None)


def test_paths_from_a_folder_that_is_gone(tmp_path):
    root = write(tmp_path / "root", "{s}/{c}/{i}.png", s=("train", "test"), c=PETS, i=range(2))
    rows = (f"v1.0/{x.relative_to(root)},{x.parent.name}" for x in root.rglob("*.png"))
    (root / "t.csv").write_text("\n".join(["path,label", *rows]))
    assert_true_to_paths(load(root / "t.csv"), (4, 0, 4))


def test_headings_above_a_plain_list_may_leave_out_that_of_the_paths(tmp_path):
    write(tmp_path, "{i}.png", i=range(4))
    rows = ["4", "Bald Young Smiling", *(f"{i}.png  1 {i % 2} {i // 2}" for i in range(4))]
    (tmp_path / "t.txt").write_text("\n".join(rows))
    assert named_labels(load(tmp_path))[1:3] == [{"Bald", "Young"}, {"Bald", "Smiling"}]


def test_a_table_that_cannot_be_read_is_still_a_second_reading(parts):
    (parts / "part_1/im13.png").unlink()
    message = refusal(load, parts)
    assert "meta.csv, line 5: the image" in message


def test_a_table_of_patients_labels_their_folders(tmp_path):
    root = write(tmp_path, "scans/P{p}/{i}.png", p=range(6), i=range(3))
    (root / "t.csv").write_text("who,label\n" + "".join(f"P{p},{PETS[p % 2]}\n" for p in range(6)))
    dataset = answer("table", root, validation_fraction=0.3)
    assert sorted(named_labels(dataset, "validation")) == ["cat"] * 3 + ["dog"] * 3
    assert len({Path(x).parent for x in dataset.validation.paths}) == 2
    assert named_labels(dataset) == [
        PETS[int(Path(x).parent.name[1]) % 2] for x in dataset.train.paths
    ]


def test_lists_of_each_splits_files(tmp_path):
    root = write(tmp_path / "root", "images/{c}/{s}{i}.png", c=PETS, s=("a", "test"), i=range(2))
    (root / "meta").mkdir()
    for name, start in (("train", "a"), ("test", "test")):
        lines = (f"{pet}/{start}{index}\n" for pet in PETS for index in range(2))
        (root / f"meta/{name}.txt").write_text("".join(lines))
    assert_true_to_paths(answer("table", root), (4, 0, 4))


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_table_in_each_split_folder(name, tmp_path):
    root = write(tmp_path / "root", "{s}/{c}{i}.png", s=("train", "test"), c=PETS, i=range(2))
    row = (
        "{0}{1}.png,{0}" if name.endswith("csv") else '{{"file_name": "{0}{1}.png", "kind": "{0}"}}'
    )
    rows = ["file_name,kind"] * name.endswith("csv") + [
        row.format(x, y) for x in PETS for y in (0, 1)
    ]
    for split in ("train", "test"):
        (root / split / name).write_text("\n".join(rows))
    assert_true_to_paths(load(root), (4, 0, 4))


def test_a_contests_folder_has_no_test_labels(tmp_path):
    root = write(tmp_path / "root", "{s}_images/{i}.png", s=("train", "test"), i=range(10, 14))
    for name, heading, cell in (
        ("train", "kind", PETS),
        ("test", "site", PETS),
        ("sample_submission", "kind", PETS),
    ):
        rows = (f"{at},{cell[at % 2]}" for at in range(10, 14))
        (root / f"{name}.csv").write_text("\n".join([f"id,{heading}", *rows]))
    dataset = load(root)
    assert (named_labels(dataset), dataset.test) == ([*PETS] * 2, None)
    assert all("train_images" in path for path in dataset.train.paths)


def test_many_broken_files_stop_the_load(tmp_path):
    write(tmp_path, "{c}/{i}.png", c=PETS, i=range(20))
    for index in range(3):
        assert len(load(tmp_path).train) == 40
        (tmp_path / f"cat/scan{index}.nii").write_bytes(b"volume")
    assert "3 of the 23 images of 'cat' are broken" in refusal(load, tmp_path)


def test_a_run_of_format_1_keeps_its_reading_and_its_draw(tmp_path):
    write(tmp_path, "{c}/{t}/p{p}_{t}.png", c=PETS, t=("day", "night"), p=range(6))
    stated = load(tmp_path, pattern="{class}/**", group_column="none", validation_fraction=0.25)
    assert stated.fingerprint not in {
        x.fingerprint for x in answers(tmp_path, validation_fraction=0.25).values()
    }
    config = DataConfig(str(tmp_path), validation_fraction=0.25)
    again = reread_format_1(config, None, stated.fingerprint, PictureFormat(8, 8, 1))
    assert again.validation.paths == stated.validation.paths


def lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows))


def test_a_table_brings_those_of_its_other_splits(tmp_path):
    root = write(tmp_path / "root", "images/{c}/{i}.png", c=PETS, i=range(3))
    for fold in (1, 2):
        for at, split in enumerate(("Train", "val", "test")):
            lines(root / f"[a]/{split}{fold}.txt", (f"{x}/{(at + fold) % 3}.png" for x in PETS))
    for fold, stems in ((1, "120"), (2, "201")):
        dataset = answer(f"{{split}}{fold}.txt", root)
        for split, stem in zip(("train", "validation", "test"), stems, strict=True):
            assert [Path(x).stem for x in getattr(dataset, split).paths] == [stem] * 2
            assert named_labels(dataset, split) == [*PETS]
    assert load(root, pattern="*/train1.txt").test is None
    assert "No table" in refusal(load, root, pattern="{split}.csv")


def test_two_tables_for_one_split_leave_the_training_table(tmp_path):
    write(tmp_path, "{i}.png", i=range(6))
    for at, name in enumerate(("train", "val", "dev")):
        lines(tmp_path / f"{name}.csv", (f"{2 * at + x}.png,{PETS[x]}" for x in (0, 1)))
    assert [Path(x).stem for x in answer("train.csv", tmp_path).train.paths] == ["0", "1"]


def test_images_that_no_table_lists_are_counted(tmp_path, caplog):
    write(tmp_path, "{i}.png", i=range(7))
    lines(tmp_path / "t.csv", (f"{at}.png,{PETS[at % 2]}" for at in range(4)))
    assert len(load(tmp_path).train) == 4
    assert "7 images" in caplog.text
    assert "4 train, 3 left out" in caplog.text


def test_a_table_of_folders_from_a_folder_that_is_gone(tmp_path):
    root = write(tmp_path, "{s}/P{p}/study/{i}.png", s=("arm", "hand"), p=range(4), i=range(2))
    studies = [(part, at) for part in ("arm", "hand") for at in range(4)]
    lines(root / "studies.csv", (f"v1.1/{x}/P{at}/study/,{PETS[at % 2]}" for x, at in studies))
    assert named_labels(answer("the table", root)) == ["cat", "cat", "dog", "dog"] * 4


@pytest.mark.parametrize("as_struct", [False, True])
def test_lists_in_matlab_files(as_struct, tmp_path):
    root = write(tmp_path / "root", "images/{s}{c}{i}.png", s=("a", "test"), c=PETS, i=range(2))
    for split, start in (("train", "a"), ("test", "test")):
        rows = [(f"{start}{pet}{at}.png", pet) for pet in PETS for at in range(2)]
        table = np.array(rows, [("fname", object), ("class", object)])
        columns = {"annotations": table} if as_struct else {x: table[x] for x in table.dtype.names}
        scipy.io.savemat(root / f"{split}_list.mat", columns)
    assert_true_to_paths(answer("the table", root), (4, 0, 4))


@pytest.mark.parametrize("name", ["train_test_split.txt", "meta/labels.json", "imagelabels.mat"])
def test_labels_or_splits_that_cannot_be_read_are_not_passed_over(name, tmp_path):
    root = write(tmp_path / "root", "{c}/{i}.png", c=PETS, i=range(10))
    lines(root / name, (f"{at} {at % 2}" for at in range(100, 120)))
    assert name in refusal(load, root)
    assert_true_to_paths(answer("the folders alone", root), (20, 0, 0))


@pytest.mark.parametrize("row", ["{name}", "{at} {name}", "{name},{at}"])
def test_a_list_of_the_classes_is_no_second_reading(row, tmp_path):
    root = write(tmp_path / "root", "{c}/{i}.png", c=PETS, i=range(3))
    lines(root / "labels.txt", (row.format(at=at, name=x) for at, x in enumerate(PETS)))
    lines(root / "label_map.json", ['{"cat": 0, "dog": 1}'])
    assert_true_to_paths(load(root), (6, 0, 0))


def test_a_held_out_folder_that_only_wraps_its_images_is_no_class(tmp_path, caplog):
    root = write(tmp_path / "root", "train/{c}/{i}.png", c=PETS, i=range(3))
    write(root, "{s}/images/{i}.png", s=("val", "test"), i=range(2))
    assert_true_to_paths(load(root), (6, 0, 0))
    assert "6 train, 4 left out" in caplog.text


def test_folders_of_initials_are_not_taken_for_classes(tmp_path):
    names = ("a/abbey", "a/attic", "c/church/indoor", "c/church/outdoor")
    dataset = answer("innermost", write(tmp_path, "{c}/{i}.png", c=names, i=range(2)))
    assert named_labels(dataset) == [name for name in names for _ in range(2)]


def test_versions_of_an_image_stay_together_when_pooled(tmp_path):
    leaves = ("ash", "birch", "elm", "fir", "oak", "yew")
    root = write(tmp_path / "root", "{v}/{c}/{n}.png", v=("colour", "grey"), c=PETS, n=leaves)
    dataset = answer("pooled", root, validation_fraction=0.2)
    assert_true_to_paths(dataset, (20, 4, 0))
    trained, held = ({Path(x).name for x in y.paths} for y in (dataset.train, dataset.validation))
    assert not trained & held


def test_the_studies_of_a_patient_stay_together(tmp_path):
    root = write(tmp_path, "P{p}/study{s}/{i}.png", p=range(12), s=(0, 1), i=range(2))
    lines(root / "t.csv", (f"P{p}/study{s},{PETS[p % 2]}" for p in range(12) for s in (0, 1)))
    assert_array_equal(load(root / "t.csv").train.groups, np.arange(48) // 4)
