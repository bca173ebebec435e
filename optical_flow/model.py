"""The state equation of the flow: v̇ = c (F(z, w) − v) at every level of a pyramid."""

import torch
from torch import Tensor, nn

from optical_flow import imaging
from optical_flow.candidates import propose
from optical_flow.network import SelectionNetwork
from optical_flow.pyramid import Level, Pyramid

Flows = tuple[Tensor, ...]
"""One (1, 2, h, w) flow for each level, on its cells and in its pixels."""

# Two frames that the best flow brings no closer than this correlation show different scenes.
_CUT_CORRELATION = 0.3
_BLANK_VARIANCE = 1e-9


class FlowModel(nn.Module):
    """Equation 15 of "Continual Learning through Hamilton Equations", with F coarse to fine.

    F takes the state as one of its candidates, but no gradient flows through that choice. So the
    declared linear part −c is the whole of f_v, and the quasi-steady costate is ℓ_v / c.
    """

    scene_cut: Tensor
    """Whether the last pair of frames was unrelated."""

    def __init__(self, network: SelectionNetwork, relaxation: float) -> None:
        super().__init__()
        self.network = network
        self.linear = -float(relaxation)
        self.register_buffer("scene_cut", torch.zeros((), dtype=torch.bool))

    def transport(self, flows: Flows, pyramid: Pyramid) -> Flows:
        """Carry the last flow along itself to the new frame, or drop it if the motion has ended."""
        carried = [
            imaging.Sampler(flow).warp(flow, flow * -0.5)[0]  # a cell is two pixels wide
            for flow in flows
        ]
        index = _summary_level(pyramid)
        level = pyramid[index]
        options = torch.cat([carried[index], torch.zeros_like(carried[index])])
        errors = level.sampler.cell_errors(level.first[:, :1], level.second[:, :1], options)
        moving, still = errors[0].mean(dim=(1, 2))
        return tuple(flow.mul_(moving < still) for flow in carried)

    def forward(self, flows: Flows, pyramid: Pyramid) -> Flows:
        estimates: list[Tensor] = []
        for level, previous in zip(reversed(pyramid), reversed(flows), strict=True):
            height, width = previous.shape[-2:]
            guess = torch.zeros_like(previous)
            if estimates:
                guess = 2 * imaging.double(estimates[0].detach())[..., :height, :width]
            estimates.insert(0, self.network(propose(level, guess, previous.detach())))

        # A cut has no flow. The factor also stops the gradient, so nothing is learned from one.
        index = _summary_level(pyramid)
        cut = _correlation(pyramid[index], estimates[index].detach()) < _CUT_CORRELATION
        self.scene_cut.copy_(cut)
        return tuple(
            self.linear * (flow - estimate * ~cut)
            for flow, estimate in zip(flows, estimates, strict=True)
        )


def _summary_level(pyramid: Pyramid) -> int:
    """The level at which to judge a whole frame: half size, where noise and cost are lower."""
    return min(1, len(pyramid) - 1)


def _correlation(level: Level, flow: Tensor) -> Tensor:
    """Lin's concordance between the slopes of the first frame and of the warped second one.

    It is 1 for equal frames, blank ones too, and near 0 for unrelated ones.
    """
    warped, inside = level.sampler.warp(level.second[:, 1:], imaging.double(flow))
    first = level.first[:, 1:]
    mismatch = (first - warped).square_().mul_(inside).mean()
    power = (first.square() + warped.square_()).mul_(inside).mean()
    return 1 - mismatch / (power + _BLANK_VARIANCE)
