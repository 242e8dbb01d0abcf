"""The test accuracies, in percent, of the papers' main tables."""

DATASET_TITLES = {
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "smallnorb": "smallNORB",
    "cifar10": "CIFAR-10",
    "svhn": "SVHN",
    "gtsrb": "GTSRB",
    "imagewoof": "Imagewoof",
}

Figures = dict[tuple[str, str], float | None]  # by dataset and method; None is a gap in the table


def _figures(datasets: tuple[str, ...], rows: dict[str, tuple[float | None, ...]]) -> Figures:
    return {
        (dataset, method): row[column]
        for column, dataset in enumerate(datasets)
        for method, row in rows.items()
    }


# Table 2, which gives errors, of single runs. They are probably each run's best epoch: on a
# balanced test set its accuracy, per-class mean and recall should be equal, yet for CIFAR-10 they
# are 71.74, 66.97 and 69.25%.
HOLLOSI = _figures(
    ("gtsrb", "mnist", "fashion_mnist", "smallnorb", "cifar10", "svhn"),
    {
        "modified": (97.78, 99.59, 91.65, 91.46, 71.74, 93.10),
        "dynamic": (97.33, 99.55, 91.65, 90.85, 70.64, 91.95),
        "heinsen": (90.21, 99.30, 90.75, 89.82, 58.82, 88.64),
    },
)

# Table 1, but ProtoCaps' row is Table 3's ConvNet column: Table 1 takes the better backbone.
# The other capsule rows come from their own authors' networks, where we put them on the ConvNet.
# Some figures cannot be right. Fashion-MNIST's 98.7 and 99.3% are implausibly high, and dynamic
# routing's 82.5% there looks swapped with its 91.4% on CIFAR-10. ProtoCaps' 92.5% is reached at no
# depth of Table 4, whose best is 91.7%. Table 2's 59.0% for the ConvNet is Table 3's ResNet.
PROTOCAPS = _figures(
    ("mnist", "fashion_mnist", "cifar10", "smallnorb", "imagewoof"),
    {
        "protocaps": (99.5, 92.5, 85.5, 94.4, 56.4),
        "self": (99.6, 91.5, 82.7, 92.0, 32.5),
        "dynamic": (99.5, 82.5, 91.4, 97.3, None),
        "em": (99.4, None, 87.5, None, None),
        "vb": (99.7, 94.8, 88.9, 98.5, None),
        "resnet18": (99.1, 89.3, 78.4, 89.8, 52.7),
        "mobilenetv3": (99.5, 98.7, 77.1, 83.3, 45.9),
        "vit_s": (99.4, 99.3, 80.0, 91.1, 57.3),
    },
)
