"""Supervised training of the estimator on generated clips."""

from collections.abc import Iterator

import numpy as np
import torch

from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.loss import distance, estimate_loss
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.synthetic.clips import FRAMES, Studio

# Clips in a batch, height, width and levels. With two, a small clip has a top level like video's.
_BATCHES = ((4, 96, 128, 3), (4, 128, 96, 3), (2, 160, 192, 4), (3, 96, 128, 2), (3, 128, 96, 2))
_STOCK = 300
_RATE, _WARM_UP, _DECAY = 2.5e-3, 100, 0.02


def train(cascade: Cascade, steps: int, seed: int) -> Iterator[float]:
    """Train in place, and yield each step's mean end-point error."""
    rng = np.random.default_rng(seed)
    studio = Studio(rng, min(_STOCK, steps))
    kernels = [p for name, p in cascade.named_parameters() if p.ndim == 2 and "head" not in name]
    others = [p for name, p in cascade.named_parameters() if p.ndim == 1 or "head" in name]
    optimizers = [
        torch.optim.Muon(kernels, _RATE, _DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, _RATE, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    for step in range(steps):
        pair = step % (FRAMES - 1)
        if pair == 0:
            count, height, width, levels = _BATCHES[rng.integers(len(_BATCHES))]
            clips = [studio.film(height, width) for _ in range(count)]
            frames = torch.stack([filters.luma_chroma(clip.images) for clip in clips], dim=1)
            previous = torch.zeros(count, 2, height, width)
        truth = torch.stack([clip.flows[pair] for clip in clips])
        hidden = torch.stack([clip.hidden[pair] for clip in clips])
        estimate = cascade(build_pyramid(frames[pair], frames[pair + 1], levels), previous)
        previous = warping.carry(estimate.flow.detach())

        cascade.zero_grad()
        estimate_loss(estimate, truth, hidden).backward()
        torch.nn.utils.clip_grad_norm_(cascade.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            rate = _RATE * min((step + 1) / _WARM_UP, 1 - step / steps)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        yield float(distance(estimate.flow.detach(), truth).mean())
