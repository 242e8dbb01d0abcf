"""Every table of a report, as a function of a `Study` or of a `Comparison`."""

import itertools
from typing import Any

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from capsjax.analysis.compared_tables import (
    COSTS,
    best_classes,
    compared_metrics,
    compared_robustness,
    cross_validation,
    duration,
    intervals,
    results,
    runs,
    settings,
)
from capsjax.analysis.comparison import Comparison
from capsjax.analysis.display import Format, Table
from capsjax.analysis.study import Study
from capsjax.data.labels import agree, class_counts
from capsjax.data.viewpoints import angles_of
from capsjax.errors import NotApplicable
from capsjax.runs.metrics import read_metrics
from capsjax.tasks import calibration
from capsjax.tasks.segmentation import by_case

__all__ = [
    "Table",
    "activations",
    "averages",
    "best_classes",
    "cases",
    "classes",
    "confusion",
    "cost",
    "cross_validation",
    "curves",
    "errors",
    "intervals",
    "layers",
    "metrics",
    "mistakes",
    "parse_tree",
    "reliability",
    "results",
    "robustness",
    "routing_effect",
    "runs",
    "settings",
    "viewpoints",
]

_METRICS: dict[str, Format] = {"precision": ".2%", "recall": ".2%", "f1": ".2%"}


def curves(study: Study) -> Table:
    """The run's log, a row for each logged step."""
    lines = read_metrics(study.classifier.folder)
    names = list(dict.fromkeys(["step", "epoch", *(name for line in lines for name in line)]))
    rows = [[line.get(name) for name in names] for line in lines]
    return Table(names, rows, [".6g"] * len(names), is_verbatim=True)


def classes(study: Study) -> Table:
    """Precision, recall and F1 of each class that has an image or a prediction."""
    *metrics, counts = _precision_and_recall(study, _present(study), None)
    rows = zip(
        _present(study), counts.astype(int).tolist(), *(x.tolist() for x in metrics), strict=True
    )
    named = [[study.class_names[label], *rest] for label, *rest in rows]
    return Table.of({"class": None, "images": ",", **_METRICS}, named)


def averages(study: Study) -> Table:
    """Macro and weighted averages over the classes that have images."""
    kinds = {"macro": "over classes (macro)", "weighted": "weighted by images"}
    if not (shown := [*study.members]):
        raise NotApplicable("No image has a label.")
    rows = [[y, *map(float, _precision_and_recall(study, shown, x)[:3])] for x, y in kinds.items()]
    if study.has_several_labels:
        return Table.of({"average": None, **_METRICS}, rows)
    accuracies = (study.evaluation.balanced_accuracy, study.evaluation.accuracy)
    rows = [[name, x, *rest] for (name, *rest), x in zip(rows, accuracies, strict=True)]
    return Table.of({"average": None, "accuracy": ".2%", **_METRICS}, rows)


def _present(study: Study) -> np.ndarray:
    both = np.concatenate([study.split.labels, study.task.decide(study.scores)])
    return np.flatnonzero(class_counts(both, len(study.evaluation.class_names)))


def _precision_and_recall(study: Study, labels: Any, average: str | None) -> Any:
    options: Any = {"labels": labels, "average": average, "zero_division": 0}
    return precision_recall_fscore_support(study.split.labels, study.predictions, **options)


def confusion(study: Study) -> Table:
    """Counts of images, with a row for each label and a column for each prediction.

    For multi-label data, each class's row counts its true and false positives and negatives.
    """
    names, counts = study.class_names, study.evaluation.confusion.tolist()
    if study.has_several_labels:
        outcomes = ("true_negatives", "false_positives", "false_negatives", "true_positives")
        rows = [
            [name, *absent, *shown] for name, (absent, shown) in zip(names, counts, strict=True)
        ]
        return Table.of({"class": None, **dict.fromkeys(outcomes, ",")}, rows)
    rows = [[name, *row] for name, row in zip(names, counts, strict=True)]
    heading = "label"
    while heading in names:  # a row's dict needs distinct keys
        heading += "_"
    return Table([heading, *names], rows, [None, *[","] * len(names)], is_verbatim=True)


def reliability(study: Study) -> Table:
    """The observed frequency in each of 15 bins of predicted probability."""
    if (probabilities := study.classifier.probabilities(study.scores)) is None:
        raise NotApplicable("The run has no probabilities. capsjax calibrate RUN fits them.")
    rows = list(calibration.reliability(probabilities, study.split.labels))
    return Table.of({"probability": ".1%", "frequency": ".1%", "claims": ","}, rows)


def mistakes(study: Study) -> Table:
    """Every wrong prediction, worst first. An image is named as by `Split.name_of`."""
    rows = []
    for row in study.mistakes.tolist():
        pair = [study.split.labels[row], study.predictions[row]]
        scores = [study.score_of(row, x) for x in pair]
        rows.append([study.split.name_of(row), *map(study.describe, pair), *scores])
    texts = dict.fromkeys(("image", "label", "prediction"))
    return Table.of({**texts, "label_score": ".3f", "prediction_score": ".3f"}, rows)


def errors(study: Study) -> Table:
    """Every image of a regression or a reconstruction, with the largest squared error first."""
    names, rows = study.class_names, []
    columns = [f"{name} {side}" for name in names for side in ("target", "prediction")]
    for row in study.mistakes.tolist():
        pairs = np.stack([study.split.labels[row], study.predictions[row]], -1) if names else []
        rows.append([study.split.name_of(row), float(study.errors[row]), *np.ravel(pairs).tolist()])
    formats = [None, *[".4g"] * (1 + len(columns))]
    return Table(["image", "error", *columns], rows, formats, is_verbatim=True)


def cases(study: Study) -> Table:
    """Dice and IoU by case and class, worst case first. A class with no pixels is left out."""
    names, rows = study.segmenter.class_names[1:], []
    figures = np.stack([*by_case(study.scores).values()], -1)
    for row in study.dice.argsort(kind="stable").tolist():
        for name, pair, pixels in zip(names, figures[row], study.scores[row].T[1:], strict=True):
            if pixels.any():
                rows.append([study.split.name_of(row), name, *pair.tolist(), *pixels[:2].tolist()])
    formats = {"image": None, "class": None, "dice": ".4f", "iou": ".4f"}
    return Table.of(formats | {"true_pixels": ",", "predicted_pixels": ","}, rows)


def activations(study: Study) -> Table:
    """Each capsule type's mean activation on the images of each class, by layer."""
    rows = [
        [layer, study.class_names[label], capsule, mean]
        for layer, values in study.activations.items()
        for label, members in study.members.items()
        for capsule, mean in enumerate(values[members].mean(0).tolist())
    ]
    return Table.of({"layer": None, "class": None, "capsule": "d", "activation": ".3f"}, rows)


def layers(study: Study) -> Table:
    """Each layer's share of dead capsules, and the entropy of its couplings, on the sample."""
    formats = {"layer": None, "capsules": ",", "mean_activation": ".3f", "dead": ".1%"}
    return Table.of(formats | {"coupling_entropy": ".4f"}, study.layers)


def parse_tree(study: Study, image: int | None = None) -> Table:
    """A row for each edge of `figures.parse_tree`."""
    levels, rows = study.parse_tree(study.clearest if image is None else image), []
    for above, level in itertools.pairwise(levels):
        names, parents = study.capsule_names(level), study.capsule_names(above)
        for child, parent in np.argwhere(level.couplings > 0):
            numbers = level.activations[child], level.shares[child], level.couplings[child, parent]
            rows.append([level.layer.name, names[child], parents[parent], *map(float, numbers)])
    formats = dict.fromkeys(("layer", "capsule", "parent"))
    return Table.of(formats | {"activation": ".3f", "share": ".2%", "coupling": ".3f"}, rows)


def routing_effect(study: Study) -> Table:
    """How the sample's predictions change when the same weights get uniform couplings."""
    uniform, routed = study.predictions_without_routing, study.predictions[study.sample_rows]
    was_right, is_right = (agree(x, study.sample.labels) for x in (uniform, routed))
    counts = {
        "images": len(routed),
        "changed": int(np.sum(~agree(uniform, routed))),
        "made_right": int(np.sum(is_right & ~was_right)),
        "made_wrong": int(np.sum(was_right & ~is_right)),
    }
    shares = {
        "accuracy_routed": float(is_right.mean()),
        "accuracy_uniform": float(was_right.mean()),
    }
    formats = dict.fromkeys(counts, ",") | dict.fromkeys(shares, ".2%")
    return Table.of(formats, [[*counts.values(), *shares.values()]])


def robustness(study: Study | Comparison) -> Table:
    """The sample's accuracy under rotation (degrees), shift (share of the side) and scale.

    For a comparison, each setting's mean of the accuracies that `capsjax robustness` measured.
    """
    if isinstance(study, Comparison):
        return compared_robustness(study)
    rows = [[change, *pair] for change, by in study.robustness.items() for pair in by.items()]
    return Table.of({"change": None, "amount": "g", "accuracy": ".2%"}, rows)


def viewpoints(study: Study) -> Table:
    """Accuracy by the camera's viewpoint, where the data records it."""
    right, rows = study.is_right, []
    for angle, values in sorted(angles_of(study.split).items()):
        for value in np.unique(values).tolist():
            seen = right[values == value]
            rows.append([angle, value, len(seen), float(seen.mean())])
    if not rows:
        raise NotApplicable("No column such as azimuth or view gives every image a viewpoint.")
    degrees = "g" if all(not isinstance(row[1], str) for row in rows) else None
    return Table.of({"angle": None, "degrees": degrees, "images": ",", "accuracy": ".2%"}, rows)


def cost(study: Study) -> Table:
    """Parameters, FLOPs, time and memory. For an unfinished run, only the parameters are known."""
    formats = COSTS | {"train_seconds": duration, "devices": None}
    known = study.summary or {"parameters": study.classifier.blueprint.parameter_count}
    return Table.of(formats, [[known.get(name) for name in formats]])


def metrics(subject: Study | Comparison) -> Table:
    """The task's metrics other than accuracy. For a comparison, each setting's mean over seeds."""
    if isinstance(subject, Comparison):
        return compared_metrics(subject)
    return Table.of({"metric": None, "value": "#.4g"}, list(subject.figures.metrics.items()))
