"""The parse tree of one image."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from capsjax.analysis.figures.canvas import WIDTH, WRONG, escaped, panels, show_image, styled
from capsjax.analysis.maps import measure_maps, over_pixels
from capsjax.analysis.parse_tree import Level
from capsjax.analysis.study import Study
from capsjax.models.spatial_transformer import Transforms

# In inches, which are also the axes' units, so labels keep their room in a deep tree.
_MARGIN, _IMAGE, _LABEL, _LEVEL = 1.3, 0.62, 0.34, 1.75
_MOST_PIXELS = 64  # along an image's side, since the page holds a copy for each capsule


@styled
def parse_tree(study: Study, image: int | None = None) -> Figure:
    """Which capsules fed which, for row `image` of the study's split (default: a clear image)."""
    image = study.clearest if image is None else image
    levels, split = study.parse_tree(image), study.split.take(np.array([image]))
    height = (len(levels) - 1) * _LEVEL + _IMAGE + _LABEL
    figure, [[axes]] = panels(1, 1, height + 0.4)
    axes.set(xlim=(0, WIDTH), ylim=(height, 0))
    name = escaped(study.short_name(image))
    axes.set_title(f"Image {name}, labelled “{escaped(study.describe(split.labels[0]))}”")
    axes.set_axis_off()
    pixels, parents = study.pixels(split)[0], np.empty(0)
    is_aligned = study.classifier.config.model.spatial_transformer
    transforms = measure_maps(study.classifier, split.images[:]).transforms if is_aligned else None
    for depth, level in enumerate(levels):
        top, count = depth * _LEVEL, len(level.places)
        pulls = np.maximum(level.couplings, 0) * level.activations[:, None]
        # Each capsule stands near its parents, so that few lines cross.
        order = np.argsort(pulls @ parents / np.maximum(pulls.sum(1), 1e-30), kind="stable")
        across = _MARGIN + (np.argsort(order) + 0.5) * (WIDTH - _MARGIN) / max(count, 1)
        for child, parent in zip(*np.nonzero(pulls), strict=True):
            is_main = pulls[child, parent] == pulls[child].max()
            axes.plot(
                [across[child], parents[parent]],
                [top, top - _LEVEL + _IMAGE + _LABEL],
                color="#2166ac" if is_main else "0.75",
                lw=3 * pulls[child, parent] / pulls.max(),
                zorder=1 + is_main,
            )
        shown = f"{count} of {level.layer.activations.size:,}"
        share = f"\ngive {level.shares.sum():.1%} of\nthe input above" if depth else ""
        axes.text(0, top, f"{escaped(level.layer.name, 14)}\n{shown}{share}", va="top")
        spots = _spots(study, level, -1 - depth, transforms)
        for x, name, activation, spot in zip(
            across, study.capsule_names(level), level.activations, spots, strict=True
        ):
            _image(axes, x, top, pixels, spot)
            label = f"{escaped(name, 16 if depth else 32)}\n{activation:.2f}"
            axes.text(x, top + _IMAGE + 0.04, label, size=8, ha="center", va="top")
        parents = across
    return figure


def _spots(
    study: Study, level: Level, place: int, transforms: Transforms | None
) -> list[np.ndarray | None]:
    """For each capsule on a map, the pixel (row, column) at the centre of its receptive field."""
    shape = level.layer.activations.shape[1:]
    if len(shape) != 3 or shape[:2] == (1, 1) or not len(level.places):
        return [None] * len(level.places)
    cells = np.arange(shape[0] * shape[1]) == level.places[:, None] // shape[2]
    transforms = None if transforms is None else np.repeat(transforms, len(cells), 0)
    drawn = over_pixels(study.classifier, 1.0 * cells.reshape(-1, *shape[:2]), transforms, place)
    return [np.argwhere(x == x.max()).mean(0) if x.any() else None for x in drawn]


def _image(axes: Axes, x: float, top: float, pixels: np.ndarray, spot: np.ndarray | None) -> None:
    inset = axes.inset_axes((x - _IMAGE / 2, top, _IMAGE, _IMAGE), transform=axes.transData)
    step = -(-max(pixels.shape[:2]) // _MOST_PIXELS)
    show_image(inset, pixels[::step, ::step] / max(pixels.max(), 1 / 255), as_curves=False)
    if spot is not None:
        inset.plot(*spot[::-1] / step, "o", color=WRONG, mec="white", ms=7, clip_on=False)
