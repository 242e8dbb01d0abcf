"""CSV files as spreadsheets save them."""

import unicodedata

import pytest
from numpy.testing import assert_array_equal

from tests.data.samples import answer, load, noise, refusal, save

PICTURES = noise(3, 4, 4, 3)
CLEAN = "path,label\nimg/a.png,chat\nimg/é b.png,élan\nimg/c.png,chat\n"


@pytest.fixture
def table(tmp_path):
    # As macOS stores names.
    for name, picture in zip(
        ("a", unicodedata.normalize("NFD", "é b"), "c"), PICTURES, strict=True
    ):
        save(tmp_path / f"img/{name}.png", picture)

    def write(text, encoding="utf-8"):
        path = tmp_path / "labels.csv"
        path.write_bytes(text.replace("ROOT", str(tmp_path)).encode(encoding))
        return path

    return write


def assert_clean(path):
    dataset = load(path)
    assert dataset.class_names == ("chat", "élan")
    assert dataset.train.labels.tolist() == [0, 1, 0]
    assert_array_equal(dataset.train.images, PICTURES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings(table, encoding):
    assert_clean(table(CLEAN, encoding))


@pytest.mark.parametrize(("encoding", "words"), [("utf-16-be", "UTF-16"), ("cp1252", "Western")])
def test_other_encodings_are_asked_about(table, encoding, words):
    assert answer(words, table(CLEAN, encoding)).class_names == ("chat", "élan")


def test_big_endian_text_with_its_mark_is_read_and_a_cut_one_refused(table):
    assert_clean(path := table("\ufeff" + CLEAN, "utf-16-be"))
    path.write_bytes(path.read_bytes()[:-1])
    assert "encoding" in refusal(load, path)


VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "My pets, 2024\n\n" + CLEAN,
    "empty rows and columns": ",,\n," + CLEAN.replace("\n", ",,\n,,,\n\n,"),
    "spaces": CLEAN.replace(",", " ,\xa0").replace("\n", " \n"),
    "quotes": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "no header": CLEAN.partition("\n")[2],
    "other headings": CLEAN.replace("path,label", "File Name,Class_ID"),
    "foreign headings": CLEAN.replace("path,label", "Datei,Tier"),
    "repeated header": CLEAN.replace("img/c", "path,label\nimg/c"),
    "comment": CLEAN.replace("img/c", "# checked\nimg/c"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "absolute": CLEAN.replace("img/", "ROOT/img/"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "more columns": (
        ";label;note;path\n0;chat;a,b,c;img/a.png\n1;élan;;img/é b.png\n2;chat;;img/c.png"
    ),
    "repeated row": CLEAN + "img/a.png,chat\n",
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_each_form_reads_as_the_clean_one(table, text):
    assert_clean(table(text))


@pytest.mark.parametrize("ten", ["10,00", "10.000000", "1.0E+01", "１０", '="10"', "10\0"])
def test_formatted_numbers(table, ten):
    dataset = load(table(f"path;label\nimg/a.png;{ten}\nimg/c.png;2.0\nimg/é b.png;2"))
    assert dataset.class_names == ("2", "10")


def test_a_guessed_label_column_is_named(table, caplog):
    load(table(VARIANTS["foreign headings"]))
    assert "The column 'Tier' of" in caplog.text


def test_splits_and_groups(table):
    text = (
        "path,label,split,group\nimg/a.png,x,Train,7\nimg/é b.png,y,train,7\nimg/c.png,x,test,8\n"
    )
    dataset = load(table(text))
    assert dataset.train.groups.tolist() == [0, 0]
    assert_array_equal(dataset.test.images, PICTURES[2:])
    flags = text.replace("split", "is_valid").replace("test", "TRUE")
    flags = flags.replace("Train", "False").replace("train", "0")
    assert load(table(flags)).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no images"),
        ("path,label\n", "no images"),
        (CLEAN.replace("c.png", "cc.png"), "line 4: the image"),
        (CLEAN.replace("c.png", "C.PNG"), "img/c.png?"),
        (CLEAN.replace("élan", ""), "line 3 has no label"),
        (CLEAN.replace("élan", "#N/A"), "line 3 has the label '#N/A'"),
        (CLEAN.replace("élan", "#DIV/0!"), "may mark a missing one"),
        (CLEAN.replace("élan", "Chat"), "'Chat' and 'chat'"),
        (CLEAN.replace("élan", "élan, grand"), "line 3 has more cells"),
        (CLEAN.replace("élan", '"élan'), "stray quote"),
        (CLEAN + "img/a.png,élan", "another label than line 2"),
        ("path,breed,colour\nimg/a.png,pug,tan", "heading 'label' (it has path, breed, colour)"),
        ("path,label,label\nimg/a.png,x,y", "two columns"),
        ("path,label,split\nimg/a.png,x,tran\nimg/c.png,y,train", "'tran' is not train"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_what_is_unclear_is_named(table, text, cause):
    assert cause in refusal(load, table(text))
