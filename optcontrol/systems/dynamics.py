"""A system bound to a back end and to the values of its parameters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

from optcontrol.backends.eager import PythonTally
from optcontrol.backends.operations import (
    Block,
    BlockSolver,
    Jacobian,
    Mask,
    Mass,
    Operations,
    Scalar,
    ShiftedSolver,
    StoredMatrix,
    Vector,
)
from optcontrol.graph.nodes import ONE, ZERO, broadcast
from optcontrol.graph.program import Program
from optcontrol.linalg.jacobians import Jacobians
from optcontrol.systems.equations import Equations
from optcontrol.systems.linear import LinearPart, MatrixPart
from optcontrol.systems.mass import MassMatrix

SignalTerms = Sequence[Scalar]

_FEW_STATES = 8


class StoredJacobian(Protocol):
    """Room for ∂f/∂y in every row."""

    def form(
        self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float, scale: Vector | None = None
    ) -> None:
        """Replace what it holds. The solvers must then be set up again.

        With the tolerance of each state as the `scale`, they may err by a twentieth of a solution.
        """

    def solver(self, block: Block) -> ShiftedSolver:
        """New room for factors."""


class Dynamics(ABC):
    """What the `Field` needs from a system. `terms` are the current pieces of its signals."""

    ops: Any

    @property
    def autonomous(self) -> bool:
        """Whether the field is known not to depend on the time."""
        return False

    @property
    def calls_python(self) -> bool:
        """Whether some of it is a Python function, known only by its values."""
        return True

    @property
    def mass_matrix(self) -> MassMatrix | None:
        """The M of M y′ = f(t, y), or None for the identity."""
        return None

    @property
    def mass(self) -> Mass | None:
        """Its entries."""
        return self.mass_matrix.entries if self.mass_matrix else None

    def constraints(self) -> Dynamics:
        """M y′ = Q f(t, y), which keeps only the algebraic equations."""
        return _Constraints(self)

    @property
    def has_cheap_jacobian(self) -> bool:
        """Whether forming and factoring it costs no more than an iteration of Newton's."""
        return False

    @cached_property
    def jacobians(self) -> Jacobians:
        return Jacobians()

    @abstractmethod
    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector: ...

    @cached_property
    def jacobian_calls(self) -> PythonTally:
        """The calls of a Python field that made its Jacobians, or their products with vectors."""
        return PythonTally()

    def rate_for_jacobian(self, t: Scalar, y: Any, terms: SignalTerms) -> Any:
        self.jacobian_calls.add()
        return self.rate(t, y, terms)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        """∂f/∂y. If it is too large to store, its systems are solved well within `rtol`."""
        rate = partial(self.rate_for_jacobian, t, terms=terms)
        return self.jacobians.of_function(self.ops, rate, y, rtol)

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        """For states like y."""
        return _HeldJacobian(self)

    def time_derivative(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector | None:
        """∂f/∂t, if it is known exactly."""
        return None

    def head(self, y: Vector) -> Vector:
        """Without any integrals at its end, which no rate reads."""
        return y

    def primal(self, y: Vector) -> Mask:
        """Which components of y are the system's own, and not derivatives of those."""
        return True

    def inherited(self, factors: Vector) -> Vector:
        """The states' factors, and for each derivative by a parameter that of its state, else 1."""
        return factors

    def halves(self) -> tuple[Dynamics, Dynamics]:
        """The field with only the positions moving, and with only the momenta."""
        raise ValueError(
            "This method needs positions and momenta: give the system as an oc.Hamiltonian, or "
            "use method='gauss4', which is symplectic and takes any system."
        )

    def separable(self, t: Scalar, y: Vector) -> bool:
        """Whether H = T(p) + V(q), as far as can be told at the start."""
        return False

    def separable_along(self, t: Scalar, before: Vector, after: Vector) -> bool:
        """Whether a drift between these states left the velocity as it was, if that is in doubt."""
        return True

    def semilinear(self, y: Vector) -> tuple[LinearPart, Dynamics]:
        """L and N. L is constant; y shows only the kind of vector that it acts on."""
        raise ValueError(
            "This method needs y′ = Ly + N(t, y), and L cannot be read from a function that "
            "stays eager. Give it as oc.Semilinear(linear, nonlinear), or the system in sympy."
        )


@dataclass(frozen=True)
class GraphDynamics(Dynamics):
    """A parameter's value is a scalar, or for feedback a function of (t, y) that returns one.

    Compiled code may hold several in one vector.
    """

    ops: Operations
    equations: Equations
    parameters: Sequence[Any]
    modes: list[Vector] = field(default_factory=list)
    """The current ones, if the equations have any. The loop sets them in place."""
    jacobians: Jacobians = field(default_factory=Jacobians)

    def call(
        self, program: Program, t: Scalar, y: Vector, terms: SignalTerms, *more: Scalar
    ) -> tuple[Program, Any, list[Scalar]]:
        """The arguments with which `ops` runs a program. Any `more` inputs follow the state."""
        parameters = [
            (x(t, y) if k in program.reads else 0.0) if callable(x) else x
            for k, x in enumerate(self.parameters, 1)
        ]
        own_terms = terms[: self.equations.signal_terms]
        inputs: list[Scalar] = [t, *parameters, *own_terms, *self.modes, y, *more]
        return program, inputs[-1], inputs[:-1]

    @property
    def autonomous(self) -> bool:
        return self.equations.autonomous and not self.calls_python

    @property
    def calls_python(self) -> bool:
        return any(map(callable, self.parameters))

    @property
    def has_cheap_jacobian(self) -> bool:
        return self.equations.size <= _FEW_STATES and not self.calls_python

    @property
    def mass_matrix(self) -> MassMatrix | None:
        return self.equations.mass

    def constraints(self) -> Dynamics:
        return replace(self, equations=self.equations.constraints, jacobians=Jacobians())

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.ops.vector(*self.call(self.equations.rate, t, y, terms))

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        if self.calls_python:
            return super().jacobian(t, y, terms, rtol)
        program, pattern = self.equations.jacobian
        matrix = self.ops.matrix(program, pattern, *self.call(program, t, y, terms)[1:])
        return self.jacobians.as_chosen(matrix, rtol)

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        if self.calls_python:
            return super().stored_jacobian(y)
        matrix = self.ops.stored_matrix(*self.equations.jacobian, y)
        return _CompiledJacobian(self, matrix) if matrix else super().stored_jacobian(y)

    def time_derivative(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector | None:
        if self.calls_python:
            return None
        return self.ops.vector(*self.call(self.equations.time_derivative, t, y, terms))

    def primal(self, y: Vector) -> Mask:
        if not self.equations.columns:
            return True
        own = self.equations.own_size
        marks = broadcast(ONE, own), broadcast(ZERO, self.equations.size - own)
        return self.ops.vector(Program(marks), y, ()) > 0

    def halves(self) -> tuple[Dynamics, Dynamics]:
        if self.equations.halves is None:
            return super().halves()
        velocity, force = self.equations.halves
        return replace(self, equations=velocity), replace(self, equations=force)

    def separable(self, t: Scalar, y: Vector) -> bool:
        formula = None if self.equations.traced else self.equations.formula
        return formula is not None and formula.separable and not self.calls_python

    def semilinear(self, y: Vector) -> tuple[LinearPart, Dynamics]:
        program, pattern, remainder = self.equations.semilinear
        constants = [0.0 if callable(x) else x for x in self.parameters]
        inputs = [0.0, *constants, *[0.0] * (self.equations.signal_terms + self.equations.modes)]
        matrix = self.ops.matrix(program, pattern, y, inputs)
        return MatrixPart(self.ops, matrix), replace(self, equations=remainder)


class _Constraints(Dynamics):
    def __init__(self, whole: Dynamics) -> None:
        self.ops, self._whole = whole.ops, whole
        self.jacobian_calls = whole.jacobian_calls
        self.jacobians.configure("auto", None)

    @property
    def mass_matrix(self) -> MassMatrix | None:
        return self._whole.mass_matrix

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        assert self.mass_matrix
        if not self.mass_matrix.singular:
            return 0 * y
        return self.ops.sparse_product(self.mass_matrix.projector, self._whole.rate(t, y, terms))


class _HeldJacobian:
    """On a back end that computes at once, storing is holding on to the result."""

    jacobian: Jacobian

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics, self.mass = dynamics, dynamics.mass

    def form(
        self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float, scale: Vector | None = None
    ) -> None:
        self.jacobian = self._dynamics.jacobian(t, y, terms, rtol)

    def solver(self, block: Block) -> ShiftedSolver:
        return _HeldFactors(self, block)


class _HeldFactors:
    _solve: BlockSolver

    def __init__(self, held: _HeldJacobian, block: Block) -> None:
        self._held, self._block = held, block

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        self._solve = self._held.jacobian.shifted(h, self._block, self._held.mass)

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        return self._solve(vectors)


@dataclass(frozen=True)
class _CompiledJacobian:
    dynamics: GraphDynamics
    matrix: StoredMatrix

    def form(
        self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float, scale: Vector | None = None
    ) -> None:
        program, _ = self.dynamics.equations.jacobian
        self.matrix.form(*self.dynamics.call(program, t, y, terms)[1:], scale)

    def solver(self, block: Block) -> ShiftedSolver:
        return self.matrix.solver(block, self.dynamics.mass)
