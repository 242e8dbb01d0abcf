"""Every table of a report, as a function of a `Study` or of a `Comparison`."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from capsjax.analysis.comparison import Comparison, Variant
from capsjax.analysis.display import Format, Table
from capsjax.analysis.study import Study
from capsjax.console import in_units
from capsjax.errors import NotApplicable
from capsjax.runs.metrics import read_metrics

__all__ = [
    "Table",
    "activations",
    "averages",
    "best_classes",
    "classes",
    "confusion",
    "cost",
    "curves",
    "layers",
    "metrics",
    "mistakes",
    "results",
    "robustness",
    "routing_effect",
    "runs",
    "settings",
    "viewpoints",
]


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e3:.1f} ms"


_METRICS: dict[str, Format] = {"precision": ".2%", "recall": ".2%", "f1": ".2%"}
_ACCURACIES: dict[str, Format] = {"test_accuracy": ".2%", "validation_accuracy": ".2%"}
_COSTS: dict[str, Format] = {
    "parameters": ",.0f",
    "flops": lambda count: f"{count / 1e6:,.2f} M",
    "seconds_per_step": _duration,
    "step_memory_bytes": in_units,
}


def curves(study: Study) -> Table:
    """The run's log, a row for each logged step."""
    lines = read_metrics(study.classifier.folder)
    names = dict.fromkeys(["step", "epoch", *(name for line in lines for name in line)], ".6g")
    return Table.of(names, [[line.get(name) for name in names] for line in lines])


def classes(study: Study) -> Table:
    """Precision, recall and F1 of each class that has an image or a prediction."""
    present = np.union1d(study.split.labels, study.predictions)
    *metrics, counts = _precision_and_recall(study, None)
    rows = zip(present, counts.astype(int).tolist(), *(x.tolist() for x in metrics), strict=True)
    named = [[study.class_names[label], *rest] for label, *rest in rows]
    return Table.of({"class": None, "images": ",", **_METRICS}, named)


def averages(study: Study) -> Table:
    """The accuracy, and the averages of the rows of `classes`."""
    kinds = {"macro": "over classes (macro)", "weighted": "weighted by images"}
    accuracies = (study.evaluation.balanced_accuracy, study.evaluation.accuracy)
    rows = [
        [name, accuracy, *map(float, _precision_and_recall(study, kind)[:3])]
        for (kind, name), accuracy in zip(kinds.items(), accuracies, strict=True)
    ]
    return Table.of({"average": None, "accuracy": ".2%", **_METRICS}, rows)


def _precision_and_recall(study: Study, average: str | None) -> Any:
    options: Any = {"average": average, "zero_division": 0}
    return precision_recall_fscore_support(study.split.labels, study.predictions, **options)


def confusion(study: Study) -> Table:
    """Counts of images, with a row for each label and a column for each prediction."""
    names, counts = study.class_names, study.evaluation.confusion.tolist()
    rows = [[name, *row] for name, row in zip(names, counts, strict=True)]
    return Table(["label", *names], rows, [None, *[","] * len(names)])


def mistakes(study: Study) -> Table:
    """Every wrong prediction, worst first. An image is its file, or its place in the split."""
    rows = []
    for row in study.mistakes.tolist():
        pair = [study.split.labels[row], study.predictions[row]]
        image = study.split.paths[row] if study.split.paths else row
        rows.append(
            [image, *(study.class_names[x] for x in pair), *study.scores[row, pair].tolist()]
        )
    texts = dict.fromkeys(("image", "label", "prediction"))
    return Table.of({**texts, "label_score": ".3f", "prediction_score": ".3f"}, rows)


def activations(study: Study) -> Table:
    """Each capsule type's mean activation on the images of each class, by layer."""
    rows = [
        [layer, study.class_names[label], capsule, mean]
        for layer, values in study.activations.items()
        for label in np.unique(study.split.labels)
        for capsule, mean in enumerate(values[study.split.labels == label].mean(0).tolist())
    ]
    return Table.of({"layer": None, "class": None, "capsule": "d", "activation": ".3f"}, rows)


def layers(study: Study) -> Table:
    """Each layer's share of dead capsules, and the entropy of its couplings, on the sample."""
    formats = {"layer": None, "capsules": ",", "mean_activation": ".3f", "dead": ".1%"}
    return Table.of(formats | {"coupling_entropy": ".4f"}, study.layers)


def routing_effect(study: Study) -> Table:
    """How the sample's predictions change when the same weights get uniform couplings."""
    uniform, routed = study.predictions_without_routing, study.predictions[study.sample_rows]
    was_right, is_right = uniform == study.sample.labels, routed == study.sample.labels
    counts = {
        "images": len(routed),
        "changed": int(np.sum(uniform != routed)),
        "made_right": int(np.sum(is_right & ~was_right)),
        "made_wrong": int(np.sum(was_right & ~is_right)),
    }
    shares = {
        "accuracy_routed": float(is_right.mean()),
        "accuracy_uniform": float(was_right.mean()),
    }
    formats = dict.fromkeys(counts, ",") | dict.fromkeys(shares, ".2%")
    return Table.of(formats, [[*counts.values(), *shares.values()]])


def robustness(study: Study) -> Table:
    """The sample's accuracy under rotation (degrees), shift (share of the side) and scale."""
    rows = [[change, *pair] for change, by in study.robustness.items() for pair in by.items()]
    return Table.of({"change": None, "amount": "g", "accuracy": ".2%"}, rows)


def viewpoints(study: Study) -> Table:
    """Accuracy by the camera's azimuth and elevation, which smallNORB records."""
    right, rows = study.predictions == study.split.labels, []
    for angle in ("azimuth", "elevation"):
        values = study.split.attributes.get(angle, np.zeros(0))
        for value in np.unique(values).tolist():
            seen = right[values == value]
            rows.append([angle, value, len(seen), float(seen.mean())])
    if not rows:
        raise NotApplicable("These images record no viewpoint. smallNORB's do.")
    return Table.of({"angle": None, "degrees": "g", "images": ",", "accuracy": ".2%"}, rows)


def cost(study: Study) -> Table:
    """What training measured. Of an unfinished run, only the parameters are known."""
    formats = _COSTS | {"train_seconds": _duration, "devices": None}
    known = study.summary or {"parameters": study.classifier.blueprint.parameter_count}
    return Table.of(formats, [[known.get(name) for name in formats]])


def results(comparison: Comparison) -> Table:
    """Each setting's mean accuracy and sample standard deviation over seeds, and its cost."""
    spread = {name + end: form for name, form in _ACCURACIES.items() for end in ("", "_sd")}
    rows = [
        [
            variant.name,
            len(variant.runs),
            *(x for name in _ACCURACIES for x in _mean_and_deviation(variant, name)),
            *(_mean_and_deviation(variant, name)[0] for name in _COSTS),
        ]
        for variant in comparison.variants
    ]
    return Table.of({"setting": None, "seeds": "d", **spread, **_COSTS}, rows)


def metrics(subject: Study | Comparison) -> Table:
    """The task's figures beside the accuracy; of a comparison, each setting's mean over seeds."""
    if isinstance(subject, Study):
        figures = subject.evaluation.metrics
        return Table.of({"metric": None, "value": ".4f"}, list(figures.items()))
    rows = [
        [variant.name, name, *(x for key in keys for x in _mean_and_deviation(variant, key))]
        for variant in subject.variants
        for name in dict.fromkeys(x for run in variant.runs for x in run.summary.get("metrics", ()))
        for keys in [(f"test_{name}", f"validation_{name}")]
    ]
    spread = dict.fromkeys(("test", "test_sd", "validation", "validation_sd"), ".4f")
    return Table.of({"setting": None, "metric": None, **spread}, rows)


def _mean_and_deviation(variant: Variant, name: str) -> Sequence[float | None]:
    values = [x for run in variant.runs if (x := run.summary.get(name)) is not None]
    mean = statistics.mean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def runs(comparison: Comparison) -> Table:
    """Each run's own figures."""
    formats = {**_ACCURACIES, "steps": ",", "seconds_per_step": _duration, "devices": None}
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
    if any(count != counts[0] for count in counts):
        raise NotApplicable("The runs' test splits differ, so their classes cannot be compared.")

    def mean(variant: Variant, name: str) -> float:
        return statistics.mean(x.summary["test_per_class"][name]["accuracy"] for x in variant.runs)

    accuracy = np.array([[mean(x, name) for name in counts[0]] for x in comparison.variants])
    best = accuracy > accuracy.max(0) - 1e-9
    won = (best / best.sum(0)).sum(1).tolist()
    rows = [[x.name, n, n / best.shape[1]] for x, n in zip(comparison.variants, won, strict=True)]
    return Table.of({"setting": None, "classes": ".1f", "share": ".1%"}, rows)
