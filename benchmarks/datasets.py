"""Figure 25 of Hollósi et al.: three routings' steps, at the shapes of their six datasets."""

from benchmarks.timing import medians
from benchmarks.trainer import Case, Trainer

ROUTINGS = ("modified", "dynamic", "heinsen")
# Datasets of one shape and class count run the same program.
DATASETS = {
    "MNIST, Fashion-MNIST": ("mnist", (28, 28, 1), 10),
    "CIFAR-10, SVHN": ("cifar10", (32, 32, 3), 10),
    "GTSRB": ("gtsrb", (32, 32, 3), 43),
    "smallNORB": ("smallnorb", (48, 48, 1), 5),
}


def seconds_by_routing(title: str) -> dict[str, float]:
    name, shape, classes = DATASETS[title]
    trainers = {each: Trainer(Case(f"{name}_{each}", shape, classes)) for each in ROUTINGS}
    return medians(trainers, repeats=3)
