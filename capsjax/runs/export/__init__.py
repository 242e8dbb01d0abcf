"""A trained model as one file, for JAX alone or for ONNX Runtime."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from capsjax.data import PictureFormat, frames
from capsjax.data.images import portable
from capsjax.data.segmentation import scans, windows
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.errors import CapsjaxError
from capsjax.paths import PathLike, local_path
from capsjax.runs.calibration_file import stored_coefficients
from capsjax.runs.classifier import Classifier
from capsjax.runs.export import serving
from capsjax.runs.record import RECORD, SUMMARY
from capsjax.runs.storage import as_json, check_ours, check_writable, json_keys, replace_files
from capsjax.tasks import MultiLabel

# the keys in every export's JSON
_DESCRIBED = {"class_names", "height", "width", "channels", "resize"}
_SOMETIMES = {"scale", "columns", "thresholds", "jax_version"}
_SOMETIMES |= {field.name for field in dataclasses.fields(CaseFormat)} - _DESCRIBED
_READER = b"# Written by capsjax export, which replaces it.\n"


def export(classifier: Classifier, path: PathLike) -> Path:
    """Exports the model as ONNX if `path` ends in .onnx, and otherwise through `jax.export`.

    The model takes any number of images [batch, height, width, channels], as uint8, or float32 for
    raw values. It returns scores [batch, classes], a regression's values, or reconstruction errors.
    The ONNX model also returns a calibrated run's probabilities, or the reconstructions.

    NAME.reader.py is written beside it. Its `prepare` turns files into those images, as `predict`
    does. A segmenter's model scores standardised windows, and its reader's `segment` makes masks.

    Returns:
        The path of the JSON file beside the model. It holds the class names, the image format and,
        for multi-label runs, each class's threshold.
    """
    path = local_path(path, "The output")
    description, reader = Path(f"{path}.json"), reader_path(path)
    if path.suffix in (".json", ".jsonl") or description.name in (RECORD, SUMMARY):
        raise CapsjaxError(
            f"Exporting to {path} could overwrite a run's files. Use a name like model.jaxexport."
        )
    check_ours(description, lambda old: json_keys(old) - _SOMETIMES == _DESCRIBED)
    check_ours(reader, lambda old: old.startswith(_READER))
    for each in (path, description, reader):
        check_writable(each)
    picture_format = classifier.preprocessing.picture_format
    described = {"class_names": classifier.class_names, **dataclasses.asdict(picture_format)}
    if scale := classifier.preprocessing.known_scale:
        described["scale"] = scale._asdict()
    if layout := classifier.record.layout:
        described["columns"] = layout
    if isinstance(task := classifier.task, MultiLabel):
        thresholds = np.broadcast_to(task.thresholds, len(classifier.class_names))
        described["thresholds"] = thresholds.tolist()
    if path.suffix.lower() == ".onnx":
        if classifier.calibration is None:  # a damaged file raises, so that no output is omitted
            stored_coefficients(classifier.folder, classifier.step)
        content = _as_onnx(classifier, described)
    else:
        content, described["jax_version"] = _as_jax(classifier), jax.__version__
    replace_files(
        {reader: _reader_code(picture_format), description: as_json(described), path: content}
    )
    return description


def _reader_code(form: PictureFormat) -> bytes:
    modules = (portable, *((scans, windows) if isinstance(form, CaseFormat) else (frames, serving)))
    code = "\n\n".join(map(inspect.getsource, modules))
    code = code.replace("from capsjax.errors import CapsjaxError", "CapsjaxError = ValueError")
    return _READER + re.sub(r"from capsjax\S+ import (\([^)]*\)|.*)\n", "", code).encode()


def reader_path(export: PathLike) -> Path:
    return Path(f"{export}.reader.py")


def _as_jax(classifier: Classifier) -> bytes:
    """Exports for CPU and CUDA. An older JAX than the one that wrote it may not read it."""
    picture_format = classifier.preprocessing.picture_format
    (batch,) = jax.export.symbolic_shape("batch")
    scores = jax.jit(lambda x: classifier.scores_of(classifier.output(classifier.weights, x), x))
    exported = jax.export.export(scores, platforms=("cpu", "cuda"))(
        jax.ShapeDtypeStruct((batch, *picture_format.shape), picture_format.dtype)
    )
    return bytes(exported.serialize())


def _as_onnx(classifier: Classifier, described: dict[str, Any]) -> bytes:
    try:
        from capsjax.runs.export.onnx_file import as_onnx
    except ImportError as error:
        raise CapsjaxError(
            f"ONNX needs the `onnx` extra ({error}): pip install onnx onnxruntime."
        ) from error
    return as_onnx(classifier, described)


def default_path(run: Path) -> Path:
    """RUN/model.jaxexport. An existing file is replaced only if it has an export's JSON file."""
    path = run / "model.jaxexport"
    check_ours(path, lambda _: Path(f"{path}.json").exists())
    return path
