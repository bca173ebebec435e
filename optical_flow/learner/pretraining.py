"""Supervised training of the estimator on generated clips."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.loss import distance, estimate_loss
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.synthetic.clips import FRAMES, Clip, Studio

# Clips in a batch, height, width and levels. With two, a small clip has a top level like video's.
_BATCHES = (
    (4, 96, 128, 3),
    (4, 128, 96, 3),
    (2, 128, 224, 3),
    (2, 160, 192, 4),
    (3, 80, 160, 2),
    (2, 96, 192, 2),
    (1, 160, 384, 3),
)
_STOCK = 300
_KEPT, _FRESH = 64, 1 / 3  # the batches that are kept to be shown again, and the share of new ones
_RATE, _WARM_UP, _DECAY = 2.5e-3, 100, 0.02


def train(cascade: Cascade, steps: int, seed: int) -> Iterator[float]:
    """Train in place, and yield each step's mean end-point error."""
    rng = np.random.default_rng(seed)
    batches = _batches(rng, Studio(rng, min(_STOCK, steps)))
    kernels = [p for name, p in cascade.named_parameters() if p.ndim == 2 and "head" not in name]
    others = [p for name, p in cascade.named_parameters() if p.ndim == 1 or "head" in name]
    optimizers = [
        torch.optim.Muon(kernels, _RATE, _DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, _RATE, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    for step in range(steps):
        pair = step % (FRAMES - 1)
        if pair == 0:
            clips, levels = next(batches)
            frames = torch.stack([filters.luma_chroma(clip.images) for clip in clips], dim=1)
            previous = torch.zeros_like(frames[0, :, :2])
        truth = torch.stack([clip.flows[pair] for clip in clips])
        hidden = torch.stack([clip.hidden[pair] for clip in clips])
        objects = torch.stack([clip.objects[pair] for clip in clips])
        estimate = cascade(build_pyramid(frames[pair], frames[pair + 1], levels), previous)
        previous = warping.carry(estimate.flow.detach())

        cascade.zero_grad()
        estimate_loss(estimate, truth, hidden, objects).backward()
        torch.nn.utils.clip_grad_norm_(cascade.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            rate = _RATE * min((step + 1) / _WARM_UP, 1 - step / steps)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        yield float(distance(estimate.flow.detach(), truth).mean())


def _batches(rng: np.random.Generator, studio: Studio) -> Iterator[tuple[list[Clip], int]]:
    """Clips of one size, and the levels for them. Filming is slow, so most are old, mirrored."""
    kept: deque[tuple[list[Clip], int]] = deque(maxlen=_KEPT)
    while True:
        if len(kept) < _KEPT or rng.random() < _FRESH:
            count, height, width, levels = _BATCHES[rng.integers(len(_BATCHES))]
            clips = [studio.film(height, width) for _ in range(count)]
        else:
            clips, levels = kept.popleft()
            clips = [clip.mirrored(int(rng.integers(2))) for clip in clips]
        kept.append((clips, levels))
        yield clips, levels
