"""Arrays such as `is_test` or `train_idx`, which choose a split's examples from other arrays."""

from typing import Any

import numpy as np

from capsjax.data.source import split_and_rest, split_of
from capsjax.errors import CapsjaxError, first_few

_FLAGS, _INDICES = {"is", "mask"}, {"idx", "idxs", "ind", "inds", "index", "indices"}


def selections_among(arrays: dict[str, Any], split: str | None) -> list[str]:
    """Their keys. There are none if the arrays, or their file's `split`, are held out already."""
    keys = [*filter(split_of, arrays)]
    divide = not split or (split == "train" and {*map(split_of, keys)} != {"train"})
    return keys if divide and all(_selects(key, arrays[key]) for key in keys) else []


def selected_splits(selections: dict[str, Any], count: int, name: str) -> list[str]:
    """Each example's split, or "" if the selections leave that open."""
    values = {key: np.ravel(x).astype(np.int64) for key, x in selections.items()}
    rows = {key: np.flatnonzero(x) for key, x in values.items() if _are_flags(x, count)}
    if indices := {key: x for key, x in values.items() if key not in rows}:
        for key, own in indices.items():
            if _FLAGS & {*split_and_rest(key)[1]} or len({*own}) < len(own):
                raise CapsjaxError(
                    f"In {name}, {key} is neither a yes or no for each of the {count:,} examples, "
                    "nor a list of distinct indices. Save an array 'split' of train, val and test."
                )
        joined = np.concatenate([*indices.values()])
        starts = [x for x in (0, 1) if ((joined >= x) & (joined < count + x)).all()]
        if len(starts) != 1:
            raise CapsjaxError(
                f"In {name}, {first_few(indices)} must count the {count:,} examples clearly from 0 "
                "or from 1. List every example, or save an array 'split' of train, val and test."
            )
        rows |= {key: x - starts[0] for key, x in indices.items()}
    names, splits = np.full(count, "", object), {key: split_of(key) for key in rows}
    for key, own in rows.items():
        if others := {*names[own]} - {"", splits[key]}:
            raise CapsjaxError(f"In {name}, {key} has examples of the {min(others)} split.")
        names[own] = splits[key]
    rest = "train" if "train" not in splits.values() else "test" if len(splits) == 1 else ""
    return [split or rest for split in names]


def _selects(key: str, array: Any) -> bool:
    words, is_vector = {*split_and_rest(key)[1]}, array.size in array.shape
    is_named = bool(words) and words <= _FLAGS | _INDICES
    return is_named and is_vector and array.dtype.kind in "biuf" and not np.any(np.ravel(array) % 1)


def _are_flags(values: np.ndarray, count: int) -> bool:
    return len(values) == count and any(np.isin(values, (0, yes)).all() for yes in (1, 255))
