"""Arrays such as `is_test` or `train_idx`, which choose a split's examples from other arrays."""

from typing import Any

import numpy as np

from capsjax.data.source import split_and_rest, split_of
from capsjax.errors import CapsjaxError, first_few

_WORDS = {"is", "mask", "idx", "idxs", "ind", "inds", "index", "indices"}


def with_split_array(arrays: dict[str, Any], count: int, name: object) -> dict[str, Any]:
    """Replaces such arrays by one named `split`, unless other arrays are split already."""
    splits = {key: split for key in arrays if (split := split_of(key))}
    select = all(_selects(key, arrays[key]) for key in splits)
    if not (select and {"train", "test"} & {*splits.values()}):  # a lone is_valid may mean "sound"
        return arrays
    values = {key: np.ravel(arrays[key]).astype(np.int64) for key in splits}
    rows = {key: np.flatnonzero(x) for key, x in values.items() if _are_flags(x, count)}
    if indices := {key: x for key, x in values.items() if key not in rows}:
        joined = np.concatenate([*indices.values()])
        starts = [x for x in (0, 1) if ((joined >= x) & (joined < count + x)).all()]
        if len(starts) != 1:
            raise CapsjaxError(
                f"In {name}, {first_few(indices)} must count the {count:,} examples clearly from 0 "
                "or from 1. List every example, or save an array 'split' of train, val and test."
            )
        rows |= {key: x - starts[0] for key, x in indices.items()}
    names = np.full(count, "", object)
    for key, own in rows.items():
        if others := {*names[own]} - {"", splits[key]}:
            raise CapsjaxError(f"In {name}, {key} has examples of the {min(others)} split.")
        names[own] = splits[key]
    rest = "train" if "train" not in splits.values() else "test" if len(splits) == 1 else ""
    names[names == ""] = rest
    return {key: x for key, x in arrays.items() if key not in splits} | {"split": names.astype(str)}


def _selects(key: str, array: Any) -> bool:
    words, is_vector = {*split_and_rest(key)[1]}, array.size in array.shape
    is_whole = is_vector and array.dtype.kind in "biuf" and not np.any(np.ravel(array) % 1)
    return bool(words) and words <= _WORDS and is_whole


def _are_flags(values: np.ndarray, count: int) -> bool:
    return len(values) == count and bool(np.isin(values, (0, 1)).all())
