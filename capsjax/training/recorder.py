"""What a run writes to its folder as it goes. With several processes, only the first writes."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from capsjax.models.blueprint import is_key
from capsjax.runs.calibration_file import CALIBRATION, calibration_files
from capsjax.runs.checkpoints import Checkpoint, Checkpoints, check_same_shapes
from capsjax.runs.lock import RunLock
from capsjax.runs.metrics import Line, MetricsLog
from capsjax.runs.record import ROBUSTNESS, ROBUSTNESS_KEYS, SUMMARY, Record
from capsjax.runs.storage import as_json, json_keys, replace_files, writing
from capsjax.tasks.calibration import Calibration
from capsjax.training.compiled import CompiledLearner
from capsjax.training.devices import Devices
from capsjax.training.step import TrainState

_UNAVERAGED = "unaveraged/"


@dataclasses.dataclass
class Progress:
    """What the loop knows beyond the arrays. It is saved with each checkpoint.

    Attributes:
        unlogged: the sums of the metrics, and the count of "steps", since the last logged line.
        best: the "step", "loss" and deciding metrics of the best step on validation data.
        seconds: the time spent in training steps.
        seconds_per_step: the median since training last started or resumed.
    """

    unlogged: dict[str, float] = dataclasses.field(default_factory=dict)
    best: dict[str, Any] | None = None
    seconds: float = 0.0
    seconds_per_step: float | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        known = {field.name for field in dataclasses.fields(cls)}  # a later release may note more
        return cls(**{name: x for name, x in checkpoint.progress.items() if name in known})


class Recorder(contextlib.ExitStack):
    """A context that holds the run folder's lock."""

    def __init__(self, folder: Path, devices: Devices) -> None:
        super().__init__()
        self.folder, self._on_primary = folder, devices.on_primary
        self.checkpoints = Checkpoints(folder)
        self.saved_step = 0
        self._lock = RunLock(folder)
        self._log: MetricsLog  # from `begin` on

    def __enter__(self) -> "Recorder":
        self._on_primary(lambda: self.enter_context(self._lock))
        return self

    def begin(self, record: Record, step: int, progress: Progress) -> None:
        """Rewinds the folder to its state when `step` was saved, and opens the log."""

        def rewind() -> None:
            record.write(self.folder)
            with writing(self.folder):
                (self.folder / SUMMARY).unlink(missing_ok=True)
                if not step:  # these are a former run's, for other weights
                    (self.folder / CALIBRATION).unlink(missing_ok=True)
                    tested = self.folder / ROBUSTNESS
                    if tested.is_file() and json_keys(tested.read_bytes()) == ROBUSTNESS_KEYS:
                        tested.unlink()
                self.checkpoints.keep_only([s for s in self.checkpoints.steps() if s <= step])
            # A run that ended between two logged steps wrote a last line, which is now dropped.
            self._log = MetricsLog(self.folder, step - bool(progress.unlogged))
            self.callback(self._log.close)

        self.saved_step = step
        self._on_primary(rewind)

    def log(self, line: Line) -> None:
        self._write(lambda: self._log.append(line))

    def save(self, step: int, state: TrainState, progress: Progress) -> None:
        """Keeps this checkpoint, the one before it as a fallback, and the best."""

        def save() -> None:
            self._log.sync()
            notes = dataclasses.asdict(progress)
            if step == self.saved_step:  # evaluated after a resume
                self.checkpoints.update_progress(step, notes)
            else:
                weights, optimizer = jax.device_get((state.scored_weights, _to_resume(state)))
                self.checkpoints.save(Checkpoint(step, weights, optimizer, notes))
            with writing(self.folder):
                best = [progress.best["step"]] if progress.best else []
                self.checkpoints.keep_only([*self.checkpoints.steps()[:2], *best])

        self._write(save)
        self.saved_step = step

    def finish(self, summary: dict[str, Any], calibration: Calibration | None) -> None:
        step = summary["checkpoint"]
        files = calibration_files(self.folder, calibration, step) if calibration else {}
        self._write(lambda: replace_files(files | {self.folder / SUMMARY: as_json(summary)}))

    def _write(self, action: Any) -> None:
        self._on_primary(lambda: (self._lock.check(), action()))


def state_from(checkpoint: Checkpoint, compiled: CompiledLearner) -> TrainState:
    """The state on the devices. A checkpoint of step 0 holds only the starting weights, if any."""
    seed, replicate = np.uint32(compiled.learner.recipe.seed), compiled.devices.replicate
    if checkpoint.step == 0:
        return compiled.init(seed, checkpoint.weights)
    shapes, whose = compiled.state_shapes, f"checkpoint {checkpoint.step}"
    slots = jax.eval_shape(_to_resume, shapes)
    check_same_shapes(checkpoint.weights, shapes.weights, whose)
    check_same_shapes(checkpoint.optimizer, slots, whose)
    names = jax.tree.map_with_path(lambda path, _: _name(path), shapes.optimizer)
    stored = replicate(jax.tree.map(checkpoint.optimizer.get, names))
    optimizer = jax.tree.map(
        lambda x, like: jax.random.wrap_key_data(x) if is_key(like) else x, stored, shapes.optimizer
    )
    average = {name: checkpoint.weights[name] for name in shapes.average}
    weights = checkpoint.weights | {x: checkpoint.optimizer[_UNAVERAGED + x] for x in average}
    seed, step, weights, average = replicate((seed, np.int32(checkpoint.step), weights, average))
    return TrainState(seed, step, weights, optimizer, average)


def _to_resume(state: TrainState) -> dict[str, Any]:
    """The arrays that only resuming needs: the optimiser's state, and the unaveraged weights."""
    unaveraged = {_UNAVERAGED + name: state.weights[name] for name in state.average}
    return _by_name(state.optimizer) | unaveraged


def _by_name(tree: Any) -> dict[str, Any]:
    """A tree's leaves by path. Random keys become their data, since NumPy cannot hold them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): jax.random.key_data(x) if is_key(x) else x for path, x in leaves}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
