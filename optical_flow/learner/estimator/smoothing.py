"""The linear system of a variational flow: data terms in the cells, and springs between them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optical_flow.fusion.kernels import fused, iterated
from optical_flow.imaging import filters, warping


def chebyshev_steps(count: int, reach: float = 2.0) -> tuple[float, ...]:
    """Step sizes with which `count` Jacobi iterations damp the error most evenly.

    They are the reciprocals of Chebyshev's nodes on [(reach / count)², 2], in Leja's order, which
    keeps rounding errors small (Weickert, Grewenig, Schroers and Bruhn, IJCV 118, 2016).
    """
    least = (reach / count) ** 2
    angles = (math.pi * (k + 0.5) / count for k in range(count))
    nodes = [1 + least / 2 + (1 - least / 2) * math.cos(angle) for angle in angles]
    for k in range(1, count):
        nodes[k:] = sorted(nodes[k:], key=lambda x: -math.prod(abs(x - y) for y in nodes[:k]))
    return tuple(1 / node for node in nodes)


def relax(stiffness: Tensor, pull: Tensor, springs: Tensor, steps: Sequence[float]) -> Tensor:
    """The (N, 2, h, w) field d that nearly minimises Σᵢ dᵢᵀAᵢdᵢ − 2bᵢ·dᵢ + Σᵢⱼ kᵢⱼ‖dᵢ − dⱼ‖².

    `stiffness` holds A's entries xx, yy and xy, and `pull` is b. `springs` holds each cell's k to
    the right and downward, which must be zero at the far edges. This is block Jacobi iteration
    with the given step sizes, and its gradient is that of those very steps.
    """
    if torch.is_grad_enabled() and any(x.requires_grad for x in (stiffness, pull, springs)):
        return _Relaxation.apply(stiffness, pull, springs, steps)
    return iterated(_iterate, torch.zeros_like(pull), (pull, _prepare(stiffness, springs)), steps)


def behind(links: Tensor) -> Tensor:
    """From values (N, 2, C, h, w) on the links to the right and down, those to the left and up."""
    (left,), (above,) = (filters.shifted(links[:, k], [(k - 1, -k)], 1) for k in (0, 1))
    places, _ = warping.grid(links)
    return torch.stack([left, above], dim=1) * (places > 0)[:, :, None]


@fused
def _prepare(stiffness: Tensor, springs: Tensor) -> Tensor:
    """For the matrix M − S with the diagonal M: the four springs in S, and M⁻¹'s xx, yy and xy."""
    springs = torch.cat([springs, behind(springs[:, :, None])[:, :, 0]], dim=1)
    tension = springs.sum(dim=1, keepdim=True)
    xx, yy, xy = stiffness.split(1, dim=1)
    # The first term is not negative, but for rounding.
    determinant = (xx * yy - xy * xy).clamp(min=1e-12) + tension * (xx + yy + tension)
    inverse = torch.cat([yy + tension, xx + tension, -xy], dim=1) / determinant
    return torch.cat([springs, inverse], dim=1)


@fused
def _iterate(field: Tensor, pull: Tensor, system: Tensor, step: float) -> Tensor:
    """d + τ (M⁻¹(b + S d) − d)."""
    springs, diagonal, coupling = system.split([4, 2, 1], dim=1)
    neighbours = filters.shifted(field, ((1, 0), (0, 1), (-1, 0), (0, -1)), 1)
    for spring, neighbour in zip(springs.split(1, dim=1), neighbours, strict=True):
        pull = pull.addcmul(spring, neighbour)
    return field.lerp((diagonal * pull).addcmul(coupling, pull.flip(1)), step)


class _Relaxation(torch.autograd.Function):
    """The adjoint of the iteration is the iteration itself, with b = 0 and the steps reversed."""

    @staticmethod
    def forward(
        ctx: Any, stiffness: Tensor, pull: Tensor, springs: Tensor, steps: Sequence[float]
    ) -> Tensor:
        system, fields = _prepare(stiffness, springs), [torch.zeros_like(pull)]
        for step in steps:
            fields.append(_iterate(fields[-1], pull, system, step))
        ctx.save_for_backward(system, *fields)
        ctx.steps = steps
        return fields[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        system, *fields = ctx.saved_tensors
        zero, totals = fields[0], torch.zeros_like(system)
        with torch.no_grad():
            adjoint = _iterate(zero, gradient, system, 1.0)
            for k, step in reversed(list(enumerate(ctx.steps))):
                totals = _accumulate(totals, adjoint, fields[k], fields[k + 1], step)
                adjoint = _iterate(adjoint, zero, system, step)
        stiffness, pull, springs = totals.split([3, 2, 2], dim=1)
        return stiffness, pull, springs, None


@fused
def _accumulate(
    totals: Tensor, adjoint: Tensor, before: Tensor, after: Tensor, step: float
) -> Tensor:
    """Add one iteration's part of the gradients for A, b and the springs."""
    here, *ahead = zip(
        *(filters.shifted(x, ((0, 0), (1, 0), (0, 1)), 1) for x in (adjoint, before, after)),
        strict=True,
    )
    # For each cell: its adjoint, τ d, and τ times the M⁻¹(b + S d) that d moved toward.
    (force, field, goal), *others = (
        (y, step * d, step * d + (e - d)) for y, d, e in (here, *ahead)
    )
    # A spring is in M for both of its cells, and in S between them.
    springs = [force * (d - goal) + y * (field - g) for y, d, g in others]
    sums = [x.sum(dim=1, keepdim=True) for x in (-force * goal.flip(1), *springs)]
    return totals + torch.cat([-force * goal, sums[0], step * force, *sums[1:]], dim=1)
