"""What is measured at each frame of a run."""

import math
from dataclasses import astuple, dataclass, fields
from typing import NamedTuple

import numpy as np

from optical_flow.devices import seeded
from optical_flow.imaging.baselines import horn_schunck
from optical_flow.imaging.fields import direction_error, endpoint_error
from optical_flow.imaging.frames import Frame
from optical_flow.paper.learner import PaperLearner, Quantities
from optical_flow.paper.tile import TileScene

COLUMNS = (
    "frame",
    *(field.name for field in fields(Quantities)),
    "endpoint_error",
    "angle",
    "angle_of_mean",
)
SETTLING = 20
"""The frames after each turn that are not scored."""

_DIVERGING = 100.0  # times the median loss


class Pair(NamedTuple):
    """A frame with its number, the image before it, and whether Figure 1 shows it."""

    number: int
    before: np.ndarray
    frame: Frame
    shown: bool


class Measurement(NamedTuple):
    row: list[float]
    """A value for each of `COLUMNS`."""
    pictures: dict[str, np.ndarray]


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
    return Measurement(row, {name: x for name, x in pictures.items() if x is not None})


def _errors(flow: np.ndarray, frame: Frame) -> tuple[float, float, float]:
    """The mean end-point error, the mean angle, and the angle of the mean, on the valid pixels."""
    if frame.flow is None:
        return math.nan, math.nan, math.nan
    found, truth = flow[frame.valid][None], frame.flow[frame.valid][None]
    means = (field.mean(axis=1, keepdims=True) for field in (found, truth))
    return endpoint_error(found, truth), direction_error(found, truth), direction_error(*means)


@dataclass(frozen=True)
class Results:
    """What a run measured."""

    table: dict[str, np.ndarray]
    """Each of `COLUMNS`, from frame 1 on. The errors are NaN where there is no truth."""
    pictures: dict[int, dict[str, np.ndarray]]
    """By frame: "modified", "prediction", "horn_schunck" and, if it is known, "truth"."""
    scene: TileScene | None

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
        if self.scene and all(map(math.isfinite, angles := self.by_leg("angle"))):
            text += f" Second-lap errors in direction: {', '.join(f'{x:.0f}°' for x in angles)}."
        return text
