"""The last few frames and flows in a small part of the video, which follows the motion there."""

import torch
from torch import Tensor

from optical_flow.imaging import filters, warping
from optical_flow.learner.training_pairs.draws import Draws

PAIRS = 3

_SIDE, _SPACING = 128, 8  # pixels: its own, and those between the places that it may go to
_STEEPEST = 1.0  # pixels: larger changes of flow between two such places count alike


class Window:
    """Its tensors keep their places in memory for a video of one size, as a CUDA graph needs."""

    frames: Tensor
    """(PAIRS + 1, 3, h, w), oldest first."""
    flows: Tensor
    """(PAIRS, 2, h, w), between those frames: less the window's own motion."""
    hidden: Tensor
    """(PAIRS, 1, h, w)."""
    corner: Tensor
    """The column and row of its first pixel in the last frame."""
    length: Tensor
    """How many of the last pairs follow one another, and have a flow."""
    _size = (0, 0)

    def start(self, height: int, width: int, device: torch.device) -> None:
        """Begin a video whose frames have these sides."""
        if self._size != (height, width):
            self._size, sides = (height, width), (min(height, _SIDE), min(width, _SIDE))
            self.frames = torch.empty(PAIRS + 1, 3, *sides, dtype=torch.float32, device=device)
            self.flows = self.frames.new_empty(PAIRS, 2, *sides)
            self.hidden = self.frames.new_empty(PAIRS, 1, *sides, dtype=torch.bool)
            self._room = torch.tensor([width - sides[1], height - sides[0]], device=device)
            self.corner, self.length = self._room.clone(), self._room.new_empty(())
        for tensor in self.tensors().values():
            tensor.zero_()
        self.corner += self._room // 2

    def tensors(self) -> dict[str, Tensor]:
        """All that it holds, by name."""
        return {x: getattr(self, x) for x in ("frames", "flows", "hidden", "corner", "length")}

    @property
    def full(self) -> Tensor:
        return self.length >= PAIRS

    def clear(self) -> None:
        self.length.zero_()

    def move(self, flow: Tensor, number: Tensor) -> None:
        """If it is full, go to a random place, and most likely to where the flow changes.

        Errors gather there, and a window of uniform motion would teach only to smooth.
        """
        coarse = flow[..., ::_SPACING, ::_SPACING].nan_to_num(0, 0, 0)
        changes = filters.gradient(coarse).square().sum(dim=1).flatten().clamp(1e-6, _STEEPEST)
        shares = changes.cumsum(dim=0)
        index = (shares < shares[-1] * Draws(number).uniform(3)[2].abs()).sum()
        middle = _SPACING * torch.stack([index % coarse.shape[-1], index // coarse.shape[-1]])
        place = (middle - _SIDE // 2).clamp(min=0).minimum(self._room)
        place = torch.where(self.full, place, self.corner)
        self.length *= (place == self.corner).all()
        self.corner.copy_(place)

    def record(
        self, first: Tensor, second: Tensor, flow: Tensor, hidden: Tensor, usable: Tensor
    ) -> None:
        """Take in the next pair of whole frames, and move on with its flow."""
        first, flow, hidden = self._cut(first, flow, hidden)
        usable = usable & flow.sum().isfinite()
        flow = flow.nan_to_num_(0, 0, 0)
        corner = (
            (self.corner + warping.median(flow)[0].round().long()).clamp(min=0).minimum(self._room)
        )
        flow -= (corner - self.corner)[:, None, None]
        self.corner.copy_(corner)
        second = self._cut(second)[0].nan_to_num_(0, 0, 0)
        self.frames.copy_(torch.cat([self.frames[1:-1], first.nan_to_num_(0, 0, 0), second]))
        self.flows.copy_(torch.cat([self.flows[1:], flow]))
        self.hidden.copy_(torch.cat([self.hidden[1:], hidden]))
        self.length.add_(1).mul_(usable)

    def _cut(self, *images: Tensor) -> list[Tensor]:
        rows, columns = (
            torch.arange(side, device=start.device) + start
            for side, start in zip(self.frames.shape[-2:], self.corner.flip(0), strict=True)
        )
        places = (rows[:, None] * self._size[1] + columns).flatten()
        return [
            x.flatten(2).gather(2, places.expand(*x.shape[:2], -1)).unflatten(2, (len(rows), -1))
            for x in images
        ]
