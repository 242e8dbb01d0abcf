"""Each experiment's name, and the arguments of the `capsjax` command that runs it."""

from results.papers import HOLLOSI, PROTOCAPS
from results.viewpoints import affine_accuracy, view_figures

_SEEDS = "--vary seed=0,1,2"
_FIVE_SEEDS = "--vary seed=0,1,2,3,4"
_SMALL_GTSRB = (
    "--config=quickstart --config.data.source=gtsrb --config.train.batch_size=128"
    " --config.train.epochs=5 --config.train.min_epoch_steps=None --config.model.scale_votes=false"
    " --config.data.balanced=false --config.train.best_by=accuracy"
)
_PROTOCAPS_EPOCHS = {
    "mnist": 3,
    "fashion_mnist": 10,
    "cifar10": 40,
    "smallnorb": 30,
    "imagewoof": 50,
}
_PUBLISHED_EM = (
    " --config.train.loss=spread --config.model.routing_options.init_activation=0.5"
    " --config.model.routing_options.lambda_final=0.01"
)
_BASELINES = ("resnet18", "mobilenetv3", "vit_s")
_EACH_BASELINE = f"--config.model.routing=pooling --vary model.backbone={','.join(_BASELINES)}"
# Prototype routing always shares its transforms across positions, and VB's class layer never does.
_SHARING = (
    "--vary model.routing=dynamic,modified,vb,prototype --vary model.routing_options.shared=true"
)
_ONE_EPOCH_OF_DIGITS = (
    "--config=mnist_affine --config.train.target_accuracy=None --config.train.epochs=1"
    " --config.train.schedule=one_cycle --config.train.decay_rate=None"
    " --tune train.learning_rate=0.003,0.01,0.03"
)
_ETH80 = (
    "--config=quickstart --config.data.image_size=32 --config.train.epochs=3"
    " --tune train.learning_rate=0.004,0.02,0.1"
)


def _with_control(name: str, flags: str, width: int) -> dict[str, str]:
    """At that width, the pooling network has about as many parameters as the capsule networks."""
    control = f"--config.model.routing=pooling --config.model.width={width}"
    return {
        name: f"compare {flags} {_SHARING} {_SEEDS}",
        f"{name}_pooling": f"compare {flags} {control} {_SEEDS}",
    }


def _shortened(dataset: str, epochs: int, rate: str = "3e-3") -> str:
    return (
        f"--config={dataset}_protocaps --config.train.epochs={epochs}"
        f" --config.train.schedule=one_cycle --config.train.learning_rate={rate}"
    )


def _protocaps_flags(method: str) -> str:
    if method in _BASELINES:
        return f" --config.model.routing=pooling --config.model.backbone={method}"
    if method == "protocaps":
        return ""
    published = _PUBLISHED_EM if method == "em" else ""
    return f" --config.model.routing={method} --config.model.depth=1{published}"


def _on_imagewoof(varied: str, rate: str = "3e-3") -> str:
    return f"compare {_shortened('imagewoof', 20, rate)} --config.train.log_test=false {varied}"


_PAPERS = {
    **{
        f"hollosi_{dataset}": f"compare --config={dataset}_modified {_SEEDS}"
        " --vary model.routing=modified,dynamic,heinsen"
        for dataset in ("gtsrb", "mnist", "fashion_mnist", "cifar10")
    },
    **{
        f"everett_{dataset}": f"train --config={dataset}_protocaps"
        for dataset in ("mnist", "fashion_mnist", "cifar10", "imagewoof")
    },
}

GROUPS = {"papers": [*_PAPERS]}
"""Names that stand for several experiments."""

FURTHER = {
    "affine": affine_accuracy,
    "new_azimuths": view_figures,
    "new_elevations": view_figures,
}
"""What is measured of an experiment's runs, and of its control's, beside the accuracy."""

EXPERIMENTS = {
    **_PAPERS,
    **{f"hollosi_{x}_{routing}": f"train --config={x}_{routing}" for x, routing in HOLLOSI},
    **{
        f"everett_{dataset}_{method}": f"train {_shortened(dataset, _PROTOCAPS_EPOCHS[dataset])}"
        + _protocaps_flags(method)
        for dataset, method in PROTOCAPS
    },
    "gtsrb_fast": f"compare --config=gtsrb_fast {_FIVE_SEEDS}",
    "gtsrb_fast_pooling": "compare --config=gtsrb_fast --config.model.routing=pooling"
    f" {_FIVE_SEEDS}",
    "gtsrb_best": f"compare --config=gtsrb_best {_SEEDS}",
    "gtsrb_best_pooling": "train --config=gtsrb_best --config.model.routing=pooling",
    "cifar10_fast": "train --config=cifar10_fast",
    "cifar10_fast_pooling": "train --config=cifar10_fast --config.model.routing=pooling",
    "mnist_fast": "train --config=mnist_fast",
    "fashion_mnist_fast": "train --config=fashion_mnist_fast",
    "routings": f"compare {_SMALL_GTSRB} {_SEEDS}"
    " --vary model.routing=modified,dynamic,uniform,heinsen,attention,prototype,self,em,vb,pooling",
    "squashes": f"compare {_SMALL_GTSRB} {_SEEDS} --vary model.routing=dynamic,modified,uniform"
    " --vary model.routing_options.squash=squash,exp_squash --vary model.iterations=1,3,10",
    "residuals": _on_imagewoof(f"{_SEEDS} --vary model.routing_options.residual=true,false"),
    "baselines": _on_imagewoof(_EACH_BASELINE),
    "baselines_low_rate": _on_imagewoof(_EACH_BASELINE, rate="3e-4"),
    "vb": f"train {_SMALL_GTSRB} --config.model.routing=vb",
    "em": f"train {_SMALL_GTSRB} --config.model.routing=em --config.train.loss=margin"
    " --config.model.routing_options.init_activation=0.02"
    " --config.model.routing_options.lambda_final=0.3",
    "multi_mnist": "train --config=multi_mnist",
    "multi_mnist_pooling": "train --config=multi_mnist --config.model.routing=pooling"
    " --config.model.width=38 --config.model.decoder=false --config.train.epochs=2",
    "robustness": f"compare --config=mnist_affine {_SEEDS} --robustness"
    " --vary model.routing=dynamic,modified,prototype,em,uniform,pooling",
    **_with_control("affine", _ONE_EPOCH_OF_DIGITS, 14),
    **_with_control("new_azimuths", f"{_ETH80} --config.data.source=azimuths.csv", 23),
    **_with_control("new_elevations", f"{_ETH80} --config.data.source=elevations.csv", 23),
    "mnist_matrix_em": "train --config=mnist_matrix_em --config.train.max_steps=1000",
    "mnist_sabour": "train --config=mnist_sabour",
    "mnist_efficient_capsnet": "train --config=mnist_efficient_capsnet",
    **{
        name.removesuffix(".npz"): f"train --config=photos --config.data.source={name}"
        " --config.data.balanced=false"
        for name in ("ten_breeds", "six_classes", "few_signs.npz")
    },
}
