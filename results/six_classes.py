"""Draws the folder of the photos experiments: `python -m results.six_classes CIFAR10 OUT`."""

import argparse
import shutil
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results.six_classes", description=__doc__)
    parser.add_argument("cifar10", type=Path, help="its pictures, in train/CLASS and test/CLASS")
    parser.add_argument("out", type=Path, help="a new folder")
    options = parser.parse_args()
    if not all((options.cifar10 / split).is_dir() for split in ("train", "test")):
        parser.error(f"{options.cifar10} must hold the folders train and test.")
    if options.out.exists():
        parser.error(f"{options.out} already exists.")
    random = np.random.default_rng(0)
    for folder in sorted((options.cifar10 / "train").iterdir())[:6]:
        files, target = sorted(folder.iterdir()), options.out / "train" / folder.name
        target.mkdir(parents=True)
        for index in random.permutation(len(files))[:100]:
            shutil.copy(files[index], target)
        shutil.copytree(options.cifar10 / "test" / folder.name, options.out / "test" / folder.name)


main()
