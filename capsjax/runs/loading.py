"""`capsjax.load`: from a run folder to its trained model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsjax.config.schema import READING_KEYS, SEGMENTATION
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.models.spec import BuildNetwork
from capsjax.paths import PathLike, local_path
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.chosen import chosen_checkpoint
from capsjax.runs.classifier import Classifier
from capsjax.runs.probe import check_probe
from capsjax.runs.record import Record
from capsjax.runs.segmenter import Segmenter
from capsjax.tasks import BaseTask


def load(
    run: PathLike,
    *,
    routing: str | type | None = None,
    network: BuildNetwork | None = None,
    task: BaseTask | None = None,
    allow_import: bool = False,
    reading: Mapping[str, Any] | None = None,
) -> Classifier:
    """Loads a run's best checkpoint on validation data or, if there is none, its latest.

    Args:
        run: the run folder. It is only read.
        routing: for a run with your own routing, its class or "module:Class".
        network, task: for a run with your own network or task, the objects passed to `train`.
        allow_import: import the code that the run names. Without it, nothing is imported.
        reading: `data` keys that say how to read new labelled data, such as
            `{"image_dir": "new_scans"}`.
    """
    known = [key for key in READING_KEYS if key != "source"]
    if others := sorted({*(reading or ())} - {*known}):
        raise CapsjaxError(
            f"{others[0]} cannot change after training. These data keys can: {', '.join(known)}."
        )
    folder = local_path(run, "The run folder")
    record = Record.read(folder)
    needed, built_in = record.imports, record.config.model.routing
    if "model.routing" not in needed and routing not in (None, built_in):
        raise CapsjaxError(f"{folder} uses the built-in {built_in!r}: leave out `routing`.")
    given = {"model.routing": routing, "network": network, "task": task}
    for part in ("network", "task"):
        if part not in needed and given[part] is not None:
            raise CapsjaxError(f"{folder} has no {part} of your own: leave out `{part}`.")
    for key, name in needed.items():
        if given.get(key) is None:
            _check_import(folder, key, name, allow_import)
    own = OwnParts(network, task, routing=routing).importing(needed)
    checkpoint, choices = chosen_checkpoint(folder)
    kind = Segmenter if record.task_name == SEGMENTATION else Classifier
    model = kind(folder, record, checkpoint, own, choices, reading)
    check_probe(folder, record, choices, model.blueprint, checkpoint.weights)
    return model


def _check_import(folder: Path, key: str, name: str, allow_import: bool) -> None:
    if not is_import(name):
        raise CapsjaxError(
            f"{folder} uses the {key} {name!r}, which cannot be imported by its name. "
            f"Load it in Python: capsjax.load(run, {key}=...)."
        )
    if not allow_import:
        raise CapsjaxError(
            f"{folder} uses the {key.removeprefix('model.')} {name!r}, and loading a run imports "
            "nothing. If you trust that code, pass --allow-import (in Python, "
            "allow_import=True)."
        )
