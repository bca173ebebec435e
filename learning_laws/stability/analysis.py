"""Whether a law can be run forward in time, exactly or by an integrator.

Near rest at a minimum of curvature k, a law's motions are exp(st), where s is a root of its
characteristic polynomial. For a linear law that is sⁿ + aₙ₋₁ sⁿ⁻¹ + … + a₀ + gain · k. Where
the coefficients are periodic in time, Floquet's multipliers take the place of the roots.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.arguments import Key, Numbers, exact, real_number
from learning_laws.potential import V
from learning_laws.stability.amplification import Amplification
from learning_laws.stability.floquet import Floquet, SteppedFloquet, common_period
from learning_laws.stability.hurwitz import (
    Verdict,
    classify,
    hurwitz_minors,
    positivity,
    rational,
    regimes,
    s,
)
from learning_laws.stability.linearization import (
    Equations,
    characteristic_coefficients,
    characteristic_matrix,
    companion,
    frozen,
    minimal_polynomial,
    state_matrix,
    stepped_matrix,
)
from learning_laws.stability.motions import Motions
from optcontrol.arguments import label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_k = sp.Dummy("k", positive=True, dummy_index=0)  # the same in every process


@dataclass(frozen=True, eq=False, repr=False)
class LawStability:
    """Whether a law's small motions about a minimum die out, as `Law.stability` finds it.

    With a method, `verdict` and `max_curvature` describe its steps. `polynomial`, `conditions`,
    `roots` and `multipliers` always describe the exact motion.

    Under periodic coefficients, a largest multiplier within 10⁻⁸ of the unit circle counts as on
    it. The verdict is "undetermined" if a period holds over 100,000 steps, or 800,000 of the
    fastest motion's time scales, and for a semilinear stepper of your own. So it is if the steps
    keep landing on a jump of a coefficient: move `t0` by a fraction of a step.

    >>> ll.damped_action().law().stability(curvature=1)
    <LawStability: stable>
    """

    curvature: sp.Expr
    """The loss's second derivative at the minimum."""
    stepper: oc.Stepper | None
    """The method whose steps are judged, or None for the exact motion."""
    dt: float | None
    """The length of those steps."""
    t0: float
    """The time at which the motion starts."""
    time: sp.Symbol
    """The symbol for the time."""
    _coefficients: list[sp.Expr]
    """(1, aₙ₋₁, …, a₀), for any curvature."""
    _modes: sp.Matrix | None
    """The characteristic matrix of a law in several coordinates, unless it varies in time."""
    _matrix: sp.Matrix | None
    """The A of y′ = Ay; None for several coordinates that vary in time under a constraint."""
    _linear: sp.Matrix | None
    """The part of A that a semilinear method takes as linear, if that is not A at curvature 0."""

    s = s
    """The variable in `polynomial`."""

    @property
    def polynomial(self) -> sp.Expr:
        """The characteristic polynomial, with leading coefficient 1."""
        return self._general.xreplace({_k: self.curvature})

    @cached_property
    def conditions(self) -> list[sp.Basic]:
        """The Routh–Hurwitz inequalities, less any that always hold. All hold just if it is stable.

        They say nothing about a law whose coefficients vary in time.
        """
        conditions = (
            positivity(x.xreplace({_k: self.curvature}), self.curvature) for x in self._minors
        )
        return list(dict.fromkeys(x for x in conditions if x is not sp.true))

    @cached_property
    def roots(self) -> np.ndarray:
        """The exponents s of the motions exp(st), from the fastest to decay to the slowest."""
        self._require_numbers(self.polynomial, "roots")
        self._require_constant()
        factors = rational(self.polynomial).sqf_list()[1]
        roots = [np.roots(np.array(f.all_coeffs(), float)).repeat(count) for f, count in factors]
        return np.sort_complex(np.concatenate(roots))

    @cached_property
    def period(self) -> float | None:
        """That of the coefficients, if they are periodic in time.

        It is found from trigonometric functions, `Mod`, `frac`, `floor` and `ceiling` of multiples
        of the time, whose periods must have rational ratios.
        """
        if self._matrix is None or self.curvature.has(self.time):
            return None
        period = common_period(sp.ImmutableMatrix(self._matrix), self.time)
        return float(period) if period is not None and period.is_number else None

    @cached_property
    def multipliers(self) -> np.ndarray:
        """Floquet's: the factors by which motions grow in one `period`, the largest last."""
        if self.period is None:
            raise ValueError("The law's coefficients are not periodic, so it has no multipliers.")
        self._require_numbers(sp.Tuple(self._matrix, self._load), "multipliers", self.time)
        return Floquet(self._motions, self.period).multipliers(float(self._load))

    def verdict_at(self, curvature: sp.Expr | float) -> Verdict:
        """The `verdict` at another curvature, without deriving anything again."""
        curvature = real_number("curvature", curvature)
        if self._numerical is not None and curvature.is_number:
            return self._numerical.verdict(float(curvature))
        return replace(self, curvature=curvature).verdict

    @cached_property
    def verdict(self) -> Verdict:
        """One of "stable", "marginal" and "unstable", if it holds for every value of every symbol.

        It is "undetermined" otherwise, and where coefficients vary in time without a period.
        """
        if self._numerical is not None and self._load.is_number:
            return self._numerical.verdict(float(self._load))
        if self._varies or self.stepper is not None or self.curvature.has(self.time):
            return "undetermined"
        if not _unknowns(self.polynomial):
            return classify(rational(self._minimal(self.curvature)))
        if self.curvature.is_positive and not _unknowns(self._general) - {_k}:
            verdicts = {verdict for _, verdict in self._regimes}
            return verdicts.pop() if len(verdicts) == 1 else "undetermined"
        signs = [x.xreplace({_k: self.curvature}) for x in (*self._coefficients, *self._minors)]
        if any(x.is_negative for x in signs):
            return "unstable"
        return "undetermined" if self.conditions else "stable"

    @cached_property
    def max_curvature(self) -> sp.Expr | float | None:
        """The curvature at which motions begin to grow: infinite if none, and 0 if they always do.

        With symbolic parameters it is an expression, which holds where the other `conditions` do.
        It is None if the law holds no abstract loss, or its coefficients vary without a period.

        With a period, stable ranges alternate with resonances. This ends the lowest range, which
        need not start at 0. It is found from 48 samples a decade, with more about each resonance,
        so a stable range between two samples is missed.
        """
        if not self._general.has(_k):
            return None
        if self._varies:
            return None if self._numerical is None else self._numerical.max_curvature()
        if self.stepper is not None:
            return self._steps.max_curvature()
        if _unknowns(self._general) - {_k}:
            return self._symbolic_limit()
        limit = 0.0
        for edge, verdict in self._regimes:
            if verdict != "unstable":
                limit = edge
            elif limit:
                break
        return limit

    @cached_property
    def max_step(self) -> float:
        """The largest dt such that no step of the method up to it amplifies, at this curvature."""
        self._require_numbers(self.polynomial, "max_step")
        return self._steps.max_step(float(self._load))

    def plot(
        self, ranges: Mapping[Key, tuple[float, float]] | None = None, ax: Axes | None = None
    ) -> Axes:
        """Shade the stable region.

        With a method, it lies in the plane of step and curvature. With symbolic parameters it lies
        in the plane of two symbols, the curvature included, and `ranges` may give each its (low,
        high). With numbers alone it is the left half-plane, with the roots as the curvature grows.
        """
        from learning_laws.stability import plotting

        self._require_constant()
        marked = float(self.curvature) if self.curvature.is_number else None
        if self.stepper is not None:
            return plotting.steps(self._steps, marked, ax)
        if _unknowns(self._general) - {_k}:
            symbols = self.polynomial.free_symbols - {s}
            upright_last = sorted(symbols, key=lambda x: (x == self.curvature, x.name))
            return plotting.parameters(upright_last, self.conditions, ranges or {}, ax)
        roots = None if _unknowns(self.polynomial) else self.roots
        return plotting.locus(self._motions, self.max_curvature, roots, ax)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Without what has been derived, some of which is generated code."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        detail = "" if self.stepper is None else f" in steps of {self.dt:g}"
        if self.period is not None:
            detail += f", with coefficients of period {self.period:g}"
        elif self._varies:
            detail += ", as its coefficients vary in time; at= freezes them where they are finite"
        elif self.stepper is None and self.verdict == "undetermined":
            detail = f", stable if {self.conditions}"
        return f"<LawStability: {self.verdict}{detail}>"

    @cached_property
    def _general(self) -> sp.Expr:
        return sp.Add(*(c * s**power for power, c in enumerate(reversed(self._coefficients))))

    @cached_property
    def _minors(self) -> list[sp.Expr]:
        return hurwitz_minors(self._coefficients)

    @property
    def _load(self) -> sp.Expr:
        return self.curvature if self._general.has(_k) else sp.S.Zero

    @property
    def _varies(self) -> bool:
        return self._matrix is None or self._matrix.has(self.time)

    def _minimal(self, curvature: sp.Expr) -> sp.Expr:
        if self._modes is None:
            return self._general.xreplace({_k: curvature})
        return minimal_polynomial(self._modes.xreplace({_k: curvature}))

    @cached_property
    def _regimes(self) -> list[tuple[float, Verdict]]:
        return regimes(rational(self._minimal(_k), _k).monic())

    @cached_property
    def _motions(self) -> Motions:
        matrix = self._matrix
        if self._modes is not None:  # whose determinant repeats a frequency that they share
            matrix = companion(sp.Poly(self._minimal(_k), s).monic().all_coeffs())
        assert matrix is not None
        linear = matrix.subs(_k, 0) if self._linear is None else self._linear
        return Motions(matrix, linear, self.time, _k)

    @cached_property
    def _steps(self) -> Amplification:
        if self.stepper is None or self.dt is None:
            raise ValueError("This needs an integrator: pass method= and dt= to law.stability.")
        self._require_numbers(self._general, "an integrator's stability")
        self._require_constant()
        return Amplification(self._motions, _one_step(self.stepper), self.dt)

    @cached_property
    def _numerical(self) -> Amplification | Floquet | None:
        """What judges the law where Routh and Hurwitz cannot, if it has the numbers for that."""
        if self._matrix is None or _unknowns(self._matrix) - {_k, self.time}:
            return None
        if not self._varies:
            return None if self.stepper is None else self._steps
        if self.period is None or not self._motions.computable:
            return None
        if self.stepper is None or self.dt is None:
            return Floquet(self._motions, self.period)
        stepper = _one_step(self.stepper).stepper
        # Only these semilinear methods read the coefficients at one time in each step.
        known = map(oc.get_stepper, ("imex_euler", "exponential_euler"))
        if stepper.traits.semilinear and stepper not in known:
            return None
        return SteppedFloquet(self._motions, self.period, stepper, self.dt, self.t0)

    def _symbolic_limit(self) -> sp.Expr | None:
        """The least upper bound that the conditions set, if each is linear in the curvature."""
        if self.verdict == "unstable":
            return sp.S.Zero
        minors = [sp.Poly(sp.expand(minor), _k) for minor in self._minors]
        if any(minor.degree() not in (0, 1) for minor in minors):
            return None
        # Where its sign is not known, the pull of the loss in a₀ is taken to restore.
        *inner, last = minors
        falling = [x for x in inner if x.degree() and not x.LC().is_positive]
        falling += [last] if last.degree() and last.LC().is_negative else []
        return sp.Min(*(sp.factor(-minor.TC() / minor.LC()) for minor in falling))

    def _require_constant(self) -> None:
        if self._varies:
            raise ValueError("The law's coefficients vary in time; freeze them with at=.")

    def _require_numbers(self, expression: sp.Expr, purpose: str, *allowed: sp.Symbol) -> None:
        if unknowns := _unknowns(expression) - {_k, *allowed}:
            raise ValueError(
                f"{purpose} needs a number for {', '.join(sorted(map(str, unknowns)))}. Give "
                "parameters with law.subs, the curvature with curvature=, and the time with at=."
            )


def stability(
    law: Equations,
    curvature: sp.Expr | float | None,
    stepper: oc.Stepper | None,
    dt: float | None,
    at: sp.Expr | float | Numbers | None,
    t0: float,
    linear: Sequence[sp.Expr] | None,
) -> LawStability:
    """See `Law.stability`. `linear` is the (a₀, …, aₙ₋₁) that a semilinear method takes as such."""
    if not math.isfinite(t0):
        raise ValueError(f"t0 must be finite, not {t0}.")
    if (stepper is None) != (dt is None):
        raise ValueError("Give method and dt together, or neither.")
    if dt is not None and not 0 < dt < math.inf:
        raise ValueError(f"dt must be positive and finite, not {dt}.")
    if curvature is not None and not any(equation.has(V) for equation in law.equations):
        raise ValueError(
            "The law holds no abstract loss V, so its own potential sets the curvature. "
            "Leave curvature= out, or leave the action's potential as V."
        )
    if curvature is None:
        taken = any(parameter.name == "k" for parameter in law.parameters)
        curvature = sp.Symbol("curvature" if taken else "k", positive=True)
    point = dict(at) if isinstance(at, Mapping) else {} if at is None else {law.time: at}
    if strangers := point.keys() - {law.time, *law.coordinates}:
        raise ValueError(f"at= takes the time and the coordinates, not {strangers.pop()}.")
    instant = point.pop(law.time, None)
    point = {q: real_number(str(q), value) for q, value in point.items()}

    if instant is not None:
        instant = sp.oo if instant in (sp.oo, math.inf) else real_number("at", instant)
    several = len(law.coordinates) > 1
    if several and stepper is not None and stepper.traits.semilinear:
        raise ValueError(
            f"The steps of {label(stepper)} can be judged for a law in one coordinate only."
        )

    def freeze(x: sp.Expr) -> sp.Expr:
        return x if instant is None else frozen(x, law.time, instant)

    varying = characteristic_matrix(law, _k, frozenset(point.items()))
    coefficients = list(map(freeze, characteristic_coefficients(varying, law)))
    modes = varying.applyfunc(freeze) if several else None
    if modes is not None and modes.has(law.time):
        modes, matrix = None, state_matrix(varying)
        matrix = None if matrix is None else matrix.applyfunc(freeze)
    else:
        matrix = companion(coefficients) if several else stepped_matrix(coefficients, _k, law.time)
    fixed = linear and companion([1, *(freeze(exact(a)) for a in reversed(linear))])
    curvature, dt = real_number("curvature", curvature), dt and float(dt)
    return LawStability(curvature, stepper, dt, t0, law.time, coefficients, modes, matrix, fixed)


def _one_step(stepper: oc.Stepper) -> oc.Stability:
    method = oc.stability(stepper)
    if method.multistep:
        raise ValueError(
            f"{type(stepper).__name__} is a multistep method, but LawOptimizer keeps no "
            "memory between steps, and would only ever take its start-up step. Choose a "
            "one-step method. For oc.solve, use oc.stability(method).max_step(eigenvalues)."
        )
    return method


def _unknowns(expression: sp.Expr) -> set[sp.Expr]:
    """The symbols and functions in an expression. A function's time does not count by itself."""
    functions = expression.atoms(AppliedUndef)
    plain = expression.xreplace(dict.fromkeys(functions, sp.Dummy()))
    return (plain.free_symbols & expression.free_symbols) - {s} | functions
