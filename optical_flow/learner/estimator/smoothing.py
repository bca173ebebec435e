"""The linear system of a variational flow: data terms in the cells, and springs between them."""

import torch
from torch import Tensor
from torch.nn import functional

_ITERATIONS = 12
_SLOWEST = 0.96  # Jacobi's eigenvalues from −1 to this are damped evenly; the rest, less


def relax(stiffness: Tensor, pull: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """The (N, 2, h, w) field d that nearly minimises Σᵢ dᵢᵀAᵢdᵢ − 2bᵢ·dᵢ + Σᵢⱼ kᵢⱼ‖dᵢ − dⱼ‖².

    `stiffness` holds A's entries xx, yy and xy, and `pull` is b. The springs k are `across`,
    (N, 1, h, w − 1), and `down`, (N, 1, h − 1, w). This is block Jacobi iteration with Chebyshev
    acceleration (Golub and Varga, 1961), for a fixed number of steps.
    """
    springs = [
        functional.pad(across, (0, 1)),
        functional.pad(across, (1, 0)),
        functional.pad(down, (0, 0, 0, 1)),
        functional.pad(down, (0, 0, 1, 0)),
    ]
    tension = springs[0] + springs[1] + springs[2] + springs[3]
    xx, yy, xy = stiffness.split(1, dim=1)
    # The first bracket is not negative, but for rounding.
    determinant = (xx * yy - xy * xy).clamp(min=0) + tension * (xx + yy + tension) + 1e-12
    diagonal = torch.cat([yy + tension, xx + tension], dim=1) / determinant
    coupling = -xy / determinant

    damping, radius = 2 / (3 - _SLOWEST), (1 + _SLOWEST) / (3 - _SLOWEST)
    before = torch.zeros_like(pull)
    now, weight = damping * torch.addcmul(diagonal * pull, coupling, pull.flip(1)), 2.0
    for _ in range(_ITERATIONS - 1):
        force = pull
        for spring, neighbour in zip(springs, _neighbours(now), strict=True):
            force = torch.addcmul(force, spring, neighbour)
        jacobi = torch.addcmul(diagonal * force, coupling, force.flip(1))
        weight = 1 / (1 - radius**2 * weight / 4)
        before, now = now, torch.lerp(before, torch.lerp(now, jacobi, damping), weight)
    return now


def _neighbours(x: Tensor) -> list[Tensor]:
    """Right, left, below and above. They wrap around at the edges, where the springs are zero."""
    return [x.roll(-1, 3), x.roll(1, 3), x.roll(-1, 2), x.roll(1, 2)]
