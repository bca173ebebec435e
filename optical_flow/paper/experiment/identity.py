"""Whether a checkpoint of the case study was made with a given flow network."""

import hashlib

from torch import nn


def layers(network: nn.Module) -> dict[str, str]:
    """The kind and settings of each layer, by its place in the network.

    A module that holds others is known by them, and not by its class, which may be renamed. The
    names and shapes of the weights are checked when those are loaded.
    """
    return {
        place: module.extra_repr() if list(module.children()) else repr(module)
        for place, module in network.named_modules()
    }


def version_1_digest(network: nn.Module) -> str:
    """What version 1 stored in place of `layers`. The text is fixed by those files."""
    indented = repr(network).replace("\n", "\n  ")
    return hashlib.sha256(f"Relaxation(\n  (network): {indented}\n)".encode()).hexdigest()[:16]
