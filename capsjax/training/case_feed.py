"""How images and volumes of any size reach a segmenter's step, and how they are scored."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from capsjax.data import Split
from capsjax.data.segmentation.cases import CASES
from capsjax.data.segmentation.drawing import mask_window, random_window
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.windows import Tile, segmented, windows_of
from capsjax.tasks.batch import Batch
from capsjax.tasks.segmentation import overlaps
from capsjax.training.compiled import SplitResult
from capsjax.training.feed import Feed, Watch


class CaseFeed(Feed):
    """Trains on random windows, determined by the seed and the step, and evaluates whole cases."""

    def score(
        self, weights: Any, split: Split, watch: Watch = iter, validation: SplitResult | None = None
    ) -> SplitResult:
        cases, to, size, losses = split.attributes[CASES], self._format, self._scoring_size, []

        def scored(tiles: list[Tile]) -> Any:
            masks = np.full((size, *to.window), -1, np.int32)
            for mask, tile in zip(masks, tiles, strict=False):
                start = np.array([span.start for span in tile.spans])
                mask[:] = mask_window(cases[tile.number], np.eye(len(start)), start, to)
            loss, scores = self._compiled.evaluate(
                weights, self._on_devices(windows_of(tiles, to, size), masks)
            )
            losses.extend(np.asarray(loss)[: len(tiles)])
            return scores

        scans: Iterator[Any] = (cases[row].scan for row in watch(range(len(cases))))
        names, task = self._dataset.class_names, self._compiled.learner.recipe.task
        both = zip(cases, segmented(scored, scans, to, size), strict=True)
        counts = np.stack([overlaps(case.mask, mask, len(names)) for case, mask in both])
        loss = float(np.mean(losses, dtype=float))
        return SplitResult(task.evaluate(names, split.labels, counts), loss, {}, counts)

    @property
    def _format(self) -> CaseFormat:
        return cast(CaseFormat, self._dataset.picture_format)

    def _training_batch(self, step: int) -> Batch:
        recipe, cases = self._compiled.learner.recipe, self._dataset.train.attributes[CASES]
        random = np.random.RandomState([recipe.seed, step, 1])
        windows = [
            random_window(random, case, self._format, recipe.changes)
            for case in cases[self._order.indices(step)]
        ]
        return self._on_devices(*map(np.stack, zip(*windows, strict=True)))

    def _on_devices(self, windows: np.ndarray, masks: np.ndarray) -> Batch:
        return self._devices.batch(Split(windows, masks), np.arange(len(windows)))
