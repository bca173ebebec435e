"""The built-in methods by name, and methods from a user's tableau."""

from optcontrol._core.naming import unknown
from optcontrol.steppers import bdf, explicit, implicit, rosenbrock, semilinear, symplectic
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.tableau import Tableau, WeightRows, Weights
from optcontrol.steppers.traits import Traits

STEPPERS: dict[str, Stepper] = {
    "euler": explicit.EULER,
    "heun": explicit.HEUN,
    "midpoint": explicit.MIDPOINT,
    "rk4": explicit.RK4,
    "bosh3": explicit.BOSH3,
    "tsit5": explicit.TSIT5,
    "dopri5": explicit.DOPRI5,
    "dop853": explicit.DOP853,
    "backward_euler": implicit.BACKWARD_EULER,
    "implicit_midpoint": implicit.IMPLICIT_MIDPOINT,
    "trapezoid": implicit.TRAPEZOID,
    "gauss4": implicit.GAUSS4,
    "radau5": implicit.RADAU5,
    "rodas4": rosenbrock.RODAS4,
    "bdf": bdf.BDF,
    "symplectic_euler": symplectic.SYMPLECTIC_EULER,
    "verlet": symplectic.VERLET,
    "yoshida4": symplectic.YOSHIDA4,
    "yoshida6": symplectic.YOSHIDA6,
    "variational": symplectic.VARIATIONAL,
    "imex_euler": semilinear.IMEX_EULER,
    "exponential_euler": semilinear.EXPONENTIAL_EULER,
    "kencarp4": semilinear.KENCARP4,
}


def methods() -> dict[str, Traits]:
    """The name and traits of every built-in stepper.

    - "auto" starts with `dop853`, or with `tsit5` from `rtol=1e-6` up. It hands a stiff row to
      `radau5`, and takes it back when the stiffness ends. From 20 states on it uses `bdf` instead,
      unless rtol is below 1e-10, or the solve has resets, breakpoints, signals, a controller or a
      gradient taken backward. `sol.stats.methods` lists those that ran.
    - `bdf` starts again at order 1 after each switch, reset and breakpoint. Its orders 3 to 5 are
      not A-stable, so fast oscillations with little damping limit its steps. Use `radau5` for both.
      That also takes its place where autograd must go back through adaptive steps. With `dt` it is
      BDF2 after one step of backward Euler, which is what its traits and `step` describe.
    - `rodas4` needs an exact Jacobian, and forms it at every step.
    - `dop853` puts a floor under Hairer's error estimate, so its steps differ from scipy's.
    - Splitting methods check that H = T(p) + V(q). `gauss4` and `implicit_midpoint` are symplectic
      for any H, and keep quadratic invariants.
    - Semilinear methods take as L every term that is a state times a constant. A function that is
      not traced declares it by `Semilinear`.
    - When Newton's iteration fails, an adaptive step shrinks and a fixed one raises.
    - No built-in method calls the field outside its step.

    `solve` also takes other libraries' methods, which run uncompiled:

    - "scipy:" with `RK23`, `RK45`, `DOP853`, `Radau`, `BDF` or `LSODA`. scipy chooses the steps by
      its own norm, so `dt` is refused, and `stats.rejected` is 0. A batch has up to 10,000 rows,
      and for a callable takes quadratic time. A sympy system's switches and pulses in time become
      breakpoints; those in the state are not located. Gradients are refused.
    - "torchdiffeq:" with any of its names but `scipy_solver`. `solve` chooses the steps, and
      gradients work. The Adams methods need `dt`, have order 5 at most, and take no batch.

    >>> oc.methods()["dop853"].order
    8
    """
    return {name: stepper.traits for name, stepper in STEPPERS.items()}


def get_stepper(method: str | Stepper) -> Stepper:
    """The stepper that `method` names, or `method` itself if it is one.

    >>> oc.get_stepper("rk4").traits.order
    4
    """
    if isinstance(method, str):
        if method not in STEPPERS:
            raise ValueError(unknown("method", method, STEPPERS))
        return STEPPERS[method]
    if not isinstance(method, Stepper):
        raise TypeError(f"method must be a name or an instance of oc.Stepper, not {method!r}.")
    return method


def is_built_in(stepper: Stepper) -> bool:
    """Whether it runs no code of the user's. A tableau is nothing but frozen numbers."""
    of_tableau = type(stepper) in (explicit.ExplicitRungeKutta, implicit.ImplicitRungeKutta)
    return of_tableau or any(stepper is known for known in STEPPERS.values())


def RungeKutta(a: WeightRows, b: Weights, b_error: Weights | None = None) -> Stepper:
    """The method with this Butcher tableau, explicit or implicit. Its traits are derived.

    The nodes c are the row sums of `a`. `b_error` makes it adaptive: give the weights of an
    embedded method, or their difference from `b`. Coefficients that were rounded, to six decimals
    or more, are moved within their last digit to meet the order conditions. A node outside [0, 1]
    calls the field outside the step.

    >>> oc.RungeKutta([[], [2 / 3]], [1 / 4, 3 / 4]).traits.order
    2
    """
    tableau = Tableau.of(a, b, b_error, rounded=True)
    kind = explicit.ExplicitRungeKutta if tableau.explicit else implicit.ImplicitRungeKutta
    return kind(tableau)
