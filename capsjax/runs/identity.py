"""Everything that decides a run's results: settings, data, starting weights and the user's code.

It determines whether a run can resume or be reused, and which runs a comparison averages.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import logging
import textwrap
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from capsjax.config import Config
from capsjax.config.schema import OPTIONS, SEGMENTATION
from capsjax.config.validation import settings
from capsjax.data.cache import digest
from capsjax.importing import imported, is_import
from capsjax.layers.description import layer_options
from capsjax.layers.methods import METHODS, TRAITS, find_method
from capsjax.models.blueprint import is_key
from capsjax.models.spec import Spec
from capsjax.recipe.defaults import BY_DATA
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.relevance import idle_keys
from capsjax.runs.migrations import FORMAT_1_DEFAULTS
from capsjax.runs.record import Record
from capsjax.tasks import BaseTask

logger = logging.getLogger(__name__)

DATA_PATHS = ("data.source", "data.raw_dir", "data.image_dir")  # compared by the data's fingerprint
START_PATHS = ("model.pretrained", "train.init_from")  # compared by the weights' digest
LENGTHS = ("train.epochs", "train.max_steps", "train.target_accuracy")
_LOGGING = ("train.log_every", "train.log_test", "train.checkpoint_every")
_PATH = f"{OPTIONS}.path"
_LAYERS = ("hidden_layer", "class_layer")
_LIBRARIES = ("capsjax", "flax", "typing", "abc")  # of the classes that a user's may inherit from


def deciding_settings(config: Config, own: Iterable[str]) -> dict[str, Any]:
    """The settings that affect a run's results, by dotted key. It imports no user code."""
    incidental = {*DATA_PATHS, *_LOGGING, *idle_keys(config, [*own], imports=False)}
    return {key: value for key, value in settings(config).items() if key not in incidental}


def changed_settings(record: Record, config: Config) -> dict[str, tuple[Any, Any]]:
    """The settings that `config` would change in a stored run, each as (old, new).

    Lengths and paths may change, and an unset key may be set to the value that it resolved to.
    """
    before, now = (deciding_settings(each, record.own) for each in (record.config, config))
    hidden, last = (record.resolved.get(name, {}) for name in _LAYERS)
    shared = {f"{OPTIONS}.{name}": x for name, x in last.items() if hidden.get(name) == x}
    resolved = shared | settings(record.resolved_config)
    if record.preprocessing:
        form = record.preprocessing.picture_format
        resolved |= {"data.resize": form.resize, "data.values": form.values}
    resolved["train.task"] = before["train.task"] or record.task_name
    free = {*LENGTHS, *idle_keys(config, record.own)}
    free |= {key for key in START_PATHS if before.get(key) and now.get(key)}
    if record.first_format == 1:  # format 1 could not leave these unset, and stored defaults
        free |= {
            key for key in BY_DATA if (before[key], now[key]) == (FORMAT_1_DEFAULTS[key], None)
        }
    # An inferred task may be left unset again, and a user's task has its own check.
    free |= {"train.task"} if now["train.task"] is None or "task" in record.own else set()
    free |= {_PATH} if config.model.routing in METHODS else set()  # all paths compute the same
    # If a key is unused on one side, report only the other key that makes it so.
    keys = [
        key for key in before | now if key.startswith(OPTIONS) or (key in before and key in now)
    ]
    return {
        key: (resolved.get(key), now.get(key))
        for key in keys
        if key not in free and now.get(key) not in (before.get(key), resolved.get(key))
    }


def identity(record: Record) -> dict[str, Any]:
    """Equal for runs that differ in nothing but their seed."""
    values = deciding_settings(record.resolved_config, record.own)
    del values["seed"]
    values["train.task"] = record.task_name
    if record.starting_weights:
        values |= dict.fromkeys(START_PATHS, record.starting_weights)
    layers = {name: record.resolved.get(name) for name in _LAYERS}
    # The fingerprint shows any effect of the format, unless the images are kept whole to segment.
    form = record.task_name == SEGMENTATION and record.preprocessing.picture_format
    del values["data.resize"], values["data.normalize"]
    data = (record.fingerprint, form, record.preprocessing.normalize, record.preprocessing.bounds)
    return values | layers | {"data": data, "own": record.own, "code": record.code.get("program")}


def weights_digest(weights: Mapping[str, Any], *more: object) -> str:
    return digest([*((name, _array_digest(x)) for name, x in sorted(weights.items())), *more])


def program_digest(traced: jax.stages.Traced) -> str:
    """A digest of a traced program, which changes if even one constant does.

    Comments, the names of variables and the place of the code do not count.
    """
    # JAX passes large constants as arguments, so the program's text lacks them.
    return digest([traced.lower().as_text(), *map(_array_digest, _constants(traced.jaxpr))])


def code_of(record: Record, own: OwnParts, programs: Iterable[jax.stages.Traced]) -> dict[str, str]:
    """Digests of the user's code in a run; empty if it has none.

    "program" digests the traced `programs`, so it covers all that the code calls or reads. It is
    comparable only under the same "packages". Otherwise only the "source" text can be compared.
    """
    config = record.config
    names = {"backbone": config.model.backbone, "routing": config.model.routing}
    names = ({} if own.network else names) | {"loss": config.train.loss or ""}
    parts = [imported(name, what) for what, name in names.items() if is_import(name)]
    parts += [part for part in (own.network, own.task, own.augment) if part is not None]
    if not parts and own.optimizer is None:
        return {}
    # Tracing sees neither a task's metrics nor the defaults that the run's record overrides.
    untraced = [_source(own.task), *_attributes(own.task)]
    if is_import(names.get("routing")):
        method = find_method(names["routing"])
        traits = [getattr(method.layer, trait, None) for trait in TRAITS]
        untraced.append(repr((layer_options(method, {}, {}), traits)))
    return {
        "program": digest(
            [*map(program_digest, programs), *untraced, _figures(own.task, record.spec)]
        ),
        "source": digest([*map(_source, parts), *untraced]),
        "packages": digest([_packages(), settings(config).get(_PATH)]),
    }


def is_same_code(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether two `code_of` results match. A run that stored no digests always matches."""
    if not before or before.get("program") == now.get("program"):
        return True
    if before.get("packages") == now.get("packages") or before.get("source") != now.get("source"):
        return False
    logger.info(
        "This run began under other packages. The text of your classes and functions is the same, "
        "but their constants and your optimiser cannot be checked."
    )
    return True


def _figures(task: BaseTask | None, spec: Spec) -> str:
    """A task's metrics on made-up scores, which reveal the constants that its NumPy code reads."""
    if task is None:
        return ""
    task, classes = task.for_spec(spec), len(spec.class_names) or 2
    random = np.random.RandomState(0)
    shape = (4 * classes, *spec.targets.shape)
    labels, predictions = random.randint(0, 2 if spec.targets.shape else classes, (2, *shape))
    scores = random.rand(len(labels), *spec.outputs or [classes]).astype(np.float32)
    try:
        first, second = (repr(task.metrics(labels, predictions, scores)) for _ in range(2))
    except Exception:  # they may need real data; a real bug will show there
        return ""
    return first if first == second else ""  # they may be random


def _attributes(task: Any) -> Iterator[str]:
    """A task's JSON-serialisable attributes, as text that is the same in every process."""
    for name, value in sorted(getattr(task, "__dict__", {}).items()):
        with contextlib.suppress(TypeError, AttributeError):
            yield json.dumps([name, value], default=lambda array: array.tolist())


def _constants(closed: Any) -> Iterator[Any]:
    yield from getattr(closed, "consts", ())
    jaxpr = getattr(closed, "jaxpr", closed)
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, core.Literal))
        for value in jax.tree.leaves(equation.params):
            if hasattr(value, "eqns"):
                yield from _constants(value)
    yield from (x.val for x in jaxpr.outvars if isinstance(x, core.Literal))


def _array_digest(array: Any) -> bytes:
    array = jax.random.key_data(array) if isinstance(array, jax.Array) and is_key(array) else array
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).digest()


def _source(part: Any) -> str:
    """A function's text, or that of the methods that a user wrote for a class, without comments."""
    part = part.func if isinstance(part, functools.partial) else part
    kinds = (part if isinstance(part, type) else type(part)).__mro__
    members = [part, *(member for kind in kinds for member in vars(kind).values())]
    texts = []
    for function in filter(inspect.isfunction, members):
        if (function.__module__ or "").partition(".")[0] not in _LIBRARIES:
            try:
                texts.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
            # It was typed at a prompt, is a lambda within a statement, or its file has changed.
            except (OSError, SyntaxError, tokenize.TokenError):
                continue
    return "\n".join(texts)


@functools.cache
def _packages() -> str:
    ours = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")]
    return digest([*versions, jax.default_backend(), *(path.read_bytes() for path in ours)])
