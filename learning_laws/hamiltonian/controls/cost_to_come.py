"""The weights at the minimum of the cost-to-come, by the extended Kalman filter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from learning_laws.hamiltonian.checks import require_count, require_positive
from learning_laws.hamiltonian.controls.expansion import Expansion
from learning_laws.hamiltonian.controls.units import Units
from learning_laws.hamiltonian.model.transition import Memory
from optcontrol.arguments import widest_float

_MOST_WEIGHTS = 5000  # at which P takes 200 MB


@dataclass(frozen=True)
class CostToCome:
    """The weights' mass is the curvature of all past losses, so what mattered before moves least.

    The cost-to-come of w is the least cost of any path of the weights that ends there,

        ‖w₀ − ŵ₀‖² / 2 variance + Σₖ ‖wₖ − wₖ₋₁‖² / 2 drift + ℓₖ(wₖ) / φ.

    Its quadratic expansion, with the Hessian P⁻¹, obeys a Riccati equation that is stable forward.
    With g and h the loss's slope and curvature in the output, and J the output's Jacobian,

        P ← ((P + drift I)⁻¹ + JᵀhJ / φ)⁻¹,    w ← w − P Jᵀg / φ.

    That is the extended Kalman filter, and is exact for a linear model with a quadratic loss. Time
    is counted in samples, whatever their dt. It takes up to 5,000 weights: time and memory grow as
    the square of their number.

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
        """P, the stream's `Units`, and what the first readout still adds to the weights."""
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
        least = max(abs(step.loss), before.loss)
        gradient, factor, curvature = step.quadratic(least, self.rank, int(before.steps))
        units, w = before.seen(step, curvature, self.forgetting), weights.to(P)
        scales = torch.ones_like(w)
        if self.dispersion is None:
            readout = step.readout()
            scales = _spread(units.of_weights(step.parameters, readout), step, w)
            if units.first_output and not before.first_output:
                prior = w * _spread([p in readout for p in step.parameters], step, w)
                if units.gain < 1:  # this expansion is of outputs that are about to shrink
                    units = Units(first_output=units.first_output, gain=units.gain)
                    moved = torch.add(w, prior, alpha=units.gain - 1).to(weights.dtype)
                    return moved, memory | {"units": P.new_tensor(units), "prior": prior}

        # What the loss says of the weights, it also says of their first values' share in them.
        rows = torch.cat([factor, gradient[None], (factor @ prior @ factor)[None]]) * scales
        P, moves = self._riccati_step(P, rows, self.drift * step.samples, units)
        prior = torch.addcmul(prior, scales, moves[1], value=-1)
        w = torch.addcmul(w, scales, moves[0], value=-1)
        if self.dispersion is None and before.first_output:
            w.add_(prior, alpha=units.gain - before.gain)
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


def _spread(values: list[float], step: Expansion, like: Tensor) -> Tensor:
    """A value for each weight, from one for each parameter."""
    sizes = torch.tensor([p.numel() for p in step.parameters], device=like.device)
    return like.new_tensor(values).repeat_interleave(sizes)
