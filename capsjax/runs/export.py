"""A trained model as one file that needs only JAX."""

import dataclasses
from pathlib import Path

import jax
import jax.export
import numpy as np

from capsjax.errors import CapsjaxError
from capsjax.paths import PathLike, local_path
from capsjax.runs.classifier import Classifier
from capsjax.runs.record import RECORD, SUMMARY
from capsjax.runs.storage import check_ours, json_keys, write_durably, write_json, writing
from capsjax.tasks import MultiLabel

_DESCRIBED = {"class_names", "height", "width", "channels", "resize"}  # by every export


def export(classifier: Classifier, path: PathLike) -> Path:
    """Writes the model through `jax.export`, for CPU and CUDA and any batch size.

    The file maps images [batch, height, width, channels], uint8 or for raw values float32, to
    scores [batch, classes].

    Returns:
        The JSON file beside it, which holds the class names, the pictures' format and, for several
        labels, each class's threshold.
    """
    path = local_path(path, "The output")
    description = Path(f"{path}.json")
    if path.suffix in (".json", ".jsonl") or description.name in (RECORD, SUMMARY):
        raise CapsjaxError(
            f"Exporting to {path} could overwrite a run's files. Use a name like model.jaxexport."
        )
    check_ours(description, _is_description)
    picture_format = classifier.preprocessing.picture_format
    (batch,) = jax.export.symbolic_shape("batch")
    scores = jax.jit(lambda pictures: classifier.output(classifier.weights, pictures).scores)
    exported = jax.export.export(scores, platforms=("cpu", "cuda"))(
        jax.ShapeDtypeStruct((batch, *picture_format.shape), picture_format.dtype)
    )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, bytes(exported.serialize()))
    described = {"class_names": classifier.class_names, **dataclasses.asdict(picture_format)}
    if isinstance(task := classifier.task, MultiLabel):
        described["thresholds"] = np.broadcast_to(
            task.thresholds, len(classifier.class_names)
        ).tolist()
    write_json(description, described)
    return description


def default_path(run: Path) -> Path:
    """In the run's folder. A file that is there is an earlier export if it has its description."""
    path = run / "model.jaxexport"
    check_ours(path, lambda _: Path(f"{path}.json").exists())
    return path


def _is_description(content: bytes) -> bool:
    return json_keys(content) - {"interpolation", "values", "thresholds"} == _DESCRIBED
