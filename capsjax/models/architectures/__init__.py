"""Networks that are not a backbone and a head. A new one is a file and a row."""

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError, unknown
from capsjax.models.architectures.base import Architecture
from capsjax.models.architectures.capsule_unet import CapsuleUNet
from capsjax.models.architectures.efficient_capsnet import EfficientCapsNet
from capsjax.models.architectures.inverted_attention import InvertedAttentionCapsules
from capsjax.models.architectures.matrix_capsules import MatrixCapsules
from capsjax.models.architectures.segcaps import SegCaps
from capsjax.models.heads import POOLING

ARCHITECTURES: dict[str, type[Architecture]] = {
    "efficient_capsnet": EfficientCapsNet,
    "matrix_capsules": MatrixCapsules,
    "inverted_attention": InvertedAttentionCapsules,
    "capsule_unet": CapsuleUNet,
    "segcaps": SegCaps,
}


def find_architecture(config: ModelConfig) -> type[Architecture]:
    """The network that `config` names, if it can be built with the config's routing."""
    if (name := config.architecture) not in ARCHITECTURES:
        raise unknown("model.architecture", name, ARCHITECTURES)
    if config.routing == POOLING and not ARCHITECTURES[name].has_control:
        raise CapsjaxError(
            f"model.architecture={name} has no head for model.routing=pooling to replace. With "
            "model.iterations=1, an iterative routing is its own control."
        )
    if (routing := ARCHITECTURES[name].routing) not in (None, config.routing):
        raise CapsjaxError(
            f"model.architecture={name} is built of the steps of model.routing={routing}, so it "
            f"cannot take {config.routing}."
        )
    return ARCHITECTURES[name]
