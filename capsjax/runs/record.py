"""`config.json`: all that it takes to rebuild a run's model. It is data, and is never run."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from capsjax.config import Config
from capsjax.config.validation import parse
from capsjax.data import Dataset, Preprocessing
from capsjax.data.labels import most_labels
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.models.blueprint import Blueprint
from capsjax.models.spec import Spec
from capsjax.recipe.defaults import resolved_config
from capsjax.recipe.objectives import loss_name
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.resolving import resolve_network
from capsjax.runs.storage import read_json, write_json

FORMAT_VERSION = 1
RECORD = "config.json"
SUMMARY = "summary.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run was trained with, and on.

    Attributes:
        resolved: what the config left open. It is empty where the run did not record it.
        own: the names of the "network", "task" and "optimizer", if `train` was passed them.
        most_labels: of one training picture.
    """

    config: Config
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    fingerprint: str
    resolved: dict[str, Any] = dataclasses.field(default_factory=dict)
    own: dict[str, str] = dataclasses.field(default_factory=dict)
    most_labels: int = 1

    @classmethod
    def of(cls, config: Config, defaults: dict[str, Any], dataset: Dataset, own: OwnParts) -> Self:
        """The record of a new run. The data decides the task, which has a say in the loss."""
        most = most_labels(dataset.train.labels)
        loss = loss_name(config.train.loss, defaults["train.loss"], own.task_for(most))
        resolved = defaults | {"train.loss": loss}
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
        return resolve_network(self.config, self.spec, self.resolved, own or OwnParts())

    def write(self, folder: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "config": dataclasses.asdict(self.config),
            "resolved": self.resolved,
            **({"own": self.own} if self.own else {}),
            **({"most_labels": self.most_labels} if self.most_labels > 1 else {}),
            "class_names": self.class_names,
            "preprocessing": self.preprocessing.to_json(),
            "fingerprint": self.fingerprint,
        }
        write_json(folder / RECORD, content)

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
            return cls(
                parse(content["config"]),
                tuple(content["class_names"]),
                Preprocessing.from_json(content["preprocessing"]),
                content["fingerprint"],
                dict(content.get("resolved", {})),
                {key: str(name) for key, name in dict(content.get("own", {})).items()},
                int(content.get("most_labels", 1)),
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
