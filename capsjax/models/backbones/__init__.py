"""The backbones, by their name in `model.backbone`."""

from capsjax.models.backbones.airbench import Airbench
from capsjax.models.backbones.capsnet import CapsNetStem
from capsjax.models.backbones.convnet import ConvNet, VolumeNet
from capsjax.models.backbones.dinov2 import DinoV2
from capsjax.models.backbones.mobilenet import MobileNetV3
from capsjax.models.backbones.resnet import ResNet18, ResNet20, ResNet50
from capsjax.models.backbones.vit import VisionTransformer

BACKBONES = {
    "capsnet": CapsNetStem,
    "convnet": ConvNet,
    "convnet3d": VolumeNet,
    "resnet20": ResNet20,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "mobilenetv3": MobileNetV3,
    "vit_s": VisionTransformer,
    "dinov2": DinoV2,
    "airbench": Airbench,
}
