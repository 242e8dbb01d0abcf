"""A linear probe on the features that `photos` caches: `python -m results.probe SOURCE`."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from capsjax.config import Config, load_config
from capsjax.config.overrides import override
from capsjax.data import Dataset, Split
from capsjax.recipe.own_parts import OwnParts
from capsjax.training.devices import Devices
from capsjax.training.features import FeatureCache, HeadLearner
from capsjax.training.resuming import find_start
from capsjax.training.run import prepare
from capsjax.training.transfer import with_backbone


def features_of(config: Config, every: int) -> Dataset:
    own = OwnParts()
    with tempfile.TemporaryDirectory() as empty:
        record, data, start, *_ = find_start(
            Path(empty), with_backbone(config, None, own), None, own
        )
    learner = prepare(record, data, Devices(), own)[1].learner
    assert isinstance(learner, HeadLearner)
    assert data.test is not None
    data = dataclasses.replace(data, test=data.test.take(np.arange(0, len(data.test), every)))
    return FeatureCache(learner, start.weights).dataset(data, [(0, False)])


def pooled(split: Split) -> np.ndarray:
    """The mean of the patches' tokens, beside the class token."""
    return split.images[:].mean((1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results.probe", description=__doc__)
    parser.add_argument("source", help="images with a test split")
    parser.add_argument("--every", type=int, default=1, help="score every n-th test image")
    options = parser.parse_args()
    keys = {"data.source": options.source, "data.augment.flip": False}
    data = features_of(override(load_config("photos"), keys), options.every)
    assert data.test is not None
    # Cross-validation chooses the penalty, and whether to standardise.
    choices = {"standardscaler": [StandardScaler(), "passthrough"]}
    choices["logisticregression__C"] = np.logspace(-4, 0, 5).tolist()
    probe = GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)), choices)
    probe.fit(pooled(data.train), data.train.labels)
    accuracy = probe.score(pooled(data.test), data.test.labels)
    print(f"{accuracy:.2%} of {len(data.test):,} test images, with {probe.best_params_}")


if __name__ == "__main__":
    main()
