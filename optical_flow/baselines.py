"""The classical estimate of Horn and Schunck (Artificial Intelligence 17, 1981)."""

import math

import numpy as np
import torch
from torch import Tensor

from optical_flow import imaging
from optical_flow.brightness import brightness


def horn_schunck(
    first: np.ndarray | Tensor,
    second: np.ndarray | Tensor,
    *,
    alpha: float = 0.05,
    iterations: int = 200,
) -> np.ndarray:
    """The (H, W, 2) flow between two images, for motion of about a pixel or less.

    It lowers Σ (b_t + v·Db)² + α² ‖Dv‖², with white at 1, by Jacobi's iteration
    v ← v̄ − Db (b_t + v̄·Db) / (4α² + ‖Db‖²), in which v̄ is the mean of four neighbours.
    """
    if not 0 < alpha < math.inf or iterations < 1:
        raise ValueError(f"alpha and iterations must be positive, not {alpha} and {iterations}.")
    before, after = (brightness(image, torch.device("cpu")) for image in (first, second))
    if before.shape != after.shape:
        raise ValueError(f"The images differ in size: {first.shape[:2]} and {second.shape[:2]}.")
    gradient, change = imaging.gradient((before + after) / 2), after - before
    direction = gradient / (4 * alpha**2 + gradient.square().sum(dim=1, keepdim=True))
    flow = torch.zeros_like(gradient)
    for _ in range(iterations):
        right, left, below, above = imaging.shifted(flow, imaging.AXES, 1)
        mean = (right + left + below + above) / 4
        flow = mean - direction * (change + (mean * gradient).sum(dim=1, keepdim=True))
    return flow[0].permute(1, 2, 0).contiguous().numpy()
