"""Starting from other weights: a pretrained backbone's, or another run's."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from capsjax.config import Config
from capsjax.config.overrides import override
from capsjax.config.schema import AUTO, CLASSIFICATION, MULTILABEL, REGRESSION
from capsjax.data.classes import NUMBER
from capsjax.data.questions import Unclear
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.transforms.statistics import Bounds, joined_bounds
from capsjax.errors import CapsjaxError, first_few
from capsjax.importing import is_import
from capsjax.models.pretrained import FROM_SCRATCH, Pretrained, load_pretrained, pretrained_backbone
from capsjax.paths import local_path
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Arrays, Checkpoints, check_same_shapes
from capsjax.runs.chosen import chosen_checkpoint
from capsjax.runs.identity import weights_digest
from capsjax.runs.record import RECORD, Record

logger = logging.getLogger(__name__)


def has_checkpoints(folder: Path) -> bool:
    return (folder / RECORD).exists() and bool(Checkpoints(folder).steps())


def with_backbone(config: Config, folder: Path | None, own: OwnParts) -> Config:
    """Resolves `model.backbone=auto` to the backbone of the weights that the run starts from."""
    model, backbone = config.model, FROM_SCRATCH
    if model.backbone != AUTO or model.architecture or own.network is not None:
        return config
    if folder and has_checkpoints(folder):
        stored = Record.read(folder).config.model
        # Reuse the stored backbone, so that resuming needs no model hub. A run that chose to train
        # from scratch has no stored `pretrained` name.
        if (stored.pretrained == model.pretrained or config.train.init_from) and not is_import(
            stored.backbone
        ):
            return override(config, {"model.backbone": stored.backbone})
    if config.train.init_from:
        source = Record.read(local_path(config.train.init_from, "train.init_from")).config.model
        if is_import(source.backbone):
            raise CapsjaxError(
                f"{config.train.init_from} has the backbone {source.backbone!r}, and a run imports "
                "nothing unasked. If you trust that code, name it in model.backbone."
            )
        backbone = FROM_SCRATCH if source.backbone == AUTO else source.backbone
    elif model.pretrained:
        backbone = pretrained_backbone(model.pretrained)
    return override(config, {"model.backbone": backbone})


def starting_weights(config: Config) -> str:
    """A digest of the weights that `config` starts from, and of the scale of their inputs."""
    if config.train.init_from:
        folder = local_path(config.train.init_from, "train.init_from")
        old = Record.read(folder).preprocessing
        checkpoint, _ = chosen_checkpoint(folder)
        return weights_digest(checkpoint.weights, old.normalize, old.mean, old.std)
    return weights_digest(*load_pretrained(config.model)) if config.model.pretrained else ""


def from_pretrained(record: Record, pretrained: Pretrained) -> tuple[Record, Arrays]:
    if record.preprocessing.picture_format.is_raw:
        raise CapsjaxError(
            "model.pretrained has weights for 8-bit pixels, and the data is raw values. For 8 bits "
            "of grey or colour, add --config.data.values=pixels. To keep every value, use the "
            "quickstart config."
        )
    record = _normalised(record, "per_channel", pretrained.mean, pretrained.std)
    backbone = _layers(record.blueprint().shapes)["backbone"]
    check_same_shapes(pretrained.weights, backbone, record.config.model.pretrained)
    return record, pretrained.weights


def from_run(record: Record, folder: Path, own: OwnParts) -> tuple[Record, Arrays]:
    """Takes the other run's backbone, its normalisation, and every other layer that fits."""
    source = Record.read(folder)
    old, new_format = source.preprocessing, record.preprocessing.picture_format
    is_standardised = isinstance(new_format, CaseFormat)  # a segmenter standardises any values
    if old.picture_format.values != new_format.values and not is_standardised:
        raise CapsjaxError(
            f"{folder} was trained with data.values={old.picture_format.values}, and this data is "
            f"{new_format.values}. Add --config.data.values={old.picture_format.values}."
        )
    is_shared = isinstance(old.picture_format, CaseFormat) and old.picture_format.mean
    if is_shared and is_standardised and not (new_format.mean or record.config.data.normalize):
        raise CapsjaxError(
            f"{folder} was trained with data.normalize=per_channel. Add "
            "--config.data.normalize=per_channel, or per_image to standardise each input alone."
        )
    _check_same_job(record, source, folder)
    checkpoint, _ = chosen_checkpoint(folder)
    theirs = _layers(checkpoint.weights)
    ours = _layers(record.blueprint(own).shapes)
    if not record.is_whole_network:
        backbones = theirs.get("backbone", {}), ours.get("backbone", {})
        channels = old.picture_format.channels
        if channels != new_format.channels and _shapes(backbones[0]) != _shapes(backbones[1]):
            raise CapsjaxError(
                f"The inputs of {folder} have {channels} channels and not {new_format.channels}. "
                "Give this data the same channels, or train without train.init_from."
            )
        check_same_shapes(*backbones, str(folder))
    # A classifier's rule may hide the brightness that numbers or reconstructions depend on.
    is_other_kind = source.has_classes and not record.has_classes
    hides = is_other_kind and old.normalize not in ("per_channel", "unit")
    if not is_standardised and (record.config.model.freeze_backbone or not hides):
        record = _normalised(record, old.normalize, old.mean, old.std, old.bounds)
    if (source.class_names, source.has_classes) != (record.class_names, record.has_classes):
        for layer in ("head/classes", "decoder", "readout"):
            theirs.pop(layer, None)
    kept = [layer for layer in ours if _shapes(theirs.get(layer, {})) == _shapes(ours[layer])]
    if not kept:
        raise CapsjaxError(
            f"No layer of {folder} has the names and shapes of one of this network's."
        )
    if source.config.model.spatial_transformer and not record.config.model.spatial_transformer:
        aligned = f"The backbone of {folder} has learned on aligned images."
        advice = "To keep what aligned them, set model.spatial_transformer=true."
        if record.config.model.freeze_backbone:  # a frozen backbone cannot adapt
            raise CapsjaxError(f"{aligned} {advice}")
        logger.info("%s %s", aligned, advice)
    is_regression = source.task_name == record.task_name == REGRESSION
    if "readout" in kept and is_regression and "task" not in source.own | record.own:
        record = _with_target_scale(record, source.targets.statistics)
    new = ", ".join(layer for layer in ours if layer not in kept) or "none"
    logger.info("Starting from the weights of %s. New layers: %s.", folder, new)
    return record, {name: array for layer in kept for name, array in theirs[layer].items()}


def _check_same_job(record: Record, source: Record, folder: Path) -> None:
    """A small batch of data, or a forgotten key, must not change what the run predicts unasked."""
    names, ignored = record.class_names, source.config.data.ignore_label
    tasks = source.task_name, record.task_name
    is_unstated = not record.config.train.task and "task" not in record.own
    if tasks == (MULTILABEL, CLASSIFICATION) and names == source.class_names and is_unstated:
        raise CapsjaxError(
            f"{folder} predicts several labels, and no image here has several. Add some that do "
            "or, to predict one label, add --config.train.task=classification."
        )
    was_stated = (source.config.train.task, record.task_name) == (REGRESSION, CLASSIFICATION)
    is_same_column = record.targets.column == source.targets.column
    if was_stated and is_unstated and is_same_column and all(map(NUMBER.fullmatch, names)):
        raise Unclear(
            f"{folder} predicts a number, and these labels could be numbers or classes.",
            {"numbers": {"task": REGRESSION}, "classes": {"task": CLASSIFICATION}},
        )
    values = getattr(record.preprocessing.picture_format, "mask_values", ())
    if ignored in values and not record.config.data.ignore_label:
        raise CapsjaxError(
            f"{folder} ignored the masks' value {ignored}. Add --config.data.ignore_label="
            f"{ignored}, or none to make it a class."
        )
    if tasks[0] == tasks[1] != REGRESSION and {*names} < {*source.class_names}:
        lost = first_few([name for name in source.class_names if name not in names])
        logger.warning("The new run will not predict %s, of which this data has no example.", lost)


def _with_target_scale(record: Record, old: dict[str, list[float]]) -> Record:
    """Keeps the scale that a copied readout predicts in, unless the targets are in other units."""
    (mean, deviation), (old_mean, old_deviation) = (
        np.array([x["mean"], x["deviation"]]) for x in (record.targets.statistics, old)
    )
    distance, ratio = abs(mean - old_mean) / old_deviation, deviation / old_deviation
    is_near = (distance < 4) & (ratio > 1 / 8) & (ratio < 8)
    targets = dataclasses.replace(record.targets, statistics=old)
    return dataclasses.replace(record, targets=targets) if is_near.all() else record


def _normalised(
    record: Record,
    normalize: str,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    bounds: Bounds = (),
) -> Record:
    """The record with the starting weights' normalisation, which they must keep seeing."""
    if normalize != record.preprocessing.normalize:
        logger.info("The starting weights bring their own data.normalize, %s.", normalize)
    own = record.preprocessing
    preprocessing = dataclasses.replace(
        own, normalize=normalize, mean=mean, std=std, bounds=joined_bounds(bounds, own.bounds)
    )
    return dataclasses.replace(record, preprocessing=preprocessing)


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _layers(weights: Arrays) -> dict[str, Arrays]:
    """Groups weights into the head's layers and the network's other parts."""
    layers: dict[str, Arrays] = {}
    for name, array in weights.items():
        depth = 3 if name.startswith("head/hidden/") else 2 if name.startswith("head/") else 1
        layers.setdefault("/".join(name.split("/")[:depth]), {})[name] = array
    return layers
