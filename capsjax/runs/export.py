"""A trained model as one file that needs only JAX."""

import dataclasses
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp

from capsjax.errors import CapsjaxError
from capsjax.runs.classifier import Classifier, PathLike
from capsjax.runs.files import write_durably, write_json, writing
from capsjax.runs.record import RECORD, SUMMARY


def export(classifier: Classifier, path: PathLike) -> Path:
    """Writes the model through `jax.export`, for CPU and CUDA and any batch size.

    The file maps uint8 pictures [batch, height, width, channels] to scores [batch, classes].

    Returns:
        The JSON file beside it, which holds the class names and the pictures' format.
    """
    path = Path(path).expanduser()
    description = Path(f"{path}.json")
    if path.suffix in (".json", ".jsonl") or description.name in (RECORD, SUMMARY):
        raise CapsjaxError(
            f"Exporting to {path} could overwrite a run's files. Use a name like model.jaxexport."
        )
    picture_format = classifier.preprocessing.picture_format
    (batch,) = jax.export.symbolic_shape("batch")
    scores = jax.jit(lambda pictures: classifier.output(classifier.weights, pictures).scores)
    exported = jax.export.export(scores, platforms=("cpu", "cuda"))(
        jax.ShapeDtypeStruct((batch, *picture_format.shape), jnp.uint8)
    )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, bytes(exported.serialize()))
    write_json(
        description, {"class_names": classifier.class_names, **dataclasses.asdict(picture_format)}
    )
    return description
