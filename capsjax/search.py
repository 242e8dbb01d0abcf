"""Several runs of one config: folds, grids, tuning and the choice of a recipe.

A trial is a run under another run's `trials` folder, and never sees the test split. The trial that
does best on validation data is copied up to the parent folder, and tested there.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from capsjax.config import Config, validate
from capsjax.config.history import recipes_of
from capsjax.config.overrides import override
from capsjax.config.schema import READING_KEYS, RECIPE_TERMS
from capsjax.config.validation import ConfigLike, check_limits, flatten, parse, settings
from capsjax.console import show_log
from capsjax.errors import CapsjaxError, first_few
from capsjax.intervals import over_folds
from capsjax.models.network import check_names
from capsjax.models.spec import BuildNetwork
from capsjax.paths import PathLike, local_path
from capsjax.recipe.augmenting import Augment
from capsjax.recipe.defaults import BY_DATA
from capsjax.recipe.own_parts import Callback, OwnParts
from capsjax.recipe.relevance import check_used, idle_keys, without, without_superseded
from capsjax.runs.calibration_file import CALIBRATION
from capsjax.runs.checkpoints import CHECKPOINTS, Checkpoints
from capsjax.runs.examples import EXAMPLES, Examples
from capsjax.runs.identity import changed_settings, deciding_settings
from capsjax.runs.lock import RunLock
from capsjax.runs.metrics import read_metrics
from capsjax.runs.migrations import FORMAT_VERSION, LACKING
from capsjax.runs.record import RECORD, ROBUSTNESS, SUMMARY, Record
from capsjax.runs.siblings import (
    check_older_folds,
    check_older_trials,
    check_same_measure,
    check_same_validation,
)
from capsjax.runs.storage import (
    check_ours,
    json_keys,
    read_json,
    replace_files,
    write_json,
    writing,
)
from capsjax.tabular import text_table
from capsjax.tasks import BaseTask
from capsjax.tasks.evaluation import figure_range
from capsjax.training.devices import Devices
from capsjax.training.resuming import OtherRun, stored_record
from capsjax.training.run import NoValidation, train_one
from capsjax.training.transfer import has_checkpoints, with_backbone

logger = logging.getLogger(__name__)

Summary = dict[str, Any]
Grid = Mapping[str, Iterable[Any]]
Train = Callable[..., Summary]  # `train_one`, with its data and the user's parts

TRIALS = "trials"

_LEAST_VALIDATION_EXAMPLES = 30
_MADE_FROM_A_RUN = (".html", ".htm", ".jaxexport", ".onnx")
_UNNAMED = {"model.iterations": None, "model.window": None, "model.decoder": False}
# These draw the random numbers, or decide which images and labels a trial is scored on.
_DRAWS = ("seed", *(f"data.{x}" for x in (*READING_KEYS, "validation_fraction", "folds", "fold")))


def train(
    config: ConfigLike,
    workdir: PathLike,
    *,
    data: Any = None,
    network: BuildNetwork | None = None,
    task: BaseTask | None = None,
    optimizer: optax.GradientTransformation | None = None,
    augment: Augment | None = None,
    callbacks: Sequence[Callback] = (),
) -> Summary:
    """Trains a network in `workdir`, or resumes the run that is there.

    Args:
        config: from `capsjax.load_config` or `capsjax.default_config`, or a nested dict.
        workdir: the run folder.
        data: replaces `config.data.source`. It is `(images, labels)`, or a dict of such pairs under
            "train" and, optionally, "validation" and "test".
        network: replaces `config.model`. It is called as `network(spec, rngs)` to build a module.
        task: defines the targets, the loss, the prediction and the metrics.
        optimizer: replaces the config's optimiser, learning rate and schedule.
        augment: changes each training batch as `augment(key, batch)`, and may return soft labels.
        callbacks: each is called with every line of `metrics.jsonl`. A true result ends the run.

    Returns:
        The contents of `summary.json`. With `data.folds`, each fold is a run inside `workdir`, and
        the result holds the means over the folds.
    """
    own = OwnParts(network, task, optimizer, callbacks, augment=augment)
    return train_or_resume(config, workdir, data, own)


def train_or_resume(
    given: ConfigLike, workdir: PathLike, data: Any, own: OwnParts, *, as_stored: bool = False
) -> Summary:
    """Implements `train`. `as_stored` means the run's own config: skip checking its weights."""
    show_log()
    own.check()
    folder = local_path(workdir, "The work folder")
    # For a run in an older format, a key that a dict omits takes that format's default.
    runs = filter(has_checkpoints, (folder, folder / "fold_0", *folder.glob(f"{TRIALS}/*")))
    first_format = min((Record.read(run).first_format for run in runs), default=FORMAT_VERSION)
    config = parse(LACKING.get(first_format, {}) | flatten(given))
    check_names(config.model)
    own = own.with_task_of(config.train.task)
    config = without_superseded(config, recipes_of(given), own.names)
    run = functools.partial(train_one, data=data, own=own, as_stored=as_stored)
    if config.data.folds:
        config = _first_recipe(config, own.names, "The folds are averaged")
    if config.data.folds and config.data.fold is None:
        return _cross_validate(config, folder, run)
    if named := recipes(config, own.names):
        return _train_the_best(config, named, folder, own, run)
    return run(config, folder)


def _cross_validate(config: Config, folder: Path, run: Train) -> Summary:
    """Trains any unfinished runs of `fold_0`, `fold_1` and so on, and averages their metrics."""
    check_limits(config)
    if (folder / RECORD).exists():
        raise CapsjaxError(
            f"{folder} holds a single run. For data.folds, choose another --workdir."
        )
    check_ours(folder / SUMMARY, lambda content: "folds" in json_keys(content), "--workdir")
    runs = []
    for fold in range(folds := config.data.folds or 0):
        logger.info("Run %d of %d: fold_%d", fold + 1, folds, fold)
        runs.append(run(override(config, {"data.fold": fold}), folder / f"fold_{fold}"))
        check_older_folds([folder / f"fold_{x}" for x in range(fold + 1)])
        if fold == 0:  # the folds are averaged, so all take fold 0's data-dependent defaults
            first = flatten(Record.read(folder / "fold_0").resolved_config)
            config = override(config, {key: first[key] for key in BY_DATA})

    summary: Summary = {"folds": folds, "test_examples": sum(x["test_examples"] for x in runs)}
    rows, record = [], Record.read(folder / "fold_0")
    for name in dict.fromkeys([*record.targets.goals, "loss", *runs[0].get("metrics", ())]):
        key = f"test_{name}"
        # A metric that is undefined in any fold has no fair mean.
        if all(each.get(key) is not None for each in runs):
            values = [each[key] for each in runs]
            is_share = record.has_classes and min(values) >= 0 and max(values) <= 1
            mean, low, high = over_folds(values, figure_range(name, is_share=is_share))
            summary |= {key: mean, f"{key}_interval": [low, high], f"{key}_by_fold": values}
            form = ".4f" if 1e-2 < abs(mean) < 1e4 else ".4g"
            rows.append([name, f"{mean:{form}}", f"{low:{form}} to {high:{form}}"])
    if jax.process_index() == 0:
        write_json(folder / SUMMARY, summary)
    table = text_table(["", "mean", "95% interval"], rows)
    logger.info("The held-out images of %d folds:\n%s", folds, table)
    return summary


class Merit(NamedTuple):
    """A trial's validation result, as a tuple where greater is better and the loss breaks ties."""

    figure: float  # negated where less is better
    minus_loss: float
    value: float  # NaN where it is undefined
    name: str


def _merits(trials: Mapping[str, Sequence[Path]]) -> dict[str, Merit]:
    """Each candidate's merit, averaged over seeds, by the first candidate's deciding metric."""
    figure, sign = Record.read(next(iter(trials.values()))[0]).deciding_figure

    def merit(trial: Path) -> tuple[float, float, float]:
        summary = read_json(trial / SUMMARY)
        lines = (x for x in read_metrics(trial) if x["step"] == summary["checkpoint"])
        # A run that ends within an epoch logs no loss there. NaN neither wins nor loses.
        loss = (next(lines, {}) | summary).get("validation_loss", math.nan)
        value = summary.get(f"validation_{figure}", math.nan)
        return -1e30 if math.isnan(value) else sign * value, -loss, value

    return {
        x: Merit._make([*np.mean([*map(merit, y)], 0).tolist(), figure]) for x, y in trials.items()
    }


def _notes(choice: str, merits: Mapping[str, Merit]) -> Summary:
    heading = f"validation {merits[choice].name.replace('_', ' ')}"
    table = text_table(["trial", heading], [[x, f"{merits[x].value:#.4g}"] for x in merits])
    logger.info("%s\nValidation data chose %s.", table, choice)
    values = {name: None if math.isnan(x.value) else x.value for name, x in merits.items()}
    return {"choice": choice, "trials": values}


def _score(config: Config, folder: Path, notes: Summary, run: Train) -> Summary:
    """Copies the chosen trial up to be the run in `folder`, and scores its test split."""
    trial = folder / TRIALS / notes["choice"]
    ended = read_json(trial / SUMMARY)
    notes = notes | {key: ended[key] for key in ("ended_by", "planned_steps") if key in ended}

    def copy() -> None:
        with RunLock(folder), writing(folder):
            if (folder / RECORD).exists():  # left by a former winner
                for name in (SUMMARY, ROBUSTNESS):
                    (folder / name).unlink(missing_ok=True)
            # These come first, since they mark the folder as a run.
            replace_files({folder / x: (trial / x).read_bytes() for x in (RECORD, EXAMPLES)})
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
            left_out = shutil.ignore_patterns(RECORD, EXAMPLES, SUMMARY, ".*", "*.lock")
            shutil.copytree(trial, folder, ignore=left_out, dirs_exist_ok=True)

    Devices().on_primary(copy)
    return run(config, folder, notes=notes)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def recipes(config: Config, own: Collection[str] = ()) -> dict[str, Config]:
    """The distinct configs of `train.recipes` by name, or none if the run does not choose."""
    if "train.choose" in idle_keys(config, own):
        return {}
    named, base = {}, without(config, ("train.choose", "train.recipes"))
    for recipe in config.train.recipes:
        changes = {key: x for key, x in recipe.items() if key not in RECIPE_TERMS}
        one = without(override(base, changes), [key for key, x in changes.items() if x is None])
        one = without(one, changes.keys() & idle_keys(one, own))
        if one not in named.values():
            named[recipe["name"]] = one
    return named


def _first_recipe(config: Config, own: Collection[str], reason: str) -> Config:
    """The first recipe, for runs that must all use the same one."""
    for name, recipe in recipes(config, own).items():
        logger.info("%s, so all keep the recipe %r.", reason, name)
        return recipe
    return config


def _train_the_best(
    config: Config, named: Mapping[str, Config], folder: Path, own: OwnParts, run: Train
) -> Summary:
    stored, trials = _stored_recipe(named, folder, own), folder / TRIALS
    ours = [trials / recipe["name"] for recipe in config.train.recipes]
    if (folder / SUMMARY).exists() or _is_beyond_its_trials(folder):
        former = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
        return run(
            stored, folder, notes={x: former[x] for x in ("choice", "trials") if x in former}
        )
    for path in trials.glob("[!.]*") if not trials.is_file() else [trials]:
        holds_others = any(x.name != EXAMPLES and x.suffix != ".lock" for x in path.glob("[!.]*"))
        if path not in ours or path.is_file() or (holds_others and not (path / RECORD).exists()):
            raise CapsjaxError(f"{path} is not a trial of capsjax's. Choose another --workdir.")

    new = [path for path in (trials, folder) if not path.exists()]
    try:
        notes = choose(config, named, trials, run)
    finally:
        _remove_if_empty(new)  # a refused run leaves them empty
    summary = _score(named[notes["choice"]], folder, notes, run)

    def remove_trials() -> None:
        for trial in ours:
            shutil.rmtree(trial, ignore_errors=True)
        _remove_if_empty([trials])

    Devices().on_primary(remove_trials)
    return summary


def choose(config: Config, named: Mapping[str, Config], trials: Path, run: Train) -> Summary:
    """Tries each recipe where it could win, and returns the summary's notes."""

    def trial(name: str) -> Summary:
        logger.info("Trying the recipe %r.", name)
        return run(named[name], trials / name, is_trial=True, must_validate=name != first)

    choice = first = next(iter(named))
    if (count := trial(first)["validation_examples"]) < _LEAST_VALIDATION_EXAMPLES:
        logger.info(
            "%d validation images are too few to choose a recipe, which takes %d. The run keeps "
            "%r. Raise data.validation_fraction to choose, or set data.folds=5 for a steadier "
            "accuracy.",
            count,
            _LEAST_VALIDATION_EXAMPLES,
            first,
        )
        return {"choice": first, "trials": {}}
    # If the starting weights were trained on these images, another start would hold out other
    # images, and its score would not be comparable.
    known = Examples.read(trials / first)
    has_own_splits = known and np.isin(known.train.hashes, known.inherited.hashes).any()
    merits = _merits({first: [trials / first]})
    for recipe in config.train.recipes[1:]:
        name, limit, best = recipe["name"], recipe.get("if_below"), merits[choice]
        is_needless = limit is not None and (choice != first or best.figure >= limit)
        if name not in named or is_needless:
            continue
        if has_own_splits and named[name].train.init_from != named[first].train.init_from:
            continue
        trial(name)
        check_older_trials([trials / x for x in (*merits, name)])
        merits = _merits({x: [trials / x] for x in (*merits, name)})
        if recipe.get("by") == "loss":
            wins = merits[name].figure >= best.figure and merits[name].minus_loss > best.minus_loss
        else:
            wins = merits[name].figure > best.figure
        choice = name if wins else choice
    return _notes(choice, merits)


def _stored_recipe(named: Mapping[str, Config], folder: Path, own: OwnParts) -> Config:
    """The recipe that the run in `folder` can resume with. If none can, raises the first error."""
    refusals = []
    for recipe in named.values():
        try:
            stored_record(folder, with_backbone(recipe, folder, own), own)
            return recipe
        except CapsjaxError as error:
            refusals.append(error)
    raise refusals[0]


def search(
    config: ConfigLike, vary: Grid, tune: Grid, workdir: Path, data: Any, own: OwnParts
) -> tuple[list[Path], dict[Path, str]]:
    """Trains `plan`'s unfinished runs. Returns the runs to compare, and each failure's reason."""
    own.check()
    runs = {workdir / name: x for name, x in plan(config, vary, tune, own.names).items()}
    run = functools.partial(train_one, data=data, own=own)
    failures: dict[Path, str] = {}
    untried: set[Path] = set()  # their folders hold other runs

    def attempt(folder: Path, action: Callable[..., object], *arguments: Any, **how: Any) -> None:
        try:
            action(*arguments, **how)
        except NoValidation:
            _remove_if_empty(folder.parents[:2])
            raise
        except Exception as error:  # a user's routing may raise anything
            kind = "" if isinstance(error, CapsjaxError) else f"{type(error).__name__}: "
            failures[folder] = kind + " ".join(str(error).split())
            if isinstance(error, OtherRun):
                untried.add(folder)
                failures[folder] += " To train only this run again, delete its folder."
            logger.warning("%s failed: %s", folder.relative_to(workdir), failures[folder])

    # Seed by seed, so that an interrupted search has some result for every setting. Trials come
    # first, as they may be refused.
    order = sorted(runs, key=lambda folder: (runs[folder].seed, folder.parent == workdir))
    for place, folder in enumerate(order, 1):
        logger.info("Run %d of %d: %s", place, len(order), folder.relative_to(workdir))
        is_trial = folder.parent != workdir
        attempt(folder, run, runs[folder], folder, is_trial=is_trial, must_validate=is_trial)

    compared = {folder: folder for folder in runs if folder.parent == workdir}
    for row in _rows({folder: x for folder, x in runs.items() if folder not in compared}):
        # Drop a value that failed with any seed, rather than average its luckier seeds.
        whole = {name: x for name, x in row.items() if not failures.keys() & x}
        if not whole or untried.intersection(itertools.chain(*row.values())):
            continue
        firsts = [trials[0] for trials in whole.values()]
        attempt(home := firsts[0].parents[1], check_same_validation, firsts)
        attempt(home, check_same_measure, firsts)
        if home not in failures:
            merits = _merits(whole)
            logger.info("Choosing for %s:", home.name)
            notes = _notes(max(merits, key=merits.__getitem__), merits)
            for trial in whole[notes["choice"]]:
                keys = deciding_settings(runs[trial], own.names)
                notes["tuned"] = [x for x in keys if x in tune or x.rpartition(".")[0] in tune]
                compared[trial] = folder = trial.parents[1]
                attempt(folder, _score_once, runs[trial], folder, notes, run)
    return [compared[folder] for folder in runs if folder in compared], failures


def _rows(trials: Mapping[Path, Config]) -> list[dict[str, list[Path]]]:
    """For each setting, the folders of each tuned value's seeds."""
    # Two settings may share a trial, if its value leaves no meaning to the key that they differ in.
    setting_of: dict[Path, str] = defaultdict(str)
    for folder, config in trials.items():
        setting_of[folder.parent] += repr(dataclasses.replace(config, seed=0))
    rows: dict[str, dict[str, list[Path]]] = defaultdict(dict)
    for folder in trials:
        rows[setting_of[folder.parent]].setdefault(folder.name, []).append(folder)
    return list(rows.values())


def _score_once(config: Config, folder: Path, notes: Summary, run: Train) -> None:
    """Scores the chosen trial, unless it is already the run in `folder`."""
    trial = folder / TRIALS / notes["choice"]
    former = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    is_as_long = former.get("steps") == read_json(trial / SUMMARY)["steps"]
    if is_as_long and Record.read(folder) == Record.read(trial):
        if former | notes != former:
            write_json(folder / SUMMARY, former | notes)
        return
    # `train` writes a summary without a choice, and none at all if it is interrupted.
    if ("choice" not in former) if former else _is_beyond_its_trials(folder):
        raise CapsjaxError(
            f"{folder} has trained on since it was chosen, and the winning trial would replace "
            f"it. Move that run to keep it. To discard it, delete its {CHECKPOINTS} and {SUMMARY}."
        )
    if former and (made := _made_from_winner(folder, former)):
        raise CapsjaxError(
            f"{notes['choice']} would replace the winner in {folder}, to which {first_few(made)} "
            "belong. Move or delete those files, or move that run to keep it."
        )
    _score(config, folder, notes, run)


def _made_from_winner(folder: Path, summary: Summary) -> list[str]:
    """The reports, exports and calibration that a user has added to a winner."""
    made = [x.name for x in sorted(folder.iterdir()) if x.suffix.lower() in _MADE_FROM_A_RUN]
    # Recalibrating clears this figure. A run without a test split never has it.
    if (own := folder / CALIBRATION).exists() and summary.get("test_calibration_error") is None:
        fitted = (x.read_bytes() for x in folder.glob(f"{TRIALS}/*/{CALIBRATION}"))
        made += [CALIBRATION] * (own.read_bytes() not in fitted)
    return made


def _is_beyond_its_trials(folder: Path) -> bool:
    """Whether the run in `folder` has training that none of its trials has."""
    if not has_checkpoints(folder):
        return False
    record, step = Record.read(folder), max(Checkpoints(folder).steps())
    trials = filter(has_checkpoints, folder.glob(f"{TRIALS}/*"))
    others = (Record.read(x) for x in trials if max(Checkpoints(x).steps()) >= step)
    return all(
        x.fingerprint != record.fingerprint or changed_settings(record, x.config) for x in others
    )


def plan(
    config: ConfigLike, vary: Grid, tune: Grid | None = None, own: Collection[str] = ()
) -> dict[str, Config]:
    """The distinct runs and trials, by folder. A bad key or value is refused at once."""
    vary, tune = _listed(vary), _listed(tune or {})
    if key := min(tune.keys() & vary.keys(), default=None):
        raise CapsjaxError(f"{key} is both varied and tuned: leave one out.")
    if key := min(tune.keys() & _DRAWS, default=None):
        raise CapsjaxError(f"{key} cannot be tuned, as the best value would only be the luckiest.")
    if "data.folds" in vary:
        raise CapsjaxError("data.folds cannot be varied: set it, and every fold is trained.")
    base = without_superseded(override(config, {}), recipes_of(config), own)
    base = _first_recipe(base, own, "The runs are compared")
    if base.data.folds and base.data.fold is None:
        vary.setdefault("data.fold", list(range(base.data.folds)))
    rows = [[override(base, x | y) for y in _combinations(tune)] for x in _combinations(vary)]
    _check_meaning(base, [one for row in rows for one in row], {*vary, *tune}, own)

    runs = {}
    for row in rows:
        unused = [idle_keys(one, own) for one in row]
        used = {key for key in (*vary, *tune, "seed") if any(key not in x for x in unused)}
        values = flatten(row[0]) | settings(row[0]) | dict.fromkeys(tune, "tuned")
        folder = _folder_name({key: values[key] for key in used})
        for one, idle in zip(row, unused, strict=True):
            values = flatten(one) | settings(one)
            trial = _folder_name({key: values[key] for key in tune if key not in idle})
            path = f"{folder}/{TRIALS}/{trial}" if used & tune.keys() else folder
            runs[path] = validate(without(one, idle))
    return runs


def _check_meaning(
    base: Config, wanted: Sequence[Config], keys: set[str], own: Collection[str]
) -> None:
    """Refuses one of `keys` that no run would use, and names those that some runs leave out."""
    for one in wanted:
        check_names(one.model)
    unused = [idle_keys(one, own) for one in wanted]
    never = {key: why for key, why in unused[0].items() if all(key in each for each in unused)}
    if key := min(never.keys() & keys, default=None):
        raise CapsjaxError(f"{key} has no meaning {never[key]}, nor in any other run here.")
    defaults, given = settings(Config()), settings(base)
    # A setting that the base config uses is no mistake, even if no run here uses it.
    check_used(base, own, kept={key: x for key, x in given.items() if key not in never})
    for key, reason in dict.fromkeys(pair for reasons in unused for pair in reasons.items()):
        if key in keys or given.get(key) != defaults.get(key):
            logger.info("%s has no meaning %s, and is left out there.", key, reason)


def _listed(grid: Grid) -> dict[str, list[Any]]:
    listed = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        listed[key] = list(values) if is_list else []
        if not listed[key]:
            raise CapsjaxError(f"For {key}, give a list of its values, not {values!r}.")
    return listed


def _combinations(grid: Grid) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _folder_name(values: Mapping[str, Any]) -> str:
    """A name such as "routing=em,iterations=2,seed=0". If sanitised or cut, it gets a checksum."""
    keys = sorted(values, key=lambda key: (key != "model.routing", key))
    keys = [key for key in keys if values[key] != _UNNAMED.get(key, ...)]
    name = ",".join(f"{key.rpartition('.')[2]}={values[key]}" for key in keys) or "default"
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
