"""Named capsule layers, and which capsules fed which."""

import itertools

import jax
import numpy as np
import pytest

from capsjax import CapsjaxError
from capsjax.analysis import figures, tables
from capsjax.analysis.parse_tree import parse_tree
from capsjax.models import CapsuleLayer
from capsjax.models.capsule_layers import check_layers
from capsjax.routing import Window
from tests.analysis.fakes import study_of

# A row of three capsules, of which a padded window with a stride of 2 sees 0, 1 and then 1, 2.
PARTS = CapsuleLayer("parts", None, np.array([0.2, 0.6, 0.4]).reshape(1, 1, 3, 1))
PAIRS = CapsuleLayer(
    "pairs", None, np.full((1, 1, 2, 1), 0.5), np.ones((1, 1, 2, 9, 1)), Window(3, 2, 1)
)
TOP = CapsuleLayer("top", None, np.array([[0.2, 0.8]]), np.array([[[1.0, 0.0], [0.0, 1.0]]]))


def test_shares_go_down_by_coupling_and_activation_within_each_window():
    top, pairs, parts = parse_tree([PARTS, PAIRS, TOP])
    assert (top.places.tolist(), pairs.places.tolist()) == ([1, 0], [1, 0])
    np.testing.assert_allclose(pairs.shares, [0.8, 0.2])
    assert parts.places.tolist() == [1, 2, 0]
    np.testing.assert_allclose(parts.shares, [0.8 * 0.6 + 0.2 * 0.75, 0.8 * 0.4, 0.2 * 0.25])
    assert parts.couplings.tolist() == [[1, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"parts": PARTS}, "a list of"),
        ([PARTS, PARTS], "a name of its own"),
        ([PARTS, TOP], "couplings of 'top'"),
        ([TOP, PARTS], "from the lowest up"),
    ],
)
def test_layers_that_do_not_fit_are_named(layers, words):
    check_layers([PARTS, PAIRS, TOP])
    with pytest.raises(CapsjaxError, match=words):
        check_layers(layers)


def test_the_figure_and_table_go_through_every_layer(run):
    changes = {"model.routing": "uniform", "model.depth": 2}
    study = study_of(run, changes, class_names=("W" * 60, "M" * 60, "$x$"))
    rows = [*tables.parse_tree(study, 3)]
    assert {(x["layer"], round(1 / x["coupling"])) for x in rows} == {
        ("hidden 1", 3),
        ("primary", 2),
    }
    layers = jax.device_get(study.classifier.capsules(study.split.images[3:4]))
    (named, *_) = (x for x in rows if (x["layer"], x["capsule"]) == ("primary", "type 1 at 0,1"))
    assert named["activation"] == pytest.approx(layers["primary"].activations[0, 0, 1, 1])

    figure = figures.parse_tree(study, 3)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert len(axes.lines) == len(rows)
    boxes = [x.get_window_extent() for x in (*axes.texts, *axes.child_axes, axes.title)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    with pytest.raises(CapsjaxError, match="from 0 to 20, not 21"):
        figures.parse_tree(study, 21)
