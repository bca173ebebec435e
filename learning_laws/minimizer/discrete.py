"""The discrete action of section 2 of Betti and Gori, "On the Role of Time in Learning"."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

import optcontrol as oc
from learning_laws.arguments import weights_of
from learning_laws.laws.functional import Functional
from learning_laws.potential import V
from optcontrol.arguments import to_host
from optcontrol.calculus import Jet, gradient


@dataclass(frozen=True)
class DiscreteAction:
    """An action summed over equal time steps, as `Action.discretize` gives it.

    A(x) = dt Σₖ L(tₖ, xₖ, (xₖ₊₁ − xₖ)/dt), where L includes the kernel.

    There are two ways to a stationary point. `march` finds each point from the two before it, in
    the order of time (equation 3). `gradient_flow` moves the whole path at once (equation 5).

    A path has a row for each of `times`, and for several coordinates a column for each.

    >>> t = sp.Symbol("t")
    >>> q = sp.Function("q")(t)
    >>> ll.Action(q.diff(t) ** 2 / 2, [q]).discretize((0, 1), steps=4).march(q0=0, v0=1).round(6)
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    """

    action: Functional
    """The integral that the sum stands for."""
    t_span: tuple[float, float]
    """The first time and the last."""
    steps: int
    """The number of intervals between them."""

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int | np.integer) or self.steps < 2:
            raise ValueError(f"steps must be an integer of at least 2, not {self.steps!r}.")
        if max(self._jet.orders(self._lagrangian).values()) > 1:
            raise ValueError(
                "The discrete action takes a Lagrangian in q and its first derivative only. "
                "For one with an acceleration, use action.minimize."
            )

    @property
    def dt(self) -> float:
        """The length of an interval, which the paper calls ε."""
        return (self.t_span[1] - self.t_span[0]) / self.steps

    @property
    def times(self) -> np.ndarray:
        """The `steps` + 1 times of a path."""
        return np.linspace(*self.t_span, self.steps + 1)

    def value(self, path: ArrayLike) -> float:
        """A(x)."""
        return float(self.dt * self._on_intervals(self._rows(path))[:, 0].sum())

    def gradient(self, path: ArrayLike) -> np.ndarray:
        """∇A(x), in the shape of the path (equation 2).

        Its inner rows are dt times equation 3. Its last is L_p on the last interval, which a free
        end makes zero.
        """
        return self._gradient(self._rows(path)).reshape(np.shape(path))

    def march(self, q0: ArrayLike, v0: ArrayLike = 0) -> np.ndarray:
        """The solution of equation 3 that starts with x₁ = q0 and x₂ = q0 + dt · v0.

        It is `optcontrol`'s variational stepper on the Legendre transform of L.
        """
        coordinates, count = self.action.coordinates, len(self.action.coordinates)
        q0, v0 = weights_of("q0", q0, (count,)), weights_of("v0", v0, (count,))
        first = np.stack([q0, q0 + self.dt * v0])
        momenta = self._on_intervals(first)[0, 1 + count :]
        system = oc.Hamiltonian.from_lagrangian(
            self._jet.to_functions(self._lagrangian), coordinates
        )
        later = self.times[1:]
        solution = oc.solve(
            system, (later[0], later[-1]), [*first[1], *momenta], method="variational", dt=self.dt
        )
        path = np.concatenate([first[:1], solution.y[:, :count]])
        return path[:, 0] if count == 1 else path

    def gradient_flow(
        self, path: ArrayLike, rate: float, iterations: int, *, free_end: bool = True
    ) -> np.ndarray:
        """The path after repeating x ← x − rate · ∇A(x), equation 5, with its first point held.

        It settles only on a minimum, and only if the rate is below about dt/(2 ∂²L/∂q̇²).
        """
        if not (
            0 < rate < math.inf and isinstance(iterations, int | np.integer) and iterations > 0
        ):
            raise ValueError(
                "rate must be positive and iterations a positive integer, "
                f"not {rate} and {iterations}."
            )
        moving = np.ones((self.steps + 1, 1))
        moving[0], moving[-1] = 0, free_end

        def descent(_: float, x: np.ndarray) -> np.ndarray:
            return -rate * moving * self._gradient(x)

        try:
            flow = oc.solve(
                descent, (0, iterations), self._rows(path), method="euler", dt=1, t_eval=[]
            )
        except oc.SolverError as error:
            raise oc.SolverError(
                f"The gradient flow diverged in iteration {error.t:.0f}. Lower the rate, unless "
                "the action has no minimum, as when T and V have opposite signs.",
                error.t,
            ) from None
        return flow.y_final.reshape(np.shape(path))

    def _rows(self, path: ArrayLike) -> np.ndarray:
        rows, shape = to_host(path), (self.steps + 1, len(self.action.coordinates))
        if rows.shape != shape and (*rows.shape, 1) != shape:
            raise ValueError(f"A path has shape {shape}, a row for each time, not {rows.shape}.")
        return weights_of("the path", rows, shape).reshape(shape)

    def _gradient(self, rows: np.ndarray) -> np.ndarray:
        by_q, by_p = np.split(self._on_intervals(rows)[:, 1:], 2, axis=1)
        result = np.zeros_like(rows)
        result[:-1] = self.dt * by_q - by_p
        result[1:] += by_p
        return result

    def _on_intervals(self, rows: np.ndarray) -> np.ndarray:
        """L, each L_q and each L_p, on the intervals between the rows."""
        differences = np.diff(rows, axis=0) / self.dt
        times = self.times[: len(differences)]
        return self._function(times, *rows[:-1].T, *differences.T)

    @cached_property
    def _jet(self) -> Jet:
        return Jet(self.action.coordinates)

    @cached_property
    def _lagrangian(self) -> sp.Expr:
        return self.action.kernel * self._jet.to_symbols(self.action.lagrangian)

    @cached_property
    def _function(self) -> oc.Function:
        if self._lagrangian.has(V):
            raise ValueError(
                "The action holds the abstract loss V. Build it with a potential, such as "
                "lambda t, q: q**2 / 2."
            )
        kernel = oc.Function(self.action.kernel, [self.action.time])(self.times[:-1])
        if not (np.isfinite(kernel) & (kernel > 0)).all():
            raise ValueError(
                f"The discrete action forms the kernel {self.action.kernel}, which is not a "
                f"positive float64 throughout {self.t_span}. Change the span, or use the law."
            )
        variables = [self._jet.symbol(q, k) for k in (0, 1) for q in self.action.coordinates]
        slopes = gradient(self._lagrangian, variables)
        return oc.Function([self._lagrangian, *slopes], [self.action.time, *variables])
