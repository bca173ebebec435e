"""Finding the size that a linear layer's outputs z should have, from the loss's slope δ in them.

Under a quadratic loss, δ is an unknown multiple of z − target. So δ follows z if z is far too
large, and opposes z, without falling as z grows, if z is far too small. A hidden layer, or a
classifier's head, seldom shows either, and is left as it is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_WINDOW = 32  # the examples behind each verdict
_FEWEST_WINDOWS = 4


class Verdict(NamedTuple):
    """The factor by which the outputs exceed the targets, and the least unit for the steps."""

    excess: float = 1.0
    unit: float = 0.0
    final: bool = False


def output_moments(output: Tensor, slope: Tensor) -> Tensor:
    """The sums of the products of 1, z and δ, as a matrix."""
    z, delta = (each.detach().flatten().cpu().double() for each in (output, slope))
    columns = torch.stack([torch.ones_like(z), z, delta])
    return (columns @ columns.T).nan_to_num_(0, 0, 0)


def blank() -> Tensor:
    """This window's moments, over a row with the number of windows and the first's mean δ²."""
    return torch.zeros(4, 3, dtype=torch.float64, device="cpu")


def judge(state: Tensor, moments: Tensor | None, outputs: int, maximize: bool) -> Verdict:
    """Add a batch's moments to the state, and give a verdict if they complete a window."""
    if moments is None:
        return Verdict(final=True)
    state[:3] += moments
    (n, z, slope), (_, zz, product), (_, _, slopes), (windows, first, _) = state.tolist()
    if n < _WINDOW * outputs:
        return Verdict()
    state.zero_()
    if maximize:
        slope, product = -slope, -product
    state[3, 0], state[3, 1] = windows + 1, first or slopes / n
    if not windows:
        # Outputs that are k times the targets, and unrelated to them, give k² = ρ²/(1 − ρ²).
        rho = _cosine(product - z * slope / n, zz - z * z / n, slopes - slope * slope / n)
        return Verdict(excess=rho / math.sqrt(max(1 - rho**2, 1e-30))) if rho > 0.9 else Verdict()
    cosine, size = _cosine(product, zz, slopes), math.sqrt(zz / n)
    if slopes / n < first / 4 or (windows >= _FEWEST_WINDOWS and cosine > -0.25):
        return Verdict(final=True)
    return Verdict(unit=6 * size) if cosine < -0.5 and size > 1 else Verdict()


def _cosine(product: float, one: float, other: float) -> float:
    return product / math.sqrt(one) / math.sqrt(other) if one > 0 and other > 0 else 0.0
