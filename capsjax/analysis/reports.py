"""The contents of a run's report page and of a comparison's."""

import functools
import logging
from pathlib import Path
from typing import Any

from capsjax.analysis import figures, tables
from capsjax.analysis.comparison import Comparison
from capsjax.analysis.layers import DEAD_BELOW, method_of
from capsjax.analysis.page import Page, page_path
from capsjax.analysis.study import Study
from capsjax.config.schema import CLASSIFICATION, OWN, RECONSTRUCTION, REGRESSION, SEGMENTATION
from capsjax.config.validation import flatten
from capsjax.console import show_log
from capsjax.data.viewpoints import angles_of
from capsjax.errors import CapsjaxError, first_few
from capsjax.models import Network
from capsjax.models.heads import POOLING
from capsjax.paths import PathLike
from capsjax.runs.classifier import Classifier
from capsjax.runs.loading import load
from capsjax.runs.record import RECORD, SUMMARY
from capsjax.runs.storage import as_json, check_ours, check_writable, json_keys
from capsjax.search import TRIALS

logger = logging.getLogger(__name__)

_FLOPS = (
    "FLOPs are the multiply-adds of the equations as written, for one image, without a decoder."
)
_MEANS = "ROC AUC (each class against the rest), precision, recall and F1 are means over classes."
_CURVES = "Training values are means over the batches since the last point, with any augmentation."
_STEP = "Time (the median) and memory (on one device) are those of a training step."


def report(
    subject: PathLike | Classifier | Study | Comparison, output: PathLike | None = None
) -> Path:
    """Writes one self-contained HTML page, and its tables as CSV in a folder beside it.

    Args:
        subject: a run, a `Study` of one, or a `Comparison`, which also gets a JSON file.
        output: an HTML file, or a folder. By default `report.html` in the run's folder, or
            `comparison.html` in the current one.

    Returns:
        The page's path.
    """
    show_log()
    if isinstance(subject, Comparison):
        path = comparison_path(output or ".")
        results = {path.with_suffix(".json"): as_json(_results(subject))}
        _comparison_page(subject).write(path, ["csv", "md", "tex"], results)
    else:
        run = subject if isinstance(subject, Study | Classifier) else load(subject)
        path = report_path(run.classifier if isinstance(run, Study) else run, output)
        study = run if isinstance(run, Study) else Study(run)
        logger.info("Examining %s images of %s.", f"{len(study.split):,}", study.split_name)
        _run_page(study).write(path, ["csv"], {})
    return path


def report_path(classifier: Classifier, output: PathLike | None) -> Path:
    return page_path(output or classifier.folder, "report.html")


def comparison_path(output: PathLike) -> Path:
    path = page_path(output, "comparison.html")
    if (name := path.with_suffix(".json").name) in (RECORD, SUMMARY):
        raise CapsjaxError(f"{path} would get a {name}, as a run has. Choose another --output.")
    check_ours(path.with_suffix(".json"), lambda old: json_keys(old) == {"settings", "failures"})
    check_writable(path.with_suffix(".json"))
    return path


def _run_page(study: Study) -> Page:
    classifier, model = study.classifier, study.classifier.config.model
    head = f"{model.routing} routing"
    if model.routing == POOLING:
        head = "no routing" if model.architecture else "a pooling head"
    network = f"{model.architecture or f'a {model.backbone} backbone'} with {head}"
    network = "your own" if "network" in classifier.record.own else network
    network += ", after a spatial transformer" if model.spatial_transformer else ""
    page = Page(
        study,
        classifier.folder.resolve().name,
        f"{_headline(study)} The network is {network}, trained on "
        f"{Path(classifier.config.data.source).name or 'arrays'}, at step {classifier.step:,}.",
        config=flatten(classifier.config),
    )
    if study.summary is None:
        page.notices.append("This run has not finished, so its cost is not known in full.")
    if study.split_name == "the train split":
        page.notices.append("The network was trained on these images: they flatter it.")
    for add_section in _SECTIONS[classifier.record.targets.task]:
        add_section(page)
    page.add("Cost", "Size and speed", f"{_FLOPS} {_STEP}", table=tables.cost)
    return page


def _headline(study: Study) -> str:
    where = f"the {len(study.split):,} images of {study.split_name}"
    if not study.classifier.record.has_classes:
        first = [f"{name} {value:.4g}" for name, value in study.figures.metrics.items()][:3]
        return f"On {where}: {', '.join(first) or 'no metrics'}."
    accuracy, (low, high) = study.evaluation.accuracy, study.evaluation.interval
    return (
        f"{'Exact match' if study.has_several_labels else 'Accuracy'} {accuracy:.2%} (95% interval "
        f"{low:.2%} to {high:.2%}) on {where}, in {len(study.class_names):,} classes."
    )


def _add_figures(page: Page) -> None:
    add = functools.partial(page.add, "Results")
    add("Metrics", "The task's figures, over all these images.", table=tables.metrics)
    add("Curves", _CURVES, figure=figures.curves, table=tables.curves)


def _add_numbers(page: Page) -> None:
    add = functools.partial(page.add, "Results")
    text = "Right predictions lie on the dotted line. At most 2,000 images are drawn."
    add("Predictions against targets", text, figure=figures.predicted_values)
    text = "The targets are above each image, and the predictions below."
    add("Largest errors", text, figure=figures.largest_errors, table=tables.errors)


def _add_drawings(page: Page) -> None:
    add = functools.partial(page.add, "Results")
    text = "Below each reconstruction is its mean squared error."
    add("Reconstructions", text, figure=figures.drawings)
    text = "The images that the network draws worst, which may be unlike the others."
    add("Largest errors", text, figure=figures.largest_errors, table=tables.errors)


def _add_masks(page: Page) -> None:
    add = functools.partial(page.add, "Results")
    text = "Of a volume, the slice with the most true or predicted foreground is shown."
    add("Masks", f"A few cases, drawn at random. {text}", figure=figures.overlays)
    text = "The cases with the lowest Dice. The table has each class that a case has or is given."
    add("Worst cases", text, figure=figures.worst_cases, table=tables.cases)


def _add_results(page: Page) -> None:
    add = functools.partial(page.add, "Results")
    add("Averages", "F1 is also known as the Dice score.", table=tables.averages)
    if page.subject.evaluation.metrics:
        positive = page.subject.evaluation.positive
        note = f" The positive class is “{positive}”." if positive else ""
        add("Further metrics", _MEANS + note, table=tables.metrics)
    add("Loss and accuracy", _CURVES, figure=figures.curves, table=tables.curves)
    if page.subject.has_several_labels:
        add("Outcomes", "Each class is predicted, or not, by itself.", table=tables.confusion)
    else:
        text = "Each row counts where the images of one label went."
        add("Confusion matrix", text, figure=figures.confusion, table=tables.confusion)
    add(
        "By class",
        "Recall is the share of a class's images that is found. A class that is never predicted "
        "has precision 0.",
        table=tables.classes,
    )
    add(
        "Reliability",
        "Calibrated probabilities lie on the diagonal. A point's area grows with its images. On "
        "the images that they were fitted to, usually the validation split, they look too good.",
        figure=figures.reliability,
        table=tables.reliability,
    )
    add(
        "Worst mistakes",
        "The label is above each image and the prediction below, each with its score. The widest "
        "margins come first, and each pair of classes appears once while others remain. Dark "
        "images are brightened.",
        figure=figures.mistakes,
        table=tables.mistakes,
    )


def _add_evidence(page: Page) -> None:
    blueprint = page.subject.classifier.blueprint
    add = functools.partial(page.add, "Inside the network")
    placed = "A position is drawn at the centre of the pixels that it sees, which are many."
    if not isinstance(blueprint.abstract, Network):
        how = "It is the logit's gradient times the standardised image, at each pixel."
    elif (method := method_of(blueprint.abstract)) and method.sums_votes:
        how = (
            f"It is each position's votes, projected on the class's pose: an exact split. {placed}"
        )
    else:
        how = f"It is the score's gradient times the last layer's input, at each position. {placed}"
    add(
        "Evidence for the class",
        f"Red speaks for the predicted class, which is named below, and blue against it. {how}",
        figure=figures.evidence,
    )


def _add_capsules(page: Page) -> None:
    study, add = page.subject, functools.partial(page.add, "Inside the network")
    if not study.classifier.layer_shapes:
        add("Capsules", "", table=tables.layers)  # says why there are none
        return
    add(
        "Parse tree",
        "The most active capsules of the last layer, and below them those that gave them most, "
        "each with its activation. A line's width is the coupling times the lower capsule's "
        "activation, and each capsule's strongest line is blue. A dot marks the centre of the "
        "pixels that a capsule sees.",
        figure=figures.parse_tree,
        table=tables.parse_tree,
    )
    add(
        "Dead capsules and coupling entropy",
        f"On {_sample(study)}. A capsule is dead if its activation stays below {DEAD_BELOW} on all "
        "of them. Entropy is 1 if inputs spread evenly over the layer, and 0 if each picks one "
        "capsule.",
        table=tables.layers,
    )


def _add_class_capsules(page: Page) -> None:
    study, add = page.subject, functools.partial(page.add, "Inside the network")
    if not study.classifier.layer_shapes:
        return
    add(
        "Couplings",
        "How much more (red) or less (blue) each position sends to the predicted class than "
        "uniform couplings would, as a mean over capsule types.",
        figure=figures.couplings,
    )
    add(
        "Does routing change the prediction?",
        "What routing changes, against the same weights with uniform couplings, on "
        f"{_sample(study)}. "
        "The weights were trained with routing: to learn whether it helps, compare the run with "
        "one of model.routing=uniform.",
        table=tables.routing_effect,
    )
    add(
        "Activation by capsule and class",
        "The mean over positions and images. A capsule type that has specialised stands out in "
        "some rows only. Each layer's colours span its own range, which may be narrow.",
        figure=figures.activations,
        table=tables.activations,
    )
    add(
        "Reconstructions",
        "What the decoder draws from each predicted class's pose alone.",
        figure=figures.reconstructions,
    )
    if study.classifier.config.model.decoder:
        add(
            "Pose dimensions",
            "One reconstruction, as each dimension of the pose is varied alone.",
            figure=figures.pose_dimensions,
        )


def _add_robustness(page: Page) -> None:
    study, add = page.subject, functools.partial(page.add, "Robustness")
    add(
        "Rotation, shift and scale",
        f"Accuracy on {_sample(study)}. The dotted lines mark the unchanged images.",
        figure=figures.robustness,
        table=tables.robustness,
    )
    if angles_of(study.split):
        text = "Accuracy on all the images, by the camera's place."
        add("Viewpoint", text, figure=figures.viewpoints, table=tables.viewpoints)


_SECTIONS = {  # by task
    CLASSIFICATION: (
        _add_results,
        _add_evidence,
        _add_capsules,
        _add_class_capsules,
        _add_robustness,
    ),
    REGRESSION: (_add_figures, _add_numbers, _add_capsules),
    RECONSTRUCTION: (_add_figures, _add_drawings, _add_capsules),
    SEGMENTATION: (_add_figures, _add_masks),
    OWN: (_add_figures, _add_capsules),
}


def _sample(study: Study) -> str:
    if len(study.sample) == len(study.split):
        return f"all {len(study.split):,} images"
    evenly = ", drawn evenly from the classes" * study.classifier.record.has_classes
    return f"a sample of {len(study.sample):,} images{evenly}"


def _comparison_page(comparison: Comparison) -> Page:
    runs, count = comparison.runs, len(comparison.variants)
    name, deciding = comparison.figures[0], comparison.deciding_figure.replace("_", " ")
    title = "Accuracy" if name == "accuracy" else name.upper()
    sources = dict.fromkeys(Path(run.record.config.data.source).name or "arrays" for run in runs)
    lead = (
        f"{len(runs)} run{'s' * (len(runs) != 1)} of {count} setting{'s' * (count != 1)} on "
        f"{', '.join(sources)}, in the order given. Choose a setting by its validation {deciding}, "
        f"and report its test {deciding}."
    )
    page = Page(comparison, "Comparison", lead, notices(comparison))
    add = functools.partial(page.add, "Results")
    if comparison.cross_validations:
        add(
            "Cross-validation",
            "The mean over folds, and its difference from the setting without routing. The 95% "
            "intervals allow for the training images that the folds share.",
            table=tables.cross_validation,
        )
    add(
        f"{title} and cost",
        f"The mean ± the sample standard deviation over seeds. {_FLOPS} {_STEP}",
        table=tables.results,
    )
    add(
        "Against the control",
        "The mean over seeds, and its difference from the setting without routing. The "
        "95% intervals, Student's and Welch's, cover the seeds' chance but not the test split's. "
        "Among many rows, one in twenty may miss by chance.",
        table=tables.intervals,
    )
    if any(run.robustness for run in runs):
        add(
            "Robustness",
            "Accuracy on the images as they are (clean) and under affine changes; and on a "
            "sample of them, as it is and under FGSM and PGD of each strength.",
            table=tables.robustness,
        )
    if any(run.summary.get("metrics") for run in runs):
        text = _MEANS if name == "accuracy" else "The mean ± the deviation over seeds."
        add("Further metrics", text, table=tables.metrics)
    add(
        "Curves",
        "The mean over seeds, in a band from the lowest to the highest. Routings may train on "
        "different losses, whose values cannot be compared. An erratic setting is dotted, and may "
        "leave the axis.",
        figure=figures.compared_curves,
    )
    add(
        f"{title} against FLOPs",
        "Cheap settings lie towards the left. Bars show one standard deviation each way.",
        figure=figures.accuracy_against_flops,
    )
    if name == "accuracy":
        text = (
            "The classes on which each setting has the best mean test accuracy. Ties share a class."
        )
        add("Share of best classes", text, table=tables.best_classes)
    add = functools.partial(page.add, "Runs")
    add("Settings", "The keys that differ. A dash is the default.", table=tables.settings)
    add("Each run", "To look inside one, run capsjax report on its folder.", table=tables.runs)
    return page


def notices(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the comparison."""
    runs = comparison.runs
    found = [f"Left out {_place(folder)}: {why}" for folder, why in comparison.failures.items()]
    splits = {(run.record.config.data.fold, run.record.fingerprint) for run in runs}
    are_folds = len({fold for fold, _ in splits} - {None}) == len(splits)
    if len({x for _, x in splits}) > 1 and not (are_folds and comparison.cross_validations):
        found.append("The runs differ in their data: its images, their size, or the splits.")
    pooled = [fold.name for folds in comparison.cross_validations.values() for fold in folds]
    lone = [x.name for x in comparison.variants if x.fold is not None and x.name not in pooled]
    if pooled and lone:
        found.append(
            f"Cross-validation leaves out {'; '.join(lone)}: other folds are missing or repeated."
        )
    by_callback = (run for run in runs if not run.record.config.train.target_accuracy)
    ended = [_place(run.folder) for run in by_callback if "ended_by" in run.summary]
    if ended and len(runs) > 1:
        found.append(
            f"{first_few(ended)} ended early. All runs of a sweep share its callbacks, so one that "
            "keeps state must reset it when a run begins."
        )
    if len({run.summary.get("devices") for run in runs}) > 1:
        found.append("The runs used different devices, so step time and memory do not compare.")
    tests = [run.robustness for run in runs]
    if len({str([x.get("protocol"), sorted(x.get("figures", ()))]) for x in tests}) > 1:
        found.append(
            "Robustness was measured on different images, at different strengths, or not for "
            "every run."
        )
    if others := sorted({x["protocol"]["images"] for x in tests if x} - {"the test split"}):
        found.append(f"Robustness was measured on {' and '.join(others)}, not on the test split.")
    if any(len(variant.runs) == 1 for variant in comparison.variants):
        found.append("With one seed, a setting has no spread: a small difference may be chance.")
    return found


def _place(folder: Path) -> str:
    return "/".join(folder.parts[-3:]) if folder.parent.name == TRIALS else folder.name


def _results(comparison: Comparison) -> dict[str, Any]:
    variants = [
        {
            **{name: x for name, x in row.items() if name not in variant.settings},
            "config": variant.settings,
            "runs": [
                {"folder": str(run.folder), "seed": run.record.config.seed, **run.summary}
                | ({"robustness": run.robustness["figures"]} if run.robustness else {})
                for run in variant.runs
            ],
        }
        for row, variant in zip(tables.results(comparison), comparison.variants, strict=True)
    ]
    failures = {str(folder): why for folder, why in comparison.failures.items()}
    return {"settings": variants, "failures": failures}
