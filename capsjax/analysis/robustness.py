"""A run's accuracy under affine changes, new viewpoints and adversarial attacks."""

import logging
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path

import numpy as np

from capsjax.analysis import warps
from capsjax.analysis.attacks import Attacker
from capsjax.analysis.study import Study
from capsjax.data.images.stacks import Images, chunks
from capsjax.data.labels import agree
from capsjax.data.viewpoints import NEW_VIEW
from capsjax.errors import CapsjaxError
from capsjax.runs.record import ROBUSTNESS, ROBUSTNESS_KEYS
from capsjax.runs.storage import check_ours, json_keys, write_json

logger = logging.getLogger(__name__)

EPSILONS = (0.03, 0.1, 0.2, 0.3)


def measure_robustness(study: Study, epsilons: Sequence[float] = EPSILONS) -> dict[str, float]:
    """Accuracies by test name. The attacks use the study's sample, and the rest its whole split.

    Args:
        study: the run and its images.
        epsilons: the attacks' strengths, on the pixels' scale from 0 to 1.
    """
    for epsilon in epsilons:
        if not isinstance(epsilon, Real) or not 0 < float(epsilon) <= 1:
            raise CapsjaxError(
                f"An attack's strength lies above 0 and at most at 1, which is black to white, "
                f"not at {epsilon!r}. For 8 grey levels, give 0.031."
            )
    classifier, split = study.classifier, study.split
    logger.info("Testing the robustness of %s, on %s.", classifier.folder, study.split_name)
    figures = {"clean": float(study.is_right.mean())}
    if min(split.images.shape[1:3]) > 1:
        scores, *_ = classifier.results(_distorted(study), len(split))
        figures["affine"] = float(agree(study.task.decide(scores), split.labels).mean())
    if NEW_VIEW in split.attributes:
        is_new = split.attributes[NEW_VIEW]
        logger.info("%d of the %d images show a new view.", is_new.sum(), len(split))
        for name, rows in (("familiar_views", ~is_new), ("new_views", is_new)):
            if rows.any():
                figures[name] = float(study.is_right[rows].mean())
    attacker = Attacker(classifier, study.sample)
    return figures | {"sample": float(attacker.is_right.mean())} | attacker.accuracies(epsilons)


def _distorted(study: Study) -> Iterator[Images]:
    """Each image under its own random affine transform, seeded so that all runs get the same."""
    random = np.random.RandomState(0)
    for chunk in chunks(study.split.images):
        yield np.stack([warps.affine(image, random) for image in chunk])


def robustness_path(run: Path) -> Path:
    path = run / ROBUSTNESS
    check_ours(path, lambda old: json_keys(old) == ROBUSTNESS_KEYS, "run")
    return path


def keep_robustness(study: Study, figures: dict[str, float]) -> None:
    """Saves the accuracies in the run's folder, for `compare`."""
    protocol = {"images": study.split_name, "attacked": len(study.sample)}
    protocol["full_frame_shift"] = warps.FULL_FRAME_SHIFT
    kept = {"checkpoint": study.classifier.step, "protocol": protocol, "figures": figures}
    write_json(robustness_path(study.classifier.folder), kept)
