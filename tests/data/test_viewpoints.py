"""A column of viewpoints is kept, and marks the test images whose view training lacks."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from capsjax.data.viewpoints import NEW_VIEW, angles_of
from tests.data.samples import load, noise, save

IMAGES, LABELS = noise(16, 4, 4, 3), np.arange(16) // 2 % 2
SPLITS = ["train"] * 8 + ["test"] * 8
AZIMUTHS = np.array([0, 45] * 4 + [0, 45, 90, 135] * 2)


@pytest.fixture
def table(tmp_path):
    for row, image in enumerate(IMAGES):
        save(tmp_path / f"{row}.png", image)

    def write(**columns):
        columns = {"path": [f"{row}.png" for row in range(16)], "label": LABELS} | columns
        rows = [[*columns, "split"], *zip(*columns.values(), SPLITS, strict=True)]
        (tmp_path / "views.csv").write_text("\n".join(";".join(map(str, row)) for row in rows))
        return load(tmp_path / "views.csv").test

    return write


@pytest.mark.parametrize(
    ("heading", "form"),
    [("azimuth", "{}"), ("Azimuth (deg)", "{},0"), ("camera_azimuth", "{:03}"), ("AZIMUTH", "{}°")],
)
def test_a_table_s_angles_mark_the_new_views(heading, form, table):
    for _ in ("decoded", "cached"):
        test = table(**{heading: map(form.format, AZIMUTHS)})
        assert_array_equal(test.attributes["azimuth"], AZIMUTHS[8:])
        assert_array_equal(test.attributes[NEW_VIEW], AZIMUTHS[8:] > 45)


def test_an_edited_angle_is_not_read_from_the_cache(table):
    table(azimuth=AZIMUTHS)
    assert NEW_VIEW not in table(azimuth=AZIMUTHS % 90).attributes


def test_a_view_may_be_a_name_in_any_case(table):
    test = table(view=["front"] * 8 + ["Front", "side"] * 4)
    assert_array_equal(test.attributes[NEW_VIEW], [False, True] * 4)


def test_a_new_pair_of_familiar_angles_is_new(table):
    test = table(azimuth=[0, 45] * 8, elevation=[10, 20] * 4 + [10] * 8)
    assert_array_equal(test.attributes[NEW_VIEW], [False, True] * 4)


@pytest.mark.parametrize(
    ("trained", "tested"),
    [(270, -90), (0, 360), (180, -180), (270.1, -89.9), (270, "−90"), (90, "90 deg"), (0, -1e-9)],
)
@pytest.mark.parametrize("other", [135, "top"])
def test_a_direction_is_familiar_however_it_is_written(trained, tested, other, table):
    test = table(azimuth=[trained, "45.0"] * 4 + [tested, 45, other, trained] * 2)
    assert_array_equal(test.attributes[NEW_VIEW], [False, False, True, False] * 2)
    assert len(set(test.attributes["azimuth"])) == 3


def test_numbered_views_do_not_wrap_around(table):
    assert_array_equal(table(view=[1] * 8 + [1, 361] * 4).attributes[NEW_VIEW], [False, True] * 4)


def test_an_elevation_below_the_horizon_keeps_its_sign(table):
    assert_array_equal(table(elevation=[-10, 10] * 8).attributes["elevation"], [-10, 10] * 4)


@pytest.mark.parametrize("first", [0, ""])
def test_a_measurement_is_no_viewpoint(first, table, caplog):
    test = table(azimuth=AZIMUTHS, elevation=[first, *np.arange(1, 16) * 7.5])
    assert [*angles_of(test)] == ["azimuth"]
    assert "Most values of 'elevation' differ" in caplog.text


@pytest.mark.parametrize("gap", ["", "Unknown", "na"])
def test_a_gap_is_named_and_no_view_is_scored(gap, table, caplog):
    for _ in ("decoded", "cached"):
        caplog.clear()
        test = table(azimuth=AZIMUTHS, elevation=[10] * 3 + [gap] + [10] * 12)
        assert not angles_of(test)
        assert NEW_VIEW not in test.attributes
        assert re.search("not be scored, as .*line 5.* has no elevation", caplog.text)


@pytest.mark.parametrize("has_split_array", [True, False])
def test_a_file_of_arrays_keeps_its_angles(has_split_array, tmp_path):
    arrays = {"images": IMAGES, "labels": LABELS, "azimuth_deg": AZIMUTHS}
    parts = {"train": slice(8), "test": slice(8, None)}
    apart = {f"{part}_{key}": x[rows] for key, x in arrays.items() for part, rows in parts.items()}
    np.savez(tmp_path / "a.npz", **(arrays | {"split": SPLITS} if has_split_array else apart))
    assert_array_equal(load(tmp_path / "a.npz").test.attributes[NEW_VIEW], AZIMUTHS[8:] > 45)
