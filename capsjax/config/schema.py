"""Every config key with its type, range and default. docs/configuration.md explains them.

A default may change freely, since a run stores its own values. A new key needs a migration.
"""
# ruff: noqa: RUF009 (`_up_to` makes a field)

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Ge(1), "a whole number (at least 1)"]
Whole = Annotated[int, Ge(0), Lt(2**32), "a whole number (from 0 to 2**32 - 1)"]
Positive = Annotated[float, Gt(0), "a number (above 0)"]
Amount = Annotated[float, Ge(0), "a number (at least 0)"]
Fraction = Annotated[float, Ge(0), Lt(1), "a number (at least 0 and below 1)"]
Share = Annotated[float, Gt(0), Le(1), "a number (above 0 and at most 1)"]
Decay = Annotated[float, Gt(0), Lt(1), "a number (above 0 and below 1)"]
Folds = Annotated[int, Ge(2), "a whole number (at least 2)"]
Interpolation = Literal["bilinear", "lanczos", "opencv"]
Normalization = Literal["unit", "per_image", "per_channel", "local", "local_log"]
Resize = Literal["crop", "pad", "stretch"]
Values = Literal["pixels", "raw"]

AUTO = "auto"  # for model.backbone: use the backbone of the weights that the run starts from
NONE = "none"  # for a data key that names a column or a separator: the data has none
COLUMN_KEYS = ("path_column", "label_column", "split_column", "group_column")
READING_KEYS = (  # the keys of `data` that say where a source's examples and labels are
    *("source", "pattern", "image_dir", "encoding", "label_separator", "unknown_labels"),
    *COLUMN_KEYS,
    *("ignore_label", "mask_threshold"),
)
LOSSES = (
    *("margin", "spread", "cross_entropy", "binary_cross_entropy"),
    *("squared_error", "absolute_error", "dice_cross_entropy"),
)
CLASSIFICATION, MULTILABEL = CLASS_TASKS = ("classification", "multilabel")
REGRESSION, RECONSTRUCTION, SEGMENTATION = "regression", "reconstruction", "segmentation"
TASKS = (*CLASS_TASKS, REGRESSION, RECONSTRUCTION, SEGMENTATION)
OWN = "own"  # the task of a user's direct subclass of `BaseTask`
TARGETS = {  # each task's targets, as messages describe them
    CLASSIFICATION: "one label an image",
    MULTILABEL: "several labels an image",
    REGRESSION: "numbers as its targets",
    RECONSTRUCTION: "no labels",
    SEGMENTATION: "masks",
    OWN: "targets for a task of your own",
}
USUAL_SHIFT = 0.08  # the default data.augment.shift, for tasks whose targets a shift preserves
DECAY_RATES = {"exponential": 0.97, "steps": 0.1}  # the defaults of train.decay_rate
RECIPE_TERMS = ("name", "if_below", "by")
OPTIONS = "model.routing_options"
MOST_STEPS = 2**31 - 1  # the step is an int32
MOST_OPTION = 10**6  # the upper limit on a built-in routing's gains, scales and floors


def _up_to(most: int, default: Any = None) -> Any:
    """A field with an upper limit for new runs. Far above it, tracing or decoding would hang."""
    return field(default=default, metadata={"most": most})


@dataclass(frozen=True)
class AugmentConfig:
    """Random changes to training images. The defaults change nothing."""

    crop_scale: Share = 1.0  # the least share of the area that a random resized crop keeps
    pad: Whole = _up_to(1024, 0)  # pixels of black border, before a random crop to the former size
    flip: bool = False
    rotation: Amount = _up_to(360, 0.0)  # degrees either way
    zoom: Fraction = 0.0
    shift: Fraction | None = 0.0  # as a share of the side; None leaves it to the task
    shear: Fraction = 0.0
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    saturation: Fraction = 0.0
    gamma: Amount = _up_to(10, 0.0)  # pixels are raised to a power within exp(±gamma)
    erase: Fraction = 0.0  # the largest share of each side that a grey box covers


@dataclass(frozen=True)
class DataConfig:
    """Where the images come from, and how they reach the network."""

    source: str = ""
    raw_dir: str = ""
    image_size: Count | tuple[Count, Count] | None = _up_to(4096)  # a side, or (height, width)
    interpolation: Interpolation = "bilinear"
    crop_size: Count | None = _up_to(4096)  # a random square in training, else the central one
    validation_fraction: Fraction = 0.1
    balanced: bool | None = None  # None is true where the classes are very uneven
    normalize: Normalization | None = None  # None is per_image, unless brightness matters
    augment: AugmentConfig = AugmentConfig(shift=None)  # no flip or rotation suits all data
    values: Values | None = None  # None is pixels, unless 8-bit pixels would lose information
    resize: Resize | None = None  # None keeps the whole image, or is a named dataset's own rule
    folds: Folds | None = _up_to(1000)
    fold: Whole | None = None
    # Answers for ambiguous data. When loading needs one of these keys, it stops and prints it.
    pattern: str = ""
    axes: str = ""
    unknown_labels: Literal["drop", "class", "negative", "positive"] | None = None
    path_column: str = ""
    label_column: str = ""
    group_column: str = ""
    split_column: str = ""
    image_dir: str = ""
    encoding: str = ""
    label_separator: str = ""
    ignore_label: str = ""
    mask_threshold: str = ""

    @property
    def stored_sides(self) -> tuple[int, int] | None:
        """`image_size` as a height and a width."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def network_sides(self) -> tuple[int, int] | None:
        """The height and width that the network sees, or None if the data decides them."""
        return (self.crop_size, self.crop_size) if self.crop_size else self.stored_sides


@dataclass(frozen=True)
class ModelConfig:
    """The network. `None` leaves a choice to the backbone or the routing method."""

    backbone: str = AUTO
    width: Count | None = _up_to(8192)
    pretrained: str = ""
    freeze_backbone: bool = False
    routing: str = "modified"
    iterations: Count | None = _up_to(1000)
    routing_options: dict[str, Any] = field(default_factory=dict)
    capsules: Count = _up_to(4096, 8)
    primary_dim: Count | None = _up_to(1024)
    capsule_dim: Count = _up_to(1024, 16)
    depth: Count = _up_to(100, 1)
    window: Count | None = _up_to(32)
    decoder: bool = False
    convolution: Literal["auto", "lax"] = "auto"
    architecture: str = ""  # a whole published network, in place of a backbone and a head
    scale_votes: bool = True
    spatial_transformer: bool = False
    test_flip: bool = False  # in evaluation, average over each image and its mirror image

    @property
    def layer_options(self) -> dict[str, Any]:
        """The options that the config passes to every routing layer."""
        iterations = {} if self.iterations is None else {"iterations": self.iterations}
        return self.routing_options | iterations


@dataclass(frozen=True)
class TrainConfig:
    """The recipe, and how often the run reports and saves."""

    epochs: Count = _up_to(MOST_STEPS, 20)
    max_steps: Count | None = _up_to(MOST_STEPS)
    batch_size: Count = _up_to(2**20, 64)
    accumulate: Count = 1
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss: str | None = None  # one of LOSSES, or module:function
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "muon"
    learning_rate: Positive | None = _up_to(1000)  # None is the optimiser's default
    weight_decay: Amount = _up_to(1000, 0.05)
    schedule: Literal["one_cycle", "exponential", "steps", "constant"] = "one_cycle"
    decay_rate: Share | None = None
    decay_epochs: tuple[Count, ...] = _up_to(MOST_STEPS, ())
    init_from: str = ""
    best_by: str | None = None  # "loss", or one of the task's goals
    log_every: Count = _up_to(MOST_STEPS, 20)
    log_test: bool = False
    checkpoint_every: Count | None = _up_to(MOST_STEPS)  # steps; None is every two minutes
    target_accuracy: Share | None = None  # the validation accuracy at which training stops
    # a small dataset is repeated to fill an epoch
    min_epoch_steps: Count | None = _up_to(2**20, 32)
    views: Count | None = _up_to(1000)  # augmented views per image, for cached backbone features
    choose: bool = False  # choose among `recipes` on validation data
    recipes: tuple[dict[str, Any], ...] = ()  # each has RECIPE_TERMS, and overrides by dotted key
    clip_norm: Positive | None = _up_to(10**6)  # the limit on the gradients' global norm
    ema: Decay | None = None  # the decay per step of the weights' moving average
    task: str | None = None  # one of TASKS, or module:Class; None infers it from the targets


@dataclass(frozen=True)
class Config:
    """A validated config."""

    seed: Whole = 0
    data: DataConfig = DataConfig()
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = TrainConfig()


def has_volume_axes(axes: str) -> bool:
    """Whether `axes`, a value of `data.axes`, describes volumes with one value per voxel."""
    return {name.partition("=")[0] for name in axes.split(",")} == {"depth", "height", "width"}
