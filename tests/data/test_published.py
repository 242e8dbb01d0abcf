"""Label tables and layouts as datasets are published with them."""

import re
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from capsjax.config.schema import DataConfig
from capsjax.data import PictureFormat, as_pictures, load_labelled, read_pictures
from capsjax.runs.rereading import reread_format_1
from tests.data.samples import (
    answer,
    answers,
    class_folders,
    load,
    named_labels,
    noise,
    refusal,
    save,
    warnings,
)

PICTURES = noise(4, 4, 4, 3)
IDS = ["007", "1.5", "scan a", "x_9"]
KINDS = ["mel", "nv", "nv", "mel"]


@pytest.fixture
def table(tmp_path):
    for index, name in enumerate(IDS):
        save(tmp_path / f"scans/part_{index % 2}/{name}.png", PICTURES[index])

    def write(heading, row, encoding="utf-8", kinds=KINDS):
        cells = (
            {
                "id": x,
                "kind": kind,
                "mel": int(kind == "mel"),
                "nv": int(kind == "nv"),
                "at": at % 2,
            }
            for at, (x, kind) in enumerate(zip(IDS, kinds, strict=True))
        )
        text = "\n".join([heading, *(row.format(**each) for each in cells)]).lstrip("\n")
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write


@pytest.mark.parametrize(
    ("heading", "row", "keys"),
    [
        ("id_code,diagnosis", "{id},{kind}", {}),
        ("Study 7\nid_code;diagnosis", "{id};{kind}", {}),
        ("", "{id},{kind}", {}),
        ("lesion,image_id,dx,site", "L{at},{id}.png,{kind},back", {"label_column": "DX"}),
        ("n,Bild,label,Art", "{at},{id},x,{kind}", {"path_column": "Bild", "label_column": "Art"}),
        ("image,class", "part_{at}\\{id},{kind}", {}),
        ("image,nv,mel", "{id},{nv}.0,{mel}.0", {}),
        ("filename, mel, nv, UNK", "{id}.png, {mel}, {nv}, 0", {}),
        ("features,scan,label", "{id}.npy,{id}.png,{kind}", {}),
        ("path label split", "{id}.png {kind} train", {}),
        ("image,mel,nv,male", "{id},{mel},{nv},{at}", {"label_column": "mel, nv"}),
        ("", "scans/part_{at}/{id}.png {kind}", {}),
        ("path label", "{id}.png   {kind}", {}),
    ],
)
def test_each_form_gives_the_right_pictures_and_labels(table, heading, row, keys, tmp_path):
    for folder in ({}, {"image_dir": str(tmp_path / "scans")}):
        dataset = load(table(heading, row), **keys, **folder)
        assert_array_equal(dataset.train.images, PICTURES)
        assert [dataset.class_names[label] for label in dataset.train.labels] == KINDS
        assert dataset.class_names == ("mel", "nv")
    config = DataConfig(**keys)
    again = load_labelled(table(heading, row), dataset.picture_format, ("nv", "mel"), config)
    assert again.labels.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("heading", "row", "keys", "words"),
    [
        ("img,dx,site", "{id},{kind},a", {}, "(mel, nv), add --config.data.label_column=dx"),
        ("key,dx", "no{id},{kind}", {}, "--config.data.path_column"),
        ("image,dx", "{id},{kind}", {"label_column": "xd"}, "'xd', which"),
        ("image,dx", "{id},{kind}", {"group_column": "who"}, "(it has image, dx)"),
        ("image,dx", "{id},{kind}", {"image_dir": "/nowhere"}, "data.image_dir"),
        ("image,dx", "{id}0,{kind}", {}, "line 2: the image"),
        ("image,rot,spots", "{id},{mel},0", {}, "0 labels for its image 1"),
        ("image,dx,male,female", "{id},{kind},{mel},{nv}", {}, "data.label_column"),
        ("image,a,b", "{id},{mel},{nv}7", {"label_column": "a,b"}, "'07' in a class's column"),
        ("id,dx\ngone,nv", "{id},{kind}", {}, "line 2: the image"),
        ("gone,nv", "{id},{kind}", {}, "line 1: the image"),
        ("", "{id}.png {kind} train", {}, "--config.data.label_column=2"),
        ("image,label", "{id},?", {}, "may mark a missing one"),
    ],
)
def test_what_is_unclear_names_the_key(table, heading, row, keys, words):
    assert words in refusal(load, table(heading, row), **keys)


def test_an_id_of_two_pictures_needs_their_folder(table, tmp_path):
    save(tmp_path / "masks/007.png", PICTURES[1])
    path = table("image,label", "{id},{kind}")
    assert "data.image_dir" in refusal(load, path)
    assert_array_equal(load(path, image_dir=str(tmp_path / "scans")).train.images, PICTURES)
    assert "is for a table" in refusal(load, tmp_path / "scans", label_column="dx")


def test_a_runs_label_column_is_never_swapped_for_another(table):
    path, config = table("image,dx,target", "{id},,{kind}"), DataConfig(label_column="dx")
    arguments = (PictureFormat(4, 4, 3), ("mel", "nv"), config)
    assert "line 2 has no label" in refusal(load_labelled, path, *arguments)
    assert len(load_labelled(table("image,target", "{id},{kind}"), *arguments)) == 4


def test_a_column_of_splits_is_known_by_its_cells(table):
    kinds = ["train", "Training", "test", "TEST"]
    dataset = load(table("image,label,data set", "{id},{at},{kind}", kinds=kinds))
    assert_array_equal(dataset.test.images, PICTURES[2:])


def test_an_index_is_no_label(tmp_path):
    class_folders(tmp_path, {"cat": 10})
    files = sorted(tmp_path.glob("cat/*"))
    (tmp_path / "images.txt").write_text(
        "".join(f"{i} cat/{x.name}\n" for i, x in enumerate(files))
    )
    assert "line 1: the image" in refusal(load, tmp_path / "images.txt")
    (tmp_path / "t.csv").write_text("".join(f"{i},cat/{x.name}\n" for i, x in enumerate(files)))
    assert "needs a column" in refusal(load, tmp_path / "t.csv")


@pytest.mark.parametrize(
    "names", [("freight_train", "passenger_train"), ("test_tube", "toy_train"), ("EU", "NA")]
)
def test_class_folders_that_only_resemble_splits_or_gaps(names, tmp_path):
    class_folders(tmp_path, dict.fromkeys(names, 1))
    assert load(tmp_path).class_names == names


@pytest.mark.parametrize("names", [("seg_train", "seg_pred"), ("train_images", "test_images", "x")])
def test_a_labelled_split_beside_flat_folders(names, tmp_path):
    class_folders(tmp_path / names[0], {"cat": 1, "dog": 1})
    class_folders(tmp_path, dict.fromkeys(names[1:], 1))
    assert load(tmp_path).class_names == ("cat", "dog")


def test_one_missing_file_is_not_looked_for_elsewhere(table, tmp_path):
    for name in IDS[1:]:
        save(tmp_path / f"{name}.png", PICTURES[0])
    assert "line 2: the image" in refusal(load, table("image,label", "{id}.png,{kind}"))


def test_another_encoding_must_be_named(table, caplog):
    path = table("image,label", "scans/part_{at}/{id}.png,{kind}", "cp1251", ["кот", "пёс"] * 2)
    assert load(path, encoding="cp1251").class_names == ("кот", "пёс")
    assert not warnings(caplog)
    assert answer("Cyrillic", path).class_names == ("кот", "пёс")
    assert "is not in the encoding utf-8" in refusal(load, path, encoding="utf-8")


def test_no_row_is_dropped_without_a_word(tmp_path, caplog):
    for name in "ab":
        save(tmp_path / f"{name}.png", noise(4, 4, seed=ord(name)))
    (path := tmp_path / "t.csv").write_text("label,path\n#1,a.png\n#1,gone.png\n#2,b.png")
    assert "line 3: the image" in refusal(load, path)
    path.write_text("path,label\na.png,x\n#c.png,x\nb.png,y")
    assert len(load(path).train) == 2
    assert "begin with #: line 3" in caplog.text


@pytest.mark.parametrize(
    ("kinds", "asks"),
    [
        (["rot", "spots", "rot spots", "rot"], True),
        (["Mass|Edema", "Clear", "Clear", "Hernia"], True),
        (["ace of clubs", "ace of hearts", "two of clubs", "two of hearts"], False),
        (["golden retriever", "flat retriever", "golden eagle", "pug"], False),
    ],
)
def test_cells_that_may_list_several_labels_are_asked_about(table, kinds, asks):
    path = table("image,label", "{id},{kind}", kinds=kinds)
    if asks:
        assert named_labels(answer("several", path)) == [{*re.split("[ |]", x)} for x in kinds]
    assert named_labels(answer("one class", path) if asks else load(path)) == kinds


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "TestData"),
        ("trainset", "testset"),
        ("Train", "Holdout"),
    ],
)
def test_split_folders_under_other_names(names, tmp_path):
    for name, count in zip(names, (3, 1), strict=True):
        class_folders(tmp_path / name, {"cats": count, "dogs": count}, seed=count)
    save(tmp_path / "seg_pred/1.png", PICTURES[0])
    dataset = load(tmp_path)
    assert (dataset.class_names, len(dataset.train)) == (("cats", "dogs"), 6)
    assert len(dataset.test or ()) == 2


def test_classes_may_speak_of_trains(tmp_path):
    class_folders(tmp_path, {"train station": 1, "test tube": 1, "bus": 1})
    assert len(load(tmp_path).class_names) == 3


def test_images_without_a_class_are_counted(tmp_path, caplog):
    class_folders(tmp_path / "Train", {"0": 1, "1": 1})
    class_folders(tmp_path, {"Test": 2, "Meta": 1})
    assert load(tmp_path).test is None
    assert "2 train, 3 left out" in caplog.text


def test_unused_arrays_are_named(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=PICTURES, y=KINDS, masks=PICTURES, age=[3, 4, 5, 6])
    assert named_labels(load(tmp_path / "a.npz")) == KINDS
    assert "are not used: masks, age" in caplog.text


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, 2, -1],
        ["a", "b", "", "a"],
        np.array([0, 1, np.nan, 1]).astype(str),
        ["a", "b", "?", "a"],
        np.ma.masked_equal([0, 1, 9, 1], 9),
        np.eye(4, 3),
    ],
)
def test_a_missing_label_is_never_a_class(labels):
    message = refusal(load, arrays=(PICTURES, labels))
    assert "missing" in message or "0 labels for its image 3" in message


def test_signs_are_classes_and_what_may_be_missing_is_named(caplog):
    assert load(arrays=(PICTURES, [1, -1] * 2)).class_names == ("-1", "1")
    assert not warnings(caplog)
    found = answers(arrays=(PICTURES, ["none", "crack", "dent", "none"]))
    assert [x.class_names for x in found.values()] == [("crack", "dent"), ("crack", "dent", "none")]


def test_numbers_for_a_runs_named_classes_are_refused(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", images=PICTURES, labels=[1, 2, 1, 2])
    load_labelled(tmp_path / "a.npz", PictureFormat(4, 4, 3), ("1", "2"))
    assert not warnings(caplog)
    names = ("cat", "dog", "eel")
    assert "is a number" in refusal(
        load_labelled, tmp_path / "a.npz", PictureFormat(4, 4, 3), names
    )


def with_chunk(path, kind, content, damage=0):
    chunk = struct.pack(">I", len(content)) + kind + content
    chunk += struct.pack(">I", zlib.crc32(kind + content) ^ damage)
    whole = path.read_bytes()
    path.write_bytes(whole[:33] + chunk + whole[33:])


@pytest.mark.parametrize(
    "chunk",
    [
        (b"eXIf", b"\0\x08no byte order"),
        (b"zTXt", b"note\0\0" + zlib.compress(b"x" * 2**22)),
        (b"iCCP", b"profile\0\0" + zlib.compress(b"x" * 2**22)),
        (b"tEXt", b"note\0text", 1),
    ],
    ids=lambda chunk: chunk[0].decode(),
)
def test_odd_metadata_leaves_a_picture_readable_and_an_older_run_resumable(chunk, tmp_path):
    class_folders(tmp_path, {"a": 2, "b": 2}, (4, 4, 3))
    without = load(tmp_path).fingerprint
    with_chunk(path := save(tmp_path / "b/odd.png", PICTURES[0]), *chunk)
    assert_array_equal(read_pictures([path], PictureFormat(4, 4, 3))[0], PICTURES[0])
    assert len(load(tmp_path).train) == 5
    config = DataConfig(str(tmp_path), validation_fraction=0)
    stored = reread_format_1(config, None, without, PictureFormat(4, 4, 3))
    assert len(stored.train) == 4
    if chunk[0] == b"eXIf":
        assert_array_equal(as_pictures(Image.open(path), PictureFormat(4, 4, 3))[0], PICTURES[0])
