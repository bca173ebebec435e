"""The weights at the minimum of the cost-to-come, by the extended Kalman filter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from learning_laws.hamiltonian.checks import require_count, require_positive
from learning_laws.hamiltonian.controls.expansion import Expansion, Quadratic
from learning_laws.hamiltonian.controls.units import Units
from learning_laws.hamiltonian.model.parts import Memory
from optcontrol.arguments import widest_float

_MOST_WEIGHTS = 5000  # at which P takes 200 MB
_TRIALS = 4


@dataclass(frozen=True)
class CostToCome:
    """The weights' mass is the curvature of all past losses, so what mattered before moves least.

    The cost-to-come of w is the least cost of any path of the weights that ends there,

        ‖w₀ − ŵ₀‖² / 2 variance + Σₖ ‖wₖ − wₖ₋₁‖² / 2 drift + ℓₖ(wₖ) / φ.

    Its quadratic expansion, with the Hessian P⁻¹, obeys a Riccati equation that is stable forward.
    With g and h the loss's slope and curvature in the output, and J the output's Jacobian,

        P ← ((P + drift I)⁻¹ + JᵀhJ / φ)⁻¹,    w ← w − P Jᵀg / φ.

    That is the extended Kalman filter, and is exact for a linear model with a quadratic loss. A
    move that would raise the cost is shortened. Time is counted in samples, whatever their dt.
    It takes up to 5,000 weights: time and memory grow as the square of their number.

    Where h is too small for the loss to stay above zero, as with an absolute error, it is raised.
    So such a loss should have its minimum near zero. Negative curvature counts by its size.

    Args:
        variance: How far, squared, each weight may be from its first value.
        drift: How far, squared, each weight may move from one sample to the next.
        dispersion: φ. By default it is estimated as mean ‖g‖² / mean tr h, and the last layer is
            measured in the units of the targets, so that neither their scale nor the loss's
            matters. A number fixes φ, and leaves all weights in their own units.
        forgetting: The least share that a new sample has in those estimates.
        weight_decay: The rate, for each sample, at which the weights relax to zero.
        rank: The most directions of curvature that a step adds. With more outputs than this in a
            batch, their curvature is sketched. The gradient is always exact.

    >>> learner = ll.HamiltonianLearner.from_module(nn.Linear(1, 1), nn.MSELoss(), ll.CostToCome())
    >>> for z in torch.randn(20, 1):
    ...     loss = learner.step(z, 2 * z).loss
    >>> bool(loss < 0.05)
    True
    """

    variance: float = 0.5
    drift: float = 1e-5
    dispersion: float | None = None
    forgetting: float = 1e-3
    weight_decay: float = 0.0
    rank: int = 128

    def __post_init__(self) -> None:
        require_positive(self, "variance", *([] if self.dispersion is None else ["dispersion"]))
        require_positive(self, "drift", "forgetting", "weight_decay", or_zero=True)
        require_count(self, "rank")
        if self.forgetting > 1:
            raise ValueError(f"forgetting is a share, and at most 1, not {self.forgetting}.")

    def init(self, weights: Tensor) -> Memory:
        """P, the stream's `Units`, and what a first readout that was scaled down would add."""
        if len(weights) > _MOST_WEIGHTS:
            raise ValueError(
                f"CostToCome takes up to {_MOST_WEIGHTS:,} weights, not {len(weights):,}. "
                "Use CostToComeOptimizer, or freeze all but the last layers."
            )
        zeros = torch.zeros_like(weights, dtype=widest_float(weights.device))
        covariance = (zeros + self.variance).diag()
        return {"covariance": covariance, "units": zeros.new_tensor(Units()), "prior": zeros}

    def carry(self, memory: Memory, fresh: Memory, sources: Tensor) -> Memory:
        """The weights that stay keep their block of P."""
        (new,), old = torch.nonzero(sources >= 0, as_tuple=True), sources[sources >= 0]
        covariance, prior = fresh["covariance"].clone(), fresh["prior"].clone()
        covariance[new[:, None], new] = memory["covariance"][old[:, None], old].to(covariance)
        prior[new] = memory["prior"][old].to(prior)
        return {"covariance": covariance, "units": memory["units"].to(prior), "prior": prior}

    def assimilate(self, memory: Memory, weights: Tensor, step: Expansion) -> tuple[Tensor, Memory]:
        """The weights and the memory, with one more step's loss in the cost-to-come."""
        if not len(step.slope):
            return weights, memory
        P, prior, before = memory["covariance"], memory["prior"], Units(*memory["units"].tolist())
        quadratic = step.quadratic(max(abs(step.loss), before.loss), self.rank, int(before.steps))
        units, w = before.seen(step, quadratic.curvature, self.forgetting), weights.to(P)
        scales, regained = torch.ones_like(w), 0.0
        if self.dispersion is None:
            readout = step.readout()
            scales = _by_weight(units.of_weights(step.parameters, readout), step, w)
            own = w * _by_weight([p in readout for p in step.parameters], step, w)
            units = units.with_gain(step, quadratic.gradient, w, own)
            if before.first_loss:
                regained = units.gain - before.gain
            elif units.first_loss and units.gain < 1:
                # The expansion is of outputs that are about to shrink, so it is of no more use.
                units = Units(first_loss=units.first_loss, degree=units.degree, gain=units.gain)
                moved = torch.add(w, own, alpha=units.gain - 1).to(weights.dtype)
                return moved, memory | {"units": P.new_tensor(units), "prior": own}

        # The filter is linear in its first weights, so their share in w obeys it too.
        gradient, factor, _ = quadratic
        rows = torch.cat([factor, gradient[None], (factor @ prior @ factor)[None]]) * scales
        P, moves = self._riccati_step(P, rows, self.drift * step.samples, units)
        move, change = moves * -scales
        length = _step_length(step, quadratic, w, move)
        prior = torch.add(prior, change, alpha=length)
        w = torch.add(w, move, alpha=length).add_(prior, alpha=regained)
        if self.weight_decay:
            kept = math.exp(-self.weight_decay * step.samples)
            w, prior, P = w.mul_(kept), prior.mul_(kept), P.mul_(kept * kept)
        return w.to(weights.dtype), {"covariance": P, "units": P.new_tensor(units), "prior": prior}

    def _riccati_step(
        self, P: Tensor, rows: Tensor, drift: float, units: Units
    ) -> tuple[Tensor, Tensor]:
        """The new P, and that times the last two rows over φ. The others, A, have AᵀA = JᵀhJ."""
        images = torch.addmm(rows, rows, P, beta=drift)
        innovation = images[:-2] @ rows[:-2].T
        # A φ that is far below the uncertainty of the outputs would be lost in its rounding.
        floor = float(innovation.trace()) * math.sqrt(torch.finfo(P.dtype).eps)
        dispersion = self.dispersion or max(units.dispersion, floor) or math.inf
        innovation.diagonal().add_(dispersion)
        root, _ = torch.linalg.cholesky_ex(innovation)
        learned = torch.linalg.solve_triangular(root, images[:-2], upper=False)
        P = torch.addmm(P, learned.T, learned, alpha=-1)
        P.diagonal().add_(drift)
        return P, torch.addmm(images[-2:], rows[-2:] @ learned.T, learned, alpha=-1) / dispersion


def _step_length(step: Expansion, quadratic: Quadratic, weights: Tensor, move: Tensor) -> float:
    """The share of a move at which the cost-to-come, with the true loss, has not risen.

    It is 1 unless the expansion is poor, as a sketch is until P has seen every direction.
    """
    descent = -float(quadratic.gradient @ move)
    inertia = descent - float((quadratic.factor @ move).square().sum())
    rounding, length = 8 * torch.finfo(step.dtype).eps * abs(step.loss), 1.0
    for _ in range(_TRIALS if descent > rounding else 0):
        loss = step.loss_at(torch.add(weights, move, alpha=length))
        if (rise := loss - step.loss + inertia * length**2 / 2) <= rounding:
            break
        vertex = descent * length / (rise + descent * length) / 2  # of a parabola
        length *= vertex if vertex > 0.1 else 0.1
    return length


def _by_weight(values: list[float], step: Expansion, like: Tensor) -> Tensor:
    """A value for each weight, from one for each parameter."""
    sizes = torch.tensor([p.numel() for p in step.parameters], device=like.device)
    return like.new_tensor(values).repeat_interleave(sizes)
