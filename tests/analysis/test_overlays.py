"""Figures show all of an input, the right way up."""

import numpy as np
from matplotlib.figure import Figure

import capsjax
from capsjax.analysis import Study
from capsjax.analysis.figures.masks import _draw
from capsjax.data.segmentation.cases import Case
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.scans import Gridded
from tests.tiny import tiny_config


def marked(mask, **fields):
    """Where the mask's panel has a colour, over a black image."""
    scan, column = Gridded(np.zeros((*mask.shape, 1)), 0, 1, mask.shape), Figure().subplots(3)
    _draw(column, Case(scan, mask, []), mask, CaseFormat(8, 8, 1, spacing=(1, 1, 1), **fields))
    return column[1].images[0].get_array().any(-1)


def test_a_large_overlay_keeps_every_thin_line():
    mask = np.zeros((600, 900), np.uint8)
    mask[:, 10:890:41] = 1
    assert marked(mask)[0].sum() == mask[0].sum()


def test_a_nifti_slice_has_the_front_at_the_top_and_the_right_on_the_right():
    mask = np.zeros((6, 8, 3), np.uint8)
    mask[5, 7, 1] = 1
    assert np.argwhere(marked(mask, voxel_order="LAS")).tolist() == [[0, 5]]
    assert np.argwhere(marked(mask, voxel_order="arrays")).tolist() == [[5, 7]]


def test_a_raw_peak_is_not_cut_off(tmp_path):
    signals = np.random.default_rng(0).normal(size=(24, 128))
    signals[:, 5:8] = 20, 30, 20
    data = (signals, ["a", "b"] * 12)
    capsjax.train(tiny_config("", {"train.max_steps": 1}), tmp_path, data=data)
    study = Study(tmp_path, source=data)
    curves = study.pixels(study.split)[:, 0, :, 0]
    np.testing.assert_allclose(curves[:, 6], 1)
    assert (curves[:, 5] < 0.9).all()
