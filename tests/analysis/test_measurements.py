"""The numbers behind the figures, against hand-worked cases and plain NumPy."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from capsjax import CapsjaxError
from capsjax.analysis import NotApplicable, Study, figures, tables, warps
from capsjax.analysis.maps import over_pixels
from capsjax.analysis.study import stratified
from tests.analysis.fakes import OWN, study_of

CLASS_WEIGHTS = "head/classes/layer/weights"


def outputs(study, split):
    classifier = study.classifier
    return jax.device_get(jax.jit(classifier.output)(classifier.weights, split.images[:]))


def with_predictions(study, labels, predictions, **attributes):
    """A study of these predictions, each more confident than the one before."""
    made = Study(study.classifier)
    split = made.split.take(np.arange(len(labels)))
    made.split = dataclasses.replace(split, labels=np.array(labels), attributes=attributes)
    made.scores = np.eye(3)[predictions] * np.linspace(0.5, 1, len(labels))[:, None]
    return made


@pytest.fixture(scope="module")
def dynamic(run):
    def sharpen(weights):
        weights[CLASS_WEIGHTS] = np.random.default_rng(0).normal(0, 4, weights[CLASS_WEIGHTS].shape)

    return study_of(run, {"model.routing": "dynamic"}, sharpen)


def test_the_accuracy_is_the_summarys(study, run):
    summary = json.loads((run / "summary.json").read_text())
    assert study.split_name == "the test split"
    assert study.evaluation.accuracy == summary["test_accuracy"]
    assert next(iter(tables.cost(study)))["flops"] == summary["flops"]


def test_metrics_by_hand(study):
    made = with_predictions(study, [0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 0, 0])
    assert [row[1:] for row in tables.classes(made).rows] == [
        pytest.approx(row) for row in ([3, 1 / 2, 2 / 3, 4 / 7], [2, 0.5, 0.5, 0.5], [1, 0, 0, 0])
    ]
    macro, weighted = (row[1:] for row in tables.averages(made).rows)
    assert macro == pytest.approx([7 / 18, 1 / 3, 7 / 18, 5 / 14])
    assert weighted == pytest.approx([1 / 2, 5 / 12, 1 / 2, 19 / 42])
    assert tables.confusion(made).rows[2] == ["square", 1, 0, 0]
    worst_first = [(row["label"], row["prediction"]) for row in tables.mistakes(made)]
    assert worst_first == [("square", "across"), ("down", "across"), ("across", "down")]


def test_a_class_without_images_or_predictions_is_left_out(study):
    made = with_predictions(study, [0, 2], [0, 2])
    assert [row["class"] for row in tables.classes(made)] == ["across", "square"]
    with pytest.raises(NotApplicable, match="no mistake"):
        figures.mistakes(made)


def test_accuracy_by_viewpoint(study):
    angles = {"azimuth": np.array([0, 0, 20, 20]), "elevation": np.array([30, 35, 35, 35])}
    made = with_predictions(study, [0, 0, 1, 1], [0, 0, 1, 2], **angles)
    assert tables.viewpoints(made).rows == [
        ["azimuth", 0, 2, 1],
        ["azimuth", 20, 2, 0.5],
        ["elevation", 30, 1, 1],
        ["elevation", 35, 3, 2 / 3],
    ]
    assert list(figures.viewpoints(made).axes[0].lines[0].get_ydata()) == [1, 0.5]
    with pytest.raises(NotApplicable, match="every image a viewpoint"):
        figures.viewpoints(study)
    named = with_predictions(study, [0, 0], [0, 1], view=np.array(["side", "$front"]))
    assert tables.viewpoints(named).rows == [["view", "$front", 1, 0], ["view", "side", 1, 1]]
    ticks = figures.viewpoints(named).axes[0].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == [r"\$front", "side"]


def test_the_sample_is_bounded_and_even():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 2, 5], [100, 3, 50]))
    rows = stratified(labels, 21)
    assert len(set(rows)) == 21
    assert labels[rows].tolist() == [0] * 9 + [2] * 3 + [5] * 9
    assert sorted(stratified(labels, 999)) == list(range(153))
    assert len(set(labels[stratified(labels, 2)])) == 2


def test_a_bad_sample_size_is_refused(run):
    with pytest.raises(CapsjaxError, match="sample must be"):
        Study(run, sample=0)


def test_warps_move_pixels_as_named():
    pictures = np.random.default_rng(0).integers(0, 256, (2, 10, 10, 3), np.uint8)

    def warped(**change):
        return np.asarray(warps.warp(pictures, warps.origins((10, 10), **change)))

    np.testing.assert_array_equal(warped(), pictures)
    np.testing.assert_array_equal(warped(rotation=90), np.rot90(pictures, axes=(1, 2)))
    np.testing.assert_array_equal(warped(shift=0.2)[:, 2:, 2:], pictures[:, :-2, :-2])
    np.testing.assert_array_equal(warped(scale=1 / 3)[:, 3:7, 3:7], pictures[:, ::3, ::3])


def test_robustness_scores_the_warped_sample(study):
    turned = np.asarray(warps.warp(study.sample.images, warps.origins((12, 12), rotation=45)))
    right = study.classifier.predict(turned).scores.argmax(-1) == study.sample.labels
    assert study.robustness["rotation"][45] == right.mean()
    assert study.robustness["rotation"][0] == study.evaluation.accuracy != right.mean()


def test_entropy_and_activations_match_numpy(dynamic):
    output = outputs(dynamic, dynamic.split)
    couplings = output.routed[0].couplings
    entropy = -(couplings * np.log(couplings + 1e-30)).sum(-1).mean() / np.log(3)
    primary, classes = dynamic.layers
    assert (primary.capsules, primary.entropy, classes.capsules) == (8, None, 3)
    assert classes.entropy == pytest.approx(entropy, rel=1e-4)
    assert entropy < 0.9
    expected = output.primary.activations[dynamic.split.labels == 1, :, :, 0].mean()
    assert tables.activations(dynamic).rows[2] == ["primary", "down", 0, pytest.approx(expected)]


def test_a_silenced_capsule_type_is_dead(run):
    def silence(weights):
        for name in ("scale", "bias"):
            weights[f"head/primary/conv/norm/{name}"][:4] = 0

    assert [layer.dead for layer in study_of(run, {}, silence).layers] == [0.5, 0]


def test_uniform_couplings_predict_the_longest_summed_vote(dynamic):
    poses = outputs(dynamic, dynamic.sample).primary.poses.reshape(21, 8, 4)
    sums = np.einsum("bid,idje->bje", poses, dynamic.classifier.weights[CLASS_WEIGHTS])
    expected = np.linalg.norm(sums, axis=-1).argmax(-1)
    np.testing.assert_array_equal(dynamic.predictions_without_routing, expected)
    (effect,) = tables.routing_effect(dynamic)
    assert effect["changed"] == np.sum(expected != dynamic.predictions[dynamic.sample_rows]) > 0
    gain = (effect["made_right"] - effect["made_wrong"]) / 21
    assert effect["accuracy_routed"] - effect["accuracy_uniform"] == pytest.approx(gain)


def test_evidence_is_each_positions_votes_along_the_pose(dynamic):
    output, weights = outputs(dynamic, dynamic.shown), dynamic.classifier.weights[CLASS_WEIGHTS]
    for image, chosen in enumerate(output.scores.argmax(-1)):
        votes = np.einsum(
            "id,ide->ie", output.primary.poses[image].reshape(8, 4), weights[:, :, chosen]
        )
        couplings = output.routed[0].couplings[image, :, chosen]
        expected = (couplings * (votes @ output.poses[image, chosen])).reshape(2, 2, 2).sum(-1)
        np.testing.assert_allclose(dynamic.maps.evidence[image], expected, atol=1e-4)
        shares = 3 * couplings.reshape(2, 2, 2).mean(-1)
        np.testing.assert_allclose(dynamic.maps.couplings[image], shares, atol=1e-4)
    assert len(figures.couplings(dynamic).axes) == 2 * 8 + 1


def test_the_pooling_heads_evidence_adds_up_to_its_logit(run):
    study = study_of(run, {"model.routing": "pooling"})
    logits = outputs(study, study.shown).logits
    bias = study.classifier.weights["head/classes/bias"][study.maps.predictions]
    np.testing.assert_allclose(study.maps.evidence.sum((1, 2)) + bias, logits.max(-1), atol=1e-4)
    with pytest.raises(NotApplicable, match="no capsules"):
        tables.layers(study)


def test_a_cell_is_drawn_at_the_centre_of_what_it_sees(study):
    drawn = over_pixels(study.classifier, np.array([[[0.0, 1.0], [0.0, 0.0]]]))[0]
    assert np.unravel_index(drawn.argmax(), drawn.shape) == (0, 8)  # padded, with a stride of 8
    with pytest.raises(NotApplicable, match="one position"):
        over_pixels(study.classifier, np.ones((1, 1, 1)))


def test_modified_routing_has_no_couplings_to_show_and_changes_nothing(study):
    with pytest.raises(NotApplicable, match=r"same for every input.*never changes the prediction"):
        figures.couplings(study)
    assert next(iter(tables.routing_effect(study)))["changed"] == 0


def test_a_users_one_pass_routing_is_measured_but_has_no_control(run):
    study = study_of(run, {"model.routing": OWN})
    assert study.layers[-1].entropy == 0
    with pytest.raises(NotApplicable, match="cannot be made uniform"):
        tables.routing_effect(study)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("routing", "has_control"),
    [
        *((name, True) for name in ("attention", "em", "heinsen", "vb")),
        *((name, False) for name in ("prototype", "self", "uniform")),
    ],
)
def test_every_routing_with_a_hidden_layer(run, routing, has_control):
    dtype = "bfloat16" if routing in ("attention", "uniform") else "float32"
    study = study_of(run, {"model.routing": routing, "model.depth": 2, "train.dtype": dtype})
    assert [layer.name for layer in study.layers] == ["primary", "hidden 1", "class"]
    assert all(0 <= layer.entropy <= 1 + 1e-5 for layer in study.layers[1:])
    assert np.isfinite(study.maps.evidence).all()
    assert study.maps.evidence.any()
    assert study.maps.inputs_differ.any() == (routing != "uniform")
    if has_control:
        assert study.predictions_without_routing.shape == (21,)
    else:
        with pytest.raises(NotApplicable, match="uniform"):
            tables.routing_effect(study)
