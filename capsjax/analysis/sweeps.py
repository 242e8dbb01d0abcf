"""Trains every combination of some settings, each in a run folder of its own."""

import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from capsjax.analysis.comparison import ROUTING, Comparison, gather
from capsjax.config import Config, validate
from capsjax.config.history import recipes_of
from capsjax.config.overrides import override
from capsjax.config.validation import ConfigLike, flatten, settings
from capsjax.console import show_log
from capsjax.errors import CapsjaxError
from capsjax.models.network import check_names
from capsjax.paths import PathLike, local_path
from capsjax.recipe.relevance import check_used, idle_keys, without, without_superseded
from capsjax.training.choosing import without_choice
from capsjax.training.run import train

logger = logging.getLogger(__name__)

_UNNAMED = {"model.iterations": None, "model.window": None, "model.decoder": False}


def sweep(
    config: ConfigLike, vary: Mapping[str, Iterable[Any]], workdir: PathLike, *, data: Any = None
) -> Comparison:
    """Trains what is missing of every combination in `vary`, and compares the runs.

    Calling it again resumes. A run that fails is listed in the result's `failures`, and the others
    go on. A setting is left out where it has no meaning, such as iterations for a one-pass method.

    Args:
        config: what the runs share.
        vary: the values of each key, such as `{"model.routing": ["em", "vb"], "seed": [0, 1]}`.
        workdir: the folder that holds the run folders.
        data: arrays in place of `config.data.source`, as for `capsjax.train`.
    """
    show_log()
    workdir = local_path(workdir, "The work folder")
    runs = {workdir / name: one for name, one in plan(config, vary).items()}
    # Seed by seed, so that an interrupted sweep has some result for every setting.
    order = sorted(runs, key=lambda folder: runs[folder].seed)
    failures = {}
    for place, folder in enumerate(order, 1):
        logger.info("Run %d of %d: %s", place, len(order), folder.name)
        try:
            train(runs[folder], folder, data=data)
        except Exception as error:  # a user's routing may raise anything
            expected = isinstance(error, CapsjaxError)
            message = " ".join(str(error).split())
            failures[folder] = message if expected else f"{type(error).__name__}: {message}"
            logger.warning("%s failed: %s", folder.name, failures[folder])
    return gather(list(runs), failures)


def plan(config: ConfigLike, vary: Mapping[str, Iterable[Any]]) -> dict[str, Config]:
    """The distinct runs, by folder name. A bad key or value is refused before any training."""
    choices = {key: _listed(key, values) for key, values in vary.items()}
    base = without_superseded(override(config, {}), recipes_of(config))
    base = without_choice(base, "The runs are compared")
    if "data.folds" in choices:
        raise CapsjaxError("data.folds cannot be varied: set it, and every fold is trained.")
    if base.data.folds and base.data.fold is None:
        choices.setdefault("data.fold", list(range(base.data.folds)))
    wanted = [
        override(base, dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    ]
    for one in wanted:
        check_names(one.model)
    unused = [idle_keys(one) for one in wanted]
    never = {key: why for key, why in unused[0].items() if all(key in each for each in unused)}
    if key := min(never.keys() & choices.keys(), default=None):
        raise CapsjaxError(f"{key} has no meaning {never[key]}, nor in any other run here.")
    # What the config uses itself is no mistake, even if no run here does.
    check_used(base, kept={key: x for key, x in settings(base).items() if key not in never})
    defaults, given = settings(Config()), settings(base)
    for key, reason in dict.fromkeys(pair for reasons in unused for pair in reasons.items()):
        if key in choices or given.get(key) != defaults.get(key):
            logger.info("%s has no meaning %s, and is left out there.", key, reason)

    runs = {}
    for one, reasons in zip(wanted, unused, strict=True):
        keys = sorted({*choices, "seed"} - set(reasons), key=lambda key: (key != ROUTING, key))
        values = flatten(one) | settings(one)
        runs[_folder_name({key: values[key] for key in keys})] = validate(without(one, reasons))
    return runs


def _listed(key: str, values: Iterable[Any]) -> list[Any]:
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if not listed:
        raise CapsjaxError(f"To vary {key}, give a list of its values, not {values!r}.")
    return listed


def _folder_name(values: Mapping[str, Any]) -> str:
    """Such as "routing=em,iterations=2,seed=0". A checksum keeps apart what had to be changed."""
    values = {key: x for key, x in values.items() if x != _UNNAMED.get(key, ...)}
    name = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
