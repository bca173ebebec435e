"""Backward differentiation formulas, of variable order and step.

The history is the polynomial P through the last k + 1 states, in Newton's form, so the coefficients
follow the actual steps. It predicts the next state. The correction e to that solves

    dt P′(t + dt) + (1 − κ) g e = dt f(t + dt, P(t + dt) + e),    g = Σⱼ dt / (t + dt − tₙ₋ⱼ),

with j from 0 to k − 1. κ = 0 is BDF (Hairer, Nørsett and Wanner, Solving ODEs I, section III.5).
Shampine and Reichelt's κ (SIAM J. Sci. Comput. 18, 1997) makes the error smaller at little cost
in stability.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from math import factorial
from operator import mul
from typing import TYPE_CHECKING, NamedTuple

from optcontrol.backends.operations import Operations, Scalar, Vector
from optcontrol.steppers.base import Step, StepperWithMemory
from optcontrol.steppers.corrector import Convergence, Corrector
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field

_KAPPAS = -0.1850, -1 / 9, -0.0823, -0.0415, 0.0
_HIGHEST_ORDER, _FIXED_ORDER = len(_KAPPAS), 2
# On equal steps, the error of order k over the scaled divided difference of order k + 1.
_ERROR_CONSTANTS = [
    factorial(k + 1) * (1 / (k + 1) + kappa * sum(1 / j for j in range(1, k + 1)))
    for k, kappa in enumerate(_KAPPAS, 1)
]
_TARGET = 0.2  # the error that a step aims for, in tolerances
_DOUBT = 1.5  # of the error at the next higher order, whose estimate is the noisiest
_STEADY = 0.9, 1.2  # between these factors the step stays as it is, which keeps it stable
_MOST_SHRINKING, _MOST_GROWTH = 0.2, 10.0


class History(NamedTuple):
    """The polynomial through the last states, and how the steps have gone."""

    differences: tuple[Vector, ...]
    """For j = 1, 2, …, the divided difference y[tₙ, …, tₙ₋ⱼ] times the last step to the power j."""
    ages: tuple[Scalar, ...]
    """tₙ − tₙ₋ⱼ. At the start they are 0, and the first difference is the slope."""
    last: Scalar = 1.0
    order: Scalar = 1.0
    steady: Scalar = 0.0
    """The steps taken since the order changed, or the step grew."""
    convergence: Convergence = Convergence()


@dataclass(frozen=True)
class BackwardDifferentiation(StepperWithMemory):
    """Adaptive steps have orders 1 to 5. Fixed steps are BDF2's, which the traits describe."""

    traits = Traits(order=_FIXED_ORDER, l_stable=True, implicit=True, error_order=1, dae=True)

    def start(self, f: Field, t: Scalar, y: Vector) -> History:
        count = _HIGHEST_ORDER if f.context.adaptive else _FIXED_ORDER
        return History((f(t, y), *[f.ops.zeros_like(y)] * (count - 1)), (0.0,) * count)

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: History) -> Step:
        ops, formula = f.ops, _Formula(f.ops, memory, dt)
        kappa = formula.of_order(_KAPPAS) if f.context.adaptive else 0.0
        leading = (1 - kappa) * formula.leading
        predicted, lag = formula.prediction(), formula.slope(1 / leading)
        base, gamma = y + (predicted - lag), dt / leading
        if not f.context.adaptive:
            differences = formula.differences(f.implicit(t + dt, base, ops.like_state(gamma)) - y)
            after = formula.history(differences)._replace(order=float(_FIXED_ORDER))
            error = ops.like_state(formula.error_constant(kappa)) * (differences[0] - predicted)
            return formula.step(y, differences)._replace(error=error, memory=after)

        scale = f.scale(y, y + predicted)
        base, lag, predicted, scale = ops.evaluated(base, lag, predicted, scale)
        corrector = Corrector(f, t + dt, base, gamma, scale)
        offset, success, convergence = corrector.solve(lag, memory.convergence)
        (correction,) = ops.evaluated(offset - lag)
        differences = formula.differences(predicted + correction)
        error = ops.like_state(formula.error_constant(kappa)) * correction
        after = formula.history(differences)._replace(convergence=convergence)
        after, factor = _adapted(ops, after, differences, ops.largest(error / scale), scale)
        return formula.step(y, differences)._replace(
            error=error, memory=after, success=success, factor=factor
        )


@dataclass(frozen=True)
class _Formula:
    """The coefficients of a step dt after this history, at the history's order."""

    ops: Operations
    past: History
    dt: Scalar

    @cached_property
    def _ages(self) -> list[Scalar]:
        """Those after the step, and one more. An idle row takes any length, to stay finite."""
        h = self.ops.where(self.dt == 0, self.past.last, self.dt)
        return [h, *(age + h for age in self.past.ages)]

    @cached_property
    def _shares(self) -> list[Scalar]:
        return [self._ages[0] / age for age in self._ages]

    @cached_property
    def _sums(self) -> list[Scalar]:
        """g, for each order."""
        return list(accumulate(self._shares[:-1]))

    @cached_property
    def _weights(self) -> list[Scalar]:
        """Newton's polynomials at the end of the step."""
        roots = 0.0, *self.past.ages[:-1]
        return list(accumulate(((x + self.dt) / self.past.last for x in roots), mul))

    @cached_property
    def _used(self) -> list[Scalar]:
        """1 for each difference up to the order, and then 0."""
        ops, order = self.ops, self.past.order
        return [1.0, *(ops.where(order > j, 1.0, 0.0) for j in range(1, len(self.past.ages)))]

    def _sum(self, weights: Sequence[Scalar], differences: Sequence[Vector]) -> Vector:
        pairs = zip(self._used, weights, strict=True)
        return self.ops.combine([self.ops.like_state(x * w) for x, w in pairs], differences)

    def of_order(self, values: Sequence[Scalar]) -> Scalar:
        """The first of the values at order 1, and so on."""
        result = values[0]
        for k, value in enumerate(values[1:], 1):
            result = self.ops.where(self.past.order > k, value, result)
        return result

    @cached_property
    def leading(self) -> Scalar:
        return self.of_order(self._sums)

    def error_constant(self, kappa: Scalar) -> Scalar:
        """Of the correction. A short step after long ones gets no credit, as f may jump in it."""
        own = self.ops.maximum(self.of_order(self._shares[1:]), 1 / (self.past.order + 1))
        return own + kappa * self.leading

    def prediction(self) -> Vector:
        """P(t + dt) − y"""
        return self._sum(self._weights, self.past.differences)

    def slope(self, factor: Scalar) -> Vector:
        """factor · dt P′(t + dt)"""
        pairs = zip(self._weights, self._sums, strict=True)
        return self._sum([factor * w * g for w, g in pairs], self.past.differences)

    def differences(self, change: Vector) -> list[Vector]:
        """Those after a step that changes the state by so much, and one more."""
        like_state, result = self.ops.like_state, [change]
        powers = accumulate([self.dt / self.past.last] * len(self.past.ages), mul)
        for old, power, share in zip(self.past.differences, powers, self._shares[1:], strict=True):
            result.append(like_state(share) * (result[-1] - like_state(power) * old))
        return result

    def history(self, differences: Sequence[Vector]) -> History:
        return self.past._replace(
            differences=tuple(differences[:-1]),
            ages=tuple(self._ages[:-1]),
            last=self._ages[0],
            steady=self.past.steady + 1,
        )

    def step(self, y: Vector, differences: Sequence[Vector]) -> Step:
        """With the polynomial through the new state and the last k."""
        spans = [age / self._ages[0] for age in self._ages[:-2]]

        def powers() -> list[tuple[Scalar, ...]]:
            """For each of θ, θ², …, its coefficient in each of Newton's polynomials."""
            rows: list[list[Scalar]] = [[-1.0, 1.0, *[0.0] * len(spans)]]
            for span in spans:
                lower = 0.0, *rows[-1][:-1]
                rows.append([(span - 1) * a + b for a, b in zip(rows[-1], lower, strict=True)])
            return list(zip(*rows, strict=True))[1:]

        def end_slopes() -> tuple[Vector, Vector]:
            at_end = [1.0, *accumulate(spans, mul)]
            return self._sum(powers()[0], differences), self._sum(at_end, differences)

        return Step(
            y + differences[0],
            interpolant=lambda: [self._sum(row, differences) for row in powers()],
            end_slopes=end_slopes,
        )


def _adapted(
    ops: Operations, history: History, differences: Sequence[Vector], error: Scalar, scale: Vector
) -> tuple[History, Scalar]:
    """Choose the next order and step. After k + 1 steady steps both may change, and until then
    the step may only shrink."""
    order, (least, most) = history.order, _STEADY
    own = _growth(ops, error, order)

    def error_at(other: Scalar) -> Scalar:
        weights = (ops.where(other == k, x, 0.0) for k, x in enumerate(_ERROR_CONSTANTS, 1))
        return ops.largest(ops.combine([*map(ops.like_state, weights)], differences[1:]) / scale)

    def reviewed() -> tuple[Scalar, Scalar, Scalar]:
        growth = partial(_growth, ops)
        lower = ops.where(order > 1, growth(error_at(order - 1), order - 1), 0.0)
        higher = growth(_DOUBT * error_at(order + 1), order + 1)
        best = ops.maximum(ops.maximum(own, lower), ops.where(order < _HIGHEST_ORDER, higher, 0.0))
        new = ops.where(best == own, order, ops.where(best == lower, order - 1, order + 1))
        return new, best, ops.where((best > most) | (new != order), 0.0, history.steady)

    due = (history.steady > order) & (error <= 1)
    order, factor, steady = ops.when(due, reviewed, (order, ops.minimum(own, 1.0), history.steady))
    factor = ops.where((factor > least) & (factor <= most), 1.0, factor)
    history = history._replace(order=order, steady=steady)
    return history, ops.clip(factor, _MOST_SHRINKING, _MOST_GROWTH)


def _growth(ops: Operations, error: Scalar, order: Scalar) -> Scalar:
    """The factor by which a step would meet the target."""
    return ops.exp(-ops.log(error / _TARGET + 1e-30) / (order + 1))


BDF = BackwardDifferentiation()
