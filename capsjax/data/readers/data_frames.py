"""Data frames that the caller passes as inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from capsjax.config.schema import RECONSTRUCTION
from capsjax.data.dataset import SPLIT_NAMES, Layout
from capsjax.data.frames import (
    are_features,
    as_examples,
    check_filled,
    columns_of,
    headings_of,
    numbers_in,
)
from capsjax.data.images.conforming import naming
from capsjax.data.questions import Unclear
from capsjax.data.readers.inputs import giveaways
from capsjax.data.source import Request
from capsjax.errors import first_few


def aligned_frames(by_split: Mapping[Any, Any], config: Request) -> tuple[dict[Any, Any], Layout]:
    """Gives data frames of inputs the columns of the run's layout, or of the training frame."""
    aligned, layout = dict(by_split), config.layout
    for key, data in sorted(by_split.items(), key=lambda x: SPLIT_NAMES.get(x[0]) != "train"):
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        if is_pair or (config.task == RECONSTRUCTION and hasattr(data, "shape")):
            inputs, targets = data if is_pair else (data, None)
            with naming(f"The {key} data"):
                if not layout and SPLIT_NAMES.get(key) == "train":
                    layout = _layout_of(inputs, targets, config)
                inputs = _laid_out(inputs, layout, config)
            aligned[key] = (inputs, targets) if is_pair else inputs
    if layout and not _are_apart(layout, config):  # a frame's row is one signal
        layout = [[x for channel in layout for x in channel]]
    return aligned, layout


def _frames(inputs: Any, config: Request) -> Any:
    """The one data frame of all examples, or each signal's own. Empty unless they have headings."""
    are_signals = isinstance(inputs, list | tuple) and config.axes == "length,channels"
    frames = inputs if are_signals else [inputs]
    return frames if all(map(headings_of, frames)) else []


def _layout_of(inputs: Any, targets: Any, config: Request) -> Layout:
    if not (frames := _frames(inputs, config)):
        return ()
    frame, headings = frames[0], headings_of(frames[0])
    has_lists = any(map(np.ndim, frame.iloc[:1, 0]))
    if has_lists or not (config.allows_features and are_features(headings)):
        return [headings]
    columns = zip(headings, (x.tolist() for _, x in frame.items()), strict=True)
    given = np.array(targets, object, ndmin=1)
    rows = (given.ravel() if given.size == len(frame) else given).tolist()
    labels = [x if isinstance(x, str | int | float) else str(x) for x in rows]
    if not config.path_column and (found := giveaways(columns, labels, ())):
        raise Unclear(
            f"It seems to hold an ID or a target in {first_few(found)}, which the network should "
            "not see. Drop such columns.",
            {"all as inputs": {"path_column": "*"}},
        )
    return [[x] for x in headings]


def _are_apart(layout: Layout, config: Request) -> bool:
    return len(layout) > 1 and max(map(len, layout)) == 1 and not config.axes


def _laid_out(inputs: Any, layout: Layout, config: Request) -> Any:
    headings = [x for channel in layout for x in channel]
    if frames := _frames(inputs, config):
        own, may_shorten = headings or headings_of(frames[0]), bool(config.layout)
        matched = [columns_of(x, own, may_shorten=may_shorten) for x in frames]
        inputs = matched if frames is inputs else matched[0]
    if not _are_apart(layout, config):
        return inputs
    values = np.asarray(numbers_in(inputs) if hasattr(inputs, "iloc") else inputs, np.float32)
    values = values.reshape(len(values), len(headings))
    check_filled(values, headings, "row {}".format)
    return as_examples(values, layout, "", is_image=False)
