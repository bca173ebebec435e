"""Actions: integrals over time whose stationary paths are laws of learning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from learning_laws.arguments import forward_span, with_numbers
from learning_laws.laws.impulses import require_continuous
from learning_laws.laws.law import Law
from learning_laws.laws.terms import collect, terms
from learning_laws.minimizer.discrete import DiscreteAction
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem, pose
from optcontrol.calculus import Jet, boundary_terms, euler_lagrange


@dataclass(frozen=True)
class Action:
    """The integral ∫ kernel(t) · lagrangian(t, q, q̇, q̈, …) dt.

    The coordinates are functions of time, such as `sp.Function("q")(t)`. The Lagrangian may hold
    their derivatives of any order, and `V` for a loss that is given later. See equations 6 and 10
    of Betti and Gori, "On the Role of Time in Learning".
    """

    lagrangian: sp.Expr
    coordinates: Sequence[sp.Expr]
    kernel: sp.Expr = sp.S.One

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", Jet(self.coordinates).coordinates)
        for name in ("lagrangian", "kernel"):
            value = getattr(self, name)
            if not isinstance(value, sp.Expr | int | float):
                raise TypeError(
                    f"{name} must be a sympy expression or a number, not {type(value).__name__}."
                )
            object.__setattr__(self, name, sp.sympify(value))

    @property
    def time(self) -> sp.Symbol:
        """The symbol that the coordinates are functions of."""
        return self.coordinates[0].args[0]

    def law(self, t_span: tuple[float, float] | None = None) -> Law:
        """Derive the Euler–Lagrange equations and the natural boundary conditions.

        Each equation is signed so that its highest derivative has no leading minus. An action whose
        kernel or kinetic energy jumps in time, after t = 0 or within `t_span`, is refused.
        """
        equations = euler_lagrange(self.lagrangian, self.coordinates, self.kernel)
        momenta = boundary_terms(self.lagrangian, self.coordinates, self.kernel)
        jet = Jet(self.coordinates)
        conditions = [collect(momentum, jet) for row in momenta for momentum in row]
        span = None if t_span is None else forward_span(t_span)
        for condition in conditions:
            require_continuous(self.kernel * jet.to_symbols(condition), self.time, span)
        return Law(
            equations=[collect(_leading_plus(equation, jet), jet) for equation in equations],
            coordinates=self.coordinates,
            boundary_conditions=[condition for condition in conditions if condition != 0],
        )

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


def _leading_plus(equation: sp.Expr, jet: Jet) -> sp.Expr:
    coefficient = next(iter(terms(jet.to_symbols(equation), jet).values()))
    return -equation if coefficient.could_extract_minus_sign() else equation
