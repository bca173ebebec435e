"""Pairs of frames with a flow to learn, made from the video at hand and without labels.

Lowering the warp error of real frames teaches a network to follow their noise. So the flow is
either one that was made, in a `collage`, or one that more frames have corrected, in `hindsight`.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TrainingPair:
    """Two small frames of luma and chroma, and what the estimator should say of them."""

    first: Tensor
    second: Tensor
    previous: Tensor
    """Zero, or a flow that is near the answer."""
    flow: Tensor
    hidden: Tensor
