"""Figure 25 of Hollósi et al., three routings at six shapes: `python -m benchmarks.datasets`."""

from benchmarks.timing import hardware, markdown_table, medians
from benchmarks.trainer import Case, Trainer
from capsjax.training.heap import reuse_memory

ROUTINGS = ("modified", "dynamic", "heinsen")
# Datasets of one shape and class count run the same program.
DATASETS = {
    "MNIST, Fashion-MNIST": ("mnist", (28, 28, 1), 10),
    "CIFAR-10, SVHN": ("cifar10", (32, 32, 3), 10),
    "GTSRB": ("gtsrb", (32, 32, 3), 43),
    "smallNORB": ("smallnorb", (48, 48, 1), 5),
}


def row(title: str) -> list[str]:
    name, shape, classes = DATASETS[title]
    trainers = {each: Trainer(Case(f"{name}_{each}", shape, classes)) for each in ROUTINGS}
    times = medians(trainers, repeats=3)
    saved = 1 - times["modified"] / times["dynamic"]
    return [title, *(f"{times[each] * 1e3:,.0f} ms" for each in ROUTINGS), f"{saved:.0%}"]


def main() -> None:
    reuse_memory()
    header = ["step, batch 128", *ROUTINGS, "modified saves on dynamic"]
    print(f"{hardware()}\n\n{markdown_table(header, map(row, DATASETS))}")


if __name__ == "__main__":
    main()
