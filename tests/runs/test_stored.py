"""Runs that earlier releases stored. A failure here needs a migration, never a new run."""

import json
import shutil
import zipfile
import zlib
from pathlib import Path

import jax.export
import numpy as np
import onnxruntime
import pytest

import capsjax
from capsjax.cli import main
from capsjax.config import validate
from capsjax.data import PictureFormat, Preprocessing
from capsjax.layers.methods import METHODS
from capsjax.models.backbones import BACKBONES
from capsjax.runs.metrics import read_metrics
from capsjax.runs.migrations import FORMAT_VERSION
from capsjax.runs.record import Record
from tests.runs import store_own
from tests.runs.other_defaults import change_every_default
from tests.runs.store import RESUMED_STEPS, STORED_STEPS

STORED = Path(__file__).parent / "stored"
ARCHIVES = sorted(STORED.glob("*.zip"))

pytestmark = pytest.mark.oldest


@pytest.fixture
def other_defaults(monkeypatch):
    change_every_default(monkeypatch)


def exported_scores(classifier, images, folder):
    capsjax.export(classifier, folder / "model.jaxexport")
    return jax.export.deserialize(bytearray((folder / "model.jaxexport").read_bytes())).call(images)


@pytest.mark.usefixtures("other_defaults")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_loads_exports_and_resumes(version, tmp_path):
    run = shutil.copytree(STORED / f"version{version}", tmp_path / "run")
    known = np.load(STORED / f"version{version}.npz")
    images, labels = known["images"], known["labels"]

    classifier = capsjax.load(run)
    np.testing.assert_allclose(classifier.predict(images).scores, known["scores"], atol=1e-5)
    exported = exported_scores(classifier, images, tmp_path)
    np.testing.assert_allclose(exported, known["scores"], atol=1e-5)

    config = json.loads((run / "config.json").read_text())["config"]
    for steps in (5, 6):  # the second time, the record is in the present format
        config["train"]["max_steps"] = steps
        assert capsjax.train(config, run, data=(images, labels))["resumed_from"] == steps - 1
    losses = [line["loss"] for line in read_metrics(run)]
    np.testing.assert_allclose(losses, known["losses"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("other_defaults")
@pytest.mark.parametrize("name", ["segment", "segcaps"])
def test_a_stored_segmenter_predicts_and_resumes(name, tmp_path):
    shutil.unpack_archive(STORED / "segmenters" / f"{name}.zip", tmp_path)
    run, known = tmp_path / "run", np.load(tmp_path / "known.npz")
    images, masks = known["images"], known["masks"]
    poses = capsjax.load(run).capsules(images)["hidden 5"].poses
    np.testing.assert_allclose(poses, known["poses"], atol=2e-4 * np.abs(poses).max())

    config = json.loads((run / "config.json").read_text())["config"]
    config["train"]["max_steps"] = RESUMED_STEPS
    assert capsjax.train(config, run, data=(images, masks))["resumed_from"] == STORED_STEPS
    losses = [line["loss"] for line in read_metrics(run)]
    np.testing.assert_allclose(losses, known["losses"], rtol=1e-3)


def test_a_run_with_a_user_s_own_parts_loads_and_resumes(tmp_path):
    shutil.unpack_archive(STORED / "own" / "parts.zip", tmp_path)
    run, known = tmp_path / "run", np.load(tmp_path / "known.npz")
    predictions = capsjax.load(run, allow_import=True).predict(store_own.DATA[0])
    np.testing.assert_allclose(predictions.scores, known["scores"], atol=1e-5)
    np.testing.assert_allclose(predictions.poses, known["poses"], atol=1e-5)
    for steps in (3, 4):  # the second time, the record is in the present format
        config = store_own.CONFIG | {"train.max_steps": steps}
        capsjax.train(config, run, data=store_own.DATA, **store_own.PARTS)
    np.testing.assert_allclose([x["loss"] for x in read_metrics(run)], known["losses"], rtol=1e-4)


def test_every_routing_and_backbone_has_a_stored_run():
    records = [zipfile.Path(archive, "run/config.json").read_bytes() for archive in ARCHIVES]
    models = [json.loads(record)["config"]["model"] for record in records]
    assert {model["routing"] for model in models if model["depth"] > 1} == {*METHODS, "pooling"}
    assert {model["backbone"] for model in models} == set(BACKBONES)


@pytest.mark.slow
@pytest.mark.usefixtures("other_defaults")
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_each_network_computes_exports_and_trains_on_as_it_did(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    run, known, (source,) = tmp_path / "run", np.load(tmp_path / "known.npz"), tmp_path.glob("pic*")

    classifier = capsjax.load(run)
    predictions = classifier.predict(known["images"])
    np.testing.assert_allclose(predictions.scores, known["scores"], rtol=2e-4)
    if "poses" in known:
        poses = known["poses"]
        np.testing.assert_allclose(predictions.poses, poses, atol=2e-4 * np.abs(poses).max())
    exported = exported_scores(classifier, known["images"], tmp_path)
    np.testing.assert_allclose(exported, known["scores"], rtol=2e-4)
    capsjax.export(classifier, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (scores,) = session.run(["scores"], {"images": known["images"]})
    np.testing.assert_allclose(scores, known["scores"], atol=1e-4)

    changes = [f"--config.data.source={source}", f"--config.train.max_steps={RESUMED_STEPS}"]
    main(["train", f"--workdir={run}", *changes])
    assert json.loads((run / "summary.json").read_text())["resumed_from"] == STORED_STEPS
    losses = [line["loss"] for line in read_metrics(run)]
    np.testing.assert_allclose(losses, known["losses"], rtol=1e-3)


@pytest.mark.parametrize("name", json.loads((STORED / "weight_names.json").read_text()))
def test_weights_keep_their_names_and_shapes(name):
    """At the default sizes, and with the decoder, which would make a stored run large."""
    known = json.loads((STORED / "weight_names.json").read_text())[name]
    assert weights_digest(known["config"]) == known["digest"]


def weights_digest(config):
    record = Record(validate(config), ("a", "b", "c"), Preprocessing(PictureFormat(20, 20, 3)), "")
    shapes = sorted((name, x.shape) for name, x in record.blueprint().shapes.items())
    return zlib.crc32(json.dumps(shapes).encode())
