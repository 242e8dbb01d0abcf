"""A trained model as ONNX, checked against ONNX Runtime."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.export
import numpy as np
import onnx
import onnxruntime
from flax import nnx
from PIL import Image

from capsjax.config.overrides import override
from capsjax.data import Preprocessing
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.errors import CapsjaxError
from capsjax.layers.conv import Conv
from capsjax.runs.classifier import Classifier
from capsjax.runs.export.translating import translate

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph
_GRAINS = (2, 3, 4, 6, 8, 12, 24)  # the test images' textures, in spots along a side


def as_onnx(classifier: Classifier, described: Mapping[str, Any]) -> bytes:
    """The model in float32, whatever it was trained in. `described` becomes its metadata."""
    if sum(x.nbytes for x in classifier.weights.values()) > _LARGEST_FILE:
        raise CapsjaxError("An ONNX file holds at most 2 GB. Export to a .jaxexport file instead.")
    config = override(classifier.config, {"train.dtype": "float32"})
    blueprint = dataclasses.replace(classifier.record, config=config).blueprint(classifier.own)
    calibration, form = classifier.calibration, classifier.preprocessing.picture_format

    def results(network: Any, images: Any) -> dict[str, Any]:
        output, task = network(classifier.inputs(images)), classifier.task
        further = classifier.in_own_units(task.further_results(output))
        return {task.result: classifier.scores_of(output, images)} | further

    def outputs(images: Any) -> dict[str, Any]:
        found = results(_plain(blueprint.network(classifier.weights)), images)
        return found | ({"probabilities": calibration(found["scores"])} if calibration else {})

    (batch,) = jax.export.symbolic_shape("batch")
    model = translate(outputs, "images", jax.ShapeDtypeStruct((batch, *form.shape), form.dtype))
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in described.items()})
    content, images = model.SerializeToString(), _sample_images(classifier.preprocessing)
    with jax.default_matmul_precision("highest"):
        scored = jax.jit(lambda weights, x: results(blueprint.network(weights), x))
        _check(content, images, jax.device_get(scored(classifier.weights, images)), classifier)
    if calibration is None and classifier.record.has_classes:
        logger.info(
            "%s is not calibrated, so the file gives scores alone. For probabilities, run "
            "capsjax calibrate, and export again.",
            classifier.folder,
        )
    return content


def _plain(network: Any) -> Any:
    """Switches to stock convolutions and the papers' equations, which other runtimes can tune."""
    for _, layer in nnx.iter_graph(network):
        if isinstance(layer, Conv):
            layer.method = "lax"
        elif type(layer).__module__.startswith("capsjax.") and hasattr(layer, "path"):
            layer.path = "plain"
    return network


def _check(
    content: bytes, images: np.ndarray, results: dict[str, np.ndarray], classifier: Classifier
) -> None:
    """Checks ONNX Runtime's outputs against `predict`'s, on a batch and on a single image."""
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        runs: Any = {n: session.run(None, {"images": images[:n]}) for n in (len(images), 1)}
    except Exception as error:  # its errors share no base class
        raise CapsjaxError(
            "ONNX Runtime cannot run this network, so nothing was written. Export to a "
            f".jaxexport file. It says: {' '.join(str(error).split())}"
        ) from error
    # In the data's own units, the tolerance scales with its spread and float32's precision.
    statistics = classifier.record.targets.statistics
    usual = np.add(statistics.get("deviation", 1), 0.01 * np.abs(statistics.get("mean", 0)))
    low, high = (classifier.preprocessing.restored(np.full(1, x)) for x in (0, 1))
    for count, found in runs.items():
        wanted = results | {"probabilities": classifier.probabilities(found[0])}
        for output, theirs in zip(session.get_outputs(), found, strict=True):
            ours: Any = wanted[output.name]
            unit = high - low + 0.01 * abs(low) if output.name == "reconstructions" else usual
            if not (gap := (np.abs(ours[:count] - theirs) / unit).max()) <= _TOLERANCE:
                raise CapsjaxError(
                    f"ONNX Runtime's {output.name} differ from capsjax's by {gap:.2g}, which is "
                    f"over {_TOLERANCE:g}, so nothing was written. Export to a .jaxexport file."
                )


def _sample_images(preprocessing: Preprocessing) -> np.ndarray:
    """Synthetic test images, from coarse spots to noise. The run's own data may be unavailable."""
    form, random = preprocessing.picture_format, np.random.default_rng(0)
    if isinstance(form, CaseFormat):  # a segmenter takes standardised windows
        return random.standard_normal((2, *form.shape), np.float32)
    height, width, channels = form.shape

    def spots(grain: int) -> np.ndarray:
        coarse = Image.fromarray(random.random((grain, grain), np.float32))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))

    smooth = [np.stack([spots(grain) for _ in range(channels)], -1) for grain in _GRAINS]
    unit = np.stack([*smooth, random.random(form.shape)])
    if form.is_raw:
        return ((unit - 0.5) * 4 * preprocessing.std + preprocessing.mean).astype(form.dtype)
    return (255 * unit).astype(form.dtype)
