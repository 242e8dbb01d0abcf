"""Reports, diagnostics and comparisons. docs/analysis.md explains each figure and table."""

from capsjax.analysis import figures, tables
from capsjax.analysis.comparison import Comparison, compare, sweep
from capsjax.analysis.reports import report
from capsjax.analysis.robustness import measure_robustness
from capsjax.analysis.study import Study
from capsjax.errors import NotApplicable

__all__ = [
    "Comparison",
    "NotApplicable",
    "Study",
    "compare",
    "figures",
    "measure_robustness",
    "report",
    "sweep",
    "tables",
]
