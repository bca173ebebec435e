"""Stored learners of earlier versions."""

from typing import Any

import torch
from torch import Tensor

from optical_flow.learner.appearance import STATISTICS, appearance, variety
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.pyramid import build_pyramid

VERSION = 4
"""Of the tensors and facts in a checkpoint."""

Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]

# Version 2 had Adam's mass, and a tether in the cost. These take their defaults to version 3's.
_RESCALED = {"mass": 400 / 7000, "tether": 0.01 / 0.03}


def migrated(tensors: dict[str, Tensor], facts: dict[str, Any]) -> Checkpoint:
    """A checkpoint of version 2 or later, in the present version."""
    for migrate in (_from_version_2, _from_version_3)[facts["learner"] - 2 :]:
        tensors, facts = migrate(tensors, facts)
    return tensors, facts


def _from_version_2(tensors: dict[str, Tensor], facts: dict[str, Any]) -> Checkpoint:
    """The checkpoint in version 3, which gives the same flow until it learns more.

    The stored weights become those for clean and for noisy video alike. Adam's moments have no
    counterpart.
    """
    pretrained, age = facts["pretrained"], tensors["weights.age"]
    names = [x for x in Cascade().state_dict() if not (pretrained and x.startswith("top."))]
    weights = torch.cat([tensors[f"model.cascade.{name}"].flatten() for name in names])
    tensors = tensors | {
        "model.home": weights,
        "model.average": weights,
        "model.averaged": age.repeat(2) * (not pretrained),
        "state.2": torch.zeros_like(age),
        "weights.costate": torch.zeros_like(weights),
    }
    tensors["training_seed"] = tensors.pop("lesson")
    del tensors["weights.power"]
    config = facts["config"] | {key: facts["config"][key] * x for key, x in _RESCALED.items()}
    return tensors, facts | {"learner": 3, "config": config}


def _from_version_3(tensors: dict[str, Tensor], facts: dict[str, Any]) -> Checkpoint:
    """What pretrained weights learned from noise now holds for video like the last frame.

    If that was clean, or is not stored, it holds for none until the learner trains again.
    """
    if facts["pretrained"]:
        tensors, familiar = dict(tensors), torch.zeros(STATISTICS)
        noise, tensors["state.2"] = tensors["state.2"], variety(tensors["state.0"])
        if noise > 0 and (frame := tensors.get("last_frame")) is not None:
            finest, coarser = build_pyramid(frame, frame, 2)
            familiar = appearance(finest, coarser, tensors["state.2"])
        tensors["model.familiar"] = familiar
    return tensors, facts | {"learner": 4}
