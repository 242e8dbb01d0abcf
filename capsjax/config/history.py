"""The recipes that a ConfigDict has been, which tell a recipe's own settings from later ones."""

from typing import Any

from ml_collections import ConfigDict

from capsjax.config.validation import flatten

_ATTRIBUTE = "_recipes"


def as_recipe(config: Any) -> Any:
    """Notes the present values of `config` on it. Copies of it keep the note."""
    if isinstance(config, ConfigDict):
        vars(config)[_ATTRIBUTE] = (*recipes_of(config), flatten(config))
    return config


def recipes_of(config: Any) -> tuple[dict[str, Any], ...]:
    return getattr(config, "__dict__", {}).get(_ATTRIBUTE, ())
