import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import capsjax
from capsjax import CapsjaxError
from tests.own_routings import NoisyRouting
from tests.tiny import CLASSES, shapes, tiny_config
from tests.training.runs import contents

WITHOUT_CAPSJAX = """
import json, sys
for name in ("capsjax", "flax", "optax", "orbax", "tests"):
    sys.modules[name] = None
import jax.export, numpy
model = jax.export.deserialize(bytearray(open("model.jaxexport", "rb").read()))
assert model.platforms == ("cpu", "cuda")
images = numpy.load("images.npy")
numpy.save("scores.npy", numpy.concatenate([model.call(images[:1]), model.call(images[1:])]))
"""


@pytest.fixture(scope="module")
def classifier(run):
    return capsjax.load(run)


def accuracy_of(run):
    return json.loads((run / "summary.json").read_text())["test_accuracy"]


def exported_scores(classifier, images, folder):
    description = json.loads(capsjax.export(classifier, folder / "model.jaxexport").read_text())
    assert tuple(description["class_names"]) == classifier.class_names
    assert tuple(description[key] for key in ("height", "width", "channels")) == images.shape[1:]
    np.save(folder / "images.npy", images)
    subprocess.run([sys.executable, "-c", WITHOUT_CAPSJAX], cwd=folder, check=True)
    return np.load(folder / "scores.npy")


def assert_all_ways_agree(run, classifier, pictures, folder):
    predictions = classifier.predict(pictures / "test")
    truth = [path.parent.name for path in predictions.paths]
    assert np.mean(np.equal(predictions.labels, truth)) == accuracy_of(run)
    assert classifier.evaluate().accuracy == accuracy_of(run)
    images = np.stack([Image.open(path) for path in predictions.paths])
    scores = exported_scores(classifier, images, folder)
    np.testing.assert_allclose(scores, predictions.scores, atol=1e-5)


def test_predict_evaluate_and_export_give_the_runs_accuracy(run, pictures, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved here")
    before = contents(moved)
    assert_all_ways_agree(moved, capsjax.load(moved), pictures, tmp_path)
    assert contents(moved) == before


@pytest.mark.slow
def test_a_users_own_routing_is_only_imported_on_request(pictures, tmp_path):
    run = tmp_path / "run"
    changes = {"model.routing": "tests.own_routings:NoisyRouting", "model.decoder": True}
    capsjax.train(tiny_config(pictures, changes | {"train.epochs": 2}), run)
    record = run / "config.json"
    record.write_text(record.read_text().replace("tests.own_routings", "never_imported"))
    with pytest.raises(CapsjaxError, match=r"'never_imported:NoisyRouting'.*--allow-import"):
        capsjax.load(run)
    with pytest.raises(CapsjaxError, match="do not fit this network"):
        capsjax.load(run, routing="tests.own_routings:GatedRouting")
    assert_all_ways_agree(run, capsjax.load(run, routing=NoisyRouting), pictures, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model.backbone": "capsnet", "model.width": 32, "data.image_size": 24},
        {"model.routing": "pooling", "data.crop_size": 10},
    ],
    ids=lambda changes: str(next(iter(changes.values()))),
)
def test_the_fourier_path_and_a_crop_export(pictures, tmp_path, changes):
    """`test_stored.py` trains and exports every routing and backbone."""
    changes = changes | {
        "model.convolution": "auto",
        "train.max_steps": 2,
        "data.validation_fraction": 0,
    }
    capsjax.train(tiny_config(pictures, changes), tmp_path / "run")
    classifier = capsjax.load(tmp_path / "run")
    images = classifier.split().images[:3]
    expected = classifier.predict(images).scores
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(exported_scores(classifier, images, tmp_path), expected, atol=1e-4)


def test_every_form_of_an_image_scores_the_same(classifier, pictures):
    path = pictures / "test" / "down" / "007.png"
    array = np.asarray(Image.open(path))
    among_others = classifier.predict(np.concatenate([array[None], shapes(3)[0]]))
    assert among_others.poses.shape == (10, 3, 4)
    np.testing.assert_allclose(
        np.linalg.norm(among_others.poses, axis=-1), among_others.scores, atol=1e-5
    )
    for form in [path, str(path), [path], [Image.open(path)], array[None], array[None] / 255]:
        alone = classifier.predict(form)
        assert alone.labels == among_others.labels[:1]
        np.testing.assert_allclose(alone.scores, among_others.scores[:1], atol=1e-5)


def test_other_splits_and_folders_are_evaluated(classifier, pictures, tmp_path):
    assert classifier.evaluate("train").examples == 72
    with pytest.raises(CapsjaxError, match="For arrays, compare"):
        classifier.evaluate(shapes(2))
    assert classifier.evaluate("validation").examples == 24
    shutil.copytree(pictures / "test" / "square", tmp_path / "square")
    assert classifier.evaluate(tmp_path).per_class == {
        "square": classifier.evaluate().per_class["square"]
    }


def test_moved_data_is_found_by_source_and_changed_data_refused(run, pictures, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    record = copy / "config.json"
    record.write_text(record.read_text().replace(str(pictures), str(tmp_path / "gone")))
    classifier = capsjax.load(copy)
    with pytest.raises(CapsjaxError, match=r"no longer at .*--source"):
        classifier.evaluate()
    moved = shutil.copytree(pictures, tmp_path / "moved")
    assert classifier.evaluate(source=moved).accuracy == accuracy_of(run)
    next((moved / "train" / CLASSES[0]).iterdir()).unlink()
    with pytest.raises(CapsjaxError, match="has changed"):
        classifier.evaluate(source=moved)


def test_a_dataset_that_a_run_names_is_not_imported_unasked(run, tmp_path):
    record = shutil.copytree(run, tmp_path / "run") / "config.json"
    content = json.loads(record.read_text())
    content["config"]["data"]["source"] = "some_tfds_set"
    record.write_text(json.dumps(content))
    with pytest.raises(CapsjaxError, match="--source=some_tfds_set"):
        capsjax.load(record.parent).evaluate()


def test_what_is_not_a_readable_run_is_named(run, tmp_path):
    with pytest.raises(CapsjaxError, match=f"does not exist. Runs nearby: {run}"):
        capsjax.load(run.with_name("typo"))
    record = json.loads((run / "config.json").read_text())
    for content, message in [
        (json.dumps(record | {"format_version": 4}), "run format 4.*Upgrade"),
        (json.dumps({"format_version": 1}), "damaged"),
        (json.dumps(record | {"config": {"novelty": 1}}), "or comes from a newer capsjax"),
        (json.dumps(record | {"config": {"seed": 0}}), "damaged.*data.augment.brightness"),
        ("{", "Cannot read"),
        (json.dumps(record), "no checkpoint yet"),
    ]:
        (tmp_path / "config.json").write_text(content)
        with pytest.raises(CapsjaxError, match=message):
            capsjax.load(tmp_path)


@pytest.mark.parametrize("content", ["", '{"checkpoint": 2', "{}"])
def test_a_damaged_summary_does_not_make_the_latest_checkpoint_stand_in(run, tmp_path, content):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "summary.json").write_text(content)
    with pytest.raises(CapsjaxError, match=r"which checkpoint.*delete any summary.json"):
        capsjax.load(copy)


@pytest.mark.parametrize("name", ["config.json", "config"])
def test_export_does_not_overwrite_a_record(classifier, tmp_path, name):
    with pytest.raises(CapsjaxError, match="could overwrite"):
        capsjax.export(classifier, tmp_path / name)
