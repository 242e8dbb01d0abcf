"""A backbone's pretrained weights, from the Hugging Face hub or a folder of the same files."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.models.backbones import BACKBONES

FROM_SCRATCH = "convnet"  # the backbone that `auto` means where there are no weights

_WEIGHTS, _SETTINGS = "model.safetensors", "config.json"
_PUBLISHED = {kind.published_as: name for name, kind in BACKBONES.items() if kind.published_as}
_SHIPPED = {"facebook/dinov2-small": "dinov2"}  # so that a shipped config needs no hub to be built
# DINOv2's config.json does not state the normalisation, which is ImageNet's.
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Pretrained(NamedTuple):
    """A backbone's weights by our names, and the normalisation that they were trained with."""

    weights: dict[str, np.ndarray]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def check_pretrained(config: ModelConfig) -> None:
    if config.pretrained and config.backbone not in _PUBLISHED.values():
        raise CapsjaxError(
            f"model.pretrained needs model.backbone={' or '.join(_PUBLISHED.values())}, not "
            f'{config.backbone}. Set model.pretrained="" to train that one from scratch.'
        )


def pretrained_backbone(source: str) -> str:
    """The `model.backbone` that those weights are for; with none, the default."""
    if not source:
        return FROM_SCRATCH
    return _SHIPPED[source] if source in _SHIPPED else _settings(source)[0]


def load_pretrained(config: ModelConfig) -> Pretrained:
    """Reads `config.pretrained`: a folder, or a model's name on the Hugging Face hub."""
    check_pretrained(config)
    try:
        import safetensors.numpy
    except ImportError:
        raise _missing_extra() from None

    backbone, mean, std = _settings(config.pretrained)
    if backbone != config.backbone:
        raise CapsjaxError(
            f"{config.pretrained} is a {backbone}, and model.backbone is {config.backbone}. Name "
            "that backbone's weights in model.pretrained, or set model.backbone=auto."
        )
    path = _file(config.pretrained, _WEIGHTS)
    try:
        weights = BACKBONES[backbone].from_published(safetensors.numpy.load_file(path))
    except safetensors.SafetensorError as error:
        raise CapsjaxError(f"{path} is damaged ({error}): download it again.") from error
    except (KeyError, ValueError, TypeError) as error:
        raise CapsjaxError(f"{path} does not hold a {backbone}'s weights: {error!r}.") from error
    named = {f"backbone/{name}": np.asarray(x, np.float32) for name, x in weights.items()}
    return Pretrained(named, mean, std)


def _settings(source: str) -> tuple[str, tuple[float, ...], tuple[float, ...]]:
    """The backbone, and its pixels' mean and deviation."""
    path = _file(source, _SETTINGS)
    try:
        settings: Any = json.loads(path.read_bytes())
        kind = str(settings.get("architecture") or settings["model_type"])  # timm, transformers
        mean, std = (tuple(settings.get("pretrained_cfg", _IMAGENET)[key]) for key in _IMAGENET)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CapsjaxError(f"{path} is not a pretrained model's config: {error!r}.") from error
    if kind not in _PUBLISHED:
        raise CapsjaxError(
            f"{source} is a {kind}. capsjax reads timm's resnet18 and resnet50, and DINOv2."
        )
    return _PUBLISHED[kind], mean, std


def _file(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        if not (folder / name).is_file():
            raise CapsjaxError(
                f"model.pretrained: {folder / name} is missing. "
                f"The folder must hold a pretrained model's {_WEIGHTS} and {_SETTINGS}."
            )
        return folder / name
    try:
        import huggingface_hub
    except ImportError:
        raise _missing_extra() from None
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise CapsjaxError(
            f"Could not fetch {source} from the Hugging Face hub ({type(error).__name__}). "
            f"Put {_WEIGHTS} and {_SETTINGS} from https://huggingface.co/{source} in a folder, "
            "and pass --config.model.pretrained=FOLDER."
        ) from error


def _missing_extra() -> CapsjaxError:
    return CapsjaxError(
        "model.pretrained needs the `pretrained` extra: pip install huggingface-hub safetensors."
    )
