"""Which capsules fed which, for one image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from capsjax.errors import NotApplicable
from capsjax.models import CapsuleLayer

_ROOTS, _MOST_CAPSULES = 3, 8


class Level(NamedTuple):
    """The capsules of one layer that contributed most to the capsules chosen in the layer above.

    Attributes:
        places: indices into the layer's flattened capsules.
        shares: each capsule's share of the input to the level above; for roots, of their
            activation.
        couplings: to the level above, and 0 outside a parent's window. The roots have no parents.
    """

    layer: CapsuleLayer
    places: Int[np.ndarray, " capsules"]
    activations: Float[np.ndarray, " capsules"]
    shares: Float[np.ndarray, " capsules"]
    couplings: Float[np.ndarray, "capsules parents"]


def parse_tree(layers: Sequence[CapsuleLayer]) -> list[Level]:
    """The tree for the first image of `layers`, from the last layer's most active capsules down.

    A capsule divides its share among its inputs, in proportion to coupling times activation.
    """
    if layers[-1].couplings is None:
        raise NotApplicable("The network's last layer of capsules has no couplings to follow.")
    activations = np.ravel(layers[-1].activations[0])
    roots = np.argsort(-activations, kind="stable")[:_ROOTS]
    shares = _shares(activations[roots])
    levels = [Level(layers[-1], roots, activations[roots], shares, np.empty((len(roots), 0)))]
    for below in reversed(layers[:-1]):
        if (above := levels[-1]).layer.couplings is None:
            break
        activations, couplings = np.ravel(below.activations[0]), _couplings_to(above, below)
        shares = _shares(couplings * activations[:, None]) @ _shares(above.shares)
        places = np.argsort(-shares, kind="stable")[:_MOST_CAPSULES]
        places = places[shares[places] > 0]
        levels.append(Level(below, places, activations[places], shares[places], couplings[places]))
    return levels


def _couplings_to(above: Level, below: CapsuleLayer) -> Float[np.ndarray, "capsules parents"]:
    sources = np.asarray(above.layer.sources(below))
    sources = sources.reshape(-1, sources.shape[-1])
    given = np.asarray(above.layer.couplings)[0].reshape(*sources.shape, -1)
    positions, types = np.divmod(above.places, given.shape[-1])
    # An extra last row absorbs the padding, whose source index is -1.
    couplings = np.zeros((below.activations[0].size + 1, len(types)))
    couplings[sources[positions], np.arange(len(types))[:, None]] = given[positions, :, types]
    return couplings[:-1]


def _shares(
    amounts: Float[np.ndarray, "capsules *parents"],
) -> Float[np.ndarray, "capsules *parents"]:
    """Normalises over capsules. Attention's couplings may be negative, and VB's all zero."""
    amounts = np.maximum(amounts, 0)
    return amounts / np.maximum(amounts.sum(0), 1e-30)
