"""The three actions of Betti and Gori, "On the Role of Time in Learning".

Each is over the coordinate `sp.Function("q")(sp.Symbol("t"))`. Parameters are numbers or symbols,
and the potential is `V` or a function of (t, q) that returns a sympy expression.
"""

from typing import TypeAlias

import sympy as sp

from learning_laws.action import Action
from learning_laws.potential import Potential, V

Parameter: TypeAlias = sp.Expr | float

_t = sp.Symbol("t")
_q = sp.Function("q")(_t)
_velocity, _acceleration = _q.diff(_t), _q.diff(_t, 2)

_LIMIT_HINT = "For a limit, pass a symbol and call law().limit(symbol, value)"


def damped_action(mass: Parameter = 1, friction: Parameter = 2, potential: Potential = V) -> Action:
    """∫ exp(θt/m) (m q̇²/2 − V) dt, with θ the friction (section 3).

    Its law is the damped oscillator m q̈ + θ q̇ + V_q = 0, which tends to gradient flow as m → 0.
    The paper's kernel exp(θt) gives the friction mθ instead, and no gradient flow in the limit.
    """
    mass, friction = _positive("mass", mass), _real("friction", friction)
    lagrangian = mass * _velocity**2 / 2 - _loss(potential)
    return Action(lagrangian, [_q], kernel=sp.exp(friction * _t / mass))


def growing_action(
    theta: Parameter = 4,
    alpha1: Parameter = 1,
    alpha2: Parameter = 1,
    gamma: Parameter = 1,
    potential: Potential = V,
) -> Action:
    """∫ exp(θt) ((α₁q̇ + α₂q̈)² / (2θ²) + γV) dt (equation 17).

    Its law is α₂² times equation 18, and tends to equation 21 as θ → ∞. Run forward, it is stable
    only if 0 < α₁/α₂ < θ, γ > 0 and the loss is not too sharply curved.
    """
    theta = _positive("theta", theta)
    motion = _real("alpha1", alpha1) * _velocity + _real("alpha2", alpha2) * _acceleration
    lagrangian = motion**2 / (2 * theta**2) + _real("gamma", gamma) * _loss(potential)
    return Action(lagrangian, [_q], kernel=sp.exp(theta * _t))


def decaying_action(
    epsilon: Parameter = 0.1, rho: Parameter = 1, nu: Parameter = 1, potential: Potential = V
) -> Action:
    """∫ exp(−t/ε) (ε²ρ q̈²/2 + εν q̇²/2 + V) dt (equation 22).

    Its law is equation 23 with γ = 1, which is unstable forward for every ε > 0. The limit as
    ε → 0, equation 26, is a damped oscillator.
    """
    epsilon, rho, nu = _positive("epsilon", epsilon), _real("rho", rho), _real("nu", nu)
    kinetic = epsilon**2 * rho * _acceleration**2 / 2 + epsilon * nu * _velocity**2 / 2
    return Action(kinetic + _loss(potential), [_q], kernel=sp.exp(-_t / epsilon))


def _loss(potential: Potential) -> sp.Expr:
    if not callable(potential) or isinstance(potential, sp.Symbol):
        raise TypeError(
            f"potential must be a function, such as lambda t, q: q**2 / 2, not {potential!r}"
        )
    return sp.sympify(potential(_t, _q), strict=True)


def _real(name: str, value: Parameter) -> sp.Expr:
    try:
        exact = sp.sympify(value, strict=True)
    except sp.SympifyError:
        exact = None
    if not isinstance(exact, sp.Expr):
        raise TypeError(f"{name} must be a number or a sympy expression, not {value!r}")
    if exact.is_number and not exact.is_real:
        raise ValueError(f"{name} must be real and finite, not {value}. {_LIMIT_HINT}")
    # As the fraction it was written for, 0.1 cancels exactly and prints as 1/10.
    return sp.Rational(repr(float(exact))) if exact.is_Float else exact


def _positive(name: str, value: Parameter) -> sp.Expr:
    exact = _real(name, value)
    if exact.is_nonpositive:
        raise ValueError(f"{name} must be positive, not {value}. {_LIMIT_HINT}")
    return exact
