"""Converts a listing's inputs to splits in one format: cached, in memory, or read on demand."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import NONE, READING_KEYS, DataConfig
from capsjax.data import cache
from capsjax.data.classes import names_in, positions
from capsjax.data.dataset import (
    FILE_HASH,
    GROUP_HASH,
    ROW,
    ROW_PREFIX,
    SourceSplits,
    Split,
    sample_rows,
)
from capsjax.data.groups import numbered, with_patients
from capsjax.data.images.conforming import conform_batch, form_of, naming
from capsjax.data.images.decoding import Broken, in_parallel
from capsjax.data.images.formats import FormatRequest, PictureFormat
from capsjax.data.images.portable import arranged, conform, decoded
from capsjax.data.images.stacks import Images, ImageStack, Rows, StreamedImages, chunk_length
from capsjax.data.path_groups import groups_in_files, groups_in_paths, identities
from capsjax.data.seen import file_hash
from capsjax.data.source import ANY, Listing, Source
from capsjax.data.surveying import Survey
from capsjax.data.targets import as_stored
from capsjax.data.viewpoints import view_attributes
from capsjax.errors import CapsjaxError, first_few

# Per class: broken images beyond both this count and this share are too many to leave out.
_FEW_BROKEN, _BROKEN_SHARE = 2, 0.05


def store(listing: Listing, wanted: FormatRequest, config: DataConfig) -> SourceSplits:
    """The listing's splits. What comes from files is decoded once, and kept in the cache."""
    sources, group_column = listing.sources, config.group_column
    files = [*listing.files, *(path for x in sources if x.are_files for path in x.inputs)]
    if not files:
        return _convert(listing, wanted, None, group_column)
    # One file of arrays or values gives different data under different reading keys.
    keys = [getattr(config, key) for key in READING_KEYS] if listing.files else group_column
    request = ([(x.name, x.split) for x in sources], wanted, keys, listing.is_later)
    content: list[Any] = [(x.labels, x.groups, x.lines, x.views) for x in sources]
    content += [(x.targets.shape, x.targets.tobytes()) for x in sources if x.targets is not None]
    state = cache.digest([listing.class_names, listing.layout, content, *map(cache.stamp, files)])
    return cache.cached(request, state, lambda at: _convert(listing, wanted, at, group_column))


def streamed(read: Callable[[int], Any], rows: Rows, to: PictureFormat, name: str) -> ImageStack:
    """A stack whose images are read by `read` and converted to `to` on demand."""

    def converted(rows: Rows) -> Images:
        images = np.empty((len(rows), *to.shape), to.dtype)
        for image, row in zip(images, rows.tolist(), strict=True):
            item = read(row)
            with naming(f"{name}, example {row}"):
                image[:] = conform(decoded(item, to), to)
        return images

    return StreamedImages(converted, rows, to.shape, to.dtype)


def _convert(
    listing: Listing, wanted: FormatRequest, folder: Path | None, group_column: str
) -> SourceSplits:
    survey = Survey(wanted, are_files=listing.sources[0].are_files)
    is_streamed = folder is None and any(source.is_on_disk for source in listing.sources)
    for source in listing.sources:
        for row in sample_rows(len(source), 256 if is_streamed else 8).tolist():
            item, label = source[row]
            if label is not None:
                place = source.place(row)
                survey.note(survey.read(item, place)[0], source.split, item, place)
    survey.has_settled()
    if is_streamed and not all(hasattr(source.inputs, "shape") for source in listing.sources):
        survey.format = replace(survey.format, shortest=0, longest=0)  # a sample shows no limits
    # The format chosen from a sample nearly always fits all the data. If not, convert again.
    while True:
        done = _Conversion(survey)
        splits = dict.fromkeys(source.split for source in listing.sources)
        stacks = {name: done.stack(name, listing.sources, folder) for name in splits}
        if is_streamed or survey.has_settled():
            break
    _check_errors(done, listing)
    warnings = [f"Left out a broken image: {error}." for error in done.errors]
    views, unusable = view_attributes(
        [source.views[row] if source.views else {} for source, row in done.kept],
        lambda at: f"{Source.place(*done.kept[at])} ({done.kept[at][0].split} split)",
    )
    splits = _splits(done.kept, stacks, views, listing.class_names, group_column, listing.is_later)
    left_out = len(warnings)
    return SourceSplits(splits, listing.class_names, survey.format, warnings + unusable, left_out)


@dataclass
class _Conversion:
    """One pass over the sources. `kept` has the examples that it has converted, in order."""

    survey: Survey
    kept: list[tuple[Source, int]] = field(default_factory=list)
    errors: list[CapsjaxError] = field(default_factory=list)

    def stack(self, split: str, sources: list[Source], folder: Path | None) -> ImageStack:
        own, to = [source for source in sources if source.split == split], self.survey.format
        if folder is None and (source := own[0]).is_on_disk:
            self.kept += [(source, row) for row in source.rows]
            return streamed(source.inputs.__getitem__, np.array(source.rows), to, source.name)
        parts = (self._singly(x) if isinstance(x.inputs, list) else self._in_chunks(x) for x in own)
        batches = (batch for part in parts for batch in part)
        if folder is None:
            return np.concatenate([np.empty((0, *to.shape), to.dtype), *batches])
        return cache.store(folder / split, batches, to)

    def _singly(self, source: Source) -> Iterator[Images]:
        items = [(source.inputs[row], source.file_or_place(row)) for row in source.rows]
        results = in_parallel(lambda item: self.survey.read(*item), items, self.survey.format)
        for row, item, (form, result) in zip(source.rows, items, results, strict=True):
            self.survey.note(form, source.split, *item)
            if isinstance(result, CapsjaxError):
                is_left_out = isinstance(result, Broken) and source.are_files
                self.errors.append(result if is_left_out else CapsjaxError(str(result)))
            else:
                self.kept.append((source, row))
                yield result[None]

    def _in_chunks(self, source: Source) -> Iterator[Images]:
        to = self.survey.format
        step = chunk_length(max(source.inputs.shape[1:], to.shape, key=np.prod))
        for start in range(0, len(source.rows), step):
            rows = source.rows[start : start + step]
            chunk = source.inputs[rows[0] : rows[-1] + 1]
            chunk = chunk if len(chunk) == len(rows) else chunk[np.subtract(rows, rows[0])]
            with naming(source.name):
                form = form_of(arranged(chunk, to))
            self.survey.note(form, source.split, chunk[0], source.name, len(chunk))
            self.kept += [(source, row) for row in rows]
            try:
                yield conform_batch(chunk, to, source.name)
            except CapsjaxError as error:
                self.errors.append(error)


def _check_errors(done: _Conversion, listing: Listing) -> None:
    if faults := [error for error in done.errors if not isinstance(error, Broken)]:
        raise CapsjaxError(f"{first_few(dict.fromkeys(map(str, faults)), 3).rstrip('.')}.")
    if not done.errors:
        return
    listed = Counter(
        name for x in listing.sources for label in x.labels for name in names_in(label)
    )
    kept = Counter(name for source, row in done.kept for name in names_in(source.labels[row]))
    for label, count in (listed - kept).items():
        if count == listed[label] or count > max(_FEW_BROKEN, _BROKEN_SHARE * listed[label]):
            whose = "" if label == ANY else f" of {label!r}"
            raise CapsjaxError(
                f"{count:,} of the {listed[label]:,} images{whose} are broken, which is too "
                f"many to leave out. Mend or remove {first_few(done.errors)}."
            )


def _splits(
    kept: list[tuple[Source, int]],
    stacks: dict[str, ImageStack],
    attributes: dict[str, np.ndarray],
    class_names: tuple[str, ...],
    group_column: str,
    is_later: bool,
) -> dict[str, Split]:
    paths = [source.inputs[row] for source, row in kept] if kept[0][0].are_files else []
    groups = [source.groups[row] if source.groups else None for source, row in kept]
    groups = groups if group_column else with_patients(groups, paths) or groups
    numbers = numbered(groups, by_name=not paths) if any(groups) else None
    labels, parts = [x.labels[row] for x, row in kept], [source.split for source, _ in kept]
    if group_column != NONE and (paths or any(groups)):
        attributes = attributes | {GROUP_HASH: identities(groups, paths, labels, kept[0][0].name)}
    if numbers is None and group_column != NONE and "train" in parts:
        find = partial(groups_in_paths, is_later=is_later) if paths else groups_in_files
        numbers = find(paths or [source.name for source, _ in kept], labels, parts)
    splits = {}
    for name, images in stacks.items():
        if not (rows := [at for at, part in enumerate(parts) if part == name]):
            continue
        if kept[0][0].targets is None:
            split = Split(images, positions([labels[row] for row in rows], class_names))
        else:
            targets: Any = [x.targets[row] for x, row in map(kept.__getitem__, rows)]  # pyright: ignore[reportOptionalSubscript]
            split = Split(images, as_stored(np.array(targets)))
        split.attributes.update({key: values[rows] for key, values in attributes.items()})
        if paths:
            split = replace(split, paths=(files := tuple(paths[row] for row in rows)))
            split.attributes[FILE_HASH] = np.array([*map(file_hash, files)], np.uint64)
        else:
            split.attributes.update(_origins([kept[row] for row in rows]))
        splits[name] = split if numbers is None else replace(split, groups=numbers[rows])
    return splits


def _origins(kept: list[tuple[Source, int]]) -> dict[str, np.ndarray]:
    """The attributes that name examples in reports. A lone array needs only their indices."""
    origins = {ROW: np.array([source.number(row) for source, row in kept])}
    if len(names := {source.name for source, _ in kept}) > 1 or kept[0][0].lines:
        root = os.path.commonprefix([*names]).rfind("/") + 1  # noqa: RUF071
        prefixes = {name: os.fsencode(f"{name[root:]}:") for name in names}
        origins[ROW_PREFIX] = np.array([prefixes[source.name] for source, _ in kept])
    return origins
