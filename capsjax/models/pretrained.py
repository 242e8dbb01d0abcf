"""ImageNet weights for the ResNet-18 backbone, from timm's files."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError

_WEIGHTS, _SETTINGS = "model.safetensors", "config.json"

# timm's names become ours, rule by rule.
_RENAMES = (
    (r"^layer(\d)\.(\d)", lambda match: f"blocks.{2 * (int(match[1]) - 1) + int(match[2])}"),
    (r"^(conv|bn)1", r"stem.\1"),
    (r"(conv|bn)1", r"first.\1"),
    (r"(conv|bn)2", r"second.\1"),
    (r"downsample\.0", "projection.conv"),
    (r"downsample\.1", "projection.bn"),
    (r"conv\.weight", "conv.kernel"),
    (r"bn\.weight", "bn.scale"),
    (r"bn\.(running_)?", "norm."),
    (r"\.", "/"),
)


class Pretrained(NamedTuple):
    """A backbone's weights by our names, and the normalisation that they were trained with."""

    weights: dict[str, np.ndarray]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def check_pretrained(config: ModelConfig) -> None:
    if config.pretrained and config.backbone != "resnet18":
        raise CapsjaxError(
            f"model.pretrained needs model.backbone=resnet18, not {config.backbone}. "
            'Set model.pretrained="" to train that one from scratch.'
        )


def load_pretrained(config: ModelConfig) -> Pretrained:
    """Reads `config.pretrained`: a folder, or a model's name on the Hugging Face hub."""
    check_pretrained(config)
    try:
        import safetensors.numpy
    except ImportError:
        raise _missing_extra() from None

    settings_path, weights_path = (_file(config.pretrained, name) for name in (_SETTINGS, _WEIGHTS))
    try:
        settings = json.loads(settings_path.read_bytes())
        architecture = settings["architecture"]
        mean, std = (tuple(settings["pretrained_cfg"][key]) for key in ("mean", "std"))
    except (ValueError, KeyError, TypeError) as error:
        raise CapsjaxError(f"{settings_path} is not a timm model's config: {error!r}.") from error
    if architecture != "resnet18":
        raise CapsjaxError(f"{config.pretrained} is a {architecture}; only resnet18 is supported.")
    try:
        tensors = safetensors.numpy.load_file(weights_path)
    except safetensors.SafetensorError as error:
        raise CapsjaxError(f"{weights_path} is damaged ({error}): download it again.") from error
    weights = {
        _our_name(name): tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        for name, tensor in tensors.items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }
    return Pretrained(weights, mean, std)


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return f"backbone/{name}"


def _file(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        if not (folder / name).is_file():
            raise CapsjaxError(
                f"model.pretrained: {folder / name} is missing. "
                f"The folder must hold a timm model's {_WEIGHTS} and {_SETTINGS}."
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
