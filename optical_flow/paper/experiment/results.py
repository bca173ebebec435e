"""What is measured at each frame of a run."""

import math
from dataclasses import astuple, dataclass, field, fields
from typing import NamedTuple

import numpy as np

from optical_flow.devices import seeded
from optical_flow.imaging.baselines import horn_schunck
from optical_flow.imaging.fields import direction_error, endpoint_error
from optical_flow.imaging.frames import Frame
from optical_flow.paper.frozen import MOTIONS, FlowError, errors_on
from optical_flow.paper.learner import PaperLearner, Quantities
from optical_flow.paper.tile import DIRECTIONS, TileScene

COLUMNS = (
    "frame",
    *(quantity.name for quantity in fields(Quantities)),
    "endpoint_error",
    "angle",
    "angle_of_mean",
)
SETTLING = 20
"""The frames after each turn that `by_leg` leaves out."""

Errors = dict[str, FlowError]
"""By the name of a motion."""

_DIVERGING = 100.0  # times the median loss


class Pair(NamedTuple):
    """A frame with its number, the image before it, and what is to be recorded of it."""

    number: int
    before: np.ndarray
    frame: Frame
    shown: bool
    """Whether Figure 1 shows it."""
    scene: TileScene
    scored: tuple[str, ...]
    """The motions of the scene on which the learner is then scored, frozen."""


class Measurement(NamedTuple):
    row: list[float]
    """A value for each of `COLUMNS`."""
    pictures: dict[str, np.ndarray]
    frozen: Errors


def measure(learner: PaperLearner, pair: Pair) -> Measurement:
    """Take the learner's step. It has its own seed, so that a network with dropout resumes too."""
    frame, pictures = pair.frame, {}
    with seeded(learner.config.seed + pair.number):
        flow = learner.step(frame.image)
    assert flow is not None
    if pair.shown:
        pictures = {
            "modified": learner.modified_frame,
            "prediction": flow,
            "horn_schunck": horn_schunck(pair.before, frame.image),
            "truth": frame.flow,
        }
    row = [pair.number, *astuple(learner.quantities), *_errors(flow, frame)]
    motions = {name: MOTIONS[name] for name in pair.scored}
    frozen = errors_on(learner, pair.scene, motions) if motions else {}
    return Measurement(row, {name: x for name, x in pictures.items() if x is not None}, frozen)


def _errors(flow: np.ndarray, frame: Frame) -> tuple[float, float, float]:
    """The mean end-point error, the mean angle, and the angle of the mean, on the valid pixels."""
    if frame.flow is None:
        return math.nan, math.nan, math.nan
    found, truth = flow[frame.valid][None], frame.flow[frame.valid][None]
    means = (x.mean(axis=1, keepdims=True) for x in (found, truth))
    return endpoint_error(found, truth), direction_error(found, truth), direction_error(*means)


@dataclass(frozen=True)
class Results:
    """What a run measured."""

    table: dict[str, np.ndarray]
    """Each of `COLUMNS`, from frame 1 on. The errors are NaN where there is no truth."""
    pictures: dict[int, dict[str, np.ndarray]]
    """By frame: "modified", "prediction", "horn_schunck" and, if it is known, "truth"."""
    scene: TileScene | None
    frozen: dict[int, Errors] = field(default_factory=dict)
    """By frame, on an unseen texture: the lap's directions, and at the run's end every motion."""

    @property
    def learned(self) -> Errors | None:
        """The frozen errors at the end of the run, or None if it has not got there."""
        last = self.frozen[max(self.frozen)] if self.frozen else {}
        return last if last.keys() == MOTIONS.keys() else None

    def forgetting(self, lap: int = 2) -> list[tuple[FlowError, FlowError]]:
        """Each frozen error of a direction in a lap, after the one at the end of its last side."""
        if self.scene is None:
            raise ValueError("Only the tile stream has laps.")
        length, pairs = self.scene.lap, []
        for side, name in enumerate(DIRECTIONS, 1):
            for frame, errors in self.frozen.items():
                ended = frame - (frame - side * self.scene.leg) % length
                if (frame - 1) // length == lap - 1 and ended < frame and ended in self.frozen:
                    pairs.append((self.frozen[ended][name], errors[name]))
        return pairs

    def by_leg(self, column: str, lap: int = 2) -> list[float]:
        """A column's mean over each leg of a lap, from `SETTLING` frames after its turn."""
        if self.scene is None:
            raise ValueError("Only the tile stream has laps.")
        leg, position = np.divmod(self.table["frame"] - 1, self.scene.leg)
        scored = [(leg == k) & (position >= SETTLING) for k in range(4 * (lap - 1), 4 * lap)]
        return [float(self.table[column][x].mean()) if x.any() else math.nan for x in scored]

    def summary(self) -> str:
        losses, modulus = self.table["loss"], self.table["modulus"][-1]
        text = f"At the last frame the loss is {losses[-1]:.3g}, and mean ‖v‖ {modulus:.3g}."
        if losses[-1] > _DIVERGING * np.median(losses):
            text = f"The run is diverging: its loss is far above its median. {text}"
        return text
