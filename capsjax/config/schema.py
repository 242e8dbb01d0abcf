"""Every config key with its type, range and default. docs/configuration.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Ge(1), "a whole number (at least 1)"]
Whole = Annotated[int, Ge(0), Lt(2**32), "a whole number (from 0 to 2**32 - 1)"]
Positive = Annotated[float, Gt(0), "a number (above 0)"]
Amount = Annotated[float, Ge(0), "a number (at least 0)"]
Fraction = Annotated[float, Ge(0), Lt(1), "a number (at least 0 and below 1)"]
Share = Annotated[float, Gt(0), Le(1), "a number (above 0 and at most 1)"]
Folds = Annotated[int, Ge(2), "a whole number (at least 2)"]
Interpolation = Literal["bilinear", "lanczos"]
Normalization = Literal["unit", "per_image", "per_channel", "local", "local_log"]
Resize = Literal["crop", "pad", "stretch"]
Values = Literal["pixels", "raw"]

AUTO = "auto"  # as model.backbone: that of the weights that a run starts from
LOSSES = ("margin", "spread", "cross_entropy", "binary_cross_entropy")
DECAY_RATES = {"exponential": 0.97, "steps": 0.1}  # where train.decay_rate is unset


@dataclass(frozen=True)
class AugmentConfig:
    """Random changes to training images. The defaults change nothing."""

    crop_scale: Share = 1.0  # the least share of the area that a random resized crop keeps
    pad: Whole = 0  # pixels of black border, before a random crop to the former size
    flip: bool = False
    rotation: Amount = 0.0  # degrees either way
    zoom: Fraction = 0.0
    shift: Fraction = 0.0  # as a share of the side
    shear: Fraction = 0.0
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    saturation: Fraction = 0.0
    gamma: Amount = 0.0  # pixels are raised to a power within exp(±gamma)
    erase: Fraction = 0.0  # the largest share of each side that a grey box covers


@dataclass(frozen=True)
class DataConfig:
    """Where the images come from, and how they reach the network."""

    source: str = ""
    raw_dir: str = ""
    image_size: Count | tuple[Count, Count] | None = None  # a side, or (height, width)
    interpolation: Interpolation = "bilinear"
    crop_size: Count | None = None  # a random square in training, the central one otherwise
    validation_fraction: Fraction = 0.1
    balanced: bool = False
    normalize: Normalization = "per_image"
    augment: AugmentConfig = AugmentConfig()
    values: Values | None = None  # None is pixels, unless the data can only be raw
    resize: Resize | None = None  # None is crop, or a named dataset's own rule
    folds: Folds | None = None
    fold: Whole | None = None
    # Of a label table.
    path_column: str = ""
    label_column: str = ""
    group_column: str = ""
    image_dir: str = ""
    encoding: str = ""
    label_separator: str = ""

    @property
    def stored_sides(self) -> tuple[int, int] | None:
        """`image_size` as a height and a width."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def network_sides(self) -> tuple[int, int] | None:
        """The height and width that the network sees, where the config settles them."""
        return (self.crop_size, self.crop_size) if self.crop_size else self.stored_sides


@dataclass(frozen=True)
class ModelConfig:
    """The network. `None` leaves a choice to the backbone or the routing method."""

    backbone: str = "convnet"
    width: Count | None = None
    pretrained: str = ""
    freeze_backbone: bool = False
    routing: str = "modified"
    iterations: Count | None = None
    routing_options: dict[str, Any] = field(default_factory=dict)
    capsules: Count = 8
    primary_dim: Count | None = None
    capsule_dim: Count = 16
    depth: Count = 1
    window: Count | None = None
    decoder: bool = False
    convolution: Literal["auto", "lax", "folded", "banded", "spectral"] = "auto"
    architecture: str = ""  # a whole published network, in place of a backbone and a head
    scale_votes: bool = False
    spatial_transformer: bool = False
    test_flip: bool = False  # in evaluation, average over each image and its mirror image

    @property
    def layer_options(self) -> dict[str, Any]:
        """What the config asks of every routing layer."""
        iterations = {} if self.iterations is None else {"iterations": self.iterations}
        return self.routing_options | iterations


@dataclass(frozen=True)
class TrainConfig:
    """The recipe, and how often the run reports and saves."""

    epochs: Count = 20
    max_steps: Count | None = None
    batch_size: Count = 64
    accumulate: Count = 1
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss: str | None = None  # one of LOSSES, or module:function
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    learning_rate: Positive = 3e-3
    weight_decay: Amount = 0.05
    schedule: Literal["one_cycle", "exponential", "steps", "constant"] = "one_cycle"
    decay_rate: Share | None = None
    decay_epochs: tuple[Count, ...] = ()
    init_from: str = ""
    best_by: Literal["accuracy", "loss", "auc"] = "accuracy"
    log_every: Count = 20
    log_test: bool = False
    checkpoint_every: Count | None = None  # steps; None is every two minutes
    target_accuracy: Share | None = None  # on validation data, at which the run ends
    min_epoch_steps: Count | None = None  # a smaller set is gone through several times an epoch
    views: Count | None = None  # of each picture, whose features a frozen backbone computes once
    choose: bool = False  # among recipes for a frozen backbone's data, on validation data


@dataclass(frozen=True)
class Config:
    """A validated config."""

    seed: Whole = 0
    data: DataConfig = DataConfig()
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = TrainConfig()
