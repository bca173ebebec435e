"""Linear dynamics with a quadratic cost, as matrices that may vary in time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.types import ArrayLike
from optcontrol.control.problem import ControlProblem
from optcontrol.control.state_space import ControlSystem, Plant
from optcontrol.integrate.posing.inputs import breakpoints_within
from optcontrol.systems.ode import as_written, name_of
from optcontrol.systems.signals import Signal

Varying: TypeAlias = "ArrayLike | Signal | Callable[[float], ArrayLike]"
"""A constant array, or one that depends on the time."""


@dataclass(frozen=True, eq=False)
class Coefficients:
    """With z = (y, 1, u), the rate is `dynamics` z and the running cost is zᵀ `cost` z.

    The constant 1 carries a drift, a reference and any other term of lower degree.
    """

    dynamics: np.ndarray
    cost: np.ndarray
    offset: float = 0.0
    """The size of the point of an expansion. Terms of lower degree carry its rounding."""
    controls: np.ndarray | None = None
    """If z ends in other coordinates than the controls, the matrix that gives those from z."""

    @cached_property
    def feedback(self) -> tuple[np.ndarray, np.ndarray]:
        """R⁻¹Bᵀ, and R⁻¹ times the weights that couple u to (y, 1)."""
        n = len(self.dynamics)
        solved = np.linalg.solve(self.R, np.hstack([self.B.T, self.cost[n + 1 :, : n + 1]]))
        return solved[:, :n], solved[:, n:]

    def gain_of_controls(self, gain: np.ndarray) -> np.ndarray:
        """(K, −k), from that of the last coordinates of z."""
        if self.controls is None:
            return gain
        return self.controls @ np.vstack([-np.eye(gain.shape[1]), gain])

    @property
    def A(self) -> np.ndarray:
        return self.dynamics[:, : len(self.dynamics)]

    @property
    def B(self) -> np.ndarray:
        return self.dynamics[:, len(self.dynamics) + 1 :]

    @property
    def Q(self) -> np.ndarray:
        return self.cost[: len(self.dynamics), : len(self.dynamics)]

    @property
    def R(self) -> np.ndarray:
        return self.cost[len(self.dynamics) + 1 :, len(self.dynamics) + 1 :]

    @property
    def N(self) -> np.ndarray:
        return self.cost[: len(self.dynamics), len(self.dynamics) + 1 :]


@dataclass(frozen=True, eq=False)
class Impulse:
    """With z = (y, 1), the cost zᵀ `cost` z is paid at the single time t."""

    t: float
    cost: np.ndarray


@dataclass(frozen=True, eq=False)
class LinearQuadratic:
    """A problem with linear dynamics and a quadratic cost, as `linearize` gives and `lqr` solves.

    `at(t)` has the matrices A, B, Q, R and N.

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: sp.sin(x) + u}, [u], x**2 + u**2, t_span=(0, 1))
    >>> oc.linearize(problem).at(0).A
    array([[1.]])
    """

    at: Callable[[float], Coefficients]
    terminal: Callable[[float], np.ndarray]
    """For a final time, the terminal cost as a quadratic form in (y, 1)."""
    breakpoints: Callable[[float, float], np.ndarray]
    """For a span, the times at which the coefficients may jump, or have a narrow pulse."""
    constant: bool
    """Whether the matrices are the same at all times."""
    _recipe: tuple[Callable[..., LinearQuadratic], tuple[object, ...]] = field(repr=False)
    """The call that made it. That pickles, which its closures do not."""
    problem: ControlProblem | None = None
    """The control problem that it was made from, if any."""
    impulses: Callable[[float, float], list[Impulse]] = field(default=lambda start, end: [])
    """For a span, those of the kinks that the path crosses, in order. It checks the whole path."""
    dt: float | None = None
    """The time of a step, if the dynamics give the next state and not the rate."""
    system: Plant | None = None
    """The state-space system that gave A and B."""

    def state_space(self, t: float = 0) -> ControlSystem:
        """A and B at the time t, as a python-control system with the variables' names.

        It holds no drift, so its variables are the deviations from the point or the path. Its
        outputs are the states, unless it was made from a system.
        """
        return self.plant(t).state_space()

    def plant(self, t: float = 0) -> Plant:
        if self.system:
            return self.system
        c, states, inputs = self.at(t), None, None
        if self.problem:
            variables = self.problem.states, self.problem.controls
            states, inputs = ([name_of(as_written(x)) for x in own] for own in variables)
        return Plant(c.A, c.B, np.eye(len(c.A)), 0 * c.B, self.dt, states, inputs, states)

    def __reduce__(self) -> tuple[Callable[..., LinearQuadratic], tuple[object, ...]]:
        return self._recipe

    @classmethod
    def of(
        cls,
        given: Mapping[str, Varying | None],
        dt: float | None = None,
        system: Plant | None = None,
    ) -> LinearQuadratic:
        """From the arguments of `lqr`, by name. Each is an array, a function of time or None."""

        def read(name: str, t: float, shape: tuple[int, ...] | None = None) -> np.ndarray:
            value: Any = entry(t) if callable(entry := given[name]) else entry
            if system and name in ("drift", "reference"):
                value = system.ordered(value)
            return checked_array(name, value, shape)

        def at(t: float) -> Coefficients:
            n, b = len(np.atleast_1d(read("A", t))), read("B", t)
            m = b.shape[-1] if b.ndim > 1 else max(1, b.size // n)
            cross, zero = read("N", t, (n, m)), np.zeros
            cost = np.block(
                [
                    [read("Q", t, (n, n)), zero((n, 1)), cross],
                    [zero((1, n + 1 + m))],
                    [cross.T, zero((m, 1)), read("R", t, (m, m))],
                ]
            )
            parts = read("A", t, (n, n)), read("drift", t, (n, 1)), read("B", t, (n, m))
            shift = shift_by(read("reference", t, (n,)), zero(m))
            return Coefficients(np.hstack(parts), shift.T @ (cost + cost.T) @ shift / 2)

        def terminal(t: float) -> np.ndarray:
            n = len(np.atleast_1d(read("A", t)))
            weight = read("terminal", t, (n, n))
            shift = shift_by(read("reference", t, (n,)), [])[:n]
            return shift.T @ (weight + weight.T) @ shift / 2

        signals = [x for x in given.values() if isinstance(x, Signal)]
        constant = not any(map(callable, given.values()))
        recipe = cls.of, (given, dt, system)
        breakpoints = partial(breakpoints_within, signals=signals)
        return cls(at, terminal, breakpoints, constant, recipe, dt=dt, system=system)

    def __repr__(self) -> str:
        kind = "constant" if self.constant else "time-varying"
        steps = "" if self.dt is None else f", in steps of {self.dt:g}"
        return f"<LinearQuadratic with {kind} matrices{steps}>"


def checked_array(name: str, given: ArrayLike | None, shape: tuple[int, ...] | None) -> np.ndarray:
    """None is zero, a number for a weight is that multiple of I, and a vector may be a column."""
    value = np.zeros(shape or ()) if given is None else to_host(given, name)
    if not np.isfinite(value).all():
        raise ValueError(f"{name} is not finite.")
    if shape is None or value.shape == shape:
        return value
    if not value.ndim and name in ("Q", "R", "terminal"):
        return value * np.eye(shape[0])
    if value.ndim > 1 or not value.size == max(shape) == np.prod(shape):
        raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}.")
    return value.reshape(shape)


def shift_by(
    state: Sequence[float] | np.ndarray, control: Sequence[float] | np.ndarray
) -> np.ndarray:
    """The matrix that takes (y, 1, u) to (y − state, 1, u − control)."""
    point = np.concatenate([state, [0], control])
    shift = np.eye(len(point))
    shift[:, len(state)] -= point
    return shift
