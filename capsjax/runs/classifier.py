"""A trained model, loaded from its run folder alone."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from capsjax import data
from capsjax.config.overrides import override
from capsjax.data.dataset import SPLITS
from capsjax.data.frames import by_headings
from capsjax.data.images.conforming import naming
from capsjax.data.images.portable import conform, decoded, listed
from capsjax.data.images.stacks import image_hashes
from capsjax.data.labels import Labels
from capsjax.data.readers.cells import TABLE_ENDINGS
from capsjax.data.readers.values import rows_in
from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import CapsjaxError
from capsjax.models import Network, Output
from capsjax.models.blueprint import Weights
from capsjax.models.capsule_layers import CapsuleLayer, widened
from capsjax.paths import PathLike, is_path, local_path
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.calibration_file import (
    check_room_for_calibration,
    read_calibration,
    write_calibration,
)
from capsjax.runs.checkpoints import Checkpoint, Checkpoints, check_same_shapes
from capsjax.runs.chosen import chosen_checksum
from capsjax.runs.examples import Examples
from capsjax.runs.record import Record
from capsjax.runs.run_data import RunData
from capsjax.tasks import Task
from capsjax.tasks.calibration import Calibration, Scores
from capsjax.tasks.evaluation import Evaluation, Figures

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What `Classifier.predict` says of each image.

    Attributes:
        labels: the predicted class's name; for a run with several labels, a list of names. None
            for a task without classes.
        scores: in the order of `class_names`. For most routings they are not probabilities. For
            reconstruction, each image's mean squared error.
        probabilities: the calibrated scores, or None if the run has not been calibrated.
        poses: the class capsules' poses; None for self-routing and the pooling head.
        paths: the files that were read, or None for arrays. A table's row is "table.csv:7".
        values: what a task without classes predicts, such as numbers in the targets' own units.
        reconstructions: for reconstruction, the decoded images, with pixels from about 0 to 1
            or raw values in their own units.
        masks: for segmentation, each pixel's index in `class_names`, at the input's own size.
    """

    labels: list[Any] | None
    scores: Float[np.ndarray, "images classes"]
    probabilities: Float[np.ndarray, "images classes"] | None
    poses: Float[np.ndarray, "images classes dim"] | None
    paths: list[Path] | None
    values: np.ndarray | None = None
    reconstructions: Float[np.ndarray, "images height width channels"] | None = None
    masks: list[np.ndarray] | None = None


class Classifier:
    """A trained network with its class names and preprocessing. `capsjax.load` makes one.

    Attributes:
        folder: the run folder.
        config: the run's config, as frozen dataclasses.
        class_names: in the order of the scores.
        step: the checkpoint that was loaded.
    """

    def __init__(
        self,
        folder: Path,
        record: Record,
        checkpoint: Checkpoint,
        own: OwnParts,
        chosen: Mapping[str, Any] | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder, self.step = folder, checkpoint.step
        self._checksum = checkpoint.checksum
        self.config, self.class_names = record.config, record.class_names
        if reading:
            self.config = override(self.config, {f"data.{key}": x for key, x in reading.items()})
        self.preprocessing = record.preprocessing
        self.blueprint, self.record = record.blueprint(own), record
        self.task = record.task(own).with_choices(chosen or {})
        self.own = own
        stated = {key: getattr(self.config.data, key) for key in reading or ()}
        self.data = RunData(folder, record, self.task, stated)
        self.calibration = read_calibration(folder, self.step, exclusive=record.most_labels == 1)
        check_same_shapes(checkpoint.weights, self.blueprint.shapes, str(folder))
        self.weights: Weights = jax.device_put(checkpoint.weights)
        self._results = jax.jit(self._scored)
        self._capsules = jax.jit(lambda weights, x: widened(self.output(weights, x).capsules))
        self._network = self.blueprint.network(self.weights)  # now, and never inside a user's trace

    @property
    def network(self) -> Network:
        """The Flax module, in evaluation mode. It takes standardised images."""
        return self._network

    @functools.cached_property
    def layer_shapes(self) -> Sequence[CapsuleLayer]:
        """The capsule layers of one image, with shapes in place of arrays."""
        return getattr(self.blueprint.traced_output(self.record.spec.inputs.shape), "capsules", ())

    def predict(self, images: Any) -> Predictions:
        """Predicts for a file or folder, a list of them, PIL images, an array or a `Split`.

        Pixels are uint8, or floats from 0 to 1. Raw values and resizing are as in training.
        A run that was trained on a table of values also takes such tables, and data frames.
        """
        chunks, count, paths = self._read(images)
        scores, poses, further = self.results(chunks, count)
        decided = self.task.decide(scores)
        if not isinstance(self.task, Task):
            drawn = self.in_own_units(further).get("reconstructions")
            return Predictions(None, scores, None, poses, paths, decided, drawn)
        labels = [self.task.label_names(each, self.class_names) for each in decided]
        return Predictions(labels, scores, self.probabilities(scores), poses, paths)

    def in_own_units(self, further: dict[str, Any]) -> dict[str, Any]:
        """A task's further results, with any reconstructions of raw values in the data's units."""
        restore = self.preprocessing.restored
        return {name: restore(x) if name == "reconstructions" else x for name, x in further.items()}

    def capsules(self, images: Any) -> dict[str, CapsuleLayer]:
        """Each layer's poses, activations and couplings, in NumPy. `images` is as for `predict`.

        The built-in networks' layers are "primary", "hidden 1" and so on, and "class", in that
        order.
        """
        return self.capsules_of(*self._read(images)[:2])

    def capsules_of(self, chunks: Iterable[Any], count: int) -> dict[str, CapsuleLayer]:
        return {layer.name: layer for layer in self.map(self._capsules, chunks, count)}

    def _read(self, images: Any) -> tuple[Iterable[Any], int, list[Path] | None]:
        """Images at the run's size, in chunks; their count; and their files, if they have any."""
        picture_format = self.preprocessing.picture_format
        images = by_headings(listed(images), self.record.layout, picture_format)
        holds_items = getattr(getattr(images, "dtype", None), "kind", "") in ("O", "U")
        images = list(images) if holds_items else images
        are_paths = isinstance(images, list) and all(map(is_path, images))
        if are_paths and self.record.layout and images and all(map(_is_table, images)):
            paths, rows = self._rows(images)
            chunks, count = [rows], len(rows)
        elif are_paths:
            if tables := [x for x in images if _is_table(x) and Path(x).is_file()]:
                raise CapsjaxError(f"{tables[0]} is a table. Give the images, or their folder.")
            paths = data.find_pictures(images)
            count, size = len(paths), self._batch_size(len(paths))
            chunks = (
                data.read_pictures(paths[start : start + size], picture_format)
                for start in range(0, count, size)
            )
        else:
            paths, chunks = None, [self._pictures(images)]
            if not (count := len(chunks[0])):
                raise CapsjaxError("No images were given.")
        return self.preprocessing.checking_scale(chunks), count, paths

    def _rows(self, tables: Sequence[PathLike]) -> tuple[list[Path], np.ndarray]:
        """Each row's place, as "table.csv:7", and its values in the run's format."""
        to, places, rows = self.preprocessing.picture_format, [], []
        for path in (local_path(table, "The table") for table in tables):
            for line, values in rows_in(path, self.config.data, self.record.layout).items():
                places.append(Path(f"{path}:{line}"))
                with naming(places[-1]):
                    rows.append(conform(decoded(values, to), to))
        return places, np.array(rows, to.dtype)

    def _pictures(self, images: Any) -> np.ndarray:
        """Arrays have the order of `data.axes`. A split's images are in the network's order."""
        to = self.preprocessing.picture_format
        as_stored = dataclasses.replace(to, axes="")
        if isinstance(images, data.Split):
            return data.as_pictures(images.images, as_stored)
        pictures = data.as_pictures(images, to)
        arrays = images if isinstance(images, list | tuple) else [images]
        if to.axes and {getattr(x, "shape", ())[-3:] for x in arrays} == {to.shape}:
            self._check_not_stored(data.as_pictures(images, as_stored), pictures)
        return pictures

    def _check_not_stored(self, given: np.ndarray, reordered: np.ndarray) -> None:
        """A cube's shape does not show its order, but the run knows its own images."""
        if np.array_equal(given, reordered) or not (known := Examples.read(self.folder)):
            return
        own = (known.train | known.validation | known.test).hashes
        if (np.isin(image_hashes(given), own) & ~np.isin(image_hashes(reordered), own)).any():
            raise CapsjaxError(
                "These are a split's images, whose axes are no longer "
                f"{self.preprocessing.picture_format.axes}. Pass the Split itself, or "
                "`split.take(rows)` for some of its images."
            )

    def probabilities(self, scores: Scores) -> Scores | None:
        return None if self.calibration is None else np.asarray(self.calibration(scores))

    def evaluate(self, labelled: Any = None, *, source: Any = None) -> Evaluation | Figures:
        """Evaluates one of the run's own splits, or other labelled images. See `split`."""
        split = self.split(labelled, source=source)
        return self.evaluation_of(split.labels, self.scores_and_poses(split)[0])

    def scores_and_poses(self, split: data.Split) -> tuple[Scores, Any]:
        return self.map(lambda *x: self._results(*x)[:2], [split.images], len(split))

    def results(self, chunks: Iterable[Any], count: int) -> tuple[Scores, Any, dict[str, Any]]:
        """The task's scores, the last capsules' poses, and the task's further results."""
        return self.map(self._results, chunks, count)

    def evaluation_of(self, labels: Labels, scores: Scores) -> Evaluation | Figures:
        evaluation = self.task.evaluate(self.class_names, labels, scores)
        return evaluation.calibrated(self.calibration, labels, scores)

    def calibrate(self, labelled: Any = None, *, source: Any = None) -> None:
        """Fits and saves the calibration, on the validation split or on the images at a path."""
        if not self.record.has_classes:
            raise CapsjaxError(f"{self.folder} has no classes, so it has no probabilities to fit.")
        if is_path(labelled) and labelled in ("train", "test"):
            raise CapsjaxError(
                f"The {labelled} split cannot calibrate: the network has learned the training "
                "images, and the test's must choose nothing. Use validation, or other images."
            )
        self.check_current()
        check_room_for_calibration(self.folder, "run")
        if labelled is None or (is_path(labelled) and labelled == "validation"):
            split = self.split("validation", source=source)
        else:
            split = self.data.other_images(labelled, source, is_fitting=True)
        if self.calibration is not None and len(np.unique(split.labels, axis=0)) < 2:
            raise CapsjaxError(
                "These images all have the same label, which is too little to replace the run's "
                "calibration. Give images of every class."
            )
        scores, _ = self.scores_and_poses(split)
        calibration = Calibration.fit(scores, split.labels)
        write_calibration(self.folder, calibration, self.step)
        self.calibration = calibration

    def check_current(self) -> None:
        """Refuses to mix this model with its folder's files, if those are for other weights."""
        is_stored = self._checksum is not None and Checkpoints(self.folder).steps()
        if is_stored and chosen_checksum(self.folder) != (self.step, self._checksum):
            raise CapsjaxError(
                f"{self.folder} has other weights than when this model was loaded. Load it again."
            )

    def split(self, labelled: Any = None, *, source: Any = None) -> data.Split:
        """Reads labelled images as the run read its own.

        Images that the run or its ancestors trained on are left out, except from the training
        split. At a path, so are its validation images, and the rest of all those images' groups.

        Args:
            labelled: "train", "validation" or "test"; or the path of a labelled folder, CSV or npz
                file. By default the test split or, if the run has none, the validation split.
            source: where the run's own data is now, if it has moved or was given as arrays.
        """
        if labelled is not None and not (is_path(labelled) and labelled in SPLITS):
            return self.data.other_images(labelled, source, is_fitting=False)
        dataset = self.data.dataset(source)
        for name in [labelled] if labelled else ["test", "validation"]:
            if getattr(dataset, name) is not None:
                note = ", which chose that checkpoint" if name == "validation" else ""
                logger.info("Checkpoint %d, on the %s split%s.", self.step, name, note)
                return self.data.split_of(dataset, name)
        raise CapsjaxError(
            f"{self.folder} has no {labelled or 'test or validation'} split. "
            "Name a labelled folder instead."
        )

    def output(self, weights: Weights, images: ImageBatch) -> Output:
        """The whole model as a pure function of images at the run's size."""
        output = self.blueprint.network(weights)(self.inputs(images))
        # A user's own named tuple may have further fields, and lack the optional ones.
        return Output(**{name: x for name, x in output._asdict().items() if name in Output._fields})

    def inputs(self, images: ImageBatch) -> Float[Array, "batch rows columns channels"]:
        return self.preprocessing.standardize(self.preprocessing.pixels(images))

    def map(
        self, function: Callable[[Weights, ImageBatch], Any], chunks: Iterable[Any], count: int
    ) -> Any:
        """Runs `function` on equal-sized batches of the `count` images, and joins the results."""
        results = []
        with tqdm(total=count, unit="image", leave=False, delay=2, disable=None) as bar:
            for chunk in chunks:
                for batch, rows in data.padded_batches(chunk, self._batch_size(count)):
                    result = jax.device_get(function(self.weights, batch))
                    results.append(jax.tree.map(lambda x, rows=rows: x[:rows], result))
                    bar.update(rows)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def _scored(
        self, weights: Weights, images: ImageBatch
    ) -> tuple[Array, Array | None, dict[str, Array]]:
        output = self.output(weights, images)
        poses = None if output.poses is None else output.poses.astype("float32")
        return self.scores_of(output, images), poses, self.task.further_results(output)

    def scores_of(self, output: Output, images: ImageBatch) -> Float[Array, "batch ..."]:
        return self.task.scores(output, self.preprocessing.pixels(images))

    def _batch_size(self, count: int) -> int:
        """A power of two, capped at the run's batch size, so that few sizes are ever compiled."""
        train = self.config.train
        return min(train.batch_size // train.accumulate, 1 << (count - 1).bit_length())


def _is_table(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(TABLE_ENDINGS)
