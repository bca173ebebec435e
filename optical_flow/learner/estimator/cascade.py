"""The estimator: a selection and then a refinement at each level, from coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optical_flow.devices import seeded
from optical_flow.fusion.kernels import fused
from optical_flow.imaging import filters
from optical_flow.learner.estimator import matching, upsampling
from optical_flow.learner.estimator.dominant import dominant_motion, local_motion
from optical_flow.learner.estimator.pyramid import CHANNELS, Level, warped
from optical_flow.learner.estimator.refinement import Refinement, Refiner
from optical_flow.learner.estimator.selection import Selection, Selector

# The neighbours whose flows are candidates, in cells.
_NEAR = tuple((2 * dx, 2 * dy) for dx, dy in filters.AXES)
_FAR = ((4, 4), (-4, 4), (4, -4), (-4, -4))
# The top level has no coarser one, so good matches spread in several passes: more if it is wide.
_TOP_STRIDES, _WIDE_STRIDES, _WIDE = (2, 1), (2, 1, 1), 32  # cells
_CONTEXT = 6  # channels that each pass hands to the next
_TRUSTED = 0.07  # the trust above which the flow starts from a cell's own match
_CREDIBLE = 0.1  # the trust at which a small object's flow takes the dominant motion's place
_STILL = 1e-3  # pixels: a previous flow that is nowhere larger says nothing


class Pass(NamedTuple):
    """The flows on the cells of one level."""

    level: int
    selection: Selection
    refined: Tensor


@dataclass(frozen=True)
class Estimate:
    """The flow on the finest level's pixels, and the passes that led to it."""

    flow: Tensor
    hidden: Tensor
    """(N, 1, H, W): the log-odds that a pixel is not seen in the second frame."""
    passes: list[Pass]


class Stage(nn.Module):
    """Selects a flow, and then refines it."""

    def __init__(self, selector: Selector, refiner: Refiner) -> None:
        super().__init__()
        self.selector, self.refiner = selector, refiner

    def forward(
        self, level: Level, flows: Sequence[Tensor], hints: Sequence[Tensor], stride: int
    ) -> tuple[Selection, Refinement]:
        selection = self.selector(level, flows, hints, stride)
        return selection, self.refiner(level, selection.flow.detach(), selection.hidden)


class Cascade(nn.Module):
    """A stage for the top level, one for all those between, and a narrow one for the finest."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        with seeded(seed):
            self.top = Stage(
                Selector(_NEAR + _FAR, 3, CHANNELS, _CONTEXT + 4, 32, (1, 2, 4)),
                Refiner(32, (1, 2, 4), [_CONTEXT], 40),
            )
            self.middle = Stage(
                Selector(_NEAR + _FAR, 3, CHANNELS, _CONTEXT + 2, 32, (1, 2)),
                Refiner(32, (1, 2, 1), [_CONTEXT], 24),
            )
            self.fine = Stage(
                Selector(_NEAR, 1, 2, _CONTEXT + 1, 16, (1, 2)),
                Refiner(16, (1, 2, 1), [upsampling.OUTPUTS, 1], 20),
            )

    def trained(self) -> list[nn.Parameter]:
        """The parameters that are not frozen."""
        return [p for p in self.parameters() if p.requires_grad]

    def forward(self, pyramid: Sequence[Level], previous: Tensor) -> Estimate:
        """`previous` is the last pair's flow, carried to this pair's pixels, or zero."""
        history = [filters.cell_mean(previous)]
        for _ in pyramid[1:]:
            history.append(filters.cell_mean(filters.to_even(history[-1])) / 2)
        known = (history[0].abs().amax(dim=(1, 2, 3), keepdim=True) > _STILL).float()

        top = len(pyramid) - 1
        match, quality, _ = search = matching.match_everywhere(pyramid[top])
        correlation, match_trust = quality.split(1, dim=1)
        smooth, dominant = (fit(match, match_trust) for fit in (local_motion, dominant_motion))
        guess = torch.where((match_trust > _TRUSTED) & ~search.allows(smooth), match, smooth)
        context = guess.new_zeros(len(guess), _CONTEXT, *guess.shape[-2:])
        passes: list[Pass] = []
        strides = _WIDE_STRIDES if max(guess.shape[-2:]) > _WIDE else _TOP_STRIDES
        schedule = [(top, stride) for stride in strides]
        for index, stride in schedule + [(index, 1) for index in reversed(range(top))]:
            level = pyramid[index]
            if index < top:
                height, width = level.color.shape[-2:]
                guess = _finer(guess)[..., :height, :width]
                context = filters.double(context)[..., :height, :width]
            plane = guess[:, :1]
            stage, flows, hints = (
                self.fine,
                [guess, history[index]],
                [context, known.expand_as(plane)],
            )
            if index == top:
                stage = self.top
                flows += [match, smooth] if passes else [smooth, dominant]
                hints += [2 * correlation, 3 * match_trust, torch.full_like(plane, not passes)]
            elif index > 0:
                stage = self.middle
                dominant = _finer(dominant)[..., :height, :width]
                distant, trust = dominant, torch.zeros_like(plane)
                detail = warped(guess, level.second[:, :1])
                if index == top - 1:
                    small, trust = matching.match_small_objects(level, guess, detail)
                    distant = torch.where(trust > _CREDIBLE, small, dominant)
                flows += [matching.match_nearby(level, guess, detail), distant]
                hints += [4 * trust]
            selection, refinement = stage(level, flows, hints, stride)
            passes.append(Pass(index, selection, refinement.flow))
            guess, context = refinement.flow.detach(), refinement.extras[0]

        blending, hiding = refinement.extras
        flow = upsampling.upsample(refinement.flow, blending, level.first, level.color)
        return Estimate(flow, filters.double(2 * (hiding + refinement.occlusion_cue - 1)), passes)


@fused
def _finer(flow: Tensor) -> Tensor:
    """A flow, on the cells and in the pixels of the next finer level."""
    return 2 * filters.double(flow)
