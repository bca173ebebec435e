"""The right-hand side, as a stepper sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from optcontrol.backends.eager import PythonTally
from optcontrol.backends.operations import (
    UNIT_BLOCK,
    Block,
    BlockSolver,
    Jacobian,
    Mask,
    Operations,
    Scalar,
    Tally,
    Vector,
)
from optcontrol.steppers.kept import KeptJacobian
from optcontrol.steppers.newton import Factorizable, StageEquations
from optcontrol.steppers.renewal import Renewed
from optcontrol.steppers.tableau import ONE_STAGE, Coupling
from optcontrol.systems.dynamics import Dynamics, SignalTerms
from optcontrol.systems.linear import LinearPart

_NOT_SEPARABLE = (
    "A splitting method needs a separable H = T(p) + V(q), and this one is not. Use "
    "method='gauss4' or 'implicit_midpoint', which are symplectic for any H."
)


@dataclass
class Context:
    """What a field and its parts share. The loop keeps the window and `terms` up to date."""

    rtol: Scalar
    atol: Scalar | Vector
    adaptive: bool
    calls: Tally
    y0: Vector
    earliest: Scalar
    latest: Scalar
    reach: Scalar = math.inf
    """A time farther than this outside the window is meant, and is not an effect of rounding."""
    terms: SignalTerms = ()
    rtols: Vector | None = None
    """rtol by component, if it differs between them. `rtol` is then the least."""
    jacobians: Tally = field(default_factory=PythonTally)
    factorizations: Tally = field(default_factory=PythonTally)
    implicit: bool = True
    """Whether the stepper says that it solves with the Jacobian, and so may keep one."""


class Field:
    """What a stepper sees of a problem: `f(t, y)`, with its parts and its implicit solves.

    Under a mass matrix, M y′ = `rhs(t, y)`, and `f(t, y)` is still the slope y′.
    Times are held on the current side of any jump, and rounding never takes them out of the span.
    A stepper with `Traits(dae=True)` uses `rhs` and `times_mass`; `implicit` and `linearize` allow
    for M by themselves.

    `f.ops` has `where`, `sqrt`, `exp`, `maximum`, `largest`, `dot`, `combine`, `while_loop` and
    more, which work on every back end.

    `solve` makes it, from the problem's `dynamics` and the `context` of the solve. With
    `semilinear` it is split into `linear` and `nonlinear`.

    >>> class BackwardEuler(oc.Stepper):
    ...     traits = oc.Traits(order=1, implicit=True)
    ...
    ...     def step(self, f: oc.Field, t, y, dt):
    ...         return f.implicit(t + dt, y, dt)
    >>> oc.step(lambda t, y: -y, 0, np.ones(1), 1, method=BackwardEuler()).round(6)
    array([0.5])
    """

    def __init__(self, dynamics: Dynamics, context: Context, semilinear: bool = False) -> None:
        self.dynamics, self.context = dynamics, context
        self.ops: Operations = dynamics.ops
        self._mass, self._autonomous = dynamics.mass_matrix, dynamics.autonomous
        if self._mass:
            self._constraints = dynamics.constraints()
            self._mass_factors = self.ops.cached(self._factor_mass)
        self._semilinear = dynamics.semilinear(context.y0) if semilinear else None

    def confine(self, t: Scalar) -> Scalar:
        ops, context = self.ops, self.context
        inside = ops.clip(t, context.earliest, context.latest)
        return t if inside is t else ops.where(abs(inside - t) > context.reach, t, inside)

    def __call__(self, t: Scalar, y: Vector) -> Vector:
        value = self.rhs(t, y)
        if not (self._mass and self._mass.singular):
            return self.over_mass(value)
        # The algebraic equations Q rhs = 0 hold along the way, so QJ y′ + Q ∂rhs/∂t = 0.
        ops, context = self.ops, self.context
        constraints = Field(self._constraints, context).linearize(t, y)
        ahead, behind = context.latest - t, context.earliest - t
        drift = constraints.rhs_by_time(ops.clip(ops.where(ahead > -behind, ahead, behind), -1, 1))
        differential = value - ops.sparse_product(self._mass.projector, value)
        return constraints.coupled(1.0, UNIT_BLOCK)([differential + drift])[0]

    def rhs(self, t: Scalar, y: Vector) -> Vector:
        """The right-hand side, which is the slope unless there is a mass matrix."""
        context = self.context
        context.calls.add()
        return self.dynamics.rate(t if self._autonomous else self.confine(t), y, context.terms)

    def times_mass(self, y: Vector) -> Vector:
        return self.ops.sparse_product(self._mass.entries, y) if self._mass else y

    def over_mass(self, y: Vector) -> Vector:
        """M⁻¹y, for a regular M."""
        return self._mass_factors(1.0)([y])[0] if self._mass else y

    def _factor_mass(self, h: Scalar) -> BlockSolver:
        """Without algebraic equations, their Jacobian is 0."""
        context = self.context
        jacobian = self._constraints.jacobian(context.earliest, context.y0, context.terms, 1e-10)
        return jacobian.shifted(h, UNIT_BLOCK, self.dynamics.mass)

    def scale(self, y: Vector, y_new: Vector) -> Vector:
        """The error that the tolerances allow in each component on a step from y to y_new."""
        context, size = self.context, self.ops.maximum(abs(y), abs(y_new))
        return context.atol + (context.rtol if context.rtols is None else context.rtols) * size

    @cached_property
    def jacobian(self) -> KeptJacobian:
        """Each row's Jacobian, kept from step to step. It needs `Traits(implicit=True)`.

        `update(rows, t, y)` forms it where the mask holds, and in rows that have none.
        `lu = factors()` are those of I − hJ: `lu.setup(rows, h)` factors, `lu.h` is each row's h,
        and `lu.solve([b])` gives a list with the solution. On adaptive steps of a large compiled
        system that may be 5% off. J is dropped at each switch, reset and breakpoint.
        """
        if not self.context.implicit:
            raise ValueError("A method that uses f.jacobian must declare Traits(implicit=True).")
        return KeptJacobian(self.dynamics, self.context, self.confine, self.scale)

    def linearize(self, t: Scalar, y: Vector) -> Linearization:
        """The derivatives here: `shifted(h)` is b ↦ (I − hJ)⁻¹b, `time_derivative(dt)` is ∂f/∂t."""
        return Linearization(self, t, y)

    def for_newton(
        self, t: Scalar, y: Vector, h: Scalar, coupling: Coupling, slope: Vector | None = None
    ) -> Factorizable:
        """A Jacobian for a step h from (t, y): the kept one if it serves. `slope` is its `rhs`."""
        context = self.context
        if not context.implicit or (self.dynamics.has_cheap_jacobian and not context.adaptive):
            return self.linearize(t, y)
        return Renewed.at(self, t, y, h, min(coupling.blocks, key=len), slope)

    def implicit(self, t: Scalar, b: Vector, h: Scalar) -> Vector:
        """The Y with Y = b + h f(t, Y), or NaN in a row where Newton's iteration fails."""
        jacobian = self.for_newton(t, b, h, ONE_STAGE)
        return b + self.implicit_stages([t], b, h, ONE_STAGE, jacobian)[0]

    def implicit_stages(
        self,
        times: Sequence[Scalar],
        b: Vector,
        h: Scalar,
        coupling: Coupling,
        linearization: Factorizable,
        guess: Sequence[Vector] | None = None,
    ) -> Sequence[Vector]:
        """The Zᵢ with Zᵢ = h Σⱼ aᵢⱼ f(timesⱼ, b + Zⱼ), or NaN where Newton's iteration fails."""
        start = guess or [self.ops.zeros_like(b)] * len(times)
        return StageEquations(self, times, b, h, coupling).solve(linearization, start)

    # Positions and momenta

    @cached_property
    def _halves(self) -> list[Field]:
        return [type(self)(half, self.context) for half in self.dynamics.halves()]

    @property
    def velocity(self) -> Field:
        """The field (q̇, 0)."""
        return self._halves[0]

    @property
    def force(self) -> Field:
        """The field (0, ṗ)."""
        return self._halves[1]

    @cached_property
    def _separated(self) -> list[Field]:
        halves = self._halves
        if not self.dynamics.separable(self.context.earliest, self.context.y0):
            raise ValueError(_NOT_SEPARABLE)
        return halves

    def kick(self, t: Scalar, y: Vector, h: Scalar, force: Vector | None = None) -> Vector:
        """Move the momenta for a time h. Pass `force` if `f.force(t, y)` is already known."""
        return y + h * (self._separated[1](t, y) if force is None else force)

    def drift(self, t: Scalar, y: Vector, h: Scalar) -> Vector:
        """Move the positions from t to t + h, with their velocity at the middle of that time."""
        middle = t + 0.5 * h
        moved = y + h * self._separated[0](middle, y)
        if not self.dynamics.separable_along(self.confine(middle), y, moved):
            raise ValueError(_NOT_SEPARABLE)
        return moved

    # y′ = Ly + N(t, y)

    def _split(self) -> tuple[LinearPart, Dynamics]:
        return self._semilinear or self.dynamics.semilinear(self.context.y0)

    @property
    def linear(self) -> LinearPart:
        """L: call it, or use its `solve(h, b)` and `flow(h, y, forcing)`."""
        return self._split()[0]

    @property
    def nonlinear(self) -> Field:
        """The field N."""
        return type(self)(self._split()[1], self.context)


class Linearization:
    """The field's derivatives at one point, computed when they are first needed."""

    def __init__(self, f: Field, t: Scalar, y: Vector) -> None:
        self._field, self._t, self._y = f, f.confine(t), y
        self._solvers: dict[tuple[int, Block], tuple[Scalar, BlockSolver]] = {}

    @cached_property
    def _jacobian(self) -> Jacobian:
        context, dynamics = self._field.context, self._field.dynamics
        rtol = cast(float, context.rtol)  # only eager dynamics read it
        context.jacobians.add()
        return dynamics.jacobian(self._t, self._y, context.terms, rtol)

    def coupled(self, h: Scalar, block: Block) -> BlockSolver:
        """Prepare to solve M xᵢ − h Σⱼ blockᵢⱼ J xⱼ = bᵢ. Asking twice factors once."""
        if (id(h), block) not in self._solvers:
            self._field.context.factorizations.add()
            solve = self._jacobian.shifted(h, block, self._field.dynamics.mass)
            self._solvers[id(h), block] = h, solve
        return self._solvers[id(h), block][1]

    def served(self, iterations: Scalar, rate: Scalar, converged: Mask) -> None:
        """It is not kept, however well Newton's iteration went."""

    def shifted(self, h: Scalar, gamma: float = 1.0) -> Callable[[Vector], Vector]:
        """The function b ↦ (I − γhJ)⁻¹ b."""
        solve = self.coupled(h, ((float(gamma),),))
        return lambda b: solve([self._field.times_mass(b)])[0]

    def time_derivative(self, dt: Scalar) -> Vector:
        """∂f/∂t: exact for a symbolic system, and otherwise by differences within the step dt."""
        return self._field.over_mass(self.rhs_by_time(dt))

    def rhs_by_time(self, dt: Scalar) -> Vector:
        f, t, y = self._field, self._t, self._y
        exact = f.dynamics.time_derivative(t, y, f.context.terms)
        if exact is not None:
            return exact
        ops = f.ops
        step = (t + ops.epsilon ** (1 / 3) * dt) - t
        value = f.rhs(t, y)
        change = 4 * (f.rhs(t + step, y) - value) - (f.rhs(t + 2 * step, y) - value)
        return change / ops.like_state(ops.where(step == 0, 1.0, 2 * step))
