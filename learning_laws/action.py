"""Actions: integrals over time whose stationary paths are laws of learning."""

from collections.abc import Callable
from dataclasses import dataclass, field

import sympy as sp
from numpy.typing import ArrayLike
from torch import Tensor

import optcontrol as oc
from learning_laws.arguments import GivenGuess, Inputs, Numbers, forward_span, real_number
from learning_laws.laws.exponentials import relative
from learning_laws.laws.functional import Functional, with_numbers
from learning_laws.laws.law import Law
from learning_laws.laws.noether import noether_charge
from learning_laws.minimizer.discrete import DiscreteAction
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem, pose
from learning_laws.potential import V

_NO_MECHANICS = (
    "At ε = 0 the kernel exp(−t/ε) does not exist, and so neither do the momenta. Take ε > 0, or "
    "use damped_action(mass=rho, friction=nu), which has the same law as the limit."
)


@dataclass(frozen=True)
class Action(Functional):
    """The integral ∫ kernel(t) · lagrangian(t, q, q̇, q̈, …) dt.

    The coordinates are functions of time, such as `sp.Function("q")(t)`. The Lagrangian may hold
    their derivatives of any order, and `V` for a loss that is given later. See equations 6 and 10
    of Betti and Gori, "On the Role of Time in Learning".

    `dissipation` is Rayleigh's function R(t, q, q̇), which adds the force −∂R/∂q̇ to the law. R takes
    the sign of the Lagrangian: where that holds +V, as the fourth-order actions do, friction is −R.

    >>> t = sp.Symbol("t")
    >>> q = sp.Function("q")(t)
    >>> print(ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], kernel=t**3).law())
    q'' + 3/t*q' + V_q = 0
    """

    def hamiltonian(self, origin: sp.Expr | float | None = None) -> oc.Hamiltonian:
        """Ostrogradsky's Hamiltonian, whose equations are the law.

        For a Lagrangian with derivatives up to q⁽ⁿ⁾, the positions are q, …, q⁽ⁿ⁻¹⁾ and their
        momenta are `p_q`, `p1_q`, …. A dict `y0` may give q⁽ⁿ⁾, …, q⁽²ⁿ⁻¹⁾ in place of the momenta,
        and a solution gives them back. `V` must have been replaced by an expression.

        `implicit_midpoint`, `gauss4` and `variational` run any such system. Splitting methods such
        as `verlet` need L to be a function of q̇ plus one of q and q̈.

        The momenta carry the kernel as a factor, so it must stay within about 10^±150, and within
        less if L is not quadratic in its highest derivatives. For a longer run, make `origin` a
        symbol, and solve in stretches with it set to the start of each.

        Args:
            origin: A time, or a symbol for one, at which the kernel is scaled to 1. That changes no
                motion.

        Raises:
            ValueError: If the momenta cannot be solved for the highest derivatives. Integrate a
                term such as q q̈ by parts, and eliminate a coordinate that has no kinetic energy.
        """
        self._require_variational("Hamiltonian")
        if self.lagrangian.has(V):
            raise ValueError(
                "The action still holds the abstract loss V. Give it a potential, as in "
                "action.subs(V, lambda t, q: q**2 / 2).hamiltonian()."
            )
        kernel = self.kernel
        if origin is not None:
            if (origin := real_number("origin", origin)).has(self.time):
                raise ValueError(f"origin must be one time, and cannot depend on {self.time}.")
            kernel = relative(kernel, self.time, origin)
        return oc.Hamiltonian.from_lagrangian(self.lagrangian, self.coordinates, kernel)

    def conserved(self, symmetry: Numbers) -> sp.Expr:
        """Noether's charge of a symmetry: an expression that is constant along the law's motions.

        The integrand may change by a total time derivative. The sign is such that `{q: 1}` gives
        the momentum, and `{t: 1}` the energy. The work of any friction along the symmetry counts.

        `V` stands for any loss, so it has no symmetry. Write what is known of the loss with a
        function of your own, such as `sp.Function("U")(x * y)`. Where the action jumps, a symmetry
        must leave the jump in its place.

        Args:
            symmetry: The rate at which it moves each coordinate and the time, by default 0. A
                rotation is `{x: -y, y: x}`, and a Galilean boost is `{x: t}`.

        Raises:
            ValueError: If it is no symmetry, with the change that it makes to the integrand.
        """
        return noether_charge(self, symmetry)

    def minimize(
        self,
        t_span: tuple[float, float],
        q0: ArrayLike,
        v0: ArrayLike = 0,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        params: Inputs | None = None,
        guess: GivenGuess | None = None,
        breakpoints: ArrayLike | None = None,
        rtol: float = 1e-8,
    ) -> Path:
        """The path that minimises the action over `t_span`, from a given start to a free end.

        It solves the law with its natural boundary conditions by `optcontrol.solve_bvp`, and checks
        the second variation. If the loss is not convex, the minimum is a local one. A start on a
        saddle or a concave kink of the loss needs a `guess` to one side.

        `damped_action` has a minimum only over a span too short to oscillate in. Under a growing
        kernel early times count for almost nothing, so the path can swing far out there, and the
        loss of a network takes many steps of descent.

        Args:
            q0: A number for each coordinate. An action in one coordinate takes an array or tensor
                of up to 100 weights, and is summed over them.
            v0: The starting velocity, if the Lagrangian holds an acceleration. Any higher
                derivatives that can be fixed start at zero.
            loss: A torch function `loss(t, weights)` that stands for `V`. It is given tensors in
                float64, the weights in the shape of `q0`, and must have second derivatives. It is
                far faster if `torch.func.vmap` can run it, so prefer `torch.where` to `if`. For a
                module, split the weights and use `torch.func.functional_call`.
            params: Numbers for the action's symbols, and an `oc.Signal` for any input z(t) of the
                potential.
            guess: Weights, or a function from the time to weights, such as an earlier path.
            breakpoints: Times at which `loss` jumps. By default it is sampled at about 2,000
                times, together with the comparisons that it makes of single numbers. That finds
                jumps and pulses such as `(t > a) & (t < b)`, but no other feature between samples.
            rtol: The error allowed, relative to the largest weight.

        Raises:
            SolverError: If no stationary path is found, or it is not a minimum.
        """
        self._require_variational("minimiser")
        if not 1e-14 <= rtol < 1:
            raise ValueError(f"rtol must be at least 1e-14 and below 1, not {rtol}.")
        return self._minimize(pose(self, t_span, q0, v0, loss, params, breakpoints), guess, rtol)

    def discretize(
        self, t_span: tuple[float, float], steps: int, params: Numbers | None = None
    ) -> DiscreteAction:
        """The action as a sum over equal intervals, with numbers for its symbols in `params`.

        The Lagrangian may hold q and q̇, and a written potential. The kernel must fit in a float
        throughout the span.
        """
        self._require_variational("discrete form")
        return DiscreteAction(with_numbers(self, params or {}), forward_span(t_span), steps)

    def _require_variational(self, what: str) -> None:
        if self.dissipation != 0:
            raise ValueError(
                f"An action with a dissipation function has no {what}, as its law is not its "
                "variation. Integrate law().to_ode(), or put the friction in the kernel: "
                "exp(c·t) adds c·q̇ to q̈."
            )

    def _minimize(self, problem: Problem, guess: GivenGuess | None, rtol: float) -> Path:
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

    def hamiltonian(self, origin: sp.Expr | float | None = None) -> oc.Hamiltonian:
        """Refused: the limit is not the variation of this action."""
        raise ValueError(_NO_MECHANICS)

    def conserved(self, symmetry: Numbers) -> sp.Expr:
        """Refused, as `hamiltonian` is."""
        raise ValueError(_NO_MECHANICS)

    def _minimize(self, problem: Problem, guess: GivenGuess | None, rtol: float) -> Path:
        from learning_laws.minimizer.solve import integrate

        return integrate(problem, rtol)
