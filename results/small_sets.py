"""Draws a small training set, beside the whole test split, for the photos experiments."""

import argparse
import shutil
from pathlib import Path

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data import load_dataset


def from_folders(source: Path, test: str, classes: int, out: Path) -> None:
    """100 images of each of the first classes."""
    random = np.random.default_rng(0)
    for folder in sorted((source / "train").iterdir())[:classes]:
        files, target = sorted(folder.iterdir()), out / "train" / folder.name
        target.mkdir(parents=True)
        for index in random.permutation(len(files))[:100]:
            shutil.copy(files[index], target)
        shutil.copytree(source / test / folder.name, out / "test" / folder.name)


def signs(source: Path, out: Path) -> None:
    """20 of each class."""
    dataset = load_dataset(DataConfig("gtsrb", str(source), validation_fraction=0))
    train, test, random = dataset.train, dataset.test, np.random.default_rng(0)
    assert test is not None
    members = (np.flatnonzero(train.labels == label) for label in range(len(dataset.class_names)))
    rows = np.sort(np.concatenate([random.choice(each, 20, replace=False) for each in members]))
    np.savez(
        out,
        train_images=train.images[rows],
        train_labels=train.labels[rows],
        test_images=test.images[:],
        test_labels=test.labels,
    )


SETS = {
    "six_classes": lambda source, out: from_folders(source, "test", 6, out),
    "ten_breeds": lambda source, out: from_folders(source, "val", 10, out),
    "few_signs.npz": signs,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results.small_sets", description=__doc__)
    parser.add_argument("name", choices=SETS, help="what is written, here")
    parser.add_argument(
        "source", type=Path, help="CIFAR-10 or Imagewoof in class folders, or GTSRB's files"
    )
    options = parser.parse_args()
    if not options.source.is_dir():
        parser.error(f"{options.source} is not a folder.")
    if Path(options.name).exists():
        parser.error(f"{options.name} already exists.")
    SETS[options.name](options.source, Path(options.name))


main()
