"""`config.json`: all that it takes to rebuild a run's model. It is data, and is never run."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from capsjax.config import Config
from capsjax.config.schema import (
    CLASS_TASKS,
    CLASSIFICATION,
    MULTILABEL,
    SEGMENTATION,
    TARGETS,
    DataConfig,
)
from capsjax.config.validation import flatten, parse
from capsjax.data import Dataset, Preprocessing
from capsjax.data.dataset import Layout
from capsjax.data.labels import class_counts, most_labels
from capsjax.data.source import Request
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.models.blueprint import Blueprint
from capsjax.models.spec import Spec
from capsjax.recipe.defaults import defaults_for_classes, defaults_for_task, resolved_config
from capsjax.recipe.objectives import loss_name
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.relevance import replaced_keys
from capsjax.recipe.resolving import resolve_network
from capsjax.runs.migrations import FORMAT_VERSION, format_1_method, migrated, with_format_1_methods
from capsjax.runs.storage import read_json, write_json
from capsjax.tasks import BaseTask, Task

RECORD = "config.json"
SUMMARY = "summary.json"
ROBUSTNESS = "robustness.json"
ROBUSTNESS_KEYS = {"checkpoint", "protocol", "figures"}


@dataclasses.dataclass(frozen=True)
class Targets:
    """What a run records of its task. The defaults suit classification, which needs no shapes.

    Attributes:
        shape, dtype: those of one target.
        outputs, statistics: as in a `Spec`.
        goals: a copy of the task's, so that runs can be compared without importing it.
        column: the headings that the labels came from, if the source was a table.
    """

    task: str = CLASSIFICATION
    shape: tuple[int, ...] = ()
    dtype: str = "int32"
    outputs: tuple[int, ...] | None = None
    statistics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    goals: dict[str, int] = dataclasses.field(default_factory=lambda: dict(Task.goals))
    column: str = dataclasses.field(default="", compare=False)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        shapes = {key: tuple(saved[key]) for key in ("shape", "outputs") if saved[key] is not None}
        return dataclasses.replace(cls(**saved), **shapes)


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run was trained with, and on.

    Attributes:
        resolved: the values that the config's unset keys resolved to.
        own: the names of the "network", "task", "augment" and "optimizer", if `train` had them.
        most_labels: the most labels on one training image.
        starting_weights: a digest of the weights that the run started from, if it did.
        code: digests of the user's code, if there is any: see `identity.code_of`.
        first_format: the run format that the run began in, which decides how its data is read.
        layout: the headings of the inputs, if a table held them.
    """

    config: Config
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    fingerprint: str
    resolved: dict[str, Any] = dataclasses.field(default_factory=dict)
    own: dict[str, str] = dataclasses.field(default_factory=dict)
    most_labels: int = 1
    starting_weights: str = ""
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    first_format: int = FORMAT_VERSION
    targets: Targets = Targets()
    layout: Layout = dataclasses.field(default=(), compare=False)

    @classmethod
    def of(cls, config: Config, defaults: dict[str, Any], dataset: Dataset, own: OwnParts) -> Self:
        """The record of a new run. The data decides the task, which in turn limits the loss."""
        labels, has_classes = dataset.train.labels, dataset.task in CLASS_TASKS
        is_known = isinstance(labels, np.ndarray) or config.data.balanced  # else: lazy
        known = labels[:] if is_known else dataset.train.sample.labels
        most = most_labels(known) if has_classes else 1
        targets = (
            Targets() if has_classes else Targets(dataset.task, known.shape[1:], known.dtype.name)
        )
        if dataset.task == SEGMENTATION:
            targets = Targets(SEGMENTATION, dataset.picture_format.shape[:-1])
        data = (dataset.class_names, Preprocessing.fit(config.data, dataset), dataset.fingerprint)
        record = cls(config, *data, {}, own.names, most, targets=targets, layout=dataset.layout)
        task = record.task(own)
        if config.train.task in CLASS_TASKS and config.train.task != task.kind:
            raise CapsjaxError(f"The data has {TARGETS[task.kind]}, so train.task is {task.kind}.")
        has_columns = bool(dataset.layout) and dataset.picture_format.is_signal
        resolved = defaults | defaults_for_task(config, task, has_columns)
        resolved["data.normalize"] = record.preprocessing.normalize
        resolved["train.loss"] = loss_name(config.train.loss, defaults["train.loss"], task)
        if has_classes:
            counts = class_counts(known, len(dataset.class_names)) if is_known else np.ones(1)
            by_data = defaults_for_classes(config, counts, exclusive=most == 1)
            has_own_goals = task.goals != Task.goals
            resolved |= {"data.balanced": by_data["data.balanced"]} if has_own_goals else by_data
        outputs = task.output_shape(record.spec)
        learned = {"outputs": outputs and tuple(outputs), "statistics": task.statistics(known)}
        targets = dataclasses.replace(
            targets, **learned, goals=dict(task.goals), column=dataset.label_column
        )
        return dataclasses.replace(record, resolved=resolved, targets=targets)

    @property
    def is_whole_network(self) -> bool:
        """Whether the network is one module, a user's or a published one, with no known layers."""
        return "network" in self.own or bool(self.config.model.architecture)

    @property
    def imports(self) -> dict[str, str]:
        """By key, the user's code that the trained model needs."""
        objects = {part: self.own[part] for part in ("network", "task") if part in self.own}
        model = self.config.model
        names = {"model.backbone": model.backbone, "model.routing": model.routing}
        if "network" in objects:
            return objects
        return {key: name for key, name in names.items() if is_import(name)} | objects

    @property
    def resolved_config(self) -> Config:
        """The config, with its unset keys filled in as they were when the run began."""
        return resolved_config(self.config, self.resolved)

    def request(self, data: DataConfig) -> Request:
        """A request that reads `data` for the run's task, with the run's input columns."""
        return dataclasses.replace(Request.of(data, self.task_name), layout=self.layout)

    @property
    def spec(self) -> Spec:
        inputs = jax.ShapeDtypeStruct(self.preprocessing.network_shape, jnp.float32)
        kept = self.targets
        shape = (len(self.class_names),) if self.most_labels > 1 else kept.shape
        targets = jax.ShapeDtypeStruct(shape, jnp.dtype(kept.dtype))
        is_signal = self.preprocessing.picture_format.is_signal
        about = (is_signal, self.most_labels, kept.outputs, kept.statistics)
        return Spec(inputs, targets, self.class_names, *about)

    @property
    def has_classes(self) -> bool:
        return self.targets.task in CLASS_TASKS

    @property
    def task_name(self) -> str:
        return MULTILABEL if self.most_labels > 1 else self.targets.task

    @property
    def deciding_figure(self) -> tuple[str, int]:
        """The metric that chooses among trials, and its sign: 1 if higher is better, else -1."""
        config, goals = self.resolved_config, self.targets.goals
        name = config.train.best_by or "loss"
        if name == "loss":  # the loss's scale may differ between trials
            name = "balanced_accuracy" if config.data.balanced else next(iter(goals), name)
        return name, goals.get(name, -1)

    def task(self, own: OwnParts) -> BaseTask:
        return own.task_for(self.task_name).for_spec(self.spec)

    def blueprint(self, own: OwnParts | None = None) -> Blueprint:
        own = own or OwnParts()
        if "model.routing" in self.imports and self.resolved.get("lenient_routing", True):
            method = format_1_method(own.routing or self.config.model.routing)
            own = dataclasses.replace(own, routing=method)
        if own.network is not None and self.first_format == 1:
            own = dataclasses.replace(own, network=with_format_1_methods(own.network))
        return resolve_network(self.config, self.spec, self.resolved, own)

    def write(self, folder: Path) -> None:
        config = dataclasses.asdict(self.config)
        for section, name in (key.split(".") for key in replaced_keys(self.own)):
            del config[section][name]
        converted = {"config": config, "preprocessing": self.preprocessing.to_json()}
        converted["targets"] = dataclasses.asdict(self.targets)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        write_json(folder / RECORD, {"format_version": FORMAT_VERSION} | fields | converted)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / RECORD
        if not path.is_file():
            raise _not_a_run(folder)
        content = read_json(path)
        version = content.get("format_version")
        if not isinstance(version, int):
            raise CapsjaxError(f"{path} is not a capsjax run's: it has no format_version.")
        if version > FORMAT_VERSION:
            raise CapsjaxError(
                f"{folder} has run format {version}, and this capsjax reads up to "
                f"{FORMAT_VERSION}. Upgrade capsjax."
            )
        try:
            content = migrated(content)
            own = {key: str(name) for key, name in dict(content["own"]).items()}
            stored = flatten(content["config"]).keys() | replaced_keys(own).keys()
            if absent := flatten(Config()).keys() - stored:  # today's default must not stand in
                raise KeyError(min(absent))
            return cls(
                parse(content["config"]),
                tuple(content["class_names"]),
                Preprocessing.from_json(content["preprocessing"]),
                content["fingerprint"],
                dict(content["resolved"]),
                own,
                int(content["most_labels"]),
                str(content["starting_weights"]),
                dict(content["code"]),
                int(content["first_format"]),
                Targets.from_json(content["targets"]),
                content.get("layout", ()),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise CapsjaxError(
                f"{path} is damaged, or comes from a newer capsjax ({error!r})."
            ) from error


def _not_a_run(folder: Path) -> CapsjaxError:
    if not folder.exists():
        reason = "it does not exist"
        nearby = [path.parent for path in sorted(folder.parent.glob(f"*/{RECORD}"))]
    else:
        reason = f"it has no {RECORD}"
        nearby = [path.parent for path in sorted(folder.glob(f"*/{RECORD}"))]
    hint = f" Runs nearby: {', '.join(map(str, nearby[:5]))}." if nearby else ""
    return CapsjaxError(f"{folder} is not a run folder: {reason}.{hint}")
