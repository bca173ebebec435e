"""The derived laws against the equations printed in "On the Role of Time in Learning"."""

import math

import numpy as np
import pytest
import sympy as sp

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q = sp.Function("q")(t)
q1, q2, q3, q4 = (q.diff(t, k) for k in range(1, 5))
slope = ll.V(t, q).diff(q)
m, theta, a1, a2, gamma, eps, rho, nu, k, s = sp.symbols("m theta a1 a2 gamma eps rho nu k s")


def same(left, right):
    return sp.expand(left - right) == 0


def quadratic(t, q):
    return k * q**2 / 2


def characteristic(law):
    return sp.expand(law.equations[0].subs(q, sp.exp(s * t)).doit() / sp.exp(s * t))


def test_damped_oscillator_and_its_gradient_flow():
    law = ll.damped_action(mass=m, friction=theta).law()
    assert law.equations == [m * q2 + theta * q1 + slope]
    assert law.boundary_conditions == [m * q1]
    assert law.limit(m, 0).equations == [theta * q1 + slope]


def test_the_printed_kernel_scales_friction_by_mass_and_gives_no_gradient_flow():
    law = ll.Action(m * q1**2 / 2 - ll.V(t, q), [q], kernel=sp.exp(theta * t)).law()
    assert law.equations == [m * q2 + m * theta * q1 + slope]
    assert law.limit(m, 0).equations == [slope]


def test_equations_12_to_15_hold_for_any_kernel():
    h, p, a = sp.Function("h")(t), *sp.symbols("p a")
    barred = sp.cos(q) * p**2 + t * p * a + a**4
    by_q, by_p, by_a = (barred.diff(x).subs({p: q1, a: q2}) for x in (q, p, a))
    law = ll.Action(barred.subs({p: q1, a: q2}), [q], kernel=h).law()
    # The last term of equation 15 is printed without its bar, which would leave a factor h.
    equation_15 = (
        by_a.diff(t, 2)
        + 2 * h.diff(t) / h * by_a.diff(t)
        + h.diff(t, 2) / h * by_a
        - h.diff(t) / h * by_p
        - by_p.diff(t)
        + by_q
    )
    assert same(law.equations[0], equation_15)
    assert same(h * law.boundary_conditions[0], h * by_p - (h * by_a).diff(t))
    assert same(law.boundary_conditions[1], by_a)


def test_equations_18_to_21():
    law = ll.growing_action(theta, a1, a2, gamma).law()
    equation_18 = (
        q4 / theta**2
        + 2 * q3 / theta
        + (a1 * a2 * theta + a2**2 * theta**2 - a1**2) / (a2**2 * theta**2) * q2
        + (a1 * a2 * theta**2 - a1**2 * theta) / (a2**2 * theta**2) * q1
        + gamma / a2**2 * slope
    )
    equation_19 = (a1**2 * q1 - a2**2 * q3) / theta**2
    equation_20 = (a1 * a2 * q1 + a2**2 * q2) / theta**2
    equation_21 = q2 + a1 / a2 * q1 + gamma / a2**2 * slope
    assert same(law.equations[0] / a2**2, equation_18)
    first, second = law.boundary_conditions
    assert same(second, equation_20)
    assert same(first * theta**2, (a1**2 - theta * a1 * a2) * q1 - theta * a2**2 * q2 - a2**2 * q3)
    assert same(first + theta * second, equation_19)
    assert [x.subs({q1: 0, q2: 0, q3: 0}).doit() for x in (first, second)] == [0, 0]
    limit = law.limit(theta, sp.oo)
    assert same(limit.equations[0] / a2**2, equation_21)
    assert limit.boundary_conditions == []


def test_equations_23_to_26():
    law = ll.decaying_action(eps, rho, nu).law()
    equation_23 = eps**2 * rho * q4 - 2 * eps * rho * q3 + (rho - eps * nu) * q2 + nu * q1 + slope
    assert same(law.equations[0], equation_23)
    first, second = law.boundary_conditions
    assert same(second, eps**2 * rho * q2)
    # Equation 25 is printed with q̈ where the variation gives q̇.
    assert same(first - second / eps, eps * nu * q1 - rho * eps**2 * q3)
    assert law.limit(eps, 0).equations == [rho * q2 + nu * q1 + slope]


def test_action_22_is_the_kinetic_energy_17_without_its_cross_term():
    kinetic = ll.growing_action(1, sp.sqrt(eps * nu), eps * sp.sqrt(rho)).lagrangian
    assert same(
        kinetic - ll.decaying_action(eps, rho, nu).lagrangian,
        kinetic.expand().coeff(q1 * q2) * q1 * q2,
    )


def test_epsilon_zero_is_equation_26():
    assert ll.decaying_action(0, rho, nu).law().equations == [rho * q2 + nu * q1 + slope]


def test_several_weights_each_obey_the_law():
    assert (
        str(ll.damped_action(weights=2).law()) == "q0'' + 2*q0' + V_q0 = 0\nq1'' + 2*q1' + V_q1 = 0"
    )


def test_forward_solutions_approach_equation_21_as_one_over_theta():
    law = ll.growing_action(theta, potential=lambda t, q: q**2 / 2).law()
    times = np.linspace(0, 5, 51)
    limit = oc.solve(law.limit(theta, sp.oo).to_ode(), (0, 5), [1, 0], t_eval=times)[q]
    thetas = np.array([100.0, 1000.0])
    paths = oc.solve(law.to_ode(), (0, 5), [1, 0, 0, 0], params={theta: thetas}, t_eval=times)[q]
    errors = abs(paths - limit[:, None]).max(0)
    assert np.log10(errors[0] / errors[1]) == pytest.approx(1, abs=0.05)


def test_the_growing_law_factors():
    law = ll.growing_action(theta, a1, 1, gamma, potential=quadratic).law()
    expected = s * (s + theta) * (s + a1) * (s + theta - a1) + gamma * k * theta**2
    assert same(characteristic(law) * theta**2, expected)


def test_roots_are_exact_when_parameters_are_floats():
    law = ll.decaying_action(epsilon=0.1, rho=1.0, nu=3.0, potential=quadratic).law()
    roots = set(sp.roots(characteristic(law).subs(k, 2), s))
    assert roots == {5 + sign * r for sign in (1, -1) for r in (sp.sqrt(35), 3 * sp.sqrt(5))}


@pytest.mark.parametrize(
    ("build", "arguments", "error", "message"),
    [
        (ll.damped_action, {"mass": 0}, ValueError, "mass must be positive.*limit"),
        (ll.decaying_action, {"epsilon": -0.1}, ValueError, "epsilon must be positive"),
        (ll.growing_action, {"theta": math.inf}, ValueError, "theta must be real and finite"),
        (ll.growing_action, {"gamma": math.nan}, ValueError, "gamma must be real and finite"),
        (ll.growing_action, {"alpha1": "one"}, TypeError, "alpha1 must be a number"),
        (ll.damped_action, {"weights": 0}, ValueError, "weights must be a positive integer"),
        (ll.damped_action, {"potential": lambda t, q: q.square()}, AttributeError, "loss="),
        (ll.damped_action, {"potential": q**2}, TypeError, "potential must be a function"),
    ],
)
def test_bad_parameters_are_named(build, arguments, error, message):
    with pytest.raises(error, match=message):
        build(**arguments)
