"""A back end that takes steps of a linear system exactly, with z left as a symbol.

Times and weights are floats, each standing for the rational number that it is. A vector's entries
are sums of terms r(z)·exp(cz), with r in sympy's field of rational functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import sympy as sp
from sympy.polys.fields import FracElement
from sympy.polys.matrices import DomainMatrix

from optcontrol.backends.operations import (
    UNIT_BLOCK,
    Block,
    BlockSolver,
    Mask,
    Mass,
    Numbers,
    Operand,
    Operations,
    Scalar,
    Tree,
    Vector,
)
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.field import Context, Field
from optcontrol.steppers.newton import Factorizable
from optcontrol.steppers.tableau import Coupling, as_block
from optcontrol.systems.dynamics import Dynamics, SignalTerms
from optcontrol.systems.linear import LinearPart

z = sp.Symbol("z")
FUNCTIONS = sp.QQ.frac_field(z)
_PROBE = -0.3671875  # a value of z in general position
_OSCILLATOR = ((0.0, 1.0), (-1.0, 0.0))

Terms = dict[sp.Rational, FracElement]
"""Σ r(z)·exp(cz), as {c: r}."""


class NoStabilityFunction(ValueError):
    """A step of y′ = λy does not multiply y by a function of λ·dt alone."""


def refuse_nonlinear(*_: object, **__: object) -> NoReturn:
    raise NoStabilityFunction(
        "This method has no stability function: its step is not linear in y, even on y′ = λy. It "
        "takes a norm, product or other function of the state, or iterates to a tolerance (for "
        "which there is f.implicit)."
    )


@lru_cache(1024)
def _constant(x: float) -> FracElement:
    return FUNCTIONS(sp.Rational(x))


def _exact(x: Any) -> FracElement:
    return _constant(float(x))


class Nonlinear:
    """Any value that is not linear in the state. It does no harm in an error estimate."""

    __array_ufunc__ = None
    __bool__ = __float__ = refuse_nonlinear

    def _nonlinear(self, *_: Any) -> Any:
        return Nonlinear()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _nonlinear
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __abs__ = _nonlinear
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _nonlinear
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = _nonlinear


class Linear(Nonlinear):
    """A vector, as {(component, c): r}."""

    def __init__(self, terms: Iterable[tuple[tuple[int, sp.Rational], FracElement]] = ()) -> None:
        self.terms: dict[tuple[int, sp.Rational], FracElement] = {}
        for key, r in terms:
            self.terms[key] = self.terms[key] + r if key in self.terms else r

    def __add__(self, other: Scalar) -> Any:
        if isinstance(other, Linear):
            return Linear([*self.terms.items(), *other.terms.items()])
        return self if isinstance(other, Real) and other == 0 else Nonlinear()

    def __mul__(self, other: Scalar) -> Any:
        return self.times(_exact(other)) if isinstance(other, Real) else Nonlinear()

    def __truediv__(self, other: Scalar) -> Any:
        return self.times(1 / _exact(other)) if isinstance(other, Real) else Nonlinear()

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Scalar) -> Any:
        return self + -other

    def __rsub__(self, other: Scalar) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def entries(self, size: int) -> list[Terms]:
        return [{c: r for (i, c), r in self.terms.items() if i == k and r} for k in range(size)]

    def times(self, factor: FracElement | int, exponent: sp.Rational | int = 0) -> Linear:
        """Multiply by factor·exp(exponent·z)."""
        return Linear(((i, c + exponent), factor * r) for (i, c), r in self.terms.items())


def _multiply(matrix: Sequence[Sequence[FracElement]], vectors: Sequence[Vector]) -> list[Vector]:
    """Apply a matrix to vectors that are put end to end."""
    linear = [vector for vector in vectors if isinstance(vector, Linear)]
    if len(linear) < len(vectors):
        return [Nonlinear() for _ in vectors]
    size = len(matrix) // len(vectors)
    terms = [(k * size + j, c, r) for k, y in enumerate(linear) for (j, c), r in y.terms.items()]
    blocks = (enumerate(matrix[k : k + size]) for k in range(0, len(matrix), size))
    return [Linear(((i, c), row[j] * r) for i, row in rows for j, c, r in terms) for rows in blocks]


class _ExactOperations(Operations):
    epsilon, tiny = math.ulp(1.0), 0.0
    tally = scalars = vector = matrix = refuse_nonlinear

    def apply(self, name: str, *arguments: Scalar) -> Scalar:
        known = all(isinstance(x, Real) for x in arguments)
        return float(getattr(np, name)(*arguments)) if known else Nonlinear()

    def where(self, mask: Mask, a: Operand, b: Scalar) -> Operand | Numbers:
        return Nonlinear() if isinstance(mask, Nonlinear) else a if mask else b

    def zeros_like(self, y: Vector) -> Vector:
        return Linear()

    def largest(self, y: Vector) -> Scalar:
        return Nonlinear()

    def dot(self, a: Vector, b: Vector) -> Scalar:
        return Nonlinear()

    def while_loop(
        self, condition: Callable[[Tree], Mask], body: Callable[[Tree, Mask], Tree], carry: Tree
    ) -> Tree:
        while condition(carry):
            carry = body(carry, True)
        return carry

    def when(self, mask: Mask, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        return self.select(mask, compute(), otherwise)

    def cached(self, compute: Callable[[Scalar], Tree]) -> Callable[[Scalar], Tree]:
        return compute


class _Uncounted:
    def add(self, count: Scalar = 1.0) -> None: ...

    def take(self) -> Scalar:
        return 0.0


@dataclass(frozen=True)
class ModelEquation(Dynamics, LinearPart):
    """y′ = (z/dt)·pattern·y. It serves as its own Jacobian, and as its own linear part."""

    pattern: Block
    z: FracElement
    dt: float
    explicit: float = 0.0
    """A semilinear method is also given N = explicit·λy."""
    ops = _ExactOperations()

    @classmethod
    def in_z(cls, pattern: Block) -> ModelEquation:
        return cls(pattern, FUNCTIONS(z), 1.0)

    @classmethod
    def at_probe(cls, stepper: Stepper) -> ModelEquation:
        """y′ = λy, or for a splitting method the oscillator, with a number for z and another dt."""
        return cls(_OSCILLATOR if stepper.traits.splitting else UNIT_BLOCK, _exact(_PROBE), 0.125)

    def field(self, y0: Vector, count: int) -> Field:
        """For so many fixed steps from t = 0."""
        context = Context(1e-8, 1e-10, False, _Uncounted(), y0, 0.0, count * self.dt)
        return _ExactField(self, context)

    def _scaled(self, h: Scalar) -> FracElement:
        return self.z * _exact(h) / _exact(self.dt)

    @cached_property
    def _matrix(self) -> list[list[FracElement]]:
        return [[self._scaled(1.0) * _exact(x) for x in row] for row in self.pattern]

    def __call__(self, y: Vector) -> Vector:
        return _multiply(self._matrix, [y])[0]

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self(y)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> ModelEquation:
        return self

    def time_derivative(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return Linear()

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        inverse = _inverse(self, float(h), as_block(block))  # type: ignore[arg-type]
        return lambda vectors: _multiply(inverse, vectors)

    def halves(self) -> tuple[Dynamics, Dynamics]:
        if len(self.pattern) == 1:
            raise ValueError("A method that kicks and drifts must declare Traits(splitting=True).")
        (velocity, force), rest = self.pattern, (0.0, 0.0)
        return replace(self, pattern=(velocity, rest)), replace(self, pattern=(rest, force))

    def separable(self, t: Scalar, y: Vector) -> bool:
        return True

    def semilinear(self, y: Vector) -> tuple[ModelEquation, Dynamics]:
        if len(self.pattern) > 1:
            raise NoStabilityFunction(
                "No test equation suits a method that is both splitting and semilinear."
            )
        return self, replace(self, pattern=((self.explicit,),))

    def solve(self, h: Scalar, b: Vector) -> Vector:
        return self.shifted(h, UNIT_BLOCK)([b])[0]

    def flow(self, h: Scalar, y: Vector, forcing: Vector) -> Vector:
        if not (isinstance(y, Linear) and isinstance(forcing, Linear)):
            return Nonlinear()
        offset = forcing.times(1 / self._scaled(1.0))
        return (y + offset).times(1, sp.Rational(h / self.dt)) - offset


@lru_cache(64)
def _inverse(equation: ModelEquation, h: float, block: Block) -> list[list[FracElement]]:
    """Of I − h·block ⊗ J."""
    rows = [[_exact(x) for x in row] for row in np.kron(block, equation.pattern)]
    coupled = DomainMatrix(rows, (len(rows), len(rows)), FUNCTIONS) * equation._scaled(h)
    return (DomainMatrix.eye(len(rows), FUNCTIONS) - coupled).inv().to_list()


class _ExactField(Field):
    """The stage equations are linear, so one solve takes the place of Newton's iteration."""

    def for_newton(
        self, t: Scalar, y: Vector, h: Scalar, coupling: Coupling, slope: Vector | None = None
    ) -> Factorizable:
        return self.linearize(t, y)

    def implicit_stages(
        self,
        times: Sequence[Scalar],
        b: Vector,
        h: Scalar,
        coupling: Coupling,
        linearization: Factorizable,
        guess: Sequence[Vector] | None = None,
    ) -> Sequence[Vector]:
        solve = self.linearize(times[0], b).coupled(h, coupling.a)
        return [stage - b for stage in solve([b] * len(times))]

    @property
    def velocity(self) -> Field:
        return _ExactField(super().velocity.dynamics, self.context)

    @property
    def force(self) -> Field:
        return _ExactField(super().force.dynamics, self.context)

    @property
    def nonlinear(self) -> Field:
        return _ExactField(super().nonlinear.dynamics, self.context)


def steps(stepper: Stepper, equation: ModelEquation, count: int) -> list[list[Terms]]:
    """The matrix by which so many steps multiply the state."""
    size, dt = len(equation.pattern), equation.dt
    matrix: list[list[Terms]] = [[{} for _ in range(size)] for _ in range(size)]
    for j in range(size):
        y: Vector = Linear([((j, sp.S.Zero), FUNCTIONS.one)])
        f = equation.field(y, count)
        memory = stepper.start(f, 0.0, y)
        for k in range(count):
            step = stepper.resume(f, k * dt, y, dt, memory)
            y, memory = step.y, step.memory
        if not isinstance(y, Linear):
            refuse_nonlinear()
        for row, terms in zip(matrix, y.entries(size), strict=True):
            row[j] = terms
    return matrix


def at_probe(matrix: list[list[Terms]]) -> np.ndarray:
    values, point = np.zeros((len(matrix), len(matrix[0]))), sp.QQ.convert(sp.Rational(_PROBE))
    for i, j in np.ndindex(values.shape):
        for c, r in matrix[i][j].items():
            values[i, j] += float(r.numer(point) / r.denom(point)) * math.exp(c * _PROBE)
    return values


def trace(stepper: Stepper) -> list[list[Terms]]:
    """The matrix by which a step of a one-step method multiplies y, in terms of z = λ·dt."""
    probe = ModelEquation.at_probe(stepper)
    matrix = steps(stepper, ModelEquation.in_z(probe.pattern), 1)
    once, twice = at_probe(matrix), at_probe(steps(stepper, probe, 2))
    if not np.allclose(twice, once @ once, rtol=1e-10, atol=1e-10):
        raise NoStabilityFunction(
            "This method has no stability function: on y′ = λy its step depends on more than y "
            "and λ·dt. It uses t or dt alone, or its second step differs from the others."
        )
    return matrix
