"""The tables of a comparison."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from capsjax.analysis.comparison import Comparison, Variant
from capsjax.analysis.display import Format, Table
from capsjax.console import in_units
from capsjax.errors import NotApplicable
from capsjax.intervals import Estimate, difference_of, mean_of, over_folds
from capsjax.tasks.evaluation import figure_format, figure_range


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e3:.1f} ms"


COSTS: dict[str, Format] = {
    "parameters": ",.0f",
    "flops": lambda count: f"{count / 1e6:,.2f} M",
    "seconds_per_step": duration,
    "step_memory_bytes": in_units,
}
_ENDS = ("", "_low", "_high")
_UNCHANGED = ("clean", "sample")


def _figures(comparison: Comparison) -> dict[str, Format]:
    splits = ("test", "validation")
    return {f"{split}_{x}": figure_format(x) for x in comparison.figures for split in splits}


def results(comparison: Comparison) -> Table:
    """Each setting's main metrics, with their standard deviations over seeds, and its cost.

    Each tuned key has a column of the chosen values.
    """
    tuned = dict.fromkeys(key for run in comparison.runs for key in run.tuned)
    figures = _figures(comparison)
    rows = [
        [
            variant.name,
            *(_chosen(variant, key) for key in tuned),
            len(variant.runs),
            *_spreads(variant, figures),
            *(mean_of(_values(variant, name)).value for name in COSTS),
        ]
        for variant in comparison.variants
    ]
    return Table.of(
        {"setting": None, **tuned, "seeds": "d", **_with_deviations(figures), **COSTS}, rows
    )


def _chosen(variant: Variant, key: str) -> Any:
    """A value of None that won is written out, since an empty cell means that the key is idle."""
    value = variant.settings.get(key)
    return "None" if value is None and key in variant.runs[0].tuned else value


def compared_metrics(comparison: Comparison) -> Table:
    rows = [
        [variant.name, name, *_spreads(variant, [f"test_{name}", f"validation_{name}"])]
        for variant in comparison.variants
        for name in dict.fromkeys(x for run in variant.runs for x in run.summary.get("metrics", ()))
    ]
    spread = _with_deviations({"test": "#.4g", "validation": "#.4g"})
    return Table.of({"setting": None, "metric": None, **spread}, rows)


def compared_robustness(comparison: Comparison) -> Table:
    if not (names := _robustness_names(comparison)):
        raise NotApplicable("capsjax compare --robustness measures it, or capsjax robustness RUN.")
    rows = [[variant.name, *_spreads(variant, names)] for variant in comparison.variants]
    return Table.of({"setting": None, **_with_deviations(dict.fromkeys(names, ".1%"))}, rows)


def intervals(comparison: Comparison) -> Table:
    """Each metric's mean over seeds and its difference from the control, with 95% intervals."""
    names, rows, are_shares = [], [], comparison.are_shares
    for figure in comparison.figures:
        is_tested = any(_values(variant, f"test_{figure}") for variant in comparison.variants)
        names.append(f"{'test' if is_tested else 'validation'}_{figure}")
    for name in [*names, *(x for x in _robustness_names(comparison) if x not in _UNCHANGED)]:
        bounds = figure_range(name, is_share=are_shares)
        for variant in comparison.variants:
            values, control = _values(variant, name), comparison.control_of(variant)
            mean = mean_of(values, bounds)
            gap = difference_of(values, _values(control, name) if control else [], bounds)
            rows.append([name, variant.name, len(values), *mean, control and control.name, *gap])
    return _estimates("seeds", rows, are_shares=are_shares)


def cross_validation(comparison: Comparison) -> Table:
    """Each test metric's mean over folds, and its difference from the control, fold by fold.

    A fold counts with its mean over seeds. The 95% intervals are Nadeau and Bengio's (2003).
    """
    if not (settings := comparison.cross_validations):
        raise NotApplicable("No setting has a run of every fold. data.folds makes them.")
    rows, are_shares = [], comparison.are_shares
    for name in (f"test_{figure}" for figure in comparison.figures):
        means = {x: [mean_of(_values(fold, name)).value for fold in y] for x, y in settings.items()}
        scores = {x: np.array(y, float) for x, y in means.items() if None not in y}
        for setting, values in scores.items():
            controls = [*map(comparison.control_of, settings[setting])]
            control = next((x for x in scores if settings[x] == controls), None)
            mean = over_folds(values.tolist(), figure_range(name, is_share=are_shares))
            gap = over_folds((values - scores[control]).tolist()) if control else Estimate()
            rows.append([name, setting, len(values), *mean, control, *gap])
    return _estimates("folds", rows, are_shares=are_shares)


def _estimates(count: str, rows: list[list[Any]], *, are_shares: bool) -> Table:
    of_mean, of_difference = (".2%", _points) if are_shares else ("#.4g", "+#.3g")
    formats: dict[str, Format] = {"figure": None, "setting": None, count: "d"}
    formats |= {f"mean{end}": of_mean for end in _ENDS} | {"control": None}
    return Table.of(formats | {f"difference{end}": of_difference for end in _ENDS}, rows)


def _points(share: float) -> str:
    return f"{100 * share:+.2f}".replace("-", "−")


def _robustness_names(comparison: Comparison) -> list[str]:
    return list(
        dict.fromkeys(x for run in comparison.runs for x in run.robustness.get("figures", ()))
    )


def _values(variant: Variant, name: str) -> list[float]:
    figures = (run.robustness.get("figures", {}) | run.summary for run in variant.runs)
    return [value for each in figures if (value := each.get(name)) is not None]


def _spreads(variant: Variant, names: Iterable[str]) -> Iterator[float | None]:
    """Each figure's mean over seeds, followed by its standard deviation."""
    for name in names:
        values = _values(variant, name)
        yield statistics.mean(values) if values else None
        yield statistics.stdev(values) if len(values) > 1 else None


def _with_deviations(formats: Mapping[str, Format]) -> dict[str, Format]:
    return {name + end: form for name, form in formats.items() for end in ("", "_sd")}


def runs(comparison: Comparison) -> Table:
    """The metrics of each individual run."""
    formats = {**_figures(comparison), "steps": ",", "seconds_per_step": duration, "devices": None}
    rows = [
        [variant.name, run.record.config.seed, *map(run.summary.get, formats), str(run.folder)]
        for variant in comparison.variants
        for run in variant.runs
    ]
    return Table.of({"setting": None, "seed": "d", **formats, "folder": None}, rows)


def settings(comparison: Comparison) -> Table:
    """The config keys in which the settings differ."""
    keys = dict.fromkeys(["setting", *comparison.variants[0].settings])
    return Table.of(keys, [[x.name, *x.settings.values()] for x in comparison.variants])


def best_classes(comparison: Comparison) -> Table:
    """The share of classes on which each setting has the best mean test accuracy.

    Settings that tie share the class equally, as in Table 9 of Hollósi et al. (2023).
    """
    if len(comparison.variants) == 1:
        raise NotApplicable("With one setting, there is no other to beat on any class.")
    results = [run.summary.get("test_per_class") or {} for run in comparison.runs]
    if not all(results):
        raise NotApplicable("Accuracy by class is kept for the test split, and a run has none.")
    counts = [{name: row["examples"] for name, row in result.items()} for result in results]
    # Stratified folds have equal counts. A fingerprint alone also differs with the images' size.
    records = [run.record for run in comparison.runs]
    origins = {(x.config.data.source, x.config.data.fold) for x in records}
    has_other_images = len(origins) > 1 and len({x.fingerprint for x in records}) > 1
    if has_other_images or any(count != counts[0] for count in counts):
        raise NotApplicable("The runs' test splits differ, so their classes cannot be compared.")

    def mean(variant: Variant, name: str) -> float:
        return statistics.mean(x.summary["test_per_class"][name]["accuracy"] for x in variant.runs)

    accuracy = np.array([[mean(x, name) for name in counts[0]] for x in comparison.variants])
    best = accuracy > accuracy.max(0) - 1e-9
    won = (best / best.sum(0)).sum(1).tolist()
    rows = [[x.name, n, n / best.shape[1]] for x, n in zip(comparison.variants, won, strict=True)]
    return Table.of({"setting": None, "classes": ".1f", "share": ".1%"}, rows)
