"""Comparisons between run folders."""

import numpy as np

from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from capsjax.runs.storage import read_json


def latest(folder):
    checkpoints = Checkpoints(folder)
    return checkpoints.restore(checkpoints.steps()[:1])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_identical(folder, reference):
    found, expected = latest(folder), latest(reference)
    assert found.step == expected.step
    np.testing.assert_equal(found.weights, expected.weights)
    np.testing.assert_equal(found.optimizer, expected.optimizer)
    assert read_metrics(folder) == read_metrics(reference)
    summaries = [read_json(path / "summary.json") for path in (folder, reference)]
    for key in ("checkpoint", "validation_accuracy", "test_accuracy", "test_per_class"):
        assert summaries[0][key] == summaries[1][key]
