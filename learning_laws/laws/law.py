"""Laws: the differential equations that an action imposes on its coordinates."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import sympy as sp

import optcontrol as oc
from learning_laws.arguments import Numbers, named, stepper_for
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.normal_form import solve_for_highest
from learning_laws.laws.substitution import is_infinite, substituted
from learning_laws.laws.terms import collect, equation_text
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.potential import V, loss_derivatives
from learning_laws.stability.analysis import LawStability, stability
from optcontrol.calculus import Jet


@dataclass(frozen=True)
class Law:
    """Differential equations, one per coordinate, as `Action.law` derives them.

    `equations` and `boundary_conditions` are expressions equal to zero. The boundary conditions
    hold at an end of the interval that is left free. For each coordinate they are the factors of
    δq, δq̇, … in the variation of the action, in that order.

    The kernel is divided out, so a law works at times where the kernel is far beyond a float.
    `str(law)` and `sp.latex(law)` print it.

    >>> law = ll.damped_action(mass=1, friction=2).law()
    >>> print(law)
    q'' + 2*q' + V_q = 0
    >>> law.stability(curvature=1).verdict
    'stable'
    """

    equations: list[sp.Expr]
    coordinates: Sequence[sp.Expr]
    """The functions of time that the equations govern."""
    boundary_conditions: list[sp.Expr] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", Jet(self.coordinates).coordinates)
        if len(self.equations) != len(self.coordinates):
            raise ValueError(
                f"A law has one equation per coordinate, not {len(self.equations)} equations "
                f"for {len(self.coordinates)} coordinates."
            )

    def __hash__(self) -> int:
        return hash((*self.equations, *self.coordinates))

    @property
    def time(self) -> sp.Symbol:
        """The symbol that the coordinates are functions of."""
        return self.coordinates[0].args[0]

    @property
    def parameters(self) -> list[sp.Symbol]:
        """The symbols other than time, sorted by name."""
        symbols = sp.Tuple(*self.equations, *self.boundary_conditions).free_symbols
        return sorted(symbols - {self.time}, key=str)

    def subs(self, old: object, new: object = None) -> "Law":
        """Replace parameters or the loss: `subs(old, new)`, or a dict or list of such pairs.

        A parameter is given by its symbol or its name, and one that the law lacks is refused.
        `V` takes a function, as in `subs(V, lambda t, q: q**2 / 2)`, and `V(t, q)` an expression.
        """
        jet, expressions = Jet(self.coordinates), (*self.equations, *self.boundary_conditions)
        expressions = substituted(sp.Tuple(*expressions), old, new, jet, "law")
        results, count = [collect(x, jet) for x in expressions], len(self.equations)
        return Law(results[:count], self.coordinates, results[count:])

    def limit(self, parameter: sp.Symbol | str, value: sp.Expr | float) -> "Law":
        """The law as a parameter tends to a value: from above, if the value is finite.

        An equation that would vanish or diverge as a whole is rescaled to its dominant terms.
        A limit is no longer the variation of an action, so it has no boundary conditions.
        """
        parameter = named(parameter, self.parameters)
        jet = Jet(self.coordinates)
        limits = [
            _limit(jet.to_symbols(equation), parameter, sp.sympify(value, strict=True), jet)
            for equation in self.equations
        ]
        return Law([collect(jet.to_functions(limit), jet) for limit in limits], self.coordinates)

    def to_ode(self) -> oc.ODE:
        """The law as a first-order system for `optcontrol.solve`.

        The state is the coordinates, then their first derivatives, and so on, each up to the one
        below its highest. `V` must have been replaced by an expression. A coordinate with no
        kinetic term, such as a Lagrange multiplier, must be eliminated first.
        """
        if any(equation.has(V) for equation in self.equations):
            raise ValueError(
                "The law still holds the abstract loss V. Give it a potential, as in "
                "law.subs(V, lambda t, q: q**2 / 2), or train a torch model with LawOptimizer."
            )
        jet = Jet(self.coordinates)
        orders, highest = solve_for_highest(list(map(jet.to_symbols, self.equations)), jet)
        highest = {q: without_overflow(jet.to_functions(x), self.time) for q, x in highest.items()}
        rates = {
            q.diff(self.time, k): highest[q] if k + 1 == order else q.diff(self.time, k + 1)
            for k in range(max(orders.values()))
            for q, order in orders.items()
            if k < order
        }
        return oc.ODE(rates, time=self.time)

    def stability(
        self,
        curvature: sp.Expr | float | None = None,
        method: str | oc.Stepper | None = None,
        dt: float | None = None,
        at: sp.Expr | float | Numbers | None = None,
        *,
        t0: float = 0.0,
    ) -> LawStability:
        """Whether small motions about rest at a minimum of the loss die out, forward in time.

        Constant coefficients are judged in exact arithmetic, with 0.1 read as 1/10. In several
        coordinates, `V` has the same curvature in every direction. A friction that jumps at rest,
        as Coulomb's does, enters the linearisation with the unknown symbol `steepness`.

        Args:
            curvature: V_qq there, as a number or a symbol; by default any positive k. For
                `LawOptimizer` it is `lr` times an eigenvalue of the loss's Hessian.
            method, dt: Judge the steps of this integrator instead of the exact motion. It may be
                any one-step method but a splitting one.
            at: The time at which to freeze coefficients that vary, which may be `sp.oo`. For a
                potential that is written out, a dict gives the point as well: {t: 0, q: 1}.
                Periodic coefficients need no freezing, and `sp.oo` leaves their oscillation.
            t0: The time of the first step, which matters if a period holds only a few.
        """
        stepper, linear = None if method is None else stepper_for(method), None
        if stepper is not None and stepper.traits.semilinear:
            with suppress(ValueError):  # a law that LawOptimizer does not run
                linear = WeightLaw.from_law(self).coefficients
        return stability(self, curvature, stepper, dt, at, t0, linear)

    def __str__(self) -> str:
        jet = Jet(self.coordinates)
        return "\n".join(f"{equation_text(equation, jet)} = 0" for equation in self.equations)

    def _latex(self, printer: object = None) -> str:
        """What `sympy.latex(law)` returns."""
        jet = Jet(self.coordinates)
        sides = [equation_text(equation, jet, latex=True) for equation in self.equations]
        if len(sides) == 1:
            return f"{sides[0]} = 0"
        rows = r" \\ ".join(f"{side} &= 0" for side in sides)
        return rf"\begin{{aligned}} {rows} \end{{aligned}}"

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self._latex()}$"


def _limit(equation: sp.Expr, parameter: sp.Symbol, value: sp.Expr, jet: Jet) -> sp.Expr:
    """The dominant part of an equation in the jet's symbols."""
    # sympy would take one branch of a Piecewise for the whole of it.
    cases = (x for x in equation.atoms(sp.Piecewise) if not x.has(parameter))
    slopes = {x: sp.Dummy() for x in (*loss_derivatives(equation), *cases)}
    small = sp.Dummy(positive=True)
    nearby = sp.sign(value) / small if value.is_infinite else value + small
    near = equation.xreplace(slopes).xreplace({parameter: nearby})

    def with_slopes(expression: sp.Expr) -> sp.Expr:
        return expression.xreplace({dummy: slope for slope, dummy in slopes.items()})

    failure = f"The law has no limit that sympy can find as {parameter} tends to {value}."
    if any(case.cond.free_symbols for x in near.atoms(sp.Piecewise) for case in x.args):
        raise ValueError(f"{failure} Move {parameter} out of the Piecewise.")
    try:
        limit = sp.limit(near, small, 0)
        if is_infinite(limit) or limit.is_zero:
            limit, _ = near.leadterm(small)
    except (NotImplementedError, ValueError, sp.PoleError) as error:
        raise ValueError(failure) from error
    if limit.has(small, sp.Limit, sp.AccumBounds) or not jet.variables(with_slopes(limit)):
        raise ValueError(failure)
    return with_slopes(limit)
