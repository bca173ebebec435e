"""The methods that are compared, behind one interface."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

_PairFlow = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TUNED = {
    "FinestScale": 0,
    "PatchSize": 4,
    "PatchStride": 3,
    "VariationalRefinementIterations": 25,
    "VariationalRefinementAlpha": 60,
    "UseMeanNormalization": False,
}

METHODS = (
    "zero",
    "horn-schunck",
    "farneback",
    "dis-medium",
    "dis-full",
    "dis-tuned",
    "untrained",
    "frozen",
    "learning",
)
"""The names of the methods that an `Evaluation` can score.

- "zero" is no motion.
- "horn-schunck" is `horn_schunck`: coarse to fine, with five warps a level and a median filter.
- "farneback" is OpenCV's, with a Gaussian window of 19 and a median filter, on a pyramid that goes
  down to a dozen pixels. It and Horn–Schunck are tuned on the generated streams, with other seeds.
- "dis-medium" is OpenCV's dense inverse search with its medium preset, and "dis-full" that preset
  at the finest scale. A frame of under 48 pixels a side has its edges repeated.
- "dis-tuned" also has patch 4, stride 3, 25 refinement iterations, alpha 60 and no mean
  normalisation. It runs both cold and from the last flow, and the better on each scene counts.
- "untrained" is the `FlowLearner` without the shipped weights, and "frozen" with them. Neither
  learns. "learning" goes on from the shipped weights, as `optical-flow run` does.

The learner gets the frames as they are, and the classical methods their brightness.

>>> from optical_flow.evaluation import METHODS
>>> METHODS[:2]
('zero', 'horn-schunck')
"""


class Estimator(Protocol):
    def step(self, image: np.ndarray) -> np.ndarray | None:
        """The flow from the last image to this one, or None for the first."""

    def reset_state(self) -> None:
        """Start another video."""


def estimators(method: str, device: str) -> list[Estimator]:
    """A method's variants, of which the best on each scene counts."""
    from optical_flow.imaging.baselines import Dis, farneback, horn_schunck

    if method in ("untrained", "frozen", "learning"):
        return [_Learner(device, pretrained=method != "untrained", learn=method == "learning")]
    classical: dict[str, list[Callable[[], _PairFlow]]] = {
        "zero": [lambda: _zero],
        "horn-schunck": [lambda: horn_schunck],
        "farneback": [lambda: farneback],
        "dis-medium": [Dis],
        "dis-full": [partial(Dis, FinestScale=0)],
        "dis-tuned": [partial(Dis, warm=warm, **_TUNED) for warm in (False, True)],
    }
    return [_Pairwise(make) for make in classical[method]]


class _Learner:
    def __init__(self, device: str, *, pretrained: bool, learn: bool) -> None:
        from optical_flow.learner.online import FlowLearner

        self._learner, self._learn = FlowLearner(device, pretrained=pretrained), learn

    def step(self, image: np.ndarray) -> np.ndarray | None:
        return self._learner.step(image, learn=self._learn)

    def reset_state(self) -> None:
        self._learner.reset_state()


class _Pairwise:
    def __init__(self, make: Callable[[], _PairFlow]) -> None:
        self._make, self._flow = make, make()
        self._last: np.ndarray | None = None

    def step(self, image: np.ndarray) -> np.ndarray | None:
        last, self._last = self._last, image
        return None if last is None else self._flow(last, image)

    def reset_state(self) -> None:
        self._flow, self._last = self._make(), None


def _zero(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.zeros((*first.shape[:2], 2), np.float32)
