"""The stability of y′ = A(t, k) y where A has a period T in time, by Floquet's theory.

One period takes y to My. The eigenvalues of this monodromy matrix M are the multipliers, and
motions decay just if all of them lie inside the unit circle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import sympy as sp
from scipy.linalg import block_diag
from sympy.functions.elementary.trigonometric import TrigonometricFunction

import optcontrol as oc
from learning_laws.stability.hurwitz import Verdict
from learning_laws.stability.motions import Motions, eigenvalues, verdict_on_powers
from optcontrol.calculus import may_jump

_ACCURACY = 1e-8  # of a multiplier
_CYCLE = 1024  # steps, unless one period takes more
_MOST_PIECES = 100_000  # in a period: steps, or stretches of the exact motion
_AT_ONCE = 2**16  # pieces, over all curvatures
_BLOCKS = 24  # semilinear steps that are taken as one system
_STRETCH = 8  # in units of the fastest motion's time
_SAMPLES = 48  # curvatures in a decade
_REFINEMENTS, _RESONANCES = 8, 12


def common_period(expression: sp.Basic, time: sp.Symbol) -> sp.Expr | None:
    """A period of an expression in time, if its oscillations and staircases share one."""
    periods = []
    for part in expression.atoms(TrigonometricFunction, sp.floor, sp.ceiling, sp.frac, sp.Mod):
        rate = part.args[0].diff(time)
        if rate.is_number and rate != 0:
            turn = 2 * sp.pi if isinstance(part, TrigonometricFunction) else sp.S.One
            periods.append(abs((part.args[1] if isinstance(part, sp.Mod) else turn) / rate))
    ratios = [sp.simplify(x / periods[0]) for x in periods]
    if not periods or not all(ratio.is_Rational for ratio in ratios):
        return None
    common = periods[0] * sp.lcm_list(ratios)
    # Half of it serves for cos², and (−1)^⌊t⌋ needs twice.
    for period in (common / 2, common, 2 * common):
        if expression.xreplace({time: time + period}).expand() == expression.expand():
            return period
    return None


@dataclass(frozen=True, eq=False)
class Floquet:
    """The exact motion. Where it cannot be computed, the verdict is undetermined."""

    motions: Motions
    period: float

    def multipliers(self, curvature: float) -> np.ndarray:
        """In order of size."""
        (matrix,), (exponent,) = self._monodromy(np.array([curvature]))
        if math.isnan(exponent):
            raise ValueError(
                "The law cannot be integrated over its period: a coefficient is not finite, or "
                f"the period is over {_STRETCH * _MOST_PIECES} times that of its fastest motion."
            )
        values = np.linalg.eigvals(matrix).astype(complex)
        with np.errstate(all="ignore"):
            return np.exp(np.log(values[np.argsort(abs(values))]) + exponent)

    def verdict(self, curvature: float) -> Verdict:
        (matrix,), (exponent,) = self._monodromy(np.array([curvature]))
        if math.isnan(exponent):
            return "undetermined"
        return verdict_on_powers(matrix * math.exp(min(exponent, 300)), _ACCURACY)

    def max_curvature(self) -> float | None:
        """The upper end of the lowest range of curvatures at which no motion grows.

        A parametric resonance can be far narrower than the spacing of the samples. It lies where
        two multipliers meet, so samples are added there, and where the growth peaks.
        """
        if not np.isfinite(self.motions.at(self._times, 1.0)).all():
            return None
        scales = self.motions.scales(self._times, self._rates)
        decades = np.arange(math.log10(scales.min()) - 4, math.log10(scales.max()) + 3)
        samples = np.empty((0, 3))
        for decade in decades:
            curvatures = np.logspace(decade, decade + 1, _SAMPLES, endpoint=False)
            samples = _lowest_range(np.vstack([samples, self._sample(curvatures)]))
            if len(samples) and not samples[-1, 1] <= _ACCURACY:
                break
        if not len(samples):
            return 0.0
        for _ in range(_REFINEMENTS):
            if len(curvatures := _refined(*samples.T)):
                samples = np.vstack([samples, self._sample(curvatures)])
                samples = _lowest_range(samples[np.argsort(samples[:, 0])])
        curvature, growth, _ = samples[-1].tolist()
        return None if math.isnan(growth) else curvature if growth > _ACCURACY else math.inf

    def _sample(self, curvatures: np.ndarray) -> np.ndarray:
        """Rows of curvature, log of the largest multiplier, and least gap between two."""
        matrices, exponents = self._monodromy(curvatures)
        with np.errstate(all="ignore"):
            values = eigenvalues(matrices)
            radii = abs(values).max(1)
            i, j = np.triu_indices(values.shape[1], 1)
            sizes = abs(values[:, i]) + abs(values[:, j]) + 1e-3 * radii[:, None]
            gaps = abs(values[:, i] - values[:, j]) / sizes
            # Pairs that are lost in the rounding of the largest cannot resonate.
            gaps = np.where(sizes > 2e-3 * radii[:, None], gaps, 1).min(1, initial=1)
            return np.stack([curvatures, np.log(radii) + exponents, gaps], -1)

    def _monodromy(self, curvatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each curvature, M transposed as a matrix times exp(a number). That may be NaN."""
        count, size = self._count(curvatures), self.motions.matrix.rows
        if not count <= _MOST_PIECES:
            return np.zeros((len(curvatures), size, size)), np.full(len(curvatures), math.nan)
        parts = np.array_split(curvatures, -(-len(curvatures) // max(_AT_ONCE // int(count), 1)))
        matrices, exponents = zip(
            *(_product(self._pieces(part, int(count))) for part in parts), strict=True
        )
        return np.concatenate(matrices), np.concatenate(exponents)

    def _count(self, curvatures: np.ndarray) -> float:
        """Of stretches so short that no motion overflows, or sinks below the tolerance, in one."""
        extremes = np.array([[curvatures.min()], [curvatures.max()]])
        fastest = abs(eigenvalues(self.motions.at(self._times, extremes))).max()
        return np.floor(fastest * self.period / _STRETCH) + 1

    def _pieces(self, curvatures: np.ndarray, count: int) -> np.ndarray:
        """The transposed matrices that advance y over each piece: (curvatures, count, n, n)."""
        size = self.motions.matrix.rows
        edges = np.linspace(0, self.period, count + 1)[:, None]
        solution = oc.solve(
            self._system,
            (edges[:-1], edges[1:]),
            np.broadcast_to(np.eye(size), (len(curvatures), count, size, size)),
            params=dict.fromkeys(self._system.parameters, curvatures[:, None, None]),
            method="dop853",
            rtol=1e-12,
            atol=1e-14,
            max_steps=10_000,
            on_failure="status",
        )
        succeeded = np.asarray(solution.status == oc.Status.FINISHED)
        return np.where(succeeded[..., None], solution.y_final, math.nan)

    @property
    def _rates(self) -> list[float]:
        return [2 * math.pi / self.period]

    @property
    def _times(self) -> np.ndarray:
        """Spread over a period, and off its simple fractions."""
        return (np.arange(61) + 0.382) / 61 * self.period

    @cached_property
    def _system(self) -> oc.ODE:
        states = sp.Matrix([sp.Dummy() for _ in range(self.motions.matrix.rows)])
        rates = zip(states, self.motions.matrix * states, strict=True)
        return oc.ODE(dict(rates), self.motions.time)


@dataclass(frozen=True, eq=False)
class SteppedFloquet(Floquet):
    """The steps that `LawOptimizer` takes from t0.

    They repeat only after a whole number of periods. If dt/T is no simple fraction, the times at
    which they read A advance by the nearest one, while their length stays dt. Steps that keep
    reading A just where it jumps get no verdict, as the rounding of their clock picks the side.
    """

    stepper: oc.Stepper
    dt: float
    t0: float

    def _count(self, curvatures: np.ndarray) -> float:
        count = self._advance.denominator
        return math.nan if count <= _MOST_PIECES and self._on_jumps else count

    def _pieces(self, curvatures: np.ndarray, count: int) -> np.ndarray:
        at, size = self.motions.at, self.motions.matrix.rows
        if self.stepper.traits.semilinear:
            linear, free, forced = self._semilinear
            return free + (at(self._starts + self.dt, curvatures[:, None]) - linear).mT @ forced
        starts = np.tile(self._starts, (len(curvatures), 1))

        def field(t: np.ndarray, y: np.ndarray) -> np.ndarray:
            return y @ at(np.reshape(t, starts.shape), curvatures[:, None]).mT

        units = np.broadcast_to(np.eye(size), (*starts.shape, size, size))
        return np.asarray(
            oc.step(field, starts, units, self.dt, method=self.stepper, batch_dims=2, check=False)
        )

    @property
    def _rates(self) -> list[float]:
        return [*super()._rates, 1 / self.dt]

    @cached_property
    def _advance(self) -> Fraction:
        """The periods that one step takes."""
        share = self.dt / self.period
        return Fraction(share).limit_denominator(max(_CYCLE, math.ceil(1 / share)))

    @cached_property
    def _on_jumps(self) -> bool:
        repeats = math.isclose(self._advance, self.dt / self.period, rel_tol=1e-12)
        if not (repeats and may_jump(self.motions.matrix, [self.motions.time])):
            return False
        shifted = (replace(self, t0=self.t0 + side * self.dt) for side in (-1e-9, 1e-9))
        before, after = (x._pieces(np.ones(1), len(self._starts)) for x in shifted)
        return bool(abs(after - before).max() > 1e-6 * abs(before - np.eye(before.shape[-1])).max())

    @cached_property
    def _starts(self) -> np.ndarray:
        periods, steps = self._advance.as_integer_ratio()
        return self.t0 + self.period * (np.arange(steps) * (periods % steps) % steps / steps)

    @cached_property
    def _semilinear(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """L at the end of each step, and the transposed Φ and Γ of its map y ← Φy + ΓN."""
        linear, size = self.motions.linear_at(self._starts + self.dt), self.motions.matrix.rows
        parts = np.array_split(linear, -(-len(linear) // _BLOCKS))
        maps = np.concatenate(list(map(self._maps, parts)))
        return linear, maps[:, :size], maps[:, size:]

    def _maps(self, linear: np.ndarray) -> np.ndarray:
        """For each L, a step from each unit state with N = 0, and from rest with each unit N."""
        count, size, _ = linear.shape
        if not np.isfinite(linear).all():
            return np.full((count, 2 * size, size), math.nan)
        units, inputs = (np.tile(np.eye(2 * size, size, k), count) for k in (0, -size))
        system = oc.Semilinear(block_diag(*linear), lambda t, y: inputs)
        steps = np.asarray(oc.step(system, 0.0, units, self.dt, method=self.stepper, check=False))
        return steps.reshape(2 * size, count, size).swapaxes(0, 1)


def _product(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Multiply along the second axis, in pairs, and keep the log of the size apart."""
    exponents = np.zeros(len(pieces))
    while True:
        sizes = abs(pieces).max((2, 3), keepdims=True, initial=1e-300)
        sizes[np.isinf(sizes)] = math.nan
        pieces, exponents = pieces / sizes, exponents + np.log(sizes).sum((1, 2, 3))
        if pieces.shape[1] == 1:
            return pieces[:, 0], exponents
        even = pieces.shape[1] // 2 * 2
        pieces = np.concatenate([pieces[:, :even:2] @ pieces[:, 1:even:2], pieces[:, even:]], 1)


def _lowest_range(samples: np.ndarray) -> np.ndarray:
    """From the first sample that is not known to grow, to the next that may."""
    samples = samples[np.logical_or.accumulate(~(samples[:, 1] > _ACCURACY))]
    ends = np.flatnonzero(~(samples[:, 1] <= _ACCURACY))
    return samples[: ends[0] + 1] if len(ends) else samples


def _refined(curvatures: np.ndarray, growth: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """More curvatures: before a last one that grows, and beside the lowest possible resonances."""

    def peaks(x: np.ndarray) -> np.ndarray:
        low, high = np.minimum(x[:-2], x[2:]), np.maximum(x[:-2], x[2:])
        return (x[1:-1] >= high) & (x[1:-1] > low + 1e-6)

    found = np.flatnonzero(peaks(growth) | peaks(-gaps))[:_RESONANCES]
    added = [np.linspace(curvatures[k], curvatures[k + 1], 5)[1:-1] for k in {*found, *(found + 1)}]
    if growth[-1] > _ACCURACY:
        added.append(np.linspace(curvatures[-2], curvatures[-1], 18)[1:-1])
    return np.unique(np.concatenate([[], *added]))
