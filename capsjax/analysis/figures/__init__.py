"""Every figure of a report, as a function of a `Study` or of a `Comparison`.

Each returns a Matplotlib `Figure`, which a notebook shows and `savefig` writes. pyplot is not used.
"""

from capsjax.analysis.figures.charts import (
    activations,
    confusion,
    curves,
    reliability,
    robustness,
    viewpoints,
)
from capsjax.analysis.figures.errors import drawings, largest_errors, predicted_values
from capsjax.analysis.figures.examples import (
    couplings,
    evidence,
    mistakes,
    pose_dimensions,
    reconstructions,
)
from capsjax.analysis.figures.masks import overlays, worst_cases
from capsjax.analysis.figures.tree import parse_tree
from capsjax.analysis.figures.variants import accuracy_against_flops, compared_curves

__all__ = [
    "accuracy_against_flops",
    "activations",
    "compared_curves",
    "confusion",
    "couplings",
    "curves",
    "drawings",
    "evidence",
    "largest_errors",
    "mistakes",
    "overlays",
    "parse_tree",
    "pose_dimensions",
    "predicted_values",
    "reconstructions",
    "reliability",
    "robustness",
    "viewpoints",
    "worst_cases",
]
