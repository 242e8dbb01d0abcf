"""Figures show all of an input, the right way up."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import capsjax
from capsjax.analysis import Study
from capsjax.analysis.figures.masks import _draw
from capsjax.data.segmentation.cases import Case
from capsjax.data.segmentation.scans import Gridded
from tests.tiny import tiny_config


def drawn(mask, is_ras=False):
    """The mask's panel, over a black image."""
    scan, column = Gridded(np.zeros((*mask.shape, 1)), 0, 1, mask.shape), Figure().subplots(3)
    _draw(column, Case(scan, mask, [], is_ras=is_ras), mask, (1, 1, 1))
    return column[1].images[0].get_array()


@pytest.mark.parametrize("around", [0, 2])
def test_a_large_overlay_keeps_every_thin_line(around):
    mask = np.full((600, 900), around, np.uint8)
    mask[:, 10:890:41] = 1
    row = drawn(mask)[0]
    assert (abs(row - row[0]).max(-1) > 0.05).sum() == (mask[0] == 1).sum()


def test_speckle_is_not_drawn_as_a_solid_area():
    speckle = np.uint8(np.random.default_rng(0).random((2048, 2048)) < 0.02)
    assert 0 < drawn(speckle).mean() < 0.2 * drawn(np.ones_like(speckle)).mean()


def test_a_nifti_slice_has_the_front_at_the_top_and_the_right_on_the_right():
    mask = np.zeros((6, 8, 3), np.uint8)
    mask[5, 7, 1] = 1
    assert np.argwhere(drawn(mask, is_ras=True).any(-1)).tolist() == [[0, 5]]
    assert np.argwhere(drawn(mask).any(-1)).tolist() == [[5, 7]]


def test_a_raw_peak_is_not_cut_off(tmp_path):
    signals = np.random.default_rng(0).normal(size=(24, 128))
    signals[:, 5:8] = 20, 30, 20
    data = (signals, ["a", "b"] * 12)
    capsjax.train(tiny_config("", {"train.max_steps": 1}), tmp_path, data=data)
    study = Study(tmp_path, source=data)
    curves = study.pixels(study.split)[:, 0, :, 0]
    np.testing.assert_allclose(curves[:, 6], 1)
    assert (curves[:, 5] < 0.9).all()
