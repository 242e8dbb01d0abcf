"""Runs that earlier releases stored. A failure here needs a migration, never a new run."""

import json
import shutil
import zlib
from pathlib import Path

import jax.export
import numpy as np
import pytest

import capsjax
from capsjax.config import validate
from capsjax.data import PictureFormat, Preprocessing
from capsjax.runs.metrics import read_metrics
from capsjax.runs.record import FORMAT_VERSION, Record

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_loads_exports_and_resumes(version, tmp_path):
    run = shutil.copytree(STORED / f"version{version}", tmp_path / "run")
    known = np.load(STORED / f"version{version}.npz")
    images, labels = known["images"], known["labels"]

    classifier = capsjax.load(run)
    np.testing.assert_allclose(classifier.predict(images).scores, known["scores"], atol=1e-5)
    capsjax.export(classifier, tmp_path / "model.jaxexport")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jaxexport").read_bytes()))
    np.testing.assert_allclose(exported.call(images), known["scores"], atol=1e-5)

    config = json.loads((run / "config.json").read_text())["config"]
    config["train"]["max_steps"] = 6
    assert capsjax.train(config, run, data=(images, labels))["resumed_from"] == 4
    losses = [line["loss"] for line in read_metrics(run)]
    np.testing.assert_allclose(losses, known["losses"], rtol=1e-3)


@pytest.mark.parametrize("name", json.loads((STORED / "weight_names.json").read_text()))
def test_weights_keep_their_names_and_shapes(name):
    """Those of every other routing and backbone, which the stored run does not have."""
    known = json.loads((STORED / "weight_names.json").read_text())[name]
    assert weights_digest(known["config"]) == known["digest"]


def weights_digest(config):
    record = Record(validate(config), ("a", "b", "c"), Preprocessing(PictureFormat(20, 20, 3)), "")
    shapes = sorted((name, x.shape) for name, x in record.blueprint().shapes.items())
    return zlib.crc32(json.dumps(shapes).encode())
