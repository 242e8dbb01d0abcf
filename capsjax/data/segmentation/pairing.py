"""Finds each image's mask and its split."""

import glob
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.groups import dicom_patients
from capsjax.data.images.finding import (
    missing,
    no_images,
    plain_name,
    separate_images,
    stem_of,
    walk,
)
from capsjax.data.questions import Unclear
from capsjax.data.readers.patterns import parts_of
from capsjax.data.segmentation.modalities import (
    Files,
    by_case,
    case_and_modality,
    complete,
    modalities_of,
)
from capsjax.data.segmentation.tables import groups_and_splits
from capsjax.data.source import UNLABELLED, split_of
from capsjax.errors import CapsjaxError, first_few, unknown

logger = logging.getLogger(__name__)

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_MASK = re.compile(r"mask|label|annot|seg(s?$|m)|gt$|ground|truth|manual|trimap").match
_SHORT_MASK = re.compile(r"ann(o|s?$)|gts$").match  # a last resort, since Ann may be a patient
_GLUED = re.compile(r"^(train|val|test)(?=annot|mask|label|gts?$)", re.IGNORECASE)
_IMAGE = re.compile(r"imag|img|input|photo|picture|scans?$|volume|frames$|raw$|original").match
_KIND, _MOST_KINDS = re.compile(r"([_.-][^\W_]+)?$"), 8  # a name's last word, as in 07_flair
_DECATHLON = {"tr": "train", "va": "validation", "ts": "test"}
_LAYOUT = "Put the images in images/ and their masks, with the same names, in masks/."

Parts = Mapping[str, tuple[str, ...]]  # for each file, the folders above it and its stem


class Pair(NamedTuple):
    """An image and its mask, as paths or arrays. `name` is the image's first file, or its place."""

    image: Any
    mask: Any
    name: str
    split: str = "train"
    group: str | None = None


def pairs_in_folder(
    root: Path, config: DataConfig, modalities: Sequence[str] | None = None
) -> list[Pair]:
    """`modalities` are a trained run's. With None, a case's files that share a mask give them."""
    if not root.is_dir():
        if not root.exists():
            raise missing(root, "The data")
        raise CapsjaxError(f"Segmentation reads a folder, and {root} is a file. {_LAYOUT}")
    layout, is_banned = parts_of(config.pattern)
    if layout:
        raise CapsjaxError("For segmentation, data.pattern only leaves files out, as in '!_old'.")
    kept = (file for file in walk(root) if not is_banned(os.path.relpath(file, root)))
    files, others = separate_images(kept)
    if not files:
        raise no_images(root, others)
    parts = {file: (*Path(file).relative_to(root).parts[:-1], stem_of(file)) for file in files}
    masks = _masks(root, parts)
    images = [file for file in files if file not in masks]
    cases, images, parts, modalities = _with_cases(images, sorted(masks), parts, modalities)
    found, splits = _matched(images, sorted(masks), parts), _splits(parts)
    with_masks = {"train", *(splits[file] for file in masks)}
    if unlabelled := [file for file in images if splits[file] not in with_masks]:
        logger.info("Passed over %d images of a split that has no masks.", len(unlabelled))
    _check_paired({*images} - {*unlabelled}, masks, found, parts, config.pattern)
    if config.mask_threshold.lower() in ("", NONE):
        _check_numbering(others)
    partners = {x: [mask, *cases.get(x, {}).values()] for x, mask in found.items()}
    folders = {x: splits[x] for x in images}
    groups, listed = groups_and_splits(root, partners, folders, others, config)
    images = [*found]
    if not groups and config.group_column != NONE:
        groups = dict(zip(images, dicom_patients(images), strict=False))
    for image in images:  # a held-out folder wins over a table; otherwise the table decides
        if splits[image] in ("train", UNLABELLED) or config.split_column == NONE:
            splits[image] = listed.get(image, "train")
    trained = [image for image in images if splits[image] == "train"]
    if 0 < len(alone := [image for image in trained if not groups.get(image)]) < len(trained):
        raise Unclear(
            f"Some training images have a patient or group, but not {first_few(alone, 3)}. Give "
            "each one, so that none is divided between the splits.",
            {"no groups": {"group_column": NONE}},
        )
    inputs = {x: complete(cases[x], modalities) if x in cases else x for x in images}
    return [Pair(inputs[x], found[x], x, splits[x], groups.get(x)) for x in images]


def _with_cases(
    images: list[str], masks: list[str], parts: Parts, given: Sequence[str] | None
) -> tuple[dict[str, Files], list[str], Parts, Sequence[str]]:
    """Joins modalities. A case's first file then stands among the images, under the case's name."""
    modalities = modalities_of(images) if given is None else given
    if given is None and modalities and _matched(images, masks, parts):  # each has its own mask
        modalities = ()
    cases, others = by_case(images, modalities)
    named = {**parts, **{x: (*parts[x][:-1], case_and_modality(x)[0]) for x in cases}}
    if given is None and not (cases and _matched([*cases], masks, named)):  # numbered slices
        return {}, images, parts, ()
    standing = {*cases, *others}
    return cases, [x for x in images if x in standing], named, modalities


def _check_paired(
    images: set[str], masks: set[str], found: dict[str, str], parts: Parts, pattern: str
) -> None:
    """Refuses files without a partner, and offers the patterns that leave only pairs."""
    lacking, spare = sorted(images - found.keys()), sorted(masks - {*found.values()})
    if not (lacking or spare):
        return
    cause = f"There is no {'mask' if lacking else 'image'} for {first_few(lacking or spare, 3)}."
    readings = {}
    for meaning, bans in _without_kinds(images, masks, {*lacking, *spare}, parts):
        _, is_banned = parts_of(bans)
        rest = [sorted(x for x in y if not is_banned(Path(x).name)) for y in (images, masks)]
        with suppress(CapsjaxError):
            if 0 < len(_matched(rest[0], rest[1], parts)) == len(rest[0]) == len(rest[1]):
                readings[meaning] = {"pattern": f"{pattern} {bans}".strip()}
    if len(readings) > 1:
        hint = (
            "To use several images of a case as channels, put them in one folder and end their "
            "names in _0000, _0001 and so on. Several masks must be joined into one."
        )
    elif not lacking:
        hint = "Remove such masks or, if an image has several, join them into one."
    elif spare:
        hint = f"No image has the name and the subfolders of {spare[0]}. {_LAYOUT}"
    else:
        hint = f"An empty one needs a file too. {_LAYOUT}"
    raise Unclear(f"{cause} {hint}", readings) if readings else CapsjaxError(f"{cause} {hint}")


def _without_kinds(
    images: set[str], masks: set[str], unpaired: set[str], parts: Parts
) -> Iterator[tuple[str, str]]:
    """Yields (meaning, pattern) for leaving out the kinds that never pair up, or all but one."""
    for files in (images, masks):
        kinds = defaultdict(set)
        for file in files:
            kinds[_KIND.findall(parts[file][-1])[0]].add(file)
        odd = sorted(x for x, own in kinds.items() if x and len(own) > 1 and own <= unpaired)
        for kept in ("", *odd) if 0 < len(odd) <= _MOST_KINDS else ():
            meaning = f"only *{kept}" if kept else f"leaving out *{', *'.join(odd)}"
            yield meaning, " ".join(f"!{kind}." for kind in odd if kind != kept)


def _check_numbering(files: Iterable[str]) -> None:
    """LabelMe numbers each image's labels afresh, and lists their names beside its mask."""
    first: dict[int, tuple[bytes, str]] = {}
    for file in (x for x in files if Path(x).name == "label_names.txt"):
        for number, name in enumerate(Path(file).read_bytes().strip().lower().splitlines()):
            if first.setdefault(number, (name, file))[0] != name:
                raise Unclear(
                    f"{file} and {first[number][1]} give the value {number} to different classes. "
                    "Export the masks again with one list of labels.",
                    {"one foreground class": {"mask_threshold": "1"}},
                )


def _masks(root: Path, parts: Parts, is_mask: Callable[[str], Any] = _MASK) -> set[str]:
    """The files that are masks, judging by their folders' names or else by their file names."""
    folders = {file: name for file in parts if (name := _mask_folder(parts[file][:-1], is_mask))}
    if len(folders) in (0, len(parts)):
        masks = {file for file in parts if any(map(is_mask, _words(parts[file][-1])))}
        if not masks and is_mask is _MASK:
            return _masks(root, parts, _SHORT_MASK)
        if len(masks) in (0, len(parts)):
            raise CapsjaxError(f"{root} has no {'images' if masks else 'masks'}. {_LAYOUT}")
        return masks
    by_split = defaultdict(set)
    for file, name in folders.items():
        by_split[_stated_split(parts[file])].add(name.lower())
    if len(kinds := sorted(max(by_split.values(), key=len))) > 1 and len(kinds) < len(folders):
        banned = {x: " ".join(f"!/{glob.escape(y)}/" for y in kinds if y != x) for x in kinds}
        raise Unclear(
            f"{root} has several folders of masks.",
            {f"those in {kind}": {"pattern": others} for kind, others in banned.items()},
        )
    return {*folders}


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(_GLUED.sub(r"\1_", plain_name(name)))]


def _mask_folder(folders: tuple[str, ...], is_mask: Callable[[str], Any]) -> str | None:
    """The name of the innermost folder named for masks or images, if it is named for masks."""
    for name in reversed(folders):
        if (has_masks := any(map(is_mask, _words(name)))) or any(map(_IMAGE, _words(name))):
            return name if has_masks else None
    return None


def folder_split(name: str) -> str | None:
    *rest, last = _words(name) or [""]
    return split_of(_GLUED.sub(r"\1_", name)) or (_DECATHLON.get(last) if rest else None)


def _stated_split(parts: tuple[str, ...]) -> str | None:
    return next(filter(None, map(folder_split, parts[:-1])), None)


def _splits(parts: Parts) -> dict[str, str]:
    """Each file's split, from its folders, or from its name if every name includes a split."""
    words = {file: map(SPLIT_NAMES.get, _words(own[-1])) for file, own in parts.items()}
    named = {file: next(filter(None, own), "") for file, own in words.items()}
    if not all(named.values()) or "train" not in named.values():
        named = dict.fromkeys(parts, "train")
    return {file: _stated_split(own) or named[file] for file, own in parts.items()}


def _matched(images: list[str], masks: list[str], parts: Parts) -> dict[str, str]:
    """Maps each image to its mask: by equal names, or else ignoring words such as "mask".

    Among several masks, such as those in train_1 and train_2, the nearest one is the image's.
    """

    def is_role(word: str) -> bool:
        return bool(_MASK(word) or _SHORT_MASK(word) or _IMAGE(word) or word in SPLIT_NAMES)

    def place(file: str) -> tuple[str, ...]:
        above = parts[file][:-1]
        kept = [x.lower() for x in above if not (any(map(is_role, _words(x))) or folder_split(x))]
        # A folder that no mask lies in, such as ct/ beside masks/, cannot tell masks apart.
        return (*filter(None, map(folder_split, above)), *(x for x in kept if x in of_masks))

    keys, of_masks = {}, {x.lower() for mask in masks for x in parts[mask][:-1]}
    for files in (images, masks):
        words = {x: [word for word in _words(parts[x][-1]) if not is_role(word)] for x in files}
        # Also try without a suffix that all images, or all masks, share, such as nnU-Net's _0000.
        ends = zip(*(reversed(own) for own in words.values()), strict=False)
        shared = len([*itertools.takewhile(lambda end: len({*end}) == 1, ends)])
        for file, own in words.items():
            names = [plain_name(parts[file][-1]).lower()], own, own[: len(own) - shared]
            keys[file] = [(place(file), rank, *name) for rank, name in enumerate(names)]

    by_key, found = defaultdict(list), {}
    for mask in masks:
        for key in keys[mask]:
            by_key[key].append(mask)
    for image in images:
        own = next(filter(None, map(by_key.get, keys[image])), [])
        shared = [len({*parts[image][:-1]} & {*parts[mask][:-1]}) for mask in own]
        own = [mask for mask, count in zip(own, shared, strict=True) if count == max(shared)]
        if len(own) > 1:
            raise CapsjaxError(f"{image} has several masks: {first_few(own, 3)}. Keep one.")
        found |= {image: own[0]} if own else {}
    for mask, count in Counter(found.values()).most_common(1):
        if count > 1:
            both = first_few([x for x in found if found[x] == mask], 3)
            raise CapsjaxError(f"{mask} fits several images: {both}. Keep one, or rename them.")
    return found


def pairs_in_arrays(data: Any) -> list[Pair]:
    """`(images, masks)`, a source of such pairs, or a dict of either by split."""
    pairs = []
    for name, part in (data if isinstance(data, Mapping) else {"train": data}).items():
        if (split := SPLIT_NAMES.get(str(name).lower())) is None:
            raise unknown("split", name, ("train", "validation", "test"))
        try:
            if isinstance(part, tuple) and len(part) == 2:
                both = [*zip(*part, strict=True)]
            else:
                both = [part[row] for row in range(len(part))]
            pairs += [Pair(x, y, f"{name} example {at}", split) for at, (x, y) in enumerate(both)]
        except (TypeError, ValueError):
            raise CapsjaxError(
                f"Give the {name} data as a tuple (images, masks), with one mask for each image."
            ) from None
    return pairs
