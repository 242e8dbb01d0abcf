"""The measurements of one run, each made once, when a figure or table first needs it."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from capsjax.analysis import warps
from capsjax.analysis.layers import Layer, measure_layers, predict_without_routing
from capsjax.analysis.maps import Maps, measure_maps
from capsjax.analysis.parse_tree import Level, parse_tree
from capsjax.data import Split
from capsjax.data.dataset import SPLITS
from capsjax.data.labels import Labels, agree, as_rows
from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import CapsjaxError, NotApplicable
from capsjax.models.blueprint import Weights
from capsjax.models.capsule_layers import CapsuleLayer, widened
from capsjax.models.spec import BuildNetwork
from capsjax.paths import PathLike
from capsjax.runs.classifier import Classifier
from capsjax.runs.loading import load
from capsjax.runs.record import SUMMARY
from capsjax.runs.segmenter import Segmenter
from capsjax.runs.storage import read_json
from capsjax.tasks import BaseTask, MultiLabel, Reconstruction, Regression, Task
from capsjax.tasks.evaluation import Evaluation, Figures
from capsjax.tasks.segmentation import by_case

Rows = Int[np.ndarray, " rows"]

_SHOWN = 8


class Study:
    """A run and the labelled images to examine it on: what `figures` and `tables` take.

    Args:
        run: the run folder, finished or not, or what `capsjax.load` returned.
        labelled: "train", "validation" or "test", or the path of a labelled folder, CSV or npz
            file. By default the test split, or else the validation split, or else the training one.
        routing, network, task, allow_import: as for `capsjax.load`.
        source: where the run's own data is now, if it has moved or was given as arrays.
        sample: the most images that the slower diagnostics use, drawn evenly from the classes.
    """

    def __init__(
        self,
        run: PathLike | Classifier,
        labelled: PathLike | None = None,
        *,
        routing: str | type | None = None,
        network: BuildNetwork | None = None,
        task: BaseTask | None = None,
        allow_import: bool = False,
        source: Any = None,
        sample: int = 400,
    ) -> None:
        if not isinstance(sample, int | np.integer) or sample < 1:
            raise CapsjaxError(f"sample must be a whole number of at least 1, not {sample!r}.")
        if not isinstance(run, Classifier):
            run = load(run, routing=routing, network=network, task=task, allow_import=allow_import)
        run.check_current()
        self.classifier = run
        self.class_names = run.class_names
        path = run.folder / SUMMARY
        self.summary = read_json(path) if path.exists() else None
        self.split_name, self.split = _named_split(run, labelled, source)
        self._strata = run.task.strata(self.split.labels)
        self.sample_rows = stratified(self._strata, sample)
        self.sample = self.split.take(self.sample_rows)
        self._probe = jax.jit(self._scores_and_activations)

    @property
    def task(self) -> Task:
        """The run's task. Raises `NotApplicable` unless it has classes."""
        if not isinstance(task := self.classifier.task, Task):
            raise NotApplicable(f"This needs classes, and the run's task is {task.kind}.")
        return task

    @property
    def segmenter(self) -> Segmenter:
        if not isinstance(self.classifier, Segmenter):
            raise NotApplicable("This run predicts no masks.")
        return self.classifier

    @property
    def has_several_labels(self) -> bool:
        return isinstance(self.task, MultiLabel)

    @functools.cached_property
    def scores(self) -> Float[np.ndarray, "images classes"]:
        if isinstance(self.classifier, Segmenter):
            return self.classifier.scores_and_poses(self.split)[0]
        return self._whole_split[0]

    @functools.cached_property
    def predictions(self) -> Labels:
        return self.classifier.task.decide(self.scores)

    @functools.cached_property
    def figures(self) -> Evaluation | Figures:
        return self.classifier.evaluation_of(self.split.labels, self.scores)

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        """The classification metrics. Raises `NotApplicable` for a task without classes."""
        _ = self.task
        return cast(Evaluation, self.figures)

    @functools.cached_property
    def is_right(self) -> Bool[np.ndarray, " images"]:
        return agree(self.task.decide(self.scores), self.split.labels)

    @functools.cached_property
    def members(self) -> dict[int, Rows]:
        """For each class that has images, their rows."""
        columns = enumerate(as_rows(self.split.labels, len(self.evaluation.class_names)).T)
        return {label: np.flatnonzero(column) for label, column in columns if column.any()}

    @functools.cached_property
    def mistakes(self) -> Rows:
        """The rows of wrong predictions, worst first. Without classes, every row by its error."""
        if not self.classifier.record.has_classes:
            return np.argsort(-self.errors, kind="stable")
        rows = np.flatnonzero(~self.is_right)
        margins = self.task.distance_to_mistake(
            jnp.asarray(self.scores[rows]), jnp.asarray(self.split.labels[rows])
        )
        return rows[np.argsort(np.asarray(margins), kind="stable")]

    @functools.cached_property
    def errors(self) -> Float[np.ndarray, " images"]:
        """Each image's mean squared error; for regression, of the standardised targets."""
        if isinstance(task := self.classifier.task, Reconstruction):
            return self.scores
        if not isinstance(task, Regression):
            raise NotApplicable("Only regression and reconstruction have an error for each image.")
        errors = (self.predictions - self.split.labels).reshape(len(self.split), -1)
        return np.square(errors / task.spec.statistics["deviation"]).mean(1)

    @functools.cached_property
    def dice(self) -> Float[np.ndarray, " images"]:
        """Each case's mean Dice over classes; 1 if it has no true or predicted foreground."""
        _ = self.segmenter
        return np.ma.masked_invalid(by_case(self.scores)["dice"]).mean(1).filled(1)

    def short_name(self, row: int) -> str:
        return str(self.split.name_of(row)).rpartition("/")[2]

    def describe(self, label: Any) -> str:
        """A label or a prediction in words."""
        if not self.classifier.record.has_classes:
            return ", ".join(f"{x:.4g}" for x in np.ravel(label)[:8]) or "(no label)"
        names = self.task.label_names(label, self.class_names)
        return names if isinstance(names, str) else " + ".join(names) or "(no class)"

    def score_of(self, row: int, label: Any) -> float:
        """An image's score for a label or a prediction. For several classes, their lowest score."""
        scores = self.scores[row, np.flatnonzero(label) if self.has_several_labels else [label]]
        return float(scores.min()) if len(scores) else 0.0

    @functools.cached_property
    def activations(self) -> dict[str, Float[np.ndarray, "images types"]]:
        """Each capsule type's mean activation over positions, by layer, except the class layer."""
        return {x.name: np.asarray(x.activations) for x in widened(self._whole_split[1])}

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return measure_layers(self.classifier, self.sample.images[:])

    @functools.cached_property
    def predictions_without_routing(self) -> Int[np.ndarray, " sample"]:
        _ = self.task
        return predict_without_routing(self.classifier, self.sample.images[:])

    @functools.cached_property
    def robustness(self) -> dict[str, dict[float, float]]:
        """The sample's accuracy, by kind of change and by its amount."""

        def accuracy(change: str, amount: float) -> float:
            if amount == warps.UNCHANGED[change]:
                return float(self.is_right[self.sample_rows].mean())
            origins = warps.origins(self.sample.images.shape[1:3], **{change: amount})
            scores, _ = self.classifier.map(
                lambda weights, images: self._probe(weights, warps.warp(images, origins)),
                [self.sample.images],
                len(self.sample),
            )
            return float(agree(self.task.decide(scores), self.sample.labels).mean())

        return {
            change: {amount: accuracy(change, amount) for amount in amounts}
            for change, amounts in warps.AMOUNTS.items()
            if change != "rotation" or self.sample.images.shape[1] > 1
        }

    @functools.cached_property
    def shown(self) -> Split:
        """The few images that figures show, drawn evenly from the classes, correct or not."""
        return self.split.take(stratified(self._strata, _SHOWN))

    @functools.cached_property
    def maps(self) -> Maps:
        return measure_maps(self.classifier, self.shown.images[:])

    @functools.cached_property
    def clearest(self) -> int:
        """The row of the shown image with most contrast, preferring a correctly predicted one."""
        rows = stratified(self._strata, _SHOWN)
        is_right = self.classifier.record.has_classes and self.is_right[rows]
        return int(rows[np.argmax(self.pixels(self.shown).std((1, 2, 3)) + is_right)])

    def parse_tree(self, image: int) -> list[Level]:
        if not isinstance(image, int | np.integer) or not 0 <= image < len(self.split):
            raise CapsjaxError(f"image must be from 0 to {len(self.split) - 1}, not {image!r}.")
        layers = self.classifier.capsules_of([self.split.images[image : image + 1]], 1)
        return parse_tree([*layers.values()])

    def capsule_names(self, level: Level) -> list[str]:
        """A class capsule's class, or else a capsule's type and its position on the map."""
        shape = level.layer.activations.shape[1:]
        is_last = self.classifier.record.has_classes and not level.couplings.size
        if is_last and shape == (len(self.class_names),):
            return [self.class_names[place] for place in level.places]
        return [
            f"type {kind}"
            + f" at {','.join(map(str, position))}" * (max(shape[:-1], default=1) > 1)
            for *position, kind in zip(*np.unravel_index(level.places, shape), strict=True)
        ]

    def pixels(
        self, split: Split, drawn: np.ndarray | None = None
    ) -> Float[np.ndarray, "*lines images rows columns channels"]:
        """A few images as the network sees them, or their reconstructions, `drawn`, on that scale.

        Raw values beyond 0 to 1 are scaled into it, image by image, so that peaks are not cut off.
        """
        own = np.asarray(self.classifier.preprocessing.pixels(split.images[:]))
        hot = 0 if own.shape[1] == 1 else 0.002  # the share of an image's pixels that may be faulty
        low, high = np.quantile(own, [hot, 1 - hot], (1, 2, 3), keepdims=True, method="nearest")
        low, high = np.minimum(low, 0), np.maximum(high, 1)
        return (((own if drawn is None else drawn) - low) / (high - low)).clip(0, 1)

    @functools.cached_property
    def _whole_split(self) -> tuple[np.ndarray, list[CapsuleLayer]]:
        return self.classifier.map(self._probe, [self.split.images], len(self.split))

    def _scores_and_activations(
        self, weights: Weights, images: ImageBatch
    ) -> tuple[Array, list[CapsuleLayer]]:
        output = self.classifier.output(weights, images)
        layers = [*output.capsules]
        if len(layers) > 1 and layers[-1].activations.shape == output.scores.shape:
            layers.pop()
        means = [x.activations.mean(range(1, x.activations.ndim - 1), "float32") for x in layers]
        return self.classifier.scores_of(output, images), [
            CapsuleLayer(layer.name, None, mean) for layer, mean in zip(layers, means, strict=True)
        ]


def stratified(labels: Int[np.ndarray, " images"], count: int) -> Rows:
    """At most `count` rows, ordered by class, and drawn from the classes as evenly as possible."""
    random = np.random.RandomState(0)  # its stream is stable across NumPy versions
    order = random.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, classes = np.unique(labels[order], return_index=True, return_inverse=True)
    turns = np.arange(len(order)) - starts[classes]
    return order[np.sort(np.lexsort((random.permutation(len(starts))[classes], turns))[:count])]


def _named_split(
    classifier: Classifier, labelled: PathLike | None, source: Any
) -> tuple[str, Split]:
    if labelled is not None:
        name = f"the {labelled} split" if labelled in SPLITS else str(labelled)
        return name, classifier.split(labelled, source=source)
    dataset = classifier.data.dataset(source)
    name = next(name for name in reversed(SPLITS) if getattr(dataset, name) is not None)
    return f"the {name} split", classifier.data.split_of(dataset, name)
