"""Linear stability (Hairer and Wanner, Solving ODEs II, sections IV.2, IV.3 and V.1)."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from optcontrol._core.types import ArrayLike
from optcontrol.analysis.characteristic import Characteristic, zeta
from optcontrol.analysis.labels import label
from optcontrol.analysis.memory import Recurrence, is_multistep
from optcontrol.analysis.rational import RationalFunction, first_excess, recognize
from optcontrol.analysis.spectra import (
    as_numbers,
    eigenvalues,
    rays,
    semilinear_limit,
    stability_limit,
)
from optcontrol.analysis.tracing import ModelEquation, NoStabilityFunction, Terms, trace, z
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import get_stepper
from optcontrol.steppers.tableau import is_a_stable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from sympy.polys.fields import FracElement
    from sympy.polys.matrices import DomainMatrix


def stability(method: str | Stepper) -> Stability:
    """Find the stability function R(z) of any method, by which a step multiplies y′ = λy, z = λ·dt.

    A multistep method multiplies y and its memory by a matrix, which is traced after its start-up.
    Its memory may hold states, slopes or differences, with counters and step lengths among them.
    A splitting method cannot run on that equation, and is traced on the harmonic oscillator.
    A semilinear method has the function of its linear part; `max_step` takes the rest too.

    The step itself is run, so the result describes the code, whatever its traits claim.

    Raises:
        ValueError: If the step is not linear in y, or depends on t or dt other than through z, or
            if a multistep method is also a splitting or an exponential one.

    >>> oc.stability("heun").function
    z**2/2 + z + 1
    >>> oc.stability("euler").max_step([-1, -100])
    0.02

    Adams–Bashforth 2, written so that dt may change, and with Euler's step to start it:

    >>> class AdamsBashforth2(oc.StepperWithMemory):
    ...     traits = oc.Traits(order=2)
    ...
    ...     def start(self, f, t, y):
    ...         return f(t, y), 1.0
    ...
    ...     def resume(self, f, t, y, dt, memory):
    ...         (last_slope, last_dt), slope = memory, f(t, y)
    ...         y = y + dt * (slope + dt / (2 * last_dt) * (slope - last_slope))
    ...         return oc.Step(y, memory=(slope, f.ops.where(dt == 0, 1.0, dt)))
    >>> adams = oc.stability(AdamsBashforth2())
    >>> adams.polynomial, round(adams.real_limit, 9)
    (-3*z*zeta/2 + z/2 + zeta**2 - zeta, 1.0)
    """
    stepper = get_stepper(method)
    recurrence = Recurrence(stepper, ModelEquation.at_probe(stepper))
    if not recurrence.is_one_step():
        return MultistepStability(stepper, *recurrence.amplification())
    terms = trace(stepper)
    if stepper.traits.splitting:
        return OscillatorStability(stepper, terms)
    return (RationalStability if set(terms[0][0]) == {0} else ExponentialStability)(stepper, terms)


@dataclass(frozen=True, eq=False, repr=False)
class Stability(ABC):
    """A method's linear stability. Call it to evaluate the stability function at numbers.

    A multistep method has no `function`. The largest root of its `polynomial` takes that place, and
    its limits are 0 unless it is `zero_stable`. If its formula goes in a cycle, `matrix` and
    `polynomial` span `period` steps.

    For a splitting method, `matrix` is the step on q′ = ωp, p′ = −ωq in terms of h = ω·dt, and
    `function` is its eigenvalue, for imaginary z.

    >>> euler = oc.stability("euler")
    >>> euler.function, euler.a_stable
    (z + 1, False)
    """

    stepper: Stepper
    """The method that was analysed."""

    z = z
    """The symbol in `function`."""
    zeta = zeta
    """The factor by which a mode grows, in `polynomial`."""

    @cached_property
    def multistep(self) -> bool:
        """Whether what the method remembers changes its steps, and does not just save work."""
        return is_multistep(self.stepper)

    @cached_property
    def matrix(self) -> sp.Matrix:
        """The amplification matrix, which is R(z) alone for a one-step method."""
        return sp.Matrix([[self.function]])

    @cached_property
    def polynomial(self) -> sp.Expr:
        """The characteristic polynomial, whose roots `zeta` are the factors of a step."""
        return self.matrix.charpoly(zeta).as_expr()

    @property
    def zero_stable(self) -> bool:
        """Whether errors stay bounded as z → 0, without which a method cannot converge."""
        return bool(abs(self(1e-9j)) <= 1 + 1e-6)

    @property
    def real_limit(self) -> float:
        """How far the region reaches from 0 along the negative real axis."""
        return self.max_step(-1)

    @property
    def imaginary_limit(self) -> float:
        """How far the region reaches from 0 along the imaginary axis."""
        return self.max_step(1j)

    @cached_property
    def angle(self) -> float:
        """The α of A(α)-stability, in degrees: the sector |arg(−z)| < α is stable."""

        def stable(angle: float) -> bool:
            return self.max_step(-np.exp(1j * math.radians(angle))) == math.inf

        if self.a_stable:
            return 90.0
        high = float(next((k for k in range(90) if not stable(k)), 90))
        low = max(high - 1, 0.0)
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (middle, high) if stable(middle) else (low, middle)
        return low

    @property
    @abstractmethod
    def function(self) -> sp.Expr:
        """R(z), with coefficients that are exact where they are simple fractions or surds."""

    @abstractmethod
    def __call__(self, points: ArrayLike) -> np.ndarray: ...

    @property
    @abstractmethod
    def a_stable(self) -> bool:
        """Whether |R(z)| ≤ 1 on the whole left half-plane."""

    @property
    @abstractmethod
    def l_stable(self) -> bool:
        """Whether it is A-stable, and R(z) → 0 as z → −∞."""

    @abstractmethod
    def _limit(self, values: np.ndarray) -> float:
        """`max_step` for eigenvalues that are not zero, and do not grow."""

    def max_step(self, spectrum: ArrayLike, explicit: ArrayLike | None = None) -> float:
        """The largest dt such that no step up to it amplifies any mode of y′ = Ay.

        It is infinite if every step is stable, and 0 if the shortest are not, as when a mode of
        the system itself grows. It is exact where R is rational, and otherwise comes from a search
        with 100 steps a decade.

        Args:
            spectrum: An eigenvalue, a list of them, or the square matrix A.
            explicit: A second matrix N, for y′ = Ay + Ny. A semilinear method takes A as its
                linear part and N as the rest; to any other method the system is A + N. A
                semilinear multistep method is refused.
        """
        if explicit is None:
            values = eigenvalues(spectrum)
        else:
            linear, explicit = (np.atleast_2d(as_numbers(x)) for x in (spectrum, explicit))
            if not linear.shape == explicit.shape == linear.shape[::-1]:
                raise ValueError(
                    "With explicit=, give two square matrices of one size, not shapes "
                    f"{np.shape(spectrum)} and {explicit.shape}."
                )
            values = eigenvalues(linear + explicit)
        if (values.real > 0).any():
            return 0.0
        if explicit is not None and self.stepper.traits.semilinear:
            if self.multistep:
                raise NoStabilityFunction(
                    "explicit= is not analysed for a semilinear multistep method."
                )
            return semilinear_limit(self.stepper, linear, explicit)
        return self._limit(values) if len(values) else math.inf

    def plot(
        self, spectrum: ArrayLike | None = None, dt: float | None = None, ax: Axes | None = None
    ) -> Axes:
        """Shade the stability region, and mark dt times a spectrum (by default at `max_step`).

        Drawing several methods on one `ax` compares them.
        """
        from optcontrol.analysis.plotting import plot_region

        points = np.empty(0, complex)
        if spectrum is not None:
            dt = self.max_step(spectrum) if dt is None else dt
            if not 0 < dt < math.inf:
                raise ValueError(f"To mark the spectrum, give a positive, finite dt=; it is {dt}.")
            points = dt * eigenvalues(spectrum)
        thin = isinstance(self, OscillatorStability) or self.real_limit == 0 < self.imaginary_limit
        limit = self.imaginary_limit if thin else None
        return plot_region(self, label(self.stepper), limit, points, ax)

    def __reduce__(self) -> tuple[Callable[[Stepper], Stability], tuple[Stepper]]:
        """The trace is made again, since sympy's fields of fractions do not pickle."""
        return stability, (self.stepper,)

    def __repr__(self) -> str:
        kind = ", L-stable" if self.l_stable else ", A-stable" if self.a_stable else ""
        return f"<Stability of {label(self.stepper)}: R(z) = {self.function}{kind}>"


@dataclass(frozen=True, eq=False, repr=False)
class MultistepStability(Stability):
    """A step multiplies y and the memory by `matrix`. Calling it gives the largest root."""

    _amplification: DomainMatrix
    period: int
    """The steps that `matrix` and `polynomial` stand for: 1, unless the formula goes in a cycle."""

    multistep = True

    @cached_property
    def _characteristic(self) -> Characteristic:
        return Characteristic.of(self._amplification)

    @property
    def function(self) -> sp.Expr:
        raise NoStabilityFunction(
            "A multistep method has no single stability function. Use .matrix or .polynomial."
        )

    @cached_property
    def matrix(self) -> sp.Matrix:
        """On y and then the vectors of the memory, in their order, with dt = 1."""
        rows = self._amplification.to_list()
        return sp.Matrix([[RationalFunction.of(r).expression() for r in row] for row in rows])

    @cached_property
    def polynomial(self) -> sp.Expr:
        return self._characteristic.expression()

    def __call__(self, points: ArrayLike) -> np.ndarray:
        roots = self._characteristic.dominant_root(points)
        return (roots if self.period == 1 else roots ** (1 / self.period))[()]

    @property
    def zero_stable(self) -> bool:
        return self._characteristic.zero_stable

    @cached_property
    def angle(self) -> float:
        return self._characteristic.angle

    @property
    def a_stable(self) -> bool:
        return self.angle == 90

    @property
    def l_stable(self) -> bool:
        return self.a_stable and self._characteristic.damps_at_infinity

    def _limit(self, values: np.ndarray) -> float:
        limit = math.inf
        for direction, size in zip(*rays(values), strict=True):
            if abs(np.angle(-direction, deg=True)) >= self.angle and not self.a_stable:
                limit = min(limit, self._characteristic.reach(direction) / float(size))
        return limit

    def __repr__(self) -> str:
        kinds = {
            ", not zero-stable": not self.zero_stable,
            ", L-stable": self.l_stable,
            ", A-stable": self.a_stable,
            f", A({self.angle:.2f}°)-stable": self.angle > 0,
        }
        kind = next((kind for kind, holds in kinds.items() if holds), "")
        return f"<Stability of {label(self.stepper)}: {self.polynomial} = 0{kind}>"


@dataclass(frozen=True, eq=False, repr=False)
class OneStepStability(Stability):
    """A step multiplies y alone."""

    _traced: list[list[Terms]]


class RationalStability(OneStepStability):
    """R = P/Q, as for every Runge–Kutta and Rosenbrock method. Its limits are found exactly."""

    @cached_property
    def _rational(self) -> RationalFunction:
        return RationalFunction.of(self._traced[0][0][0])

    @cached_property
    def function(self) -> sp.Expr:
        return self._rational.expression()

    def __call__(self, points: ArrayLike) -> np.ndarray:
        return self._rational(points)[()]

    @cached_property
    def a_stable(self) -> bool:
        return is_a_stable(*self._rational.in_floats())

    @property
    def l_stable(self) -> bool:
        numerator, denominator = self._rational.in_floats()
        return self.a_stable and numerator.degree() < denominator.degree()

    def _limit(self, values: np.ndarray) -> float:
        return math.inf if self.a_stable else self._rational.limit(*rays(values))


class ExponentialStability(OneStepStability):
    """R = Σ r(z)·exp(cz), as for exponential integrators. Its limits are found by search."""

    @cached_property
    def _terms(self) -> list[tuple[sp.Rational, RationalFunction]]:
        return [(c, RationalFunction.of(r)) for c, r in self._traced[0][0].items()]

    @cached_property
    def function(self) -> sp.Expr:
        return sp.Add(*(r.expression() * sp.exp(recognize(c) * z) for c, r in self._terms))

    def __call__(self, points: ArrayLike) -> np.ndarray:
        points = np.asarray(points, complex)
        with np.errstate(all="ignore"):
            return sum((r(points) * np.exp(float(c) * points) for c, r in self._terms), 0 * points)

    @cached_property
    def a_stable(self) -> bool:
        directions = 1j * np.exp(1j * np.linspace(0, np.pi / 2, 91))
        return all(self._reach(direction) == math.inf for direction in directions)

    @property
    def l_stable(self) -> bool:
        return self.a_stable and bool(abs(self(-1e14)) < 1e-10)

    def _reach(self, direction: complex) -> float:
        return stability_limit(lambda steps: abs(self(steps * direction)), np.ones(1))

    def _limit(self, values: np.ndarray) -> float:
        if self.a_stable:
            return math.inf
        directions, sizes = rays(values)
        return float((np.array([self._reach(direction) for direction in directions]) / sizes).min())


class OscillatorStability(OneStepStability):
    """A splitting method on q′ = ωp, p′ = −ωq, whose eigenvalues are λ = ±iω.

    A step multiplies (q, p) by `matrix`, and `function` is its eigenvalue that approximates exp(z).
    It has a meaning only for z on the imaginary axis, so the method is never A-stable.
    """

    a_stable = l_stable = False
    angle = 0.0

    @cached_property
    def _entries(self) -> list[FracElement]:
        entries = [terms for row in self._traced for terms in row]
        zero = 0 * next(terms[0] for terms in entries if terms)
        return [terms.get(0, zero) for terms in entries]

    @cached_property
    def _invariants(self) -> tuple[FracElement, FracElement]:
        """Half the trace and the determinant, in terms of ω·dt."""
        a, b, c, d = self._entries
        return (a + d) / 2, a * d - b * c

    @cached_property
    def matrix(self) -> sp.Matrix:
        """In terms of the symbol h = ω·dt."""
        entries = [RationalFunction.of(r).expression(sp.Symbol("h")) for r in self._entries]
        return sp.Matrix(2, 2, entries)

    @cached_property
    def _parts(self) -> tuple[RationalFunction, RationalFunction]:
        """The eigenvalues are a ± ih√b."""
        mean, determinant = self._invariants
        spread = (determinant - mean**2) / mean.field.gens[0] ** 2
        return RationalFunction.of(mean), RationalFunction.of(spread)

    @cached_property
    def function(self) -> sp.Expr:
        a, b = (part.expression().xreplace({z: z / sp.I}) for part in self._parts)
        return a + z * sp.sqrt(b)

    def __call__(self, points: ArrayLike) -> np.ndarray:
        points = np.asarray(points, complex)
        a, b = (part(points / 1j) for part in self._parts)
        root = points * np.sqrt(b)
        return np.where(abs(a - root) > abs(a + root) + 1e-6, a - root, a + root)[()]

    @cached_property
    def _reach(self) -> float:
        """Both eigenvalues are in the unit disc while det ≤ 1 and |trace| ≤ 1 + det."""
        mean, determinant = self._invariants
        bounded = map(
            RationalFunction.of, (determinant, 2 * mean - determinant, -2 * mean - determinant)
        )
        return min(first_excess(r.numerator * r.denominator, r.denominator**2) for r in bounded)

    def _limit(self, values: np.ndarray) -> float:
        if values.real.any():
            raise ValueError(
                "A splitting method runs on undamped oscillators, so give the eigenvalues ±iω "
                f"(1j * omega); {values[values.real != 0][0]:.6g} is not imaginary."
            )
        return self._reach / float(abs(values).max())
