"""Snapshots of a ConfigDict, which tell a recipe's own settings from later changes."""

from typing import Any

from ml_collections import ConfigDict

from capsjax.config.validation import flatten

_ATTRIBUTE = "_recipes"


class TrackedDict(ConfigDict):
    """A ConfigDict whose copies keep its recipe snapshots."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)[_ATTRIBUTE] = state.get(_ATTRIBUTE, ())


def as_recipe(config: Any) -> Any:
    """Stores a snapshot of the current values on `config`, marking them as a recipe's own."""
    if isinstance(config, ConfigDict):
        vars(config)[_ATTRIBUTE] = (*recipes_of(config), flatten(config))
    return config


def recipes_of(config: Any) -> tuple[dict[str, Any], ...]:
    return getattr(config, "__dict__", {}).get(_ATTRIBUTE, ())
