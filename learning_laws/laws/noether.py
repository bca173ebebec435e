"""Noether's theorem, for actions of any order and symmetries up to a total derivative.

A symmetry moves t by ετ and q by εξ, and so at a fixed time moves the path by εQ, where
Q = ξ − τ q̇. With D = d/dt + ḣ/h, the integrand h L dt then changes by ε h δL dt, with

    δL = Σₖ ∂L/∂q⁽ᵏ⁾ Q⁽ᵏ⁾ + D(τL).

If δL, with the work of any friction along Q, is Db for some b, then h (Σₖ pₖ Q⁽ᵏ⁾ + τL − b) is
constant along the law's motions. The pₖ are Ostrogradsky's momenta.
"""

from collections.abc import Iterator, Mapping

import sympy as sp

from learning_laws.arguments import Numbers, exact, real_number
from learning_laws.laws.functional import Functional
from learning_laws.laws.terms import equation_text
from optcontrol.calculus import (
    Jet,
    boundary_terms,
    derivative,
    growth_rate,
    jump_surfaces,
    may_jump,
)

_ERROR = sp.Dummy("error")  # the relative one of a float in the symmetry


def noether_charge(action: Functional, symmetry: Numbers) -> sp.Expr:
    """See `Action.conserved`."""
    jet, kernel = Jet(action.coordinates), exact(action.kernel)
    delay, *shifts = _generator(symmetry, jet)
    lagrangian, growth = jet.to_symbols(exact(action.lagrangian)), growth_rate(jet, kernel)
    momenta = boundary_terms(exact(action.lagrangian), jet.coordinates, kernel)

    charge = delay * lagrangian
    change = jet.total_derivative(charge) + growth * charge
    for q, shift, row, force in zip(
        jet.coordinates, shifts, momenta, action.friction(), strict=True
    ):
        motion = shift - delay * jet.symbol(q, 1)
        change += (derivative(lagrangian, jet.symbol(q)) + jet.to_symbols(exact(force))) * motion
        for k, momentum in enumerate(row, 1):
            charge += jet.to_symbols(momentum) * motion
            motion = jet.total_derivative(motion)
            change += derivative(lagrangian, jet.symbol(q, k)) * motion

    charge, change = charge.subs(_ERROR, 0), _without_rounding(change)
    gauge, residual = _integrate_by_parts(change, jet, growth)
    if jet.variables(residual):
        text = equation_text(jet.to_functions(residual), jet)
        # Derivatives do not see a step, so they would take one for a constant.
        if not may_jump(residual, jet.variables(residual)) and _is_total_derivative(
            residual, jet, kernel
        ):
            raise ValueError(
                f"{dict(symmetry)} is a symmetry of the action, but sympy cannot integrate the "
                f"total derivative that it adds to the integrand: the kernel times {text}."
            )
        raise ValueError(
            f"{dict(symmetry)} is not a symmetry of the action. Beside a total derivative, it "
            f"changes the integrand by the kernel times the residual {text}."
        )
    for surface in _impulsive(kernel * lagrangian, gauge, delay, shifts, jet):
        raise ValueError(
            f"{dict(symmetry)} is not a symmetry of the action: its charge would jump where "
            f"{equation_text(jet.to_functions(surface), jet)} = 0."
        )
    sign = 1 if delay == 0 else -1
    drift = _integral(kernel * residual, jet.time)
    return jet.to_functions(kernel * _simplified(sign * (charge - gauge)) - sign * drift)


def _generator(symmetry: Numbers, jet: Jet) -> list[sp.Expr]:
    """τ and each ξ, in symbols. One that holds a float is off by a multiple of `_ERROR`."""
    if not isinstance(symmetry, Mapping):
        raise TypeError(f"A symmetry is a dict, such as {{x: -y, y: x}}, not {symmetry!r}.")
    variables = (jet.time, *jet.coordinates)
    for key in symmetry.keys() - set(variables):
        raise ValueError(f"A symmetry moves some of {variables}, and {key!r} is none of them.")
    rates = []
    for k, variable in enumerate(variables, 1):
        rate = real_number(f"The rate of {variable}", given := symmetry.get(variable, 0))
        rates.append(jet.to_symbols(rate) * (1 + k * _ERROR * int(sp.sympify(given).has(sp.Float))))
    if all(rate == 0 for rate in rates):
        raise ValueError("The symmetry moves nothing.")
    return rates


def _impulsive(
    integrand: sp.Expr, gauge: sp.Expr, delay: sp.Expr, shifts: list[sp.Expr], jet: Jet
) -> Iterator[sp.Expr]:
    """The surfaces at which the change holds an impulse, which the derivative of a step leaves out.

    The symmetry and b must not jump, and where the integrand does, the symmetry must be tangent.
    """

    def surfaces(x: sp.Expr) -> list[sp.Expr]:
        return jump_surfaces(x, [jet.time, *jet.variables(x)])

    for x in (gauge, delay, *shifts):
        yield from surfaces(x)
    for surface in surfaces(integrand):
        across = delay * jet.total_derivative(surface)
        for q, shift in zip(jet.coordinates, shifts, strict=True):
            motion = shift - delay * jet.symbol(q, 1)
            for order in range(jet.order(surface, q) + 1):
                across += derivative(surface, jet.symbol(q, order)) * motion
                motion = jet.total_derivative(motion)
        if surfaces(_simplified(_without_rounding(across)) * sp.Heaviside(surface)):
            yield surface


def _without_rounding(change: sp.Expr) -> sp.Expr:
    """Less the terms that an error in a float's last digits explains, as if 1/6 were 0.1666…."""
    if not change.has(_ERROR):
        return change
    terms, slopes = (
        sp.expand(x.subs(_ERROR, 0)).as_coefficients_dict() for x in (change, change.diff(_ERROR))
    )
    return sp.Add(*(c * x for x, c in terms.items() if abs(c) > 1e-14 * abs(slopes.get(x, 0))))


def _integrate_by_parts(change: sp.Expr, jet: Jet, growth: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """(b, r) with change = Db + r, where r holds no coordinate if that is possible.

    A total derivative is linear in its highest derivatives, and the factor of q⁽ᵏ⁾ is ∂b/∂q⁽ᵏ⁻¹⁾.
    """
    gauge, residual = sp.S.Zero, _simplified(change)
    for order in range(max(jet.orders(residual).values()), 0, -1):
        highest = [jet.symbol(q, order) for q in jet.coordinates]
        for k, q in enumerate(jet.coordinates):
            factor = _simplified(derivative(residual, highest[k]))
            if factor.has(*highest):
                return gauge, residual
            part = _antiderivative(factor, jet.symbol(q, order - 1))
            rest = _simplified(residual - jet.total_derivative(part) - growth * part)
            if rest.has(*highest[: k + 1]):
                return gauge, residual
            gauge, residual = gauge + part, rest
    return gauge, residual


def _antiderivative(expression: sp.Expr, variable: sp.Symbol) -> sp.Expr:
    """Tried first for positive symbols, for which sympy brings in no signs or branches."""
    positive = {x: sp.Dummy(positive=True) for x in expression.free_symbols | {variable}}
    found = _simplified(sp.integrate(expression.xreplace(positive), positive[variable]))
    found = found.xreplace({dummy: x for x, dummy in positive.items()})
    if _simplified(derivative(found, variable) - expression) == 0:
        return found
    return _integral(expression, variable)


def _integral(expression: sp.Expr, variable: sp.Symbol) -> sp.Expr:
    """Left unevaluated under a condition such as sin t > 0, which sympy solves for one period."""
    expression = expression.rewrite(sp.Heaviside, sp.Piecewise)
    if any(x.has(variable) for x in _transcendental_conditions(expression)):
        return sp.Integral(expression, variable)
    return sp.integrate(expression, variable)


def _is_total_derivative(change: sp.Expr, jet: Jet, kernel: sp.Expr) -> bool:
    """Whether its Euler–Lagrange expressions all vanish."""
    growth = growth_rate(jet, kernel)
    for q in jet.coordinates:
        variation = sp.S.Zero
        for order in range(jet.order(change, q), -1, -1):
            slope = derivative(change, jet.symbol(q, order))
            variation = slope - jet.total_derivative(variation) - growth * variation
        if _simplified(variation) != 0:
            return False
    return True


def _simplified(expression: sp.Expr) -> sp.Expr:
    """Multiplied out, and if it is no polynomial, in the shortest form that sympy finds."""
    expanded = sp.expand(expression)
    if expanded.is_polynomial():
        return expanded
    # Sympy would solve a condition such as sin t > 0 for one period, so it sees only a symbol.
    hidden = {x: x.func(sp.Dummy(real=True), 0) for x in _transcendental_conditions(expanded)}
    shown = {symbol.lhs: x.lhs - x.rhs for x, symbol in hidden.items()}
    return sp.simplify(expanded.xreplace(hidden)).xreplace(shown)


def _transcendental_conditions(expression: sp.Expr) -> list[sp.Rel]:
    return [x for x in expression.atoms(sp.Rel) if not (x.lhs - x.rhs).is_polynomial()]
