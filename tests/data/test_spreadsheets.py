"""Tables as pandas, Excel and MATLAB save them are read like clean ones."""

import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose

from tests.data.samples import answers, load, named_labels, noise, refusal, save

IDS = np.random.default_rng(0).permutation(20)
LABELS = np.where(IDS % 2, "odd", "even")


@pytest.fixture
def numbered(tmp_path):
    for at in range(21):
        save(tmp_path / f"images/{at}.png", noise(4, 4, seed=at))
    return tmp_path


def labels_by_number(dataset):
    stems = (int(Path(path).stem) for path in dataset.train.paths)
    return dict(zip(stems, named_labels(dataset), strict=True))


@pytest.mark.parametrize(
    ("before", "heading", "index"),
    [({}, "image_id", True), ({}, "id", True), ({"No": range(1, 21)}, "Image No.", False)],
)
def test_row_numbers_are_not_taken_for_the_images(before, heading, index, numbered):
    pd.DataFrame(before | {heading: IDS, "label": LABELS}).to_csv(numbered / "t.csv", index=index)
    assert labels_by_number(load(numbered / "t.csv")) == dict(zip(IDS, LABELS, strict=True))


def test_a_few_numbers_that_happen_to_name_images_do_not_win(numbered):
    table = pd.DataFrame({"segment_id": IDS, "floor": IDS % 3, "label": LABELS})
    table.to_csv(numbered / "t.csv", index=False)
    assert labels_by_number(load(numbered / "t.csv")) == dict(zip(IDS, LABELS, strict=True))


def test_two_columns_of_numbers_that_name_images_are_asked_about(numbered):
    table = pd.DataFrame({"No": range(1, 21), "code": IDS, "label": LABELS})
    table.to_csv(numbered / "t.csv", index=False)
    found = answers(numbered / "t.csv")
    assert list(found) == ["No", "code"]
    assert labels_by_number(found["code"]) == dict(zip(IDS, LABELS, strict=True))


def test_labels_are_not_taken_for_the_names_of_slices(tmp_path):
    for at in range(24):
        save(tmp_path / f"images/s{at // 3}/{at % 3}.png", noise(4, 4, seed=at))
    table = pd.DataFrame({"study": [f"s{at}" for at in range(8)], "label": np.arange(8) % 2})
    table.to_csv(tmp_path / "t.csv")
    assert named_labels(load(tmp_path / "t.csv")) == [str(at // 3 % 2) for at in range(24)]


def test_a_name_that_recurs_is_found_in_the_folder_that_its_row_names(tmp_path):
    rows = [(f"{at}.png", name) for name in ("cat", "dog") for at in range(4)]
    paths = [save(tmp_path / y / x, noise(4, 4, seed=at)) for at, (x, y) in enumerate(rows)]
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(tmp_path / "t.csv", index=False)
    assert load(tmp_path / "t.csv").train.paths == tuple(map(str, paths))


def test_the_split_counts_before_the_folder_that_a_row_names(tmp_path):
    rows = [(f"{at}.png", "ab"[at % 2], x) for x in ("train", "test") for at in range(4)]
    homes = [tmp_path / z / (y * (z == "train")) / x for x, y, z in rows]
    paths = [str(save(path, noise(4, 4, seed=at))) for at, path in enumerate(homes)]
    pd.DataFrame(rows, columns=["file", "label", "split"]).to_csv(tmp_path / "t.csv", index=False)
    dataset = load(tmp_path / "t.csv")
    assert [*dataset.train.paths, *dataset.test.paths] == paths


def test_a_counter_with_an_images_heading_does_not_win_unasked(numbered):
    table = pd.DataFrame({"id": IDS * 1.0, "image_no": IDS % 4, "label": LABELS})
    table.to_csv(numbered / "t.csv", index=False)
    assert labels_by_number(answers(numbered / "t.csv")["id"]) == dict(
        zip(IDS, LABELS, strict=True)
    )


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False)
    return path


@pytest.mark.parametrize("ending", [".png", ""])
def test_no_sheet_of_examples_is_passed_over(ending, numbered):
    table = pd.DataFrame({"file": [f"{x}{ending}" for x in IDS], "label": LABELS})
    notes = pd.DataFrame({"To check": ["20.png", "0.png"], "by": ["A", "B"]})
    path = workbook(numbered / "t.xlsx", About=notes[["by"]], Labels=table, Notes=notes)
    assert labels_by_number(load(path)) == dict(zip(IDS, LABELS, strict=True))
    workbook(path, North=table[:12], South=table[12:])
    assert "'North' and 'South'" in refusal(load, path)


def test_a_merged_cell_belongs_to_all_its_rows(numbered):
    book = openpyxl.Workbook()
    for row in [["Our scans"], [], ["Lesion", "File", "Label"]]:
        book.active.append(row)
    for at in range(20):
        book.active.append([f"L{at // 2}", f"{at}.png", "ab"[at // 10]])
    for cells in ["A1:C1", "C4:C13", *(f"A{at}:A{at + 1}" for at in range(4, 24, 2))]:
        book.active.merge_cells(cells)
    book.save(numbered / "t.xlsx")
    dataset = load(numbered / "t.xlsx")
    assert named_labels(dataset) == [*"a" * 10, *"b" * 10]
    assert dataset.train.groups.tolist() == [at // 2 for at in range(20)]


@pytest.fixture
def signals():
    values = np.random.default_rng(0).normal(size=(12, 24)).round(3)
    headings = [f"{channel}{at}" for channel in "xy" for at in range(12)]
    table = pd.DataFrame(values, columns=headings).assign(label=["a", "b"] * 6)
    return table, values.reshape(12, 2, 1, 12).transpose(0, 2, 3, 1)


def test_a_word_among_the_values_does_not_drop_its_column(signals, tmp_path):
    table = signals[0].astype(object)
    table.iloc[5, 7] = "missing"
    table.to_csv(tmp_path / "t.csv", index=False)
    assert "'missing' among its values" in refusal(load, tmp_path / "t.csv")


def test_value_columns_are_matched_by_their_headings(signals, tmp_path):
    table, expected = signals
    table[:8].sort_index(axis=1).to_csv(tmp_path / "train.csv", index=False)
    table.iloc[8:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    dataset = load(tmp_path)
    assert_allclose(np.concatenate([dataset.train.images, dataset.test.images]), expected, 1e-6)


@pytest.mark.parametrize("dtype", [str, object])
def test_the_names_of_matlab(dtype, tmp_path):
    arrays = {"X": noise(6, 4, 4), "y": np.array(["cat", "horse"] * 3, dtype)}
    scipy.io.savemat(tmp_path / "a.mat", arrays | {"options": {}})
    assert named_labels(load(tmp_path / "a.mat")) == ["cat", "horse"] * 3


@pytest.mark.parametrize("heading", ["id", "Image ID", "file"])
@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_ids_that_lost_their_leading_zeros_name_their_images(heading, ending, tmp_path):
    for at in IDS:
        save(tmp_path / f"images/{at:04}.png", noise(4, 4, seed=at))
    table = pd.DataFrame({heading: IDS, "label": LABELS})
    path = tmp_path / f"t.{ending}"
    table.to_csv(path, index=False) if ending == "csv" else workbook(path, Labels=table)
    assert labels_by_number(load(path)) == dict(zip(IDS, LABELS, strict=True))


def test_padded_names_do_not_make_other_numbers_the_images(tmp_path):
    for at in range(21):
        save(tmp_path / f"images/{at:04}.png", noise(4, 4, seed=at))
    table = pd.DataFrame({"id": range(1, 21), "specimen": IDS, "label": LABELS})
    table.to_csv(tmp_path / "t.csv", index=False)
    found = answers(tmp_path / "t.csv")
    assert labels_by_number(found["specimen"]) == dict(zip(IDS, LABELS, strict=True))
    table = table.drop(columns="specimen")
    table[[f"x{at}" for at in range(20)]] = noise(20, 20) / 7
    table.assign(**{f"x{at}": 1 + noise(20, seed=at) % 5 for at in range(12)}).to_csv(
        tmp_path / "t.csv", index=False
    )
    found = answers(tmp_path / "t.csv")
    assert len(found) == 2
    assert found["the table's numbers"].train.images.shape == (20, 1, 20, 1)
    assert labels_by_number(found["the images that id names"]) == dict(enumerate(LABELS, 1))


@pytest.mark.parametrize("headings", ['"path","label"', '"no","path","label"'])
def test_an_unheaded_note_does_not_become_the_label(headings, numbered):
    rows = [f'{at},"{at}.png","{x}","note {at % 2}"' for at, x in enumerate(LABELS)]
    rows = rows if "no" in headings else [row.partition(",")[2] for row in rows]
    (numbered / "t.csv").write_text("\n".join([headings, *rows]))
    assert "more cells than headings" in refusal(load, numbered / "t.csv")


def test_an_id_that_fits_two_paddings_is_not_guessed(tmp_path):
    for at, name in enumerate([*(f"{x:04}" for x in IDS), "07"]):
        save(tmp_path / f"images/{name}.png", noise(4, 4, seed=at))
    pd.DataFrame({"id": IDS, "label": LABELS}).to_csv(tmp_path / "t.csv", index=False)
    assert re.search(r"7 may be .*/0+7.png or .*/0+7.png", refusal(load, tmp_path / "t.csv"))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize(
    ("headings", "row"),
    [
        ('"file"|"label"', '"{row}"|"{id}.png"|"{label}"'),
        ('"id"|"label"', '"{at}"|{id}|"{label}"'),
        ('"id"|"age"|"label"', '{id}|50|"{label}"'),
        ('"file"|"label"', '"{id}.png"|"{label}"|'),
    ],
)
def test_the_tables_of_r(headings, row, delimiter, numbered):
    labels = [f"{x}, or so" for x in LABELS]
    rows = (
        row.format(at=at + 1, row=100 + 2 * at, id=IDS[at], label=labels[at]) for at in range(20)
    )
    (numbered / "t.txt").write_text("\n".join([headings, *rows, ""]).replace("|", delimiter))
    assert labels_by_number(load(numbered / "t.txt")) == dict(zip(IDS, labels, strict=True))
