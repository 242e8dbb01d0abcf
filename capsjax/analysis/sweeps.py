"""Trains every combination of some settings, each in a run folder of its own."""

import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from capsjax.analysis.comparison import OPTIONS, ROUTING, Comparison, gather
from capsjax.config import Config, validate
from capsjax.config.overrides import override
from capsjax.config.validation import ConfigLike, flatten
from capsjax.console import show_log
from capsjax.errors import CapsjaxError
from capsjax.layers.methods import find_method
from capsjax.models.network import POOLING, check_names, foreign_options
from capsjax.paths import PathLike, local_path
from capsjax.training.choosing import without_choice
from capsjax.training.run import train

logger = logging.getLogger(__name__)

_CAPSULE_KEYS = ("model.capsules", "model.primary_dim", "model.capsule_dim", "model.depth")
_UNSET = {"model.iterations": None, "model.window": None, "model.decoder": False}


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
    config = parsed = without_choice(override(config, {}), "The runs are compared")
    if "data.folds" in choices:
        raise CapsjaxError("data.folds cannot be varied: set it, and every fold is trained.")
    if parsed.data.folds and parsed.data.fold is None:
        choices.setdefault("data.fold", list(range(parsed.data.folds)))
    wanted = [
        override(config, dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    ]
    unused = [_unused_keys(one) for one in wanted]
    # An option of the config's own routing is no mistake, even if no routing here takes it.
    strays = [f"{OPTIONS}.{name}" for name in foreign_options(parsed.model)]
    for key, reason in unused[0].items():
        if (key in choices or key in strays) and all(key in others for others in unused):
            raise CapsjaxError(f"{key} has no meaning {reason}, nor in any other run here.")
    for key, reason in dict.fromkeys(pair for reasons in unused for pair in reasons.items()):
        if key in choices or key not in _CAPSULE_KEYS:
            logger.info("%s has no meaning %s, and is left out there.", key, reason)

    runs, base = {}, flatten(parsed)
    for one, reasons in zip(wanted, unused, strict=True):
        options = one.model.routing_options
        options = {name: x for name, x in options.items() if f"{OPTIONS}.{name}" not in reasons}
        values = flatten(one) | {OPTIONS: options}
        # Sizes go back to the config's own, so that they do not show up as a difference.
        values |= {key: base[key] for key in reasons if key in _CAPSULE_KEYS}
        values |= {key: _UNSET[key] for key in reasons if key in _UNSET}
        named = values | {f"{OPTIONS}.{name}": value for name, value in options.items()}
        keys = sorted({*choices, "seed"} - set(reasons), key=lambda key: (key != ROUTING, key))
        runs[_folder_name({key: named[key] for key in keys})] = validate(values)
    return runs


def _listed(key: str, values: Iterable[Any]) -> list[Any]:
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if not listed:
        raise CapsjaxError(f"To vary {key}, give a list of its values, not {values!r}.")
    return listed


def _unused_keys(config: Config) -> dict[str, str]:
    """The keys of `config` that its network has no use for, each with the reason."""
    model = config.model
    check_names(model)
    options = {f"{OPTIONS}.{name}": name for name in model.routing_options}
    if model.iterations is not None:
        options["model.iterations"] = "iterations"
    if model.routing == POOLING:
        keys, has_poses = [*_CAPSULE_KEYS, *options], False
    else:
        method = find_method(model.routing)
        keys = [key for key, name in options.items() if not method.takes(name)]
        has_poses = method.class_poses
    if model.decoder and not has_poses:
        keys.append("model.decoder")
    unused = dict.fromkeys(keys, f"for the routing {model.routing!r}")
    if model.window is not None and (model.depth == 1 or model.routing == POOLING):
        unused["model.window"] = "without hidden capsule layers"
    return unused


def _folder_name(values: Mapping[str, Any]) -> str:
    """Such as "routing=em,iterations=2,seed=0". A checksum keeps apart what had to be changed."""
    values = {key: x for key, x in values.items() if x != _UNSET.get(key, ...)}
    name = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
