"""Hamiltonians, Noether's charges and dissipation, against closed forms and the law's motion."""

from functools import partial

import numpy as np
import pytest
import sympy as sp

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q, x, y = (sp.Function(name)(t) for name in "qxy")
m, k, theta = sp.symbols("m k theta", positive=True)
U = sp.Function("U")
solve = partial(oc.solve, method="dop853", backend="numpy")  # too short to repay compiling


def d(coordinate, order=1):
    return coordinate.diff(t, order)


def well(t, q):
    return (q - sp.sin(t)) ** 2 / 2 + q**4 / 4


KINETIC = (d(x) ** 2 + d(y) ** 2) / 2
UHLENBECK = ll.Action((d(q, 2) ** 2 - 5 * d(q) ** 2 + 4 * q**2) / 2, [q])


def test_the_hamiltonians_of_caldirola_kanai_and_pais_uhlenbeck():
    p0, p1 = sp.symbols("p_q p1_q")
    damped = ll.damped_action(m, theta).subs(ll.V, lambda t, q: k * q**2 / 2).hamiltonian()
    h = sp.exp(theta * t / m)
    assert sp.expand(damped.H - p0**2 / (2 * m * h) - h * k * q**2 / 2) == 0
    system = UHLENBECK.hamiltonian()
    assert (system.q, system.p) == ((q, d(q)), (p0, p1))
    assert sp.expand(system.H - (p0 * d(q) + p1**2 / 2 + 5 * d(q) ** 2 / 2 - 2 * q**2)) == 0
    assert system.momenta == {p0: -5 * d(q) - d(q, 3), p1: d(q, 2)}


@pytest.mark.parametrize(
    ("action", "method"),
    [
        (ll.damped_action(2, 3, well), "yoshida4"),
        (ll.growing_action(potential=well), "gauss4"),
        (ll.decaying_action(0.5, potential=well), "yoshida4"),
        (ll.Action(d(q, 3) ** 2 / 2 + d(q) ** 2 - well(t, q), [q], t**3), "yoshida4"),
        (ll.Action(-sp.sqrt(1 - d(q) ** 2) - q**2, [q], sp.cosh(t)), "yoshida4"),
        (ll.Action(sp.cosh(d(q, 2)) + q * d(q) ** 2, [q], sp.exp(t)), "gauss4"),
        (ll.Action(KINETIC + d(x, 2) ** 2 + d(y, 2) * d(x, 2) + x * y, [x, y], 2**t), "gauss4"),
    ],
)
def test_hamiltons_equations_are_the_law(action, method):
    law = action.law().to_ode()
    start = dict(zip(law.states, np.cos(np.arange(len(law.states)) + 1) / 2, strict=True))
    expected = solve(law, (1, 1.2), start, rtol=1e-10).y_final
    found = solve(action.hamiltonian(), (1, 1.2), start, method=method, dt=0.005)
    np.testing.assert_allclose([found[z][-1] for z in law.states], expected, rtol=1e-6)


def test_coordinates_of_different_orders_that_share_a_kinetic_term():
    # x⁗ + y‴ = 0 and x‴ + 2y″ = 0, so x is any cubic, and y″ = −x‴/2.
    system = ll.Action(d(x, 2) ** 2 / 2 + d(x, 2) * d(y) + d(y) ** 2, [x, y]).hamiltonian()
    start = {x: 0, d(x): 1, d(x, 2): 2, d(x, 3): 6, y: 1, d(y): 1}
    end = solve(system, (0, 2), start)
    np.testing.assert_allclose([end[x][-1], end[y][-1], end[d(x, 3)][-1]], [14, -3, 6], rtol=1e-7)


def test_a_splitting_method_keeps_the_fourth_order_energy():
    system = UHLENBECK.hamiltonian()
    start = {q: 1, d(q): 0, d(q, 2): -1, d(q, 3): 0}
    energy = system.energy(oc.solve(system, (0, 2000), start, method="verlet", dt=0.05))
    np.testing.assert_allclose(energy, -3 / 2, atol=0.02)


@pytest.mark.parametrize(
    ("kernel", "origin"), [(sp.exp(2 * t), 5000), (sp.exp(2 * t) + t * sp.exp(t), sp.Symbol("o"))]
)
def test_an_origin_keeps_a_huge_kernel_finite(kernel, origin):
    system = ll.Action(d(q) ** 2 / 2 - (q - sp.sin(t)) ** 2 / 2, [q], kernel).hamiltonian(origin)
    params = dict.fromkeys(system.parameters, 5000)
    end = oc.solve(system, (5000, 5150), {q: 1, d(q): 0}, params=params, method="verlet", dt=0.01)
    assert end[q][-1] == pytest.approx(-np.cos(5150) / 2, abs=1e-4)


@pytest.mark.parametrize("lagrangian", [d(q) ** 2 / 2, -sp.sqrt(1 - d(q) ** 2)])
def test_a_kernel_that_overflows_stops_the_solve(lagrangian):
    system = ll.Action(lagrangian - (q - sp.sin(t)) ** 2 / 2, [q], sp.exp(2 * t)).hamiltonian()
    with pytest.raises(oc.SolverError, match=r"not finite.*kernel exp\(2\*t\).*origin"):
        oc.solve(system, (0, 400), {q: 0, d(q): 0}, method="verlet", dt=0.05)
    with pytest.raises(oc.SolverError) as failure:
        oc.solve(system, (0, 10), {q: np.nan, d(q): 0}, method="verlet", dt=0.05)
    assert "kernel" not in str(failure.value)


@pytest.mark.parametrize(
    ("action", "symmetry", "charge"),
    [
        (ll.Action(KINETIC - U(x**2 + y**2), [x, y]), {x: -y, y: x}, x * d(y) - y * d(x)),
        (ll.Action(KINETIC - U(x, y), [x, y]), {t: 1}, KINETIC + U(x, y)),
        (ll.Action(KINETIC - abs(x - y), [x, y], t**3), {x: 1, y: 1}, t**3 * (d(x) + d(y))),
        (ll.Action(m * KINETIC - U(x - y), [x, y]), {x: t, y: t}, m * (t * d(x + y) - x - y)),
        (ll.Action(KINETIC + 0.1 * x * d(y), [x, y]), {x: 1}, d(x) - y / 10),
        (ll.Action(KINETIC - k * y, [x, y], sp.exp(t)), {y: 1}, sp.exp(t) * (d(y) + k)),
        (ll.Action(d(q, 2) ** 2 / 2, [q]), {q: t}, d(q, 2) - t * d(q, 3)),
        (UHLENBECK, {t: 1}, d(q, 2) ** 2 / 2 - d(q) * d(q, 3) - 5 * d(q) ** 2 / 2 - 2 * q**2),
        (
            ll.damped_action(1, theta, lambda t, q: k * q**2 / 2),
            {t: 1, q: -theta * q / 2},
            sp.exp(theta * t) * (d(q) ** 2 + theta * q * d(q) + k * q**2) / 2,
        ),
        (
            ll.Action(KINETIC + k / sp.sqrt(x**2 + y**2), [x, y]),
            {x: -y * d(y), y: 2 * x * d(y) - y * d(x)},
            d(y) * (x * d(y) - y * d(x)) - k * x / sp.sqrt(x**2 + y**2),
        ),
        (ll.Action(KINETIC, [x, y], dissipation=d(x - y) ** 2), {x: 1, y: 1}, d(x + y)),
        (ll.Action(KINETIC, [x, y], dissipation=d(x) ** 2), {x: 1}, d(x) + 2 * x),
    ],
)
def test_known_charges(action, symmetry, charge):
    assert sp.simplify(action.conserved(symmetry) - charge) == 0


def test_a_symmetry_may_be_off_by_the_rounding_of_a_float():
    action = ll.damped_action(3, 1, lambda t, q: q**2)
    charge = action.conserved({t: 1.0, q: -1 / 6 * q}) - action.conserved({t: 1, q: -q / 6})
    assert abs(charge.subs(q, t).doit().subs(t, 1)) < 1e-15
    with pytest.raises(ValueError, match="not a symmetry"):
        action.conserved({t: 1, q: -0.1666666 * q})


def test_a_charge_of_the_fourth_order_law_is_constant_in_both_forms():
    action = ll.growing_action(theta=4, potential=lambda t, q: q**2 / 2)
    charge = action.conserved({t: 1, q: -2 * q})
    start = {q: 1, d(q): 0.5, d(q, 2): -1, d(q, 3): 2}
    for system in (action.law().to_ode(), action.hamiltonian()):
        values = solve(system, (0, 2), start, rtol=1e-12)[charge]
        assert abs(values[0]) > 0.1
        np.testing.assert_allclose(values, values[0], rtol=1e-6)


def test_rayleighs_function_gives_the_friction_of_a_kernel():
    action = ll.Action(m * d(q) ** 2 / 2 - ll.V(t, q), [q], dissipation=theta * d(q) ** 2 / 2)
    assert action.law().equations == ll.damped_action(m, theta).law().equations
    assert action.law().boundary_conditions == []
    assert action.subs({"theta": 3, m: 1}).law().stability(2).roots.tolist() == [-2, -1]


def test_hessian_damping_is_the_rate_of_the_gradient():
    def loss(t, a, b):
        return sp.exp(a * b) + a**4

    law = ll.damped_action(1, theta, weights=2, hessian_damping=k).law().subs(ll.V, loss)
    for equation, weight in zip(law.equations, law.coordinates, strict=True):
        slope = loss(t, *law.coordinates).diff(weight)
        assert sp.expand(equation - d(weight, 2) - theta * d(weight) - k * d(slope) - slope) == 0
    stability = ll.damped_action(1, theta, hessian_damping=m).law().stability(k)
    assert sp.expand(stability.polynomial - stability.s * (stability.s + theta + m * k)) == k


DISSIPATIVE = ll.damped_action(potential=well, hessian_damping=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ll.damped_action().hamiltonian(), r"action\.subs\(V"),
        (lambda: ll.Action(q * d(q, 2) + q**2, [q]).hamiltonian(), "degenerate in q.*by parts"),
        (lambda: ll.Action(d(x) ** 2 + x * y, [x, y]).hamiltonian(), r"degenerate in y\(t\):"),
        (lambda: ll.Action(d(x + y, 2) ** 2, [x, y]).hamiltonian(), "degenerate in x.*, y"),
        (lambda: ll.Action(d(q) ** 2, [q], t**3).hamiltonian(0), "zero or infinite"),
        (lambda: UHLENBECK.hamiltonian(t), "one time"),
        (lambda: ll.decaying_action(0, potential=well).hamiltonian(), "damped_action"),
        (lambda: ll.decaying_action(0, potential=well).conserved({t: 1}), "damped_action"),
        (lambda: DISSIPATIVE.hamiltonian(), "dissipation function has no Hamiltonian"),
        (lambda: DISSIPATIVE.minimize((0, 1), 1), "has no minimiser"),
        (lambda: DISSIPATIVE.discretize((0, 1), 5), "has no discrete form"),
        (lambda: ll.Action(KINETIC, [x, y], dissipation=0.5), "must hold the velocities"),
        (lambda: ll.Action(KINETIC - x**2, [x, y]).conserved({x: -y, y: x}), r"residual 2\*x\*y"),
        (lambda: ll.damped_action(friction=0).conserved({t: 1}), "not a symmetry.*-V_t"),
        (lambda: ll.Action(KINETIC, [x, y], 1, KINETIC).conserved({t: 1}), "not a symmetry"),
        (lambda: UHLENBECK.conserved({x: 1}), "none of them"),
        (lambda: UHLENBECK.conserved({}), "moves nothing"),
        (lambda: UHLENBECK.subs("mass", 1), "mass"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


STEP = sp.Piecewise((1, q > 0), (0, True))


@pytest.mark.parametrize(
    ("potential", "friction", "symmetry"),
    [
        (sp.Heaviside(t - 2) * q**2, 0, {t: 1}),
        (sp.Piecewise((q**2, t > 2), (0, True)), 0, {t: 1}),
        (sp.floor(t) * q**2, 0, {t: 1}),
        (STEP, 0, {q: 1}),
        (STEP, 0, {q: t}),
        (STEP * q, 0, {q: 1}),
        (sp.floor(q), 0, {q: 1}),
        (0, sp.Heaviside(t - 2) * d(q) ** 2, {q: 1}),
        (0, 0, {q: sp.sign(t - 1)}),
    ],
)
def test_a_jump_can_break_a_symmetry(potential, friction, symmetry):
    with pytest.raises(ValueError, match="not a symmetry"):
        ll.Action(d(q) ** 2 / 2 - potential, [q], dissipation=friction).conserved(symmetry)


def test_a_symmetry_along_a_jump_has_its_charge():
    disc = ll.Action(KINETIC - sp.Heaviside(x**2 + y**2 - 1) * sp.floor(t), [x, y])
    assert disc.conserved({x: -y, y: x}) == x * d(y) - y * d(x)
    energy = ll.Action(d(q) ** 2 / 2 - STEP, [q]).conserved({t: 1})
    assert sp.simplify(energy - d(q) ** 2 / 2 - STEP) == 0
    pushed = ll.Action(d(q) ** 2 / 2 + q * sp.Heaviside(t - 2), [q])
    motion = solve(pushed.law().to_ode(), (0, 5), [0, 1])
    assert motion[pushed.conserved({q: 1})] == pytest.approx(1, abs=1e-6)
    pulsed = ll.Action(d(q) ** 2 / 2 + q * sp.Piecewise((1, sp.sin(t) > 0), (0, True)), [q])
    assert pulsed.conserved({q: 1}).has(sp.Integral)
    ridges = sp.Piecewise((1, sp.sin(q) > 0), (0, True))
    assert ll.Action(d(q) ** 2 - ridges, [q]).conserved({t: 1}).subs(q, 7).doit() == 1
