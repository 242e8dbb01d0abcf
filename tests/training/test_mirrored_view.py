"""`model.test_flip`: a second view in evaluation, wherever the model goes."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import capsjax
from capsjax.analysis.maps import measure_maps
from capsjax.config.overrides import override
from capsjax.search import recipes
from tests.analysis.fakes import study_of
from tests.tiny import shapes, tiny_config

IMAGES = shapes(2, seed=5)[0]


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("mirrored") / "run"
    return folder, capsjax.train(tiny_config(pictures, {"model.test_flip": True}), folder)


def logged(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


@pytest.mark.slow
def test_training_is_unchanged_but_validation_has_the_view(mirrored, run):
    assert logged(mirrored[0], "loss") == logged(run, "loss")
    assert logged(mirrored[0], "validation_loss") != logged(run, "validation_loss")


@pytest.mark.slow
def test_scores_are_the_mean_of_both_views(mirrored, tmp_path):
    record = shutil.copytree(mirrored[0], tmp_path / "plain") / "config.json"
    record.write_text(record.read_text().replace('"test_flip": true', '"test_flip": false'))
    both, plain = capsjax.load(mirrored[0]), capsjax.load(record.parent)
    straight, flipped = (plain.predict(x) for x in (IMAGES, IMAGES[:, :, ::-1]))
    assert np.abs(straight.scores - flipped.scores).max() > 1e-3
    predictions = both.predict(IMAGES)
    assert_allclose(predictions.scores, (straight.scores + flipped.scores) / 2, atol=1e-6)
    assert_allclose(predictions.poses, straight.poses, atol=1e-6)


@pytest.mark.slow
@pytest.mark.oldest
def test_the_summary_and_an_export_have_both_views(mirrored, tmp_path):
    classifier = capsjax.load(mirrored[0])
    assert classifier.evaluate().metrics["auc"] == pytest.approx(mirrored[1]["test_auc"])
    capsjax.export(classifier, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for images in IMAGES, IMAGES[:, :, ::-1].copy():
        (scores,) = session.run(["scores"], {"images": images})
        assert_allclose(scores, classifier.predict(IMAGES).scores, atol=1e-4)


def test_a_map_explains_the_class_that_is_predicted(run):
    three_shapes = shapes(100)[0].reshape(3, 100, *IMAGES.shape[1:])
    images = three_shapes.max(0)  # overlaid, so that the views disagree on some
    both, plain = (study_of(run, {"model.test_flip": x}).classifier for x in (True, False))
    predicted = both.predict(images).scores.argmax(1)
    assert (predicted != plain.predict(images).scores.argmax(1)).any()
    assert measure_maps(both, images).predictions.tolist() == predicted.tolist()


def test_of_the_recipes_to_choose_from_only_the_mirrored_has_it():
    config = override(capsjax.load_config("photos"), {"train.views": None, "model.test_flip": True})
    assert [name for name, each in recipes(config).items() if each.model.test_flip] == ["mirrored"]
