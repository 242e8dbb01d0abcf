"""A run with `model.routing_options.shared`."""

import numpy as np
import onnxruntime
import pytest

import capsjax
from capsjax.analysis.maps import measure_maps
from capsjax.runs.metrics import read_metrics
from tests.tiny import shapes, tiny_config


@pytest.mark.slow
@pytest.mark.parametrize(("routing", "depth"), [("dynamic", 2), ("modified", 1), ("uniform", 1)])
def test_it_trains_resumes_and_exports(routing, depth, tmp_path):
    images, labels = shapes(16, side=24)
    changes = {"model.routing": routing, "model.depth": depth, "model.routing_options.shared": True}
    changes |= {"model.scale_votes": True, "train.epochs": 30}

    def train(folder, steps):
        config = tiny_config("", changes | {"train.max_steps": steps})
        return capsjax.train(config, tmp_path / folder, data=(images, labels))

    train("whole", 100)
    train("halves", 50)
    assert train("halves", 100)["resumed_from"] == 50
    losses = [line["loss"] for line in read_metrics(tmp_path / "whole")]
    assert np.mean(losses[-5:]) < losses[0] / 2
    whole, halves = (capsjax.load(tmp_path / folder) for folder in ("whole", "halves"))
    assert read_metrics(tmp_path / "halves")[-1]["loss"] == losses[-1]

    shapes_of = {x.shape for name, x in whole.weights.items() if name.endswith("layer/weights")}
    assert shapes_of == {(4, outputs, 4) for outputs in (3, 2)[:depth]}
    capsjax.export(halves, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (scores,) = session.run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, halves.predict(images).scores, atol=1e-4)

    # The evidence of an image adds up to s·v, which is positive.
    evidence = measure_maps(whole, images[:4]).evidence
    assert (evidence.sum((1, 2)) > 0).all()
