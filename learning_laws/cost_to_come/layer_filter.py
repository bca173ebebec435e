"""The Riccati equation of one affine map, with a mass of low rank plus a diagonal.

`CostToComeOptimizer` states it, in the symbols used here.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from learning_laws.cost_to_come import calibration, diagonal
from learning_laws.cost_to_come.layers import GOLDEN_RATIO, Inputs

_STEP = 0.1  # η, for a layer with many outputs
_FEW_OUTPUTS = 50  # below it, η grows so as to keep the step's length
_CONVOLUTION_STEP = 0.012
_PRIOR = 2.0
_MEAN_MASS = 2.0
_SLOPE_MEMORY = 0.99
_FIRST_STEPS = 16  # in which every batch enters the mass
_SAMPLED_SHARE = 0.2


class Counts(NamedTuple):
    """A filter's whole numbers. They stay on the host, where they decide what a step does."""

    examples: int = 0  # N
    steps: int = 0
    sampled: int = 0  # the last step whose inputs entered the mass
    batch: int = 0  # this and the next two describe those inputs
    positions: int = 1
    learned: int = False
    centered: int = True  # whether a bias moves the mean output
    calibrated: int = False

    def want_inputs(self) -> bool:
        """Whether the next step's inputs are to enter the mass, and stand for those left out.

        The mass changes fast only at first. The golden ratio follows no period of the stream's.
        """
        early = self.steps < _FIRST_STEPS or not self.calibrated
        return early or self.steps * GOLDEN_RATIO % 1 < _SAMPLED_SHARE

    def discount(self, horizon: float) -> float:
        """γ. The past weighs as `horizon` examples at most, but never as less than one batch."""
        return max(1 / (1 + self.examples / horizon), self.batch / self.examples)

    def mean_mass(self, horizon: float) -> float:
        return _MEAN_MASS * self.positions * (self.discount(horizon) * self.examples + 1)


class Descent(NamedTuple):
    """ΔW = −step · gains · direction, by rows, and Δ(Wμ + b) = −step · gains · slope/mean_mass."""

    direction: Tensor
    slope: Tensor
    gains: Tensor
    step: float
    mean: Tensor
    mean_mass: float

    def apply(self, weight: Tensor, lr: float, bias: Tensor | None, bias_lr: float) -> None:
        gains = self.gains.view(-1, *[1] * (weight.dim() - 1))
        weight.addcmul_(self.direction.view(weight.shape), gains, value=-lr * self.step)
        if bias is not None:
            shift = self.slope.addmv(
                self.direction, self.mean, beta=bias_lr / self.mean_mass, alpha=-lr
            )
            bias.addcmul_(shift, self.gains, value=-self.step)


@dataclass
class LayerFilter:
    """What a map z = Wa + b keeps of its past.

    Attributes:
        mean: μ, the mean of the inputs.
        sketch, dropped: U and d. UᵀU + diag(d) stands for the inputs' scatter about μ.
        first, reach, changes: The first input, each feature's largest squared distance from it,
            and the number of times that the feature has differed from it.
        whitening, directions: The mass, ready to be solved with; see `_factorize`.
        slopes, leverage: Moving sums that give φ, the usual size of the loss's slope in each
            output: φ = slopes/√leverage.
        unit: u, the size of the outputs, in which steps are measured.
        moments: The state of `calibration`.
    """

    mean: Tensor
    dropped: Tensor
    first: Tensor
    reach: Tensor
    changes: Tensor
    whitening: Tensor
    sketch: Tensor
    directions: Tensor
    slopes: Tensor
    leverage: Tensor
    unit: Tensor
    moments: Tensor
    counts: Counts

    @classmethod
    def blank(cls, weight: Tensor, rank: int) -> Self:
        dtype, n = torch.promote_types(weight.dtype, torch.float32), weight.shape[1:].numel()
        rank = min(rank, n)
        shapes = [*[(n,)] * 6, (rank, n), (rank + 1, n), (len(weight),), (), ()]
        tensors = [weight.new_zeros(shape, dtype=dtype) for shape in shapes]
        tensors.append(calibration.blank())
        return cls(**dict(zip(cls.__annotations__, tensors, strict=False)), counts=Counts())

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        tensors = {name: tensor for name, tensor in state.items() if name != "counts"}
        return cls(**tensors, counts=Counts(*state["counts"].tolist()))

    def state(self) -> dict[str, Tensor]:
        return vars(self) | {"counts": torch.tensor(self.counts, device="cpu")}

    def step(
        self, gradient: Tensor, bias_gradient: Tensor | None, inputs: Inputs | None, horizon: float
    ) -> Descent:
        """Take in the gradients of W and of b, if it moves, and the inputs behind them."""
        gradient, centered = gradient.flatten(1).to(self.mean.dtype), bias_gradient is not None
        if bias_gradient is None:
            bias_gradient = torch.zeros_like(self.slopes)
        bias_gradient = bias_gradient.to(self.mean.dtype)
        if inputs is None and not self.counts.examples:
            return self._step_unseen(gradient, bias_gradient)
        stale = self.counts.centered != centered
        self.counts = self.counts._replace(steps=self.counts.steps + 1, centered=centered)
        if inputs is not None:
            self._observe(inputs, horizon)
        elif stale:
            self._factorize(horizon, self._scales())

        # Dividing by the gradient's size first keeps its squares in range, whatever the loss's.
        size = torch.stack([*gradient.aminmax(), *bias_gradient.aminmax()])
        size = torch.linalg.vector_norm(size, math.inf).clamp_min_(1e-20)
        gradient = torch.addr(gradient, bias_gradient, self.mean, alpha=-1)
        along, lengths = self._project(gradient.mul_(self.whitening / size))
        gradient.addmm_(along, self.directions, alpha=-1).mul_(self.whitening)
        slope, mean_mass = bias_gradient / size, self.counts.mean_mass(horizon)
        lengths.addcmul_(slope, slope, value=1 / mean_mass)

        self.slopes.mul_(math.sqrt(_SLOPE_MEMORY)).hypot_(lengths.sqrt_().mul_(size))
        usual = torch.add(self.slopes, self.slopes.sum(), alpha=0.1 / len(self.slopes))
        step = _STEP * math.sqrt(max(1, _FEW_OUTPUTS / len(gradient)))
        step = step if self.counts.positions == 1 else _CONVOLUTION_STEP
        gains = self.leverage.sqrt().mul_(self.unit) / usual.div_(size).clamp_min_(1e-20)
        return Descent(gradient, slope, gains, step, self.mean, mean_mass)

    def _step_unseen(self, gradient: Tensor, bias_gradient: Tensor) -> Descent:
        """A map that is used without a call of its module has one mass for each output."""
        largest = torch.maximum(gradient.abs().amax(1), bias_gradient.abs())
        self.slopes = diagonal.accumulate(self.slopes, largest)
        return Descent(
            diagonal.descent(gradient, self.slopes[:, None]),
            diagonal.descent(bias_gradient, self.slopes),
            torch.ones_like(largest),
            1 / math.sqrt(len(self.mean)),
            self.mean,
            1.0,
        )

    def _observe(self, inputs: Inputs, horizon: float) -> None:
        """Add a batch to the mass, once for each step since the last one."""
        rows, before = inputs.rows, self.counts
        if not before.examples:
            self.first, self.mean = rows[0].clone(), rows[0].clone()
            self.unit = (2 * rows.square().mean().sqrt()).clamp_min(1)
            self.slopes.zero_()
        distances = (rows - self.first).square_()
        self.reach = torch.maximum(self.reach, distances.amax(0))
        self.changes.add_(distances.sign_().sum(0)).clamp_max_(80)

        repeats = before.steps - before.sampled
        count = inputs.count * repeats
        self.counts = before._replace(
            examples=before.examples + count,
            sampled=before.steps,
            batch=inputs.count,
            positions=inputs.positions,
            learned=inputs.learned,
        )
        scales = self._scales()
        rows = self._absorb(rows, count, scales)
        self._factorize(horizon, scales)
        if not before.centered:
            rows = torch.cat([rows, self.mean[None] * math.sqrt(count)])
        leverage = self._project(rows.mul_(self.whitening))[1].sum()
        share = count / (self.counts.discount(horizon) * self.counts.examples)
        leverage += before.centered * count / self.counts.mean_mass(horizon) + share * inputs.count
        self.leverage = leverage.add_(self.leverage, alpha=_SLOPE_MEMORY**repeats)

    def _absorb(self, rows: Tensor, count: int, scales: Tensor) -> Tensor:
        """Update the mean and the scatter. Returns rows X, where XᵀX is what the scatter gained."""
        mean, share = rows.mean(0), count / self.counts.examples
        rows = rows - mean.lerp(self.mean, math.sqrt(1 - share))
        rows *= math.sqrt(count / len(rows))
        self.mean.lerp_(mean, share)

        # One step of subspace iteration, from the directions that the sketch has, if any.
        stack = torch.cat([rows, self.sketch])
        start = self.sketch if share < 1 else stack[: len(self.sketch)]
        basis = torch.linalg.qr(stack @ (start / scales).T).Q
        self.sketch = basis.T @ stack
        self.dropped += stack.addmm_(basis, self.sketch, alpha=-1).square_().sum(0)
        return rows

    def _scales(self) -> Tensor:
        """s², the square of each feature's scale.

        A feature that has seldom changed has not shown its range, and counts as the widest one.
        One that other parameters produce will move by their steps, however little it does now.
        """
        widest = torch.addcmul(self.reach, self.first, self.first).amax()
        if self.counts.learned:
            return torch.addcdiv(self.reach + 0.25, widest, self.changes.exp2())
        scales = torch.addcdiv(self.reach, widest + (widest == 0), self.changes.exp2())
        return scales.clamp_min_(1e-30)

    def _factorize(self, horizon: float, scales: Tensor) -> None:
        """Write Λ⁻¹ = w(I − VᵀV)w by Woodbury's identity: w is `whitening` and V `directions`.

        Where there is no bias to move the mean output, its mass is W's.
        """
        discount, centered = self.counts.discount(horizon), self.counts.centered
        scatter = self.sketch.square().sum(0).add_(self.dropped)
        spread = scatter.div_(scales).sum() / self.counts.examples
        masses = (scales * (_PRIOR * spread.clamp_min_(1))).add_(self.dropped, alpha=discount)
        if not centered:
            masses.addcmul_(self.mean, self.mean)
        self.whitening = masses.rsqrt_()

        mean_mass = 0 if centered else self.counts.mean_mass(horizon)
        rows = [self.sketch * math.sqrt(discount), self.mean[None] * math.sqrt(mean_mass)]
        whitened = torch.cat(rows).mul_(self.whitening)
        inner = whitened @ whitened.T
        # The margin outweighs the product's rounding, so that the factor always exists.
        inner.diagonal().mul_(1 + 16 * torch.finfo(inner.dtype).eps).add_(1)
        lower = torch.linalg.cholesky_ex(inner).L
        identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
        self.directions = torch.linalg.solve_triangular(lower, identity, upper=False) @ whitened

    def _project(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """For each row xw: V(xw)ᵀ, and xΛ⁻¹xᵀ, which is never less than its own rounding."""
        along = torch.nn.functional.linear(whitened, self.directions)
        whole = torch.linalg.vector_norm(whitened, dim=1)
        inside = torch.linalg.vector_norm(along, dim=1)
        margin = 1 - 16 * torch.finfo(whole.dtype).eps
        return along, (whole * whole).addcmul_(inside, inside, value=-margin).abs_()

    def calibrate(self, inputs: Inputs, maximize: bool) -> float:
        """Adapt the unit to the targets. Returns the factor by which W and b are too large.

        That is no more than large inputs account for.
        """
        verdict = calibration.judge(self.moments, inputs.moments, len(self.slopes), maximize)
        self.counts = self.counts._replace(calibrated=verdict.final)
        excess = min(verdict.excess, float(self.unit)) if verdict.excess > 1 else 1.0
        self.unit = (self.unit / excess).clamp_min_(verdict.unit)
        return excess
