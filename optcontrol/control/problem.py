"""`ControlProblem`: a problem's statement, with its conditions of optimality."""

from optcontrol.control.latex import problem_latex
from optcontrol.control.pontryagin import Pontryagin
from optcontrol.control.statement import ProblemStatement


class ControlProblem(ProblemStatement):
    """Minimise g(y(T), T) + ∫ ℓ(y, u, t) dt over controls u(t), subject to y′ = f(y, u, t).

    Args:
        dynamics: {state: its rate}, as for an `ODE`. Any other symbol, or function z(t), is a
            parameter: a number or a `Signal`, given when the problem is solved.
        controls: The symbols, or functions of time, that are free to choose. They are real: one
            that is declared an integer is refused.
        running_cost, terminal_cost: ℓ and g. In g and the final conditions, `time` is T.
        initial: {state: a number, an expression in the parameters, or `Free`}.
        final: {state: its value at T, or `Free` for a range}, for those that are prescribed.
        final_constraints: Equations (`sp.Eq`) and inequalities that hold at T.
        t_span: (start, end), either of which may be `Free`. For `solve_hjb` and `lqr`, the end
            may be infinite.
        bounds: {state or control: (lower, upper)}, as numbers or parameters, or None for no bound.
        constraints: Equations and inequalities that hold at all times, or that limit an integral
            over the whole span, as `sp.Integral(u, t) <= 3` does. `optimize` leaves out an equation
            that holds at a fixed start and that the dynamics keep, such as a quaternion's norm.
        periodic: The states that end as they began. Their initial values are free unless given.
        time: The symbol for the time.
        states, parameters: For terms given as functions. The states' number, symbols or names; by
            default those of `initial`. The parameters' names, or {name: shape}; by default the
            functions' further arguments that have no default.

    A problem cannot be changed: `replace` makes another. Measured data enter as a `Table`. Make a
    two-dimensional one cubic if a control enters it, since a kink at every knot may keep
    `optimize` from converging.

    The dynamics, costs and constraints may each be a numpy function of (t, y, u), or at the end of
    (t, y), and may be mixed with sympy expressions. Such a function is traced once, here, so the
    numbers that it reads from globals or attributes are fixed. One that cannot be traced, or that
    raises in any branch, is refused with a `TracingError`. A constraint returns comparisons by <=,
    >= or ==, alone, in lists or in arrays; write a range as two. `final` may be a list, with None
    for a free state. `controls` may be names, or a number: they are then called "u[0]", "u[1]" and
    so on, and "u" means all of them, as "y" does for a number of states. y and u are vectors,
    except that one control given bare, as in `controls="force"`, is a number. The dynamics may
    also be a continuous `StateSpace` of python-control or scipy.

    Every attribute is in plain symbols, even where the problem was written with functions q(t).

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: u}, [u], running_cost=(x**2 + u**2) / 2, t_span=(0, 1))
    >>> problem.pontryagin().minimizer
    {u: -p_x}
    """

    def pontryagin(self) -> Pontryagin:
        """The necessary conditions of Pontryagin's minimum principle, and the HJB equation.

        With ℋ = ℓ + p · f, the result has these, which hold while no state constraint is active:

        - `control_hamiltonian` is ℋ, and `hamiltonian` its minimum H over the controls.
        - `minimizer` has the closed form of each control in which ℋ is a convex quadratic, affine
          or a cos u + b sin u, and `kinds` says which. `switching_functions` has ∂ℋ/∂u for the
          affine ones. `control(t, y, p, params)` gives the values of all, by a search if need be.
        - `system` is Hamilton's equations, as an `ODE` in the states and the `costates`. Solve it
          with `params=conditions.feedback(params)` if a control has no closed form.
        - `initial_conditions` vanish at the start, and `transversality` at the end, with one of
          the `multipliers` for each final constraint.
        - `hjb` is ∂V/∂t + H(y, ∇V, t) = 0, for the `value_function` V.
        """
        return self.derived(Pontryagin)

    def __repr__(self) -> str:
        return f"<ControlProblem of the states {self.states} and the controls {self.controls}>"

    def _repr_latex_(self) -> str:
        return problem_latex(self)
