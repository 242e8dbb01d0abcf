"""The parts of a run that its caller passes as objects."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from flax import nnx

from capsjax.config.schema import CLASS_TASKS, CLASSIFICATION, MULTILABEL, TARGETS
from capsjax.errors import CapsjaxError
from capsjax.importing import imported, is_import, name_of
from capsjax.layers.description import Method
from capsjax.models.spec import BuildNetwork
from capsjax.recipe.augmenting import Augment
from capsjax.tasks import BUILT_IN, BaseTask

Callback = Callable[[dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class OwnParts:
    """The arguments of the same names to `capsjax.train` and `capsjax.load`."""

    network: BuildNetwork | None = None
    task: BaseTask | None = None
    optimizer: Any = None
    callbacks: Sequence[Callback] = ()
    routing: Method | str | type | None = None
    augment: Augment | None = None

    def __post_init__(self) -> None:
        if self.task is not None and not isinstance(self.task, BaseTask):
            raise CapsjaxError(
                "task must be an instance of a subclass of capsjax.tasks.Task or BaseTask."
            )

        if self.task is not None and self.task.kind not in TARGETS:
            raise CapsjaxError("A task's `kind` says what its targets are. Rename your attribute.")

    @property
    def names(self) -> dict[str, str]:
        """The names that a run records for the parts that it needs in order to resume."""
        functions = {"network": self.network, "augment": self.augment}
        names = {part: name_of(x) for part, x in functions.items() if x is not None}
        if self.task is not None:
            # Only a task without settings can be built again from its class's name.
            has_settings = vars(self.task) or inspect.signature(type(self.task)).parameters
            names["task"] = name_of(self.task if has_settings else type(self.task))
        return names if self.optimizer is None else names | {"optimizer": "own"}

    def with_task_of(self, named: str | None) -> Self:
        """These parts, plus the task that `named` (the value of `train.task`) imports, if any."""
        own = self.importing({"task": named}) if named and is_import(named) else self
        if own.task and named and named != own.task.kind:
            kind = imported(named, "task") if is_import(named) else None
            if kind is not own.task and kind is not type(own.task):
                raise CapsjaxError(f"train.task is {named}, and you pass another task: unset it.")
        return own

    def task_name(self, named: str | None) -> str:
        """The task to read the data for, or "" to infer it from the targets."""
        return self.task.kind if self.task else named or ""

    def task_for(self, name: str) -> BaseTask:
        """The caller's task, or else the built-in one. Raises if it does not fit the data."""
        task = self.task or BUILT_IN[name]()
        if task.kind != name:
            must = "must not" if name == CLASSIFICATION else "must"
            kind = BUILT_IN.get(MULTILABEL if name in CLASS_TASKS else name, BaseTask)
            raise CapsjaxError(
                f"The data has {TARGETS[name]}, so its task {must} be a "
                f"capsjax.tasks.{kind.__name__}."
            )
        return task

    def importing(self, names: Mapping[str, str]) -> Self:
        """These parts, with any missing ones imported from the `module:name` paths in `names`."""
        network, task, augment = self.network, self.task, self.augment
        if augment is None and "augment" in names:
            augment = imported(names["augment"], "augment", "function")
        if network is None and "network" in names:
            network = imported(names["network"], "network", "function")
        if task is None and "task" in names:
            kind = imported(names["task"], "task")
            task = kind() if isinstance(kind, type) and issubclass(kind, BaseTask) else kind
        return dataclasses.replace(self, network=network, task=task, augment=augment)

    def check(self) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise CapsjaxError("callbacks must be a list of functions, each of one logged line.")
        methods = (getattr(self.optimizer, name, None) for name in ("init", "update"))
        if self.optimizer is not None and not all(map(callable, methods)):
            raise CapsjaxError(
                "optimizer must be an Optax transformation, such as optax.lion(1e-4)."
            )
        if self.augment is not None and (
            isinstance(self.augment, type) or not callable(self.augment)
        ):
            raise CapsjaxError("augment must be a function of (key, batch) that returns a Batch.")
        if self.network is None:
            return
        if isinstance(self.network, nnx.Module) or not callable(self.network):
            raise CapsjaxError(
                "network must be a function or class that builds it, as network(spec, rngs)."
            )
