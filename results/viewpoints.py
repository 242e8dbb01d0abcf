"""Writes the tables of ETH-80 that hold out objects and viewpoints, and measures their runs."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut

from capsjax.analysis import Study, measure_robustness
from capsjax.data import PictureFormat, read_pictures
from capsjax.models.heads import POOLING
from capsjax.runs.classifier import Classifier

_NAME = re.compile(r"(?P<group>(?P<label>[a-z]+)\d+)-(?P<polar>\d{3})-(?P<azimuth>\d{3})\.png")
_SPLITS = ["train"] * 6 + ["validation"] + ["test"] * 3  # of each class's ten objects
_WITH_A_FRONT = ("car", "cow", "cup", "dog", "horse")  # fruit looks alike from every azimuth

FAMILIAR = {  # the views that are trained on
    "azimuths.csv": "polar > 0 and (azimuth <= 60 or azimuth >= 300)",
    "elevations.csv": "polar == 90",
}
ALL_VIEWS = "views.csv"


def views_in(folder: Path) -> pd.DataFrame:
    """A row for each photograph, such as cow3/cow3-090-045.png, with its object's split."""
    names = ((path, _NAME.fullmatch(path.name)) for path in sorted(folder.rglob("*.png")))
    rows = [{"path": x.relative_to(folder), **name.groupdict()} for x, name in names if name]
    if not rows:
        raise SystemExit(f"Error: {folder} has no file with a name such as cow3-090-045.png.")
    views = pd.DataFrame(rows).astype({"polar": int, "azimuth": int})
    numbers = views["group"].str.extract(r"(\d+)")[0].astype(int)
    places = numbers.groupby(views["label"]).rank(method="dense").astype(int) - 1
    return views.assign(split=[_SPLITS[place] for place in places])


def write_tables(folder: Path) -> None:
    views = views_in(folder)
    views.to_csv(folder / ALL_VIEWS, index=False)
    for name, familiar in FAMILIAR.items():
        views.query(f"split == 'test' or ({familiar})").to_csv(folder / name, index=False)


def affine_accuracy(run: Path) -> dict[str, float]:
    return {"affine": measure_robustness(Study(run, sample=1), epsilons=())["affine"]}


def view_figures(run: Path) -> dict[str, float]:
    study = Study(run, sample=1)
    found = measure_robustness(study, epsilons=())
    classifier = study.classifier
    folder, to = Path(classifier.config.data.source).parent, classifier.preprocessing.picture_format
    accuracies = {name: found[name] for name in ("familiar_views", "new_views")}
    return accuracies | {"probe": _probe(partial(_features, classifier), to, folder)}


def _probe(features_of: Callable[[np.ndarray], Any], to: PictureFormat, folder: Path) -> float:
    """The R² with which a linear map reads the camera's direction, as a mean over the classes.

    Each class has its own ridge regression. It is fitted on all the views of the objects that are
    not tested, and scored on those that are. Leaving out one object at a time chooses its penalty.
    """
    views = pd.read_csv(folder / ALL_VIEWS)
    scores = []
    for label in _WITH_A_FRONT:
        own = views[views["label"] == label]
        images = read_pictures([folder / path for path in own["path"]], to)
        features = np.asarray(features_of(images), float).reshape(len(images), -1)
        is_test = (own["split"] == "test").to_numpy()
        polar, azimuth = np.radians(own[["polar", "azimuth"]].to_numpy()).T
        across = np.sin(polar)
        direction = np.stack([across * np.cos(azimuth), across * np.sin(azimuth), np.cos(polar)], 1)
        features /= features[~is_test].std(0).mean()
        ridge = GridSearchCV(Ridge(), {"alpha": np.logspace(-1, 5, 13)}, cv=LeaveOneGroupOut())
        ridge.fit(features[~is_test], direction[~is_test], groups=own["group"][~is_test])
        scores.append(ridge.score(features[is_test], direction[is_test]))
    return float(np.mean(scores))


def _features(classifier: Classifier, images: np.ndarray) -> Any:
    """All the class capsules' poses or, for the control, the features that it pools."""
    if classifier.config.model.routing == POOLING:
        return classifier.network.backbone(classifier.inputs(images)).mean((1, 2))
    return classifier.capsules(images)["class"].poses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results.viewpoints", description=__doc__)
    parser.add_argument("folder", type=Path, help="ETH-80's images; the tables are written here")
    write_tables(folder := parser.parse_args().folder)
    on_pixels = _probe(np.asarray, PictureFormat(32, 32, 3), folder)
    print(f"For scale, the viewpoint probe reads the pixels themselves with R² = {on_pixels:.2f}.")


if __name__ == "__main__":
    main()
