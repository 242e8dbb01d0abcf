"""`capsjax inspect`: what a config would train, before any training."""

import math
from collections.abc import Iterator

from capsjax.config import Config
from capsjax.config.validation import check_limits
from capsjax.console import in_units
from capsjax.data import Dataset, load_dataset
from capsjax.data.dataset import SPLITS
from capsjax.data.labels import class_counts
from capsjax.models.network import check_model
from capsjax.recipe.defaults import check_network_suits, defaults_of
from capsjax.recipe.objectives import find_objective
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.record import Record
from capsjax.tabular import text_table
from capsjax.training import memory
from capsjax.training.devices import Devices
from capsjax.training.flops import multiply_adds
from capsjax.training.run import prepare
from capsjax.training.transfer import with_backbone


def inspect(config: Config) -> Iterator[str]:
    """Yields lines on the data, the capsules and the cost. No weight is allocated."""
    check_limits(config)
    own = OwnParts().with_task_of(config.train.task)
    config = with_backbone(config, None, own)
    check_model(config.model, config.data.network_sides)
    check_network_suits(config, own.task_name(config.train.task))
    if config.train.loss:
        find_objective(config.train.loss, 1)
    devices = Devices()
    devices.check_batch(config.train)
    dataset = load_dataset(config.data, task=own.task_name(config.train.task))
    record = Record.of(config, defaults_of(config), dataset, own)
    yield _class_counts(dataset, dataset.class_names if record.has_classes else ())
    order, compiled = prepare(record, dataset, devices, own)
    blueprint = compiled.learner.blueprint

    yield ""
    yield _row("Images", " x ".join(map(str, record.preprocessing.network_shape)))
    base = config.model.architecture or f"{config.model.backbone} backbone"
    base = f"spatial transformer, {base}" if config.model.spatial_transformer else base
    yield _row("Network", f"{base}, {config.model.routing}")
    for layer in blueprint.traced_output(record.preprocessing.network_shape).capsules:
        grid, dim = layer.activations.shape[1:], layer.poses is not None and layer.poses.shape[-1]
        size = f"{math.prod(grid):,}" + f" ({' x '.join(map(str, grid))})" * (len(grid) > 1)
        size += f" of dimension {dim}" if dim else ""
        yield _row(f"{layer.name.capitalize()} capsules", size)
        if layer.name in ("class", "output") and dim:
            votes = config.train.batch_size * layer.couplings.size * dim
            yield _row("Class votes", f"{in_units(4 * votes)} a batch, if a routing holds them")
    yield _row("Parameters", f"{blueprint.parameter_count:,}")
    yield _row("FLOPs", f"{multiply_adds(record) / 1e6:,.1f} M multiply-adds an image")
    yield _row("Steps", f"{order.steps_per_epoch:,} an epoch, of {config.train.batch_size} images")
    memory.check_fits(compiled.state_bytes)
    needed = memory.step_memory(compiled.step)
    available = in_units(memory.device_memory())
    yield _row("Step memory", f"{in_units(needed)} of {available}, on {devices}")
    memory.check_fits(needed)


def _class_counts(dataset: Dataset, classes: tuple[str, ...]) -> str:
    names = [*classes, "all"]
    columns = {
        name: [*(class_counts(split.labels, len(classes)) if classes else ()), len(split)]
        for name in SPLITS
        if (split := getattr(dataset, name)) is not None
    }
    counts = ([f"{count:,}" for count in column] for column in columns.values())
    return text_table(["class", *columns], zip(names, *counts, strict=True))


def _row(name: str, value: str) -> str:
    return f"{name:<17} {value}"
