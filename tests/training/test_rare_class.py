"""A rare class is not lost behind a high accuracy."""

import numpy as np
import pytest

import capsjax
from capsjax.config import validate
from capsjax.recipe.defaults import defaults_for_classes
from capsjax.runs.record import Record
from tests.tiny import shapes, tiny_config


@pytest.mark.parametrize(
    ("changes", "counts", "exclusive", "expected"),
    [
        ({}, [500, 100], True, (False, "accuracy")),
        ({}, [500, 99, 400], True, (True, "balanced_accuracy")),
        ({}, [500, 5], False, (True, "accuracy")),  # predicting every label has a recall of 1
        ({"data.balanced": False}, [500, 5], True, (False, "accuracy")),
        ({"train.best_by": "loss"}, [500, 5], True, (True, "loss")),
    ],
)
def test_uneven_classes_are_balanced_unless_the_config_says(changes, counts, exclusive, expected):
    found = defaults_for_classes(validate(changes), np.array(counts), exclusive=exclusive)
    assert (found["data.balanced"], found["train.best_by"]) == expected


@pytest.mark.slow
def test_one_image_in_a_hundred_is_learned(tmp_path):
    (images, labels), test = shapes(800), [x[:40] for x in shapes(20, seed=1)]
    data = {"train": (images[:808], labels[:808]), "test": test}
    changes = {"train.max_steps": 60, "train.checkpoint_every": None, "train.log_every": 60}
    summary = capsjax.train(tiny_config(changes=changes), tmp_path, data=data)
    assert summary["test_per_class"]["1"]["accuracy"] > 0.7
    assert Record.read(tmp_path).resolved_config.train.best_by == "balanced_accuracy"
