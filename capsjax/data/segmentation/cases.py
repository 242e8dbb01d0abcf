"""From images and masks to splits. A case is kept whole, on disk, and is read in windows."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int, UInt8

from capsjax.config.schema import NONE, SEGMENTATION, DataConfig
from capsjax.data.cache import preparing
from capsjax.data.dataset import FILE_HASH, GROUP_HASH, MASK_HASH, SourceSplits, Split
from capsjax.data.groups import numbered
from capsjax.data.images.decoding import attempt, in_parallel
from capsjax.data.images.finding import absolute
from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.stacks import StreamedImages
from capsjax.data.path_groups import groups_in_paths, identities
from capsjax.data.questions import Unclear
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.masks import (
    Mask,
    classes_of,
    is_binary,
    read_mask,
    stated,
    with_foreground,
    without_alpha,
)
from capsjax.data.segmentation.modalities import Files
from capsjax.data.segmentation.orientation import check_orientations
from capsjax.data.segmentation.pairing import (
    Pair,
    folder_split,
    pairs_in_arrays,
    pairs_in_folder,
)
from capsjax.data.segmentation.scans import (
    ARRAYS,
    Gridded,
    Scan,
    from_ras,
    gridded,
    in_ras,
    misfit,
    oriented,
    read_scan,
)
from capsjax.data.segmentation.surveying import Survey, choose_format
from capsjax.data.segmentation.windows import Span, Tile, windows_of
from capsjax.errors import CapsjaxError, first_few
from capsjax.paths import cache_dir

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
MaskReader = Callable[[Pair], Mask | CapsjaxError]

CASES = "cases"  # among a split's attributes
_POINTS = 128  # pixels sampled per class and case, to centre training windows on
_LARGE = PictureFormat(2048, 2048, 1)  # so that only a few cases are in memory at a time
_IDLE = (
    *("raw_dir", "values", "resize", "axes", "unknown_labels", "path_column"),
    *("label_column", "image_dir", "label_separator", "interpolation"),
)


@dataclass(frozen=True, eq=False)
class Case:
    """One image and its mask, at the image's own size. `points` samples each class's pixels.

    `files` is what the image was read from, or None for a lone array. `is_ras` says that a NIfTI
    header stated its orientation.
    """

    scan: Gridded
    mask: UInt8[np.ndarray, "*space"]
    points: list[Int[np.ndarray, "points axes"]]
    files: str | Files | None = None
    is_ras: bool = False


def load_labelled_cases(
    path: str | Path,
    to: CaseFormat,
    class_names: Sequence[str],
    config: DataConfig,
    *,
    splits: Sequence[str],
    stated: Mapping[str, Any],
) -> Split:
    """`load_labelled` for images and masks."""
    # Other data may lack the run's split column.
    split_column = NONE if config.split_column == NONE else ""
    keys = {"source": str(path), "group_column": NONE, "split_column": split_column, **stated}
    source = read_cases(replace(config, **keys), None, to)
    found, theirs = source.splits, source.class_names
    for own, other, value in zip(class_names, theirs, to.mask_values, strict=True):
        if own != other and (own in theirs or other in class_names):
            raise CapsjaxError(
                f"The masks' value {value} is {own!r} in the run, and {other!r} in {path}. "
                "Number the masks as the run's were."
            )
    name = next(name for name in splits if name in found)
    if len(found) > 1:
        logger.info("Using the %s split of %s.", name, path)
    return found[name]


def read_cases(config: DataConfig, arrays: Any, to: CaseFormat | None) -> SourceSplits:
    """Reads the splits, whose labels count each class's pixels. `to=None` chooses a format."""
    for key in (key for key in _IDLE if getattr(config, key) != getattr(DataConfig, key)):
        raise CapsjaxError(f"data.{key} would do nothing for segmentation: unset it.")
    if config.normalize not in (None, "per_image", "per_channel"):
        raise CapsjaxError("For segmentation, data.normalize is per_image or per_channel.")
    for key in ("ignore_label", "mask_threshold"):
        stated(config, key)
    if arrays is None and not config.source:
        raise CapsjaxError("Set data.source to a folder that has images/ beside masks/.")
    root = absolute(config.source)
    if arrays is None:
        pairs = pairs_in_folder(root, config, to and to.modalities)
    else:
        pairs = pairs_in_arrays(arrays)
    check_orientations(pairs)
    is_trained = to is not None
    if to is None:
        if not (trained := [pair for pair in pairs if pair.split == "train"]):
            raise CapsjaxError(f"There are no training images in {config.source or 'the arrays'}.")
        to = choose_format([*_each(trained, config, None, _survey)], config)
        if to.modalities:
            logger.info("The channels are the modalities %s.", ", ".join(to.modalities))
        if to.mean and not config.normalize:
            logger.info("The classes differ in intensity, so data.normalize is per_channel.")
        if max(to.shrink) > 1 and not config.image_size:
            logger.info(
                "The marked structures are large, so the network sees them %.1f times as small. "
                "data.image_size sets another scale.",
                max(to.shrink),
            )
    names = _class_names(root, to.mask_values) if arrays is None else to.mask_values
    if not (is_trained or config.ignore_label) and "ignore" in names:  # as in nnU-Net
        value = to.mask_values[names.index("ignore")]
        raise Unclear(
            f"{root / 'dataset.json'} names the value {value} 'ignore'.",
            {"ignoring those pixels": {"ignore_label": value}, "a class": {"ignore_label": NONE}},
        )
    reading = _for_run(pairs, config, to) if is_trained and is_binary(to) else to
    cases, counts, hashes = _stored(pairs, config, reading)
    # Blank slices get distinct hashes, so that different patients' do not count as copies.
    blank = np.flatnonzero(hashes[:, 0] == 0)
    hashes[blank, 0], hashes[blank, 2:] = blank, blank[:, None]
    for own in hashes.T[3:]:  # a modality that several cases share, as an atlas, identifies none
        parts, uses = np.unique(np.unique([own, hashes[:, 0]], axis=1)[0], return_counts=True)
        np.copyto(own, hashes[:, 0], where=np.isin(own, parts[uses > 1]))
    groups = [pair.group for pair in pairs]
    numbers = numbered(groups, by_name=False) if any(groups) else None
    images, parts, splits = [pair.name for pair in pairs], [pair.split for pair in pairs], {}
    attributes = {CASES: cases, MASK_HASH: hashes[:, 1], FILE_HASH: hashes[:, 2:]}
    if arrays is None and config.group_column != NONE:
        attributes[GROUP_HASH] = identities(
            groups, images, no_classes := [""] * len(pairs), str(root)
        )
        if numbers is None and "train" in parts:
            numbers = groups_in_paths(images, no_classes, parts, folder_split)
    for name in dict.fromkeys(parts):
        rows = np.flatnonzero(np.equal(parts, name))
        paths = tuple(images[row] for row in rows) if arrays is None else None
        splits[name] = Split(
            StreamedImages(
                lambda x: middles([y.scan for y in cases[x]], to), rows, to.shape, to.dtype
            ),
            counts[rows],
            None if numbers is None else numbers[rows],
            paths,
            {key: values[rows] for key, values in attributes.items()},
            is_lazy=True,
            known_hashes=hashes[rows, 0],
        )
    return SourceSplits(splits, names, to, task=SEGMENTATION)


def middles(scans: Sequence[Gridded], to: CaseFormat) -> np.ndarray:
    """The window at the centre of each scan."""

    def middle(side: int, window: int) -> Span:
        return Span((side - window) // 2, slice(0), np.zeros(0))

    tiles = [Tile(0, x, tuple(map(middle, x.values.shape, to.window))) for x in scans]
    return windows_of(tiles, to, len(tiles))


def _survey(pair: Pair, scan: Scan, mask: Mask) -> Survey:
    return Survey.of(_mask_name(pair), scan, mask)


def _for_run(pairs: Sequence[Pair], config: DataConfig, to: CaseFormat) -> CaseFormat:
    """How a run with one foreground class reads masks that may mark it with another value."""
    shown = _shown(pairs, _reader(config, to), to)
    threshold = stated(config, "mask_threshold")
    uncut = _reader(replace(config, mask_threshold=""), to)
    if shown == {"0"} and threshold and _shown(pairs, uncut, to) != shown:
        raise CapsjaxError(f"No mask reaches the run's data.mask_threshold, {threshold}.")
    return with_foreground(to, shown, config)


def _reader(config: DataConfig, to: CaseFormat | None = None) -> MaskReader:
    read = partial(read_mask, config=config, uninverts=to is None or to.uninverts_masks)
    return lambda pair: attempt(lambda: read(pair.mask), _mask_name(pair))


def _shown(pairs: Sequence[Pair], mask_of: MaskReader, to: CaseFormat) -> set[str]:
    """Every value or colour in the masks. Faulty masks are reported when the cases are read."""

    def read(pair: Pair) -> list[str]:
        if not isinstance(mask := mask_of(pair), Mask):
            return []
        return mask.colours or without_alpha(mask.values, on_black=to.on_black)

    return {value for values in in_parallel(read, pairs, _LARGE) for value in values}


def _mask_name(pair: Pair) -> str:
    return pair.mask if isinstance(pair.mask, str) else f"the mask of {pair.name}"


def _each(
    pairs: Sequence[Pair],
    config: DataConfig,
    to: CaseFormat | None,
    work: Callable[[Pair, Scan, Mask], Result],
) -> Iterator[Result]:
    """Yields `work` on each pair. Errors are collected, and raised together at the end."""
    mask_of, fills_markers = _reader(config, to), to is None or to.fills_markers

    def read(pair: Pair) -> Result | CapsjaxError:
        if isinstance(mask := mask_of(pair), Mask):
            return attempt(lambda: work(pair, *_aligned(pair, mask, fills_markers)), pair.name)
        return mask

    faults = []
    for result in in_parallel(read, pairs, _LARGE):
        if isinstance(result, CapsjaxError):
            faults.append(result)
        else:
            yield result
    if faults:
        raise CapsjaxError(f"Cannot use {first_few(faults, 3)}.")


def _aligned(pair: Pair, mask: Mask, fills_markers: bool) -> tuple[Scan, Mask]:
    """The pair's image, and the mask on its axes. Raises unless the mask lies exactly over it."""
    scan, name = read_scan(pair.image, mask.codes.ndim, fills_markers), _mask_name(pair)
    # An array has no orientation of its own, so it follows the voxel order of its NIfTI partner.
    if mask.nifti is None and scan.nifti and scan.nifti.shape[:3] == mask.codes.shape:
        mask = mask._replace(codes=in_ras(mask.codes, scan.order))
    elif scan.nifti is None and mask.nifti and mask.nifti.shape[:3] == scan.values.shape[:-1]:
        mask = mask._replace(codes=from_ras(mask.codes, mask.order))
    elif scan.nifti and mask.nifti and not _have_two_affines(scan.nifti, mask.nifti):
        codes = in_ras(from_ras(mask.codes, mask.order), scan.order)
        mask = mask._replace(codes=codes, affine=None, order=scan.order)
    if fault := misfit(scan, sides := mask.codes.shape, mask.affine, name):
        is_turned = len(sides) == 2 and sides[::-1] == scan.values.shape[:-1]
        how = "as its EXIF orientation shows it" if is_turned else "exactly"
        raise CapsjaxError(f"{fault}. A mask must fit the image {how}")
    return scan, mask


def _have_two_affines(image: Any, mask: Any) -> bool:
    """False if they are equal, whatever their units, or if one file states no orientation."""
    is_stated = _states_orientation(image) and _states_orientation(mask)
    return is_stated and not np.array_equal(image.affine, mask.affine)


def _states_orientation(nifti: Any) -> bool:
    return bool(nifti.header["qform_code"] or nifti.header["sform_code"])


def _stored(
    pairs: Sequence[Pair], config: DataConfig, to: CaseFormat
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cases, each case's pixel count per class, and its hashes.

    Those are of its image, its mask, its image as stored, and then of each modality.
    """

    def convert(pair: Pair, scan: Scan, mask: Mask) -> tuple[Case, list[int], list[int]]:
        if mask.codes.ndim != len(to.window):
            raise CapsjaxError(f"it has {mask.codes.ndim} axes, and the run has {len(to.window)}")
        order = mask.order if mask.order and to.voxel_order not in ("", ARRAYS) else to.voxel_order
        given, scan = scan, oriented(scan, replace(to, voxel_order=order))
        mask = mask if given.order else mask._replace(codes=in_ras(mask.codes, scan.order))
        try:
            classes = classes_of(mask, to, config)
        except CapsjaxError as error:
            raise CapsjaxError(f"{_mask_name(pair)}: {error}") from None
        places = [np.flatnonzero(classes == label) for label in range(1, len(to.mask_values))]
        counts = [int(np.count_nonzero(classes == 0)), *map(len, places)]
        drawn = (np.random.RandomState(0).choice(x, _POINTS) for x in places if len(x))
        points = [np.transpose(np.unravel_index(x, classes.shape)) for x in drawn]
        is_blank = scan.values.min() == scan.values.max()
        hashes = [0 if is_blank else _hash(scan.values), _hash(classes, scan.spacing)]
        # In its stored order, a volume matches an array of its voxels in a run of any orientation.
        voxels = from_ras(scan.values, scan.order)
        hashes.append(hashes[0] if is_blank or scan.order in ("", "RAS") else _hash(voxels))
        # Any one modality shows the case to a run that had other ones. A blank shows nothing.
        for part in (scan.modalities.get(x, scan.values) for x in to.modalities):
            hashes.append(hashes[0] if part.min() == part.max() else _hash(part))
        files = pair.image if isinstance(pair.image, str | dict) else None
        is_ras = bool(scan.nifti) and _states_orientation(scan.nifti)
        return Case(gridded(scan, to), classes, points, files, is_ras), counts, hashes

    folder, results = cache_dir("data"), []

    def written(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        start, shape, dtype = file.seek(-file.tell() % 64, 1), array.shape, array.dtype
        size = file.write(np.ascontiguousarray(array).data.cast("B"))
        return lambda content: content[start : start + size].view(dtype).reshape(shape)

    with preparing(folder, "CAPSJAX_CACHE_DIR"), tempfile.TemporaryFile(dir=folder) as file:
        for case, *about in _each(pairs, config, to, convert):
            views = written(case.scan.values), written(case.mask)
            bare = replace(case, scan=case.scan._replace(values=None), mask=None)
            results.append((bare, views, *about))
        file.flush()
        content = np.asarray(np.memmap(file, mode="r"))
    cases = [
        replace(case, scan=case.scan._replace(values=values(content)), mask=mask(content))
        for case, (values, mask), *_ in results
    ]
    *_, counts, hashes = zip(*results, strict=True)
    return np.array(cases, object), np.array(counts), np.array(hashes, np.uint64)


def _hash(array: np.ndarray, spacing: np.ndarray | None = None) -> int:
    about = (array.shape, spacing is not None and spacing.round(4).tolist())
    digest = hashlib.sha256(repr(about).encode())
    digest.update(np.ascontiguousarray(array))
    return int.from_bytes(digest.digest()[:8])


def _class_names(root: Path, values: Sequence[str]) -> tuple[str, ...]:
    """The Decathlon's `dataset.json` has names by number, and nnU-Net's has numbers by name."""
    with suppress(OSError, ValueError, LookupError, AttributeError, TypeError):
        labels = json.loads((root / "dataset.json").read_bytes())["labels"]
        named = {str(x): y for pair in labels.items() for x, y in (pair, pair[::-1])}
        if len({*(names := tuple(str(named[value]) for value in values))}) == len(values):
            return names
    return tuple(values)
