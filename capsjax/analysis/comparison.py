"""Compares finished runs. It reads only their records: no weights, data or code."""

import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import optax

from capsjax.config import Config
from capsjax.config.validation import ConfigLike, flatten
from capsjax.console import show_log
from capsjax.errors import CapsjaxError, unknown
from capsjax.models.spec import BuildNetwork
from capsjax.paths import PathLike, local_path
from capsjax.recipe.augmenting import Augment
from capsjax.recipe.defaults import BY_DATA
from capsjax.recipe.own_parts import Callback, OwnParts
from capsjax.runs.identity import deciding_settings, identity
from capsjax.runs.metrics import Line, read_metrics
from capsjax.runs.record import RECORD, ROBUSTNESS, SUMMARY, Record
from capsjax.runs.siblings import check_older_folds
from capsjax.runs.storage import read_json
from capsjax.search import TRIALS, Grid, search
from capsjax.tasks import BaseTask

Settings = Mapping[str, Any]

ROUTING = "model.routing"

_CONFIG_KEYS = flatten(Config()).keys() - {ROUTING}
_MOST_KEYS_IN_A_NAME = 4
_CONTROLS = ("pooling", "uniform")


class Run(NamedTuple):
    """The contents of a finished run's JSON files."""

    folder: Path
    record: Record
    summary: dict[str, Any]
    metrics: list[Line]

    @classmethod
    def read(cls, folder: Path) -> Self:
        has_begun = (folder / RECORD).exists() or (folder / TRIALS).is_dir()
        if has_begun and not (folder / SUMMARY).exists():
            raise CapsjaxError(f"{folder} has not finished. Repeat its command to resume it.")
        return cls(folder, Record.read(folder), read_json(folder / SUMMARY), read_metrics(folder))

    @property
    def robustness(self) -> dict[str, Any]:
        """The robustness "protocol" and "figures", if measured on the run's chosen checkpoint."""
        try:
            kept = read_json(self.folder / ROBUSTNESS)
        except CapsjaxError:
            return {}
        return kept if kept.get("checkpoint") == self.summary.get("checkpoint") else {}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that affect the run's results, apart from the seed."""
        own = self.record.own
        values = deciding_settings(self.record.config, own)
        del values["seed"]
        resolved = flatten(self.record.resolved_config)
        resolved["data.normalize"] = self.record.preprocessing.normalize
        values |= {key: resolved[key] for key in (*BY_DATA, "data.augment.shift") if key in values}
        values["train.task"] = self.record.task_name
        if code := self.record.code.get("program"):
            values["code"] = code[:6]
        return values | {"train.optimizer" if x == "optimizer" else x: own[x] for x in own}

    @property
    def tuned(self) -> list[str]:
        """The config keys that were tuned on validation data."""
        return self.summary.get("tuned", [])

    @property
    def identity(self) -> dict[str, Any]:
        """What seeds of one setting share. Format 1 identified custom parts by a step checksum."""
        return identity(self.record) | {"step": self.summary.get("step_checksum")}


class Variant(NamedTuple):
    """Runs that differ only in their seed. `settings` holds what sets them apart from others."""

    name: str
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def fold(self) -> int | None:
        return self.runs[0].record.config.data.fold


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` and `sweep` return, for `report`, `figures` and `tables`.

    Attributes:
        variants: in the order given, and never ranked.
        failures: by folder, why a run is left out.
        control: the name of the setting that all are measured against; see `control_of`.
    """

    variants: list[Variant]
    failures: dict[Path, str]
    control: str | None = None

    def __post_init__(self) -> None:
        names = [variant.name for variant in self.variants]
        if self.control not in (None, *names) and self.control not in self.cross_validations:
            raise unknown("control", self.control, [*self.cross_validations, *names])

    def control_of(self, variant: Variant) -> Variant | None:
        """The baseline for `variant`: `control`, or else the most similar one without routing.

        It must use the same data. Pooling is preferred to uniform routing. A tie gives None.
        A cross-validated `control` stands for its fold of the same images.
        """
        others = [x for x in self.variants if x is not variant]
        for name, folds in self.cross_validations.items():
            if self.control in (name, *(x.name for x in folds)):
                return next((x for x in folds if x is not variant and x.fold == variant.fold), None)
        if self.control is not None:
            return next((x for x in others if x.name == self.control), None)

        def differences(other: Variant) -> int:
            keys = other.settings.keys() - {*other.runs[0].tuned, *variant.runs[0].tuned}
            return sum(other.settings[key] != variant.settings[key] for key in keys)

        data = variant.runs[0].record.fingerprint
        others = sorted(
            (x for x in others if x.runs[0].record.fingerprint == data), key=differences
        )
        for routing in _CONTROLS:
            if variant.settings.get(ROUTING) == routing:
                return None
            if found := [x for x in others if x.settings.get(ROUTING) == routing]:
                is_tie = len(found) > 1 and differences(found[0]) == differences(found[1])
                return None if is_tie else found[0]
        return None

    @functools.cached_property
    def cross_validations(self) -> dict[str, list[Variant]]:
        """The settings that have a run of every fold: by name, their variants in order of fold."""
        whole: list[list[Variant]] = []
        # `train` gives every fold the defaults that fold 0's data chose. A sweep leaves them unset.
        for as_given in (False, True):
            shared = [_but_for_the_fold(x.runs[0], as_given=as_given) for x in self.variants]
            for own in shared:
                alike = (x for x, other in zip(self.variants, shared, strict=True) if other == own)
                folds = sorted(alike, key=lambda variant: variant.fold or 0)
                is_whole = [x.fold for x in folds] == [*range(own.get("data.folds") or 0)]
                if is_whole and folds not in whole:
                    with suppress(CapsjaxError):
                        check_older_folds([x.runs[0].folder for x in folds])
                        whole.append(folds)
        settings = [_but_for_the_fold(folds[0].runs[0], as_given=False) for folds in whole]
        homes = [own.pop("folder", None) for own in settings]
        keys = _telling_keys(settings, settings, ()) or [ROUTING]
        names = [_name({key: own.get(key) for key in keys}) for own in settings]
        if len({*names}) < len(names):
            names = [f"{name} in {home}" for name, home in zip(names, homes, strict=True)]
        return dict(zip(names, whole, strict=True))

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def figures(self) -> list[str]:
        """The names of the metrics that settings are compared by, such as "accuracy" or "r2"."""
        goals = ((run.record.has_classes, [*run.record.targets.goals]) for run in self.runs)
        names = (
            [*own[:1], "accuracy"] if has_classes else own[:2] or ["loss"]
            for has_classes, own in goals
        )
        return list(dict.fromkeys([*itertools.chain(*names), self.deciding_figure]))

    @property
    def deciding_figure(self) -> str:
        """The metric by which the first run's validation data chooses among settings."""
        return self.runs[0].record.deciding_figure[0]

    @property
    def are_shares(self) -> bool:
        return {*self.figures} <= {"accuracy", "balanced_accuracy"}

    def __repr__(self) -> str:
        names = [variant.name for variant in self.variants]
        return f"Comparison({names}, {len(self.runs)} runs, {len(self.failures)} left out)"


def compare(runs: PathLike | Iterable[PathLike]) -> Comparison:
    """Groups finished runs by their settings. A folder of runs stands for every run in it.

    A run that is unfinished or unreadable is left out, and listed in the result's `failures`.
    """
    folders = {}
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        for folder in _runs_in(local_path(given, "The run folder")):
            folders.setdefault(folder.resolve(), folder)
    return gather(list(folders.values()), {})


def _runs_in(path: Path) -> list[Path]:
    """`path` if it is a run. Otherwise its runs, with their folds and those still in trials."""
    if (path / RECORD).exists():
        return [path]
    records = [*path.glob(f"*/{RECORD}"), *path.glob(f"*/fold_*/{RECORD}")]
    choosing = {record.parents[2] for record in path.glob(f"*/{TRIALS}/*/{RECORD}")}
    return sorted({record.parent for record in records} | choosing) or [path]


def sweep(
    config: ConfigLike,
    vary: Grid,
    workdir: PathLike,
    *,
    tune: Grid | None = None,
    data: Any = None,
    network: BuildNetwork | None = None,
    task: BaseTask | None = None,
    optimizer: optax.GradientTransformation | None = None,
    augment: Augment | None = None,
    callbacks: Sequence[Callback] = (),
) -> Comparison:
    """Trains every combination in `vary` that has no finished run yet, and compares the runs.

    Calling it again resumes. A run that fails is listed in the result's `failures`, and the others
    continue. A setting is dropped where it has no effect, such as iterations for a one-pass method.
    The arguments from `data` on are the same as in `capsjax.train`.

    Args:
        config: the base config of every run.
        vary: the values of each key, such as `{"model.routing": ["em", "vb"], "seed": [0, 1]}`.
        workdir: the folder that holds the run folders.
        tune: like `vary`, but each setting keeps the values that do best on validation data.
    """
    show_log()
    own = OwnParts(network, task, optimizer, callbacks, augment=augment)
    folder = local_path(workdir, "The work folder")
    return gather(*search(config, vary, tune or {}, folder, data, own))


def gather(folders: Sequence[Path], failures: Mapping[Path, str]) -> Comparison:
    """Compares the `folders` that are not among the known `failures`."""
    runs, failures = [], dict(failures)
    for folder in folders:
        try:
            if folder not in failures:
                runs.append(Run.read(folder))
        except CapsjaxError as error:
            failures[folder] = str(error)
    if not runs:
        reason = next(iter(failures.values()), "Name at least one run folder.")
        raise CapsjaxError(f"There is no finished run to compare. {reason}")
    return Comparison(_variants(_groups(runs)), failures)


def _groups(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups runs that differ only in seed. A repeated seed starts a new group."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            same = run.identity == group[0].identity
            if same and all(run.record.config.seed != x.record.config.seed for x in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _variants(groups: Sequence[list[Run]]) -> list[Variant]:
    firsts = [group[0] for group in groups]
    settings = [run.settings for run in firsts]
    if len({run.record.fingerprint for run in firsts}) > 1:
        for values, run in zip(settings, firsts, strict=True):
            values["data.source"] = run.record.config.data.source
    untuned = [
        {key: x for key, x in values.items() if key not in run.tuned}
        for values, run in zip(settings, firsts, strict=True)
    ]
    tuned = dict.fromkeys(key for run in firsts for key in run.tuned)
    keys = _telling_keys(settings, untuned, tuned)
    # Tuned values get their own columns, so a row's name does not depend on the tuning.
    names = [_name({key: values.get(key) for key in keys or [ROUTING]}) for values in untuned]
    shown = [*(keys or [ROUTING]), *tuned]
    settings = [{key: values.get(key) for key in shown} for values in settings]

    if len(keys) > _MOST_KEYS_IN_A_NAME or max(Counter(names).values()) > 1:
        names = [*map(_folders_name, groups)]
    if max(Counter(names).values()) > 1:
        names = [str(run.folder) for run in firsts]
    return [Variant(*parts) for parts in zip(names, settings, groups, strict=True)]


def _folders_name(runs: Sequence[Run]) -> str:
    """The first folder's name, less its seed if the row has several."""
    words = runs[0].folder.resolve().name.split(",")
    return ",".join(x for x in words if len(runs) == 1 or not x.startswith("seed=")) or "default"


def _telling_keys(
    settings: Sequence[Settings], untuned: Sequence[Settings], tuned: Collection[str]
) -> list[str]:
    """The keys in which the settings differ, other than by their tuning."""
    keys = dict.fromkeys([ROUTING, *(key for values in settings for key in values)])
    keys = [x for x in keys if _differs(x, [y for y in untuned if x in y or x not in tuned])]
    told = [[x.get(key) for key in keys if key != "code"] for x in settings]
    # Show the code digest only if no other key tells the settings apart.
    is_told = all(told.count(each) == 1 for each in told)
    return [key for key in keys if key != "code" or not is_told]


def _but_for_the_fold(run: Run, *, as_given: bool) -> dict[str, Any]:
    """The settings that a run shares with the other folds, each of which is tuned by itself."""
    given = flatten(run.record.config)
    values = run.settings | {key: given[key] for key in (*BY_DATA * as_given, "data.source")}
    if "code" in values:  # a traced program holds its own fold's statistics
        values["code"] = run.record.code.get("source", "")[:6]
    if "code" in values or not given["data.source"]:  # no setting tells optimisers or arrays apart
        values["folder"] = run.folder.resolve().parent
    return {key: x for key, x in values.items() if key not in (*run.tuned, "data.fold")}


def _differs(key: str, settings: Sequence[Settings]) -> bool:
    """Whether the runs differ in `key`. A run that lacks a config key does not use it: skip it."""
    values = [x.get(key) for x in settings if key in x or key not in _CONFIG_KEYS]
    return any(value != values[0] for value in values)


def _name(settings: Settings) -> str:
    def word(key: str, value: Any) -> str:
        if key in (ROUTING, "data.source"):
            return Path(value).name or "arrays"
        if key == "model.architecture":
            return value
        return f"{key.rpartition('.')[2]}={value}"

    words = (word(key, x) for key, x in settings.items() if x is not None)
    return ", ".join(filter(None, words)) or "default"
