"""`config.json`: all that it takes to rebuild a run's model. It is data, and is never run."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from capsjax.config import Config
from capsjax.config.validation import flatten, parse
from capsjax.data import Dataset, Preprocessing
from capsjax.data.labels import class_counts, most_labels
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.layers.methods import find_method
from capsjax.models.blueprint import Blueprint
from capsjax.models.spec import Spec
from capsjax.recipe.defaults import defaults_for_classes, resolved_config
from capsjax.recipe.objectives import loss_name
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.relevance import replaced_keys
from capsjax.recipe.resolving import resolve_network
from capsjax.runs.migrations import FORMAT_VERSION, inherited_defaults, migrated
from capsjax.runs.storage import read_json, write_json

RECORD = "config.json"
SUMMARY = "summary.json"
ROBUSTNESS = "robustness.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run was trained with, and on.

    Attributes:
        resolved: what the config left open.
        own: the names of the "network", "task", "augment" and "optimizer", if `train` had them.
        most_labels: of one training image.
        starting_weights: a digest of the weights that the run started from, if it did.
        code: digests of the user's code, if there is any: see `identity.code_of`.
        first_format: the format that the run began in, whose reading of the data it keeps.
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

    @classmethod
    def of(cls, config: Config, defaults: dict[str, Any], dataset: Dataset, own: OwnParts) -> Self:
        """The record of a new run. The data decides the task, which has a say in the loss."""
        labels = dataset.train.labels
        is_known = isinstance(labels, np.ndarray) or config.data.balanced  # or else, left unread
        most = most_labels(labels[:] if is_known else dataset.train.sample.labels)
        loss = loss_name(config.train.loss, defaults["train.loss"], own.task_for(most))
        counts = class_counts(labels[:], len(dataset.class_names)) if is_known else np.ones(1)
        by_data = defaults_for_classes(config, counts, exclusive=most == 1)
        resolved = defaults | by_data | {"train.loss": loss}
        data = (dataset.class_names, Preprocessing.fit(config.data, dataset), dataset.fingerprint)
        return cls(config, *data, resolved, own.names, most)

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
        """The config, with what it leaves open as it was when the run began."""
        return resolved_config(self.config, self.resolved)

    @property
    def spec(self) -> Spec:
        inputs = jax.ShapeDtypeStruct(self.preprocessing.network_shape, jnp.float32)
        targets = jax.ShapeDtypeStruct((len(self.class_names),) * (self.most_labels > 1), jnp.int32)
        is_signal = self.preprocessing.picture_format.is_signal
        return Spec(inputs, targets, self.class_names, is_signal, self.most_labels)

    def blueprint(self, own: OwnParts | None = None) -> Blueprint:
        own = own or OwnParts()
        if "model.routing" in self.imports and "class_layer" not in self.resolved:
            method = find_method(own.routing or self.config.model.routing)
            method = dataclasses.replace(method, **inherited_defaults(method))
            own = dataclasses.replace(own, routing=method)
        return resolve_network(self.config, self.spec, self.resolved, own)

    def write(self, folder: Path) -> None:
        config = dataclasses.asdict(self.config)
        for section, name in (key.split(".") for key in replaced_keys(self.own)):
            del config[section][name]
        converted = {"config": config, "preprocessing": self.preprocessing.to_json()}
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
