"""The training loop: steps, and between them logging, evaluation and checkpoints."""

import contextlib
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from capsjax.data import BatchOrder, Dataset
from capsjax.errors import CapsjaxError
from capsjax.importing import name_of
from capsjax.runs.metrics import Line
from capsjax.tasks.evaluation import figure_format
from capsjax.training.compiled import CompiledLearner, SplitResult
from capsjax.training.feed import Feed
from capsjax.training.recorder import Progress, Recorder
from capsjax.training.signals import StopRequest, stop_as
from capsjax.training.step import Metrics, TrainState

logger = logging.getLogger(__name__)

TARGET = "train.target_accuracy"

_CALLS_IN_FLIGHT = 2  # so that the devices never wait for the host
_CALL_SECONDS = 0.25  # the target length of a call, since a signal waits for the calls in flight
_SAVE_SECONDS = 120.0  # by time, since no number of steps suits both a CPU and a GPU


class Loop:
    """Trains `state` onwards from `step`."""

    def __init__(
        self,
        compiled: CompiledLearner,
        dataset: Dataset,
        order: BatchOrder,
        feed: Feed,
        recorder: Recorder,
        state: TrainState,
        progress: Progress,
    ) -> None:
        self.ended_by: str | None = None  # the callback that has ended the run, or `TARGET`
        self._recipe = compiled.learner.recipe
        self.state, self.step, self.progress = state, int(state.step), progress
        self.scores: dict[str, SplitResult] = {}  # the current weights' results, by split
        self._feed, self._dataset, self._order = feed, dataset, order
        self._recorder, self._devices = recorder, compiled.devices
        self._cadence = self._recipe.cadence
        self._stop = StopRequest()
        self._in_flight: deque[tuple[range, Metrics]] = deque()
        self._step_seconds: list[float] = []
        self._saved_at = time.monotonic()

    def run(self, last_step: int) -> None:
        """Trains to `last_step` and saves. On a signal, it saves the current step and exits."""
        self._bar = tqdm(
            total=last_step,
            initial=self.step,
            unit="step",
            disable=None if self._devices.is_primary else True,
        )
        self._check_target()  # the former run may have been stopped before its summary
        with self._stop, self._bar:
            if self.progress.unlogged:  # the former run may have been stopped in an evaluation
                self._pause(last_step)
            started, since = time.perf_counter(), self.step
            while self.step < last_step and not self.ended_by:
                steps = self._next_steps(last_step)
                self.state, metrics = self._feed.train(self.state, steps)
                self.step, self.scores = steps.stop, {}
                self._in_flight.append((steps, metrics))
                self._collect(leaving=_CALLS_IN_FLIGHT)
                if self._log_is_due() or self._save_is_due(last_step) or self._must_stop_now():
                    self._collect(leaving=0)
                    self._time(self.step - since, time.perf_counter() - started)
                    self._pause(last_step)
                    started, since = time.perf_counter(), self.step
        # a signal during the last save
        self._stop_for(max(self._devices.gather(self._stop.signal)))
        if self.progress.unlogged:
            self._recorder.log(line := self._line())
            for callback in self._recipe.callbacks:
                callback(dict(line))

    def best_with(self, score: SplitResult) -> dict[str, Any]:
        """The best validation result so far, given that the current step's is `score`."""

        def merit(step: dict[str, Any]) -> tuple[float, ...]:
            return (0 if by == "loss" else goals.get(by, 1) * step.get(by, 0), -step["loss"])

        by, goals = self._cadence.best_by, self._recipe.task.goals
        figures = {**score.evaluation.figures, "loss": score.loss}
        if by not in figures:
            raise CapsjaxError(
                f"train.best_by={by} needs a validation split whose targets differ, and a task "
                f"whose metrics include {by!r}. Or set train.best_by=loss."
            )
        kept = [name for name in (*list(goals)[:1], by, "loss") if name in figures]
        current = {"step": self.step, **{name: figures[name] for name in kept}, **score.chosen}
        return max(self.progress.best or current, current, key=merit)

    def _next_steps(self, last_step: int) -> range:
        """The steps of the next call: up to the next pause, and few enough to answer a signal."""
        cadence = self._cadence
        periods = cadence.log_every, cadence.checkpoint_every, self._order.steps_per_epoch
        counts = [self._feed.most_steps, last_step - self.step]
        counts += [period - self.step % period for period in periods if period]
        if self._devices.processes == 1:  # several processes must agree, so they cannot use timings
            seconds = self._step_seconds[-1] if self._step_seconds else math.inf
            counts.append(max(int(_CALL_SECONDS / seconds), 1))
        return range(self.step, self.step + min(counts))

    def _log_is_due(self) -> bool:
        return self.step % self._cadence.log_every == 0 or self._epoch_has_ended()

    def _save_is_due(self, last_step: int) -> bool:
        every = self._cadence.checkpoint_every
        return self.step == last_step or (every is not None and self.step % every == 0)

    def _last_save_is_old(self) -> bool:
        """Whether a timed save is due. All processes must call it, since their clocks differ."""
        if self._cadence.checkpoint_every is not None:
            return False
        return any(self._devices.gather(time.monotonic() - self._saved_at >= _SAVE_SECONDS))

    def _epoch_has_ended(self) -> bool:
        return self.step % self._order.steps_per_epoch == 0

    def _must_stop_now(self) -> bool:
        """Several processes must stop together, so they wait for their next pause."""
        return bool(self._stop.signal) and self._devices.processes == 1

    def _collect(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            steps, metrics = self._in_flight.popleft()
            values = {name: np.ravel(x).tolist() for name, x in jax.device_get(metrics).items()}
            sums = self.progress.unlogged
            for index, step in enumerate(steps):
                if not math.isfinite(loss := values["loss"][index]):
                    self._diverge(f"The loss is {loss} at step {step + 1}")
                for name in values:
                    sums[name] = sums.get(name, 0) + values[name][index]
                sums["steps"] = sums.get("steps", 0) + 1
            self._bar.set_postfix(loss=f"{sums['loss'] / sums['steps']:.4f}", refresh=False)
            self._bar.update(len(steps))

    def _time(self, steps: int, seconds: float) -> None:
        self._step_seconds.append(seconds / steps)
        self.progress.seconds += seconds

    def _pause(self, last_step: int) -> None:
        logs = self._log_is_due()
        if logs:
            with contextlib.suppress(InterruptedError):  # a resumed run evaluates again
                self._log()
        signal = max(self._devices.gather(self._stop.signal))
        is_best = self.progress.best is not None and self.progress.best["step"] == self.step
        is_unsaved = logs or self.step != self._recorder.saved_step
        is_due = self._save_is_due(last_step) or self._last_save_is_old()
        if is_unsaved and (signal or is_best or is_due or self.ended_by):
            self._save()
        self._stop_for(signal)

    def _stop_for(self, signal: int) -> None:
        if signal:
            logger.info("Saved step %d. The same command resumes from there.", self.step)
            stop_as(signal)

    def _line(self) -> Line:
        sums = dict(self.progress.unlogged)
        steps = sums.pop("steps")
        # JSON has no NaN, so drop any non-finite scalar that a user's loss logs.
        means = {name: x / steps for name, x in sorted(sums.items()) if math.isfinite(x)}
        return {"step": self.step, "epoch": self.step / self._order.steps_per_epoch, **means}

    def _log(self) -> None:
        line = self._line()
        if self._epoch_has_ended() or self._cadence.target:
            line |= self._evaluated()
            self._check_target()
            shown = [x for x in line if x.endswith(("loss", *list(self._recipe.task.goals)[:1]))]
            figures = [f"{x.replace('_', ' ')} {line[x]:{figure_format(x)}}" for x in shown]
            epoch = f"{line['epoch']:.{0 if self._epoch_has_ended() else 2}f}"
            logger.info("Epoch %s/%d: %s", epoch, self._cadence.epochs, ", ".join(figures))
        self._recorder.log(line)
        self.progress.unlogged = {}
        if self._recipe.callbacks:
            self._call_back(line)

    def _check_target(self) -> None:
        target, best = self._cadence.target, self.progress.best
        if target and best and best[next(iter(self._recipe.task.goals))] >= target:
            self.ended_by = TARGET

    def _call_back(self, line: Line) -> None:
        callbacks = self._recipe.callbacks
        try:
            ends = [bool(callback(dict(line))) for callback in callbacks]
        except Exception:
            if self._devices.processes == 1:  # several processes can only save together
                self._save()
            raise
        if place := max(self._devices.gather(ends.index(True) + 1 if any(ends) else 0)):
            self.ended_by = name_of(callbacks[place - 1])
            logger.info("The callback %s has ended the run, at step %d.", self.ended_by, self.step)

    def _evaluated(self) -> Line:
        line, weights = {}, self.state.scored_weights
        for name in self._cadence.scored_splits:
            if (split := getattr(self._dataset, name)) is not None:
                self.scores[name] = score = self._feed.score(
                    weights, split, self._until_stopped, self.scores.get("validation")
                )
                if not math.isfinite(score.loss):
                    self._diverge(f"The {name} loss is {score.loss} at step {self.step}")
                figures = {"loss": score.loss, **score.evaluation.logged}
                line |= {f"{name}_{key}": x for key, x in figures.items()}
        if "validation" in self.scores:
            self.progress.best = self.best_with(self.scores["validation"])
        return line

    def _until_stopped(self, batches: Iterable[int]) -> Iterator[int]:
        for batch in batches:
            if self._must_stop_now():
                raise InterruptedError
            yield batch

    def _save(self) -> None:
        # A user's own optimiser may legitimately hold an infinity, such as its best loss so far.
        if not _all_finite(self.state if self._recipe.schedule else self.state.weights):
            self._diverge(f"The weights are not finite after step {self.step}")
        if self._step_seconds:
            self.progress.seconds_per_step = statistics.median(self._step_seconds)
        self._recorder.save(self.step, self.state, self.progress)
        self._saved_at = time.monotonic()

    def _diverge(self, what: str) -> NoReturn:
        advice = self._cadence.advice
        if saved := self._recorder.saved_step:
            advice += (
                f", in another --workdir. Step {saved} is kept: start from this run's weights "
                f"with --config.train.init_from={self._recorder.folder}"
            )
        raise CapsjaxError(f"{what}, so the run has stopped. {advice}.")


@jax.jit
def _all_finite(state: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
