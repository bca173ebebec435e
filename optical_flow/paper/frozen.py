"""What a learner has learned: its errors with the weights held, on a texture that it has not seen.

An error measured while learning says little, since a network can fit one constant direction anew
on each side of the square.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import optcontrol as oc
from optical_flow.devices import seeded
from optical_flow.imaging.baselines import horn_schunck
from optical_flow.imaging.fields import direction_error, endpoint_error
from optical_flow.imaging.frames import Frame
from optical_flow.paper.config import PaperConfig
from optical_flow.paper.learner import PaperLearner
from optical_flow.paper.tile import DIRECTIONS, TileScene, preset, unseen_clip

Velocity = tuple[float, float]

_SLANT = math.sqrt(0.5)
DIAGONALS = {
    "down-right": (_SLANT, _SLANT),
    "up-right": (_SLANT, -_SLANT),
    "up-left": (-_SLANT, -_SLANT),
    "down-left": (-_SLANT, _SLANT),
}
MOTIONS: dict[str, Velocity] = {**DIRECTIONS, **DIAGONALS, "still": (0, 0)}
"""A lap, the diagonals at the same speed, and a still tile, in pixels a frame."""

_SCORED = 2  # pairs of a motion: the tile is rigid, so more would repeat them
_SETTLED, _MOST_SETTLING = 0.999, 20


class FlowError(NamedTuple):
    """Means over the tile's pixels."""

    angle: float
    """Between the flow and the truth, in degrees. A guess scores 90, and a still tile NaN."""
    endpoint_error: float
    """In pixels, and infinite if the learner overflows."""


def frozen_errors(
    learner: PaperLearner, scene: TileScene | str = "paper", speed: float = 1.0
) -> dict[str, FlowError]:
    """The errors on a lap, the four diagonals and a still tile, at `speed` pixels a frame.

    The tile has a texture that the scene's stream never shows. The learner is left as it is.
    Each motion starts from rest, and is scored on two pairs once the state has caught up with F.
    The `angle` and the `endpoint_error` are means over the tile's pixels, since the motion of a
    black background cannot be seen.

    >>> learner = of.PaperLearner(config=of.PaperConfig.recommended(), device="cpu")
    >>> errors = of.frozen_errors(learner, of.TileScene(size=32, tile=16, leg=4))
    >>> errors["up-left"].endpoint_error < 5
    True
    """
    if not 0 < speed < math.inf:
        raise ValueError(f"speed must be positive and finite, not {speed}.")
    scene = preset(scene) if isinstance(scene, str) else scene
    return errors_on(learner, scene, {k: (speed * u, speed * v) for k, (u, v) in MOTIONS.items()})


def errors_on(
    learner: PaperLearner, scene: TileScene, motions: Mapping[str, Velocity]
) -> dict[str, FlowError]:
    """Each motion starts from rest, and is scored once the state has caught up with F."""
    frozen, errors = learner.evaluation_copy(), {}
    for name, velocity in motions.items():
        clip = _clip(scene, velocity, _settling(learner.config))
        frozen.reset_state()
        try:
            with seeded(learner.config.seed), np.errstate(over="ignore"):
                flows = [frozen.step(frame.image, learn=False) for frame in clip]
                errors[name] = _mean_error(flows[-_SCORED:], clip[-_SCORED:])
        except oc.SolverError:
            errors[name] = FlowError(math.nan, math.inf)
    return errors


@lru_cache(maxsize=4)
def baseline_errors(scene: TileScene, speed: float = 1.0) -> dict[str, dict[str, FlowError]]:
    """Those of zero flow and of Horn and Schunck's method, on the same texture and motions."""
    errors: dict[str, dict[str, FlowError]] = {"zero flow": {}, "Horn–Schunck": {}}
    for name, (u, v) in MOTIONS.items():
        clip = _clip(scene, (speed * u, speed * v), 0)
        flows = [horn_schunck(first.image, second.image) for first, second in pairwise(clip)]
        errors["zero flow"][name] = _mean_error(map(np.zeros_like, flows), clip[1:])
        errors["Horn–Schunck"][name] = _mean_error(flows, clip[1:])
    return errors


def _settling(config: PaperConfig) -> int:
    """The unscored pairs. A step of equation 20 divides the state's lag by 1 + cΔt."""
    steps = -math.log(1 - _SETTLED) / math.log1p(config.c * config.dt)
    return min(math.floor(steps), _MOST_SETTLING)


@lru_cache(maxsize=len(MOTIONS))
def _clip(scene: TileScene, velocity: Velocity, settling: int) -> list[Frame]:
    return unseen_clip(scene, velocity, settling + _SCORED)


def _mean_error(flows: Iterable[np.ndarray | None], frames: Sequence[Frame]) -> FlowError:
    errors = []
    for flow, frame in zip(flows, frames, strict=True):
        assert flow is not None
        assert frame.flow is not None
        fields = (flow, frame.flow, frame.valid)
        angle = direction_error(*fields) if frame.flow.any() else math.nan
        errors.append((angle, endpoint_error(*fields)))
    return FlowError(*np.mean(errors, axis=0).tolist())
