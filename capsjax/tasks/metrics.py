"""The usual classification metrics."""

import numpy as np
from jaxtyping import Bool, Float, Int


def usual_metrics(
    labels: Int[np.ndarray, " images"],
    predictions: Int[np.ndarray, " images"],
    scores: Float[np.ndarray, "images classes"],
) -> dict[str, float]:
    """ROC AUC, precision, recall and F1, as means over the classes.

    With two classes it adds sensitivity and specificity, taking the second class as positive.
    """
    from sklearn import metrics  # slow to import, and `predict` has no use for it

    present, figures = np.unique(labels), {}
    if len(present) > 1 and np.isfinite(scores).all():
        # Normalise: capsule lengths do not sum to 1, and one class's length ignores its rivals.
        shares = scores / np.maximum(scores.sum(-1, np.float64, keepdims=True), 1e-30)
        figures["auc"] = np.mean([_auc(shares[:, x], labels == x) for x in present])
    means = metrics.precision_recall_fscore_support(
        labels,
        predictions,
        average="macro",
        zero_division=0,  # pyright: ignore[reportArgumentType]
    )
    figures |= zip(("precision", "recall", "f1"), means, strict=False)
    for name, label in (("sensitivity", 1), ("specificity", 0)):
        if scores.shape[-1] == 2 and label in present:
            figures[name] = metrics.recall_score(labels == label, predictions == label)
    return {name: float(value) for name, value in figures.items()}


def multi_label_metrics(
    labels: Int[np.ndarray, "images classes"],
    predictions: Int[np.ndarray, "images classes"],
    scores: Float[np.ndarray, "images classes"],
) -> dict[str, float]:
    """Multi-label metrics. All but `*_match` and `micro_f1` are means over the classes present.

    `ranked_match` needs no threshold: an image's labels must have its highest scores.
    """
    from sklearn import metrics

    is_shown, is_predicted = labels == 1, predictions == 1
    lowest, rival = np.where(is_shown, scores, np.inf), np.where(is_shown, -np.inf, scores)
    figures = {
        "exact_match": np.mean((labels == predictions).all(1)),
        "ranked_match": np.mean(lowest.min(1) > rival.max(1)),
    }
    if len(present := np.flatnonzero(is_shown.any(0))):
        found, shown, said = (x.sum(0) for x in (is_shown & is_predicted, is_shown, is_predicted))
        figures["precision"] = np.mean(found[present] / np.maximum(said[present], 1))
        figures["recall"] = np.mean(found[present] / shown[present])
        figures["f1"] = np.mean(2 * found[present] / (said + shown)[present])
        figures["micro_f1"] = 2 * found.sum() / (said + shown).sum()
    if len(present) and np.isfinite(scores).all():
        precisions = [
            metrics.average_precision_score(is_shown[:, x], scores[:, x]) for x in present
        ]
        figures["mean_average_precision"] = np.mean(precisions)
        if mixed := [x for x in present if not is_shown[:, x].all()]:
            figures["auc"] = np.mean([_auc(scores[:, x], is_shown[:, x]) for x in mixed])
    return {name: float(value) for name, value in figures.items()}


def _auc(values: Float[np.ndarray, " images"], is_positive: Bool[np.ndarray, " images"]) -> float:
    """ROC AUC: the chance that a positive has a higher value than a negative, with ties as half.

    scikit-learn's version, run for every class, is too slow beside a GPU epoch of GTSRB.
    """
    negatives, positives = np.sort(values[~is_positive]), values[is_positive]
    below, up_to = (negatives.searchsorted(positives, side) for side in ("left", "right"))
    return np.mean(below + up_to) / (2 * len(negatives))
