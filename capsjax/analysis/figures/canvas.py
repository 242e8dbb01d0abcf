"""What the figures share: their style, and the escaping of names in labels."""

import functools
import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

WIDTH = 10  # inches; the report shows figures at their true size
WRONG = "#b2182b"
_IN_A_ROW = 6  # images
_MOST_CURVES = 6  # the most channels of a signal that are plotted

# The first font ships with Matplotlib. Missing glyphs come from the next installed font.
_FONTS = ("DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS")
_STYLE: Any = {
    "font.size": 9,
    "font.family": [*(x for x in _FONTS if x in font_manager.get_font_names()), "sans-serif"],
    "text.usetex": False,
    "text.parse_math": True,  # so `escaped` guards a name's dollar signs
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.05,
}

P = ParamSpec("P")


class _Figure(Figure):
    """Notebooks show a plain `Figure` only once pyplot has started."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draws in the project's style, and leaves Matplotlib's settings as they were."""

    @functools.wraps(draw)
    def in_style(*arguments: P.args, **options: P.kwargs) -> Figure:
        with mpl.rc_context(_STYLE):
            return draw(*arguments, **options)

    return in_style


def panels(rows: int, columns: int, height: float, width: float = WIDTH, **options: Any) -> Any:
    """A figure, and its axes as a two-dimensional array."""
    figure = _Figure(figsize=(width, height))
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def escaped(name: str, width: int = 32, lines: int = 1) -> str:
    """Escapes a name so it is not parsed as mathtext, wraps it, and shortens its middle to fit."""
    name = "".join(x if x.isprintable() else " " for x in name)
    if len(name) > (most := width * lines):
        name = f"{name[: most // 2]}…{name[len(name) - (most - 1) // 2 :]}"
    return textwrap.fill(name, width).replace("$", r"\$")


def chart(axes: Axes, x_label: str, y_label: str) -> None:
    """Names the axes of a line chart. Accuracies are shown as percentages."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    if "accuracy" in y_label:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def show_image(axes: Axes, pixels: np.ndarray, *, as_curves: bool = True) -> None:
    """Shows values in [0, 1]: three channels as RGB, others as their mean, one row as curves."""
    if len(pixels) == 1 and as_curves:
        axes.plot(pixels[0, :, :_MOST_CURVES], lw=0.7)
        axes.margins(x=0)
    else:
        pixels = pixels if pixels.shape[-1] == 3 else pixels.mean(-1)
        aspect = "auto" if pixels.shape[1] > 8 * len(pixels) else "equal"
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="none", aspect=aspect)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(len(pixels) == 1)


def captioned(images: np.ndarray, targets: Sequence[str], predictions: Sequence[str]) -> Figure:
    """A grid of images, each with its target above and its wrong prediction below."""
    lines = -(-len(images) // _IN_A_ROW)
    figure, axes = panels(lines, _IN_A_ROW, 2.25 * lines)
    for panel, pixels, above, below in zip(axes.flat, images, targets, predictions, strict=False):
        show_image(panel, pixels)
        panel.set_title(escaped(above, 23, 2), size=8, pad=3)
        panel.set_xlabel(escaped(below, 23, 2), size=8, color=WRONG, labelpad=3)
    for panel in axes.flat[len(images) :]:
        panel.set_axis_off()
    figure.get_layout_engine().set(hspace=0.1)
    return figure
