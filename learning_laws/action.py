"""Actions: integrals over time whose stationary paths are laws of learning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from learning_laws.arguments import forward_span
from learning_laws.laws.functional import Functional, with_numbers
from learning_laws.laws.law import Law
from learning_laws.minimizer.discrete import DiscreteAction
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem, pose


@dataclass(frozen=True)
class Action(Functional):
    """The integral ∫ kernel(t) · lagrangian(t, q, q̇, q̈, …) dt.

    The coordinates are functions of time, such as `sp.Function("q")(t)`. The Lagrangian may hold
    their derivatives of any order, and `V` for a loss that is given later. See equations 6 and 10
    of Betti and Gori, "On the Role of Time in Learning".
    """

    def minimize(
        self,
        t_span: tuple[float, float],
        q0: Any,
        v0: Any = 0,
        *,
        loss: Callable[..., Any] | None = None,
        params: Mapping[Any, Any] | None = None,
        guess: Any = None,
        breakpoints: Any = None,
        rtol: float = 1e-8,
    ) -> Path:
        """The path that minimises the action over `t_span`, from a given start to a free end.

        It solves the law with its natural boundary conditions by `optcontrol.solve_bvp`, and checks
        the second variation. If the loss is not convex, the minimum is a local one.

        Args:
            q0: A number for each coordinate. An action in one coordinate takes an array or tensor
                of up to 100 weights, and is summed over them.
            v0: The starting velocity, if the Lagrangian holds an acceleration. Any higher
                derivatives that can be fixed start at zero.
            loss: A torch function `loss(t, weights)` that stands for `V`. It is given tensors in
                float64, the weights in the shape of `q0`.
            params: Numbers for the action's symbols, and an `oc.Signal` for any input z(t).
            guess: Weights, or a function from the time to weights, such as an earlier path.
            breakpoints: Times at which `loss` jumps. By default it is scanned for them.
            rtol: The error allowed, relative to the largest weight.

        Raises:
            SolverError: If no stationary path is found, or it is not a minimum.
        """
        if not 1e-14 <= rtol < 1:
            raise ValueError(f"rtol must be at least 1e-14 and below 1, not {rtol}.")
        return self._minimize(pose(self, t_span, q0, v0, loss, params, breakpoints), guess, rtol)

    def discretize(
        self, t_span: tuple[float, float], steps: int, params: Mapping[Any, Any] | None = None
    ) -> DiscreteAction:
        """The action as a sum over equal intervals, with numbers for its symbols in `params`."""
        return DiscreteAction(with_numbers(self, params or {}), forward_span(t_span), steps)

    def _minimize(self, problem: Problem, guess: Any, rtol: float) -> Path:
        from learning_laws.minimizer.solve import minimize

        return minimize(problem, guess, rtol)


@dataclass(frozen=True)
class CausalLimit(Action):
    """An action with the kernel exp(−t/ε), in the limit of the symbol `epsilon` going to zero.

    Its minimisers tend to a solution of the limiting law, which needs no condition at the end
    (Liero and Stefanelli, "A new minimum principle for Lagrangian mechanics", 2013).
    """

    epsilon: sp.Symbol = field(kw_only=True)

    def law(self, t_span: tuple[float, float] | None = None) -> Law:
        """The limit of the Euler–Lagrange equations."""
        return super().law(t_span).limit(self.epsilon, 0)

    def _minimize(self, problem: Problem, guess: Any, rtol: float) -> Path:
        from learning_laws.minimizer.solve import integrate

        return integrate(problem, rtol)
