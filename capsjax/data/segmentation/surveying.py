"""Chooses a run's classes, scale and window by looking at its training images and masks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.images.portable import opened
from capsjax.data.questions import Unclear
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.masks import (
    CLEAR,
    FADES,
    HIDES,
    IGNORED,
    OUTLINES,
    TRANSPARENT,
    Mask,
    in_palette,
    numbers_of,
    stated,
    value_of,
    without_alpha,
)
from capsjax.data.segmentation.scans import ARRAYS, MIXED, Scan, moments
from capsjax.data.transforms.statistics import separability
from capsjax.errors import CapsjaxError, first_few

_WINDOWS = {2: 128, 3: 32}  # the side, by the number of axes
_THICKEST = {2: 24, 3: 12}  # the most pixels across a structure that leaves a window some context
_PIXELS = 32  # of each class in each image, to judge how they should be standardised
_MULTIPLE = 8  # window sides are multiples of this, since a network halves them three times


class Survey(NamedTuple):
    """Statistics of one image and its mask.

    `edges` counts each value's borders along each axis, and `pixels` samples each value's pixels.
    """

    name: str
    shape: tuple[int, ...]
    spacing: np.ndarray
    dtype: np.dtype
    moments: tuple[np.ndarray, np.ndarray]
    values: list[str]
    colours: list[str]
    areas: np.ndarray
    edges: np.ndarray
    alpha: str
    order: str
    white: str
    modalities: tuple[str, ...]
    pixels: list[np.ndarray]

    @classmethod
    def of(cls, name: str, scan: Scan, mask: Mask) -> "Survey":
        codes, count, edges = mask.codes, len(mask.values), []
        for axis in range(codes.ndim):
            along = codes.swapaxes(0, axis)
            differs = along[1:] != along[:-1]
            both = np.concatenate([along[1:][differs], along[:-1][differs]])
            edges.append(np.bincount(both, minlength=count))
        spacing = np.ones(codes.ndim) if scan.spacing is None else scan.spacing
        own = (scan.values.shape, spacing, scan.values.dtype, moments(scan.values, False))
        areas = np.bincount(codes.ravel(), minlength=count)
        places = tuple(np.random.RandomState(0).randint(codes.shape, size=(4096, codes.ndim)).T)
        pixels, drawn = scan.values[places], codes[places]
        return cls(
            name,
            *own,
            mask.values,
            mask.colours,
            areas,
            np.transpose(edges),
            mask.alpha,
            scan.order,
            mask.white,
            tuple(scan.modalities),
            [pixels[drawn == code][:_PIXELS].copy() for code in range(min(count, IGNORED))],
        )


def choose_format(surveys: Sequence[Survey], config: DataConfig) -> CaseFormat:
    first = surveys[0]
    if odd := [x for x in surveys if len(x.shape) != len(first.shape)]:
        raise CapsjaxError(f"Of {first.name} and {odd[0].name}, only one is a volume.")
    if known := [x.spacing for x in surveys if x.order]:  # an array has the usual voxel size
        usual = np.median(known, 0)
        surveys = [x if x.order else x._replace(spacing=usual) for x in surveys]
    by_alpha = {x.alpha: x.name for x in surveys}
    if HIDES in by_alpha and by_alpha.keys() & {OUTLINES, FADES}:
        raise CapsjaxError(
            f"{by_alpha[HIDES]} is wholly transparent, but has colours underneath. Save it as an "
            "empty mask, or without transparency."
        )
    ignored = stated(config, "ignore_label")
    on_black = any({"0", CLEAR} < {*x.values} for x in surveys)
    if ignored != CLEAR and not _has_black_class(surveys, config):
        surveys = [x._replace(values=without_alpha(x.values, on_black=on_black)) for x in surveys]
    palette = _palette(surveys, config)
    surveys = [x._replace(values=in_palette(x.values, x.colours, palette)) for x in surveys]
    areas, edges = Counter[str](), defaultdict(lambda: np.zeros(len(first.spacing)))
    for survey in surveys:
        for value, area, edge in zip(survey.values, survey.areas, survey.edges, strict=True):
            areas[value] += int(area)
            edges[value] += edge / survey.spacing
    if ignored:
        ignored = next((x for x, colour in palette.items() if colour == ignored), ignored)
        areas.pop(ignored, 0)
    # A value's mean run of pixels along each axis, in the units of the spacing.
    runs = {x: 2 * areas[x] / edges[x].clip(1e-9) for x in areas}
    spacing = np.median([x.spacing for x in surveys], axis=0)
    _check_values(surveys, {x: (run / spacing).max() for x, run in runs.items()}, config)

    black = next((x for x in areas if palette.get(x) == "0"), "0")
    ((largest, area),) = areas.most_common(1)
    white = "1" if all(x.white == "1" for x in surveys) else "255"
    is_on_white = palette.get(largest, largest) == white and area > 0.75 * areas.total()
    if is_on_white and white == "1" and not config.mask_threshold:
        raise Unclear(
            f"Masks such as {first.name} have one bit, and are mostly white. What marks an object?",
            {"white": {"mask_threshold": "1"}, "black": {"mask_threshold": NONE}},
        )
    background = black if black in areas and not is_on_white else largest
    background = CLEAR if CLEAR in areas else background
    values = sorted(areas, key=lambda x: (x != background, numbers_of(x)))
    sides = np.array([x.shape[:-1] * x.spacing / spacing for x in surveys])
    shrink = _shrink(np.median(sides, axis=0), spacing, min(map(min, runs.values())), config)
    needed = np.quantile(sides, 0.9, axis=0) / shrink
    window = np.minimum(needed, config.crop_size or _WINDOWS[len(spacing)])
    window = (_MULTIPLE * np.ceil(window.round(3) / _MULTIPLE)).astype(int).tolist()
    channels = Counter(x.shape[-1] for x in surveys)
    depth = 3 if channels.keys() == {1, 3} else channels.most_common(1)[0][0]
    modalities = max((x.modalities for x in surveys), key=len)
    is_pixels = depth in (1, 3) and not modalities and all(x.dtype == "u1" for x in surveys)
    statistics = _statistics(surveys, depth)
    is_shared = config.normalize == "per_channel"
    if not config.normalize and len(window) == 2:  # an MRI volume's scale is arbitrary
        is_shared = _needs_levels(surveys, values, statistics["deviation"])
    # A volume's integers are already in its units, unlike those that a DICOM file stores.
    is_wide = is_shared and len(window) == 2 and all(x.dtype.itemsize > 1 for x in surveys)
    are_floats = all(x.dtype.kind == "f" for x in surveys)
    order, *others = {x.order for x in surveys} - {""} or {ARRAYS}
    return CaseFormat(
        window[-2],
        window[-1],
        depth,
        values="pixels" if is_pixels else "raw",
        numbers=("float" if are_floats else "integer") if is_wide else "",
        window=tuple(window),
        spacing=tuple(spacing.tolist()),
        shrink=tuple(shrink.tolist()),
        mask_values=tuple(values),
        palette=tuple(palette.get(x, "") for x in values) if palette else (),
        voxel_order="" if len(window) < 3 else MIXED if others else order,
        uninverts_masks=True,
        fills_markers=True,
        on_black=on_black,
        modalities=modalities,
        **(statistics if is_shared else {}),
    )


def _has_black_class(surveys: Sequence[Survey], config: DataConfig) -> bool:
    """Whether black is one of several colours that are drawn on a transparent background."""

    def area(survey: Survey, value: str) -> int:
        return survey.areas[survey.values.index(value)] if value in survey.values else 0

    layers = [x for x in surveys if CLEAR in x.values]
    black, clear = (sum(area(x, value) for x in layers) for value in ("0", CLEAR))
    has_colours = any({*x.values} - {"0", CLEAR} for x in layers)
    if has_colours and black >= clear and config.ignore_label.lower() != NONE:
        if config.ignore_label or black > 10 * clear:  # only a margin is transparent
            return False
        raise Unclear(
            f"Masks such as {layers[0].name} have both transparent and black areas. Which are the "
            "background?",
            {
                "black, with transparent pixels unlabelled": {"ignore_label": TRANSPARENT},
                "the transparent ones, with black as a class": {"ignore_label": NONE},
            },
        )
    if not black:
        return False
    for solid in (x for x in surveys if not area(x, CLEAR) and 2 * area(x, "0") > x.areas.sum()):
        raise CapsjaxError(
            f"Black is a class in masks with a transparent background, but may be the background "
            f"of {solid.name}. Save the masks without transparency, with a value for each class."
        )
    return has_colours


def _palette(surveys: Sequence[Survey], config: DataConfig) -> dict[str, str]:
    """The colour of each mask number, commonest first. Empty if the masks' palettes disagree."""
    areas = Counter[tuple[str, str]]()
    for survey in surveys:
        for value, colour, area in zip(survey.values, survey.colours, survey.areas, strict=False):
            areas[value, colour] += int(area)
    pairs = [pair for pair, _ in areas.most_common()]
    if len({colour for _, colour in pairs}) < len(pairs):  # each file numbers its own colours
        return {}
    if len(palette := dict(pairs)) == len(pairs):
        return palette
    if config.mask_threshold:
        return {}
    number, colour = next(pair for pair in pairs if pair not in palette.items())
    raise Unclear(
        f"The masks' palettes show the number {number} as both {colour} and {palette[number]}. If "
        "the numbers are the classes, save the masks with one palette.",
        {
            "a class for each colour": {"mask_threshold": NONE},
            "one foreground class": {"mask_threshold": "1"},
        },
    )


def _check_values(surveys: Sequence[Survey], runs: dict[str, float], config: DataConfig) -> None:
    if len(runs) < 2:
        raise CapsjaxError(
            f"The training masks have only the value {first_few(runs)}, so nothing is marked."
        )
    levels = sorted(max(numbers_of(value)) for value in runs if value != CLEAR)
    fullest = max(surveys, key=lambda survey: len(survey.values))
    has = f"Masks such as {fullest.name} have the values {first_few(sorted(runs, key=numbers_of))}"
    as_classes = {"a class for each value": {"mask_threshold": NONE}} if len(runs) < IGNORED else {}
    is_counted = levels == list(range(len(levels)))
    if not config.mask_threshold or len(runs) >= IGNORED:
        are_close = any(x > 40 and y - x < 3 for x, y in itertools.pairwise(levels) if x != y)
        is_grey = not any("," in value for value in runs)
        thin = [run for run in runs.values() if run < 2.5]
        is_thin = len(runs) > 2 and (len(thin) > 1 or 1 in thin or (are_close and is_grey))
        is_thin |= len(runs) > 2 and any(x.alpha == FADES for x in surveys)
        is_jpeg = fullest.name.lower().endswith((".jpg", ".jpeg")) and len(runs) > 2
        if is_jpeg or (is_thin and not (is_counted and len(runs) < 32)):
            half = {"mask_threshold": f"{(levels[-1] + (levels[-1] > 1)) / 2:g}"}
            raise Unclear(
                f"{has}, and some seem stray, as when JPEG or resizing smears a mask. If there are "
                "several classes, save the masks again with one exact value for each.",
                {"one foreground class": half} | ({} if is_jpeg else as_classes),
            )
        if _may_be_rescaled(surveys):
            raise Unclear(
                f"{has}. Matplotlib scales each mask to its own values, so a class may have "
                "several colours. Unless you set vmin and vmax, save the masks again with Pillow.",
                as_classes,
            )
        highest, counts = np.array(
            [(max(map(numbers_of, x.values))[0], len(x.values)) for x in surveys]
        ).T
        are_numbered = (
            is_counted and np.median(counts / (highest + 1)) > 0.7 and len({*highest}) > 2
        )
        if len(runs) > 64 or (are_numbered and len(runs) > 5):
            raise Unclear(
                f"{has}, which may number objects and not classes.",
                {"one foreground class": {"mask_threshold": "1"}} | as_classes,
            )
    if not config.mask_threshold and len(runs) > 3 and {"1", "255"} <= runs.keys():
        ones = [x for x in surveys if "1" in x.values]
        if all(x.white == "1" for x in ones):
            raise CapsjaxError(
                f"{ones[0].name} has one bit, so its white is 1, and other masks' white is 255. "
                "Save all the masks with 8 bits."
            )
    is_highest = levels[-1] in (255, 65535)
    is_apart = is_highest and len(levels) > 2 and levels[-2] < max(2 * len(levels), 40)
    if config.ignore_label.lower() != NONE and (is_apart or levels[0] < 0):
        value = value_of(levels[-1 if is_apart else 0])
        raise Unclear(
            f"{has}, and {value} may mark pixels without a label.",
            {
                "ignoring those pixels": {"ignore_label": value},
                "a class of its own": {"ignore_label": NONE},
                "one foreground class of all above 0": {"mask_threshold": "1"},
            },
        )


def _may_be_rescaled(surveys: Sequence[Survey]) -> bool:
    """Whether masks from `plt.imsave` differ in their values, and all share a colour map's ends."""
    kinds = {frozenset(x.values): x.name for x in surveys if len(x.values) > 1}
    if len(kinds) > 1 and len(frozenset.intersection(*kinds)) > 1:
        with suppress(OSError), opened(min(kinds.values())) as image:
            return str(image.info.get("Software")).startswith("Matplotlib")
    return False


def _shrink(sides: np.ndarray, spacing: np.ndarray, run: float, config: DataConfig) -> np.ndarray:
    """Downsampling per axis, until the thinnest class suits a window or a typical input fits."""
    if config.image_size:
        return np.full(len(sides), sides.max() / np.max(config.image_size))
    side = max(config.crop_size or 0, _WINDOWS[len(sides)])
    thickest = _THICKEST[len(sides)] * side / _WINDOWS[len(sides)]
    shrink = min(run / thickest, (sides * spacing).max() / side) / spacing
    return np.where(shrink > 1.25, shrink, 1)


def _needs_levels(surveys: Sequence[Survey], values: list[str], unit: tuple[float, ...]) -> bool:
    """Whether a pixel's level tells its class, and tells it worse once its image is standardised.

    That happens with tiles that show only one class, since all of those then look alike.
    """
    points = []
    for case, survey in enumerate(surveys[:: len(surveys) // 200 + 1]):
        mean, deviation = (np.resize(x, len(unit)) for x in survey.moments)
        for value, pixels in zip(survey.values, survey.pixels, strict=False):
            for pixel in (np.resize(x, len(unit)) for x in pixels if value in values):
                own = (pixel - mean) / np.where(deviation > 0, deviation, 1)
                points.append((pixel / unit, own, value, case))
    if not points:  # only a few pixels have a label
        return False
    *levels, classes, cases = map(np.array, zip(*points, strict=True))
    shared, own = (separability(x, classes, cases) for x in levels)
    return shared > max(own + 0.1, (1 + own) / 2)  # clearly better, with half the errors


def _statistics(surveys: Sequence[Survey], channels: int) -> dict[str, Any]:
    means, deviations = np.stack([[np.resize(y, channels) for y in x.moments] for x in surveys], 1)
    deviation = np.sqrt(np.mean(deviations**2, 0) + means.var(0))
    deviation[deviation == 0] = 1
    levels = abs(means) + deviations
    floor = levels.min(0, where=levels > 0, initial=levels.max()) / 2
    found = {"mean": means.mean(0), "deviation": deviation, "floor": floor}
    return {name: tuple(x.tolist()) for name, x in found.items()}
