import pickle
from functools import partial

import numpy as np
import pytest
import sympy as sp
from scipy.special import j1

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q, w = sp.Function("q")(t), sp.Function("w")(t)
q1, q2 = q.diff(t), q.diff(t, 2)
slope = ll.V(t, q).diff(q)
m, theta, k = sp.symbols("m theta k")
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
solve = partial(oc.solve, method="dop853", backend="numpy")  # too short to repay compiling


def bowl(t, q):
    return q**2 / 2


def test_any_kernel_is_divided_out():
    h = sp.Function("h")(t)
    (equation,) = ll.Action(q1**2 / 2 - ll.V(t, q), [q], kernel=h).law().equations
    assert equation == q2 + h.diff(t) / h * q1 + slope


@pytest.mark.parametrize(
    ("kernel", "friction"),
    [
        (sp.exp(k * sp.sin(t) - m * t), k * sp.cos(t) - m),
        (sp.exp(t - t**2), 1 - 2 * t),
        ((1 + t) ** k * sp.exp(t), k / (1 + t) + 1),
        (sp.sinh(t) ** k, k / sp.tanh(t)),
        (sp.cosh(t) ** 2, 2 * sp.tanh(t)),
    ],
)
def test_nothing_that_could_overflow_is_left_of_the_kernel(kernel, friction):
    (equation,) = ll.Action(q1**2 / 2 - ll.V(t, q), [q], kernel=kernel).law().equations
    assert not equation.has(sp.exp, sp.sinh, sp.cosh)
    assert sp.expand_mul(equation - (q2 + friction * q1 + slope)) == 0


@pytest.mark.parametrize(
    ("kernel", "late"),
    [(1 + sp.exp(t), 1), (sp.exp(t) + sp.exp(2 * t), 2), (t + sp.exp(t / 2), 0.5)],
)
def test_a_sum_of_exponentials_has_its_friction_early_and_late(kernel, late):
    law = ll.Action(q1**2 / 2, [q], kernel=kernel).law().to_ode()
    # The momentum h q' is conserved.
    early = float(kernel.subs(t, 0) / kernel.subs(t, 1))
    assert solve(law, (0, 1), [0, 1]).y_final[1] == pytest.approx(early)
    assert solve(law, (2000, 2001), [0, 1]).y_final[1] == pytest.approx(np.exp(-late))


def test_a_coordinate_that_is_only_constrained_has_a_law_and_a_stability():
    law = ll.Action((w.diff(t) ** 2 - (q - w) ** 2 - q**2) / 2, [q, w], sp.exp(t)).law()
    assert law.equations[0] == 2 * q - w
    # With q = w/2 the other equation is w'' + w' + w/2 = 0.
    np.testing.assert_allclose(law.stability().roots, [-0.5 - 0.5j, -0.5 + 0.5j])


@pytest.mark.parametrize(
    ("kernel", "instant"),
    [
        (2 ** sp.floor(t), 1),
        (sp.Piecewise((sp.exp(t), t < 5000), (sp.exp(3 * t), True)), 5000),
    ],
)
def test_a_kernel_that_jumps_has_a_law_on_one_side_only(kernel, instant):
    action = ll.Action(q1**2 / 2 - ll.V(t, q), [q], kernel=kernel)
    with pytest.raises(ValueError, match=f"momentum jumps at t = {instant},"):
        action.law()
    assert action.law((0, instant)).boundary_conditions == [q1]


@pytest.mark.parametrize(
    "exponent", [sp.Max(t, 3 * t - 10), sp.Piecewise((t, t < 5), (3 * t - 10, True))]
)
def test_a_kernel_with_a_kink_changes_the_friction(exponent):
    law = ll.Action(q1**2 / 2 - ll.V(t, q), [q], kernel=sp.exp(exponent)).law()
    frictions = [-law.stability(1, at=at).roots.sum() for at in (1, 9, sp.oo)]
    assert frictions == pytest.approx([1, 3, 3])


def test_a_degenerate_coordinate_is_named():
    with pytest.raises(ValueError, match=r"degenerate in q\(t\)"):
        ll.Action(q + w.diff(t) ** 2 / 2, [q, w]).law()


def test_unevaluated_derivatives_give_a_law():
    assert ll.Action(sp.Derivative(2 * q, t) ** 2 / 2, [q]).law().equations == [4 * q2]


def test_a_lagrangian_is_not_parsed_from_text():
    with pytest.raises(TypeError, match="lagrangian must be a sympy expression"):
        ll.Action("q**2", [q])


@pytest.mark.parametrize(
    "arguments",
    [
        ({ll.V: lambda t, q: k * (q - t) ** 2 / 2, k: 3, m: 2},),
        ({k: 3, "m": 2, ll.V: sp.Lambda((t, theta), k * (theta - t) ** 2 / 2)},),
        ([(ll.V(t, q), 3 * (q - t) ** 2 / 2), (m, 2)],),
    ],
)
def test_subs_replaces_parameters_and_the_loss(arguments):
    law = ll.damped_action(mass=m, friction=1).law().subs(*arguments)
    assert law.equations == [2 * q2 + q1 + 3 * q - 3 * t]
    assert law.boundary_conditions == [2 * q1]
    assert law.parameters == []


def test_a_substituted_loss_is_differentiated_as_a_real_function():
    law = ll.damped_action().law().subs(ll.V, lambda t, q: sp.Abs(q - 1))
    assert law.equations == [q2 + 2 * q1 + sp.sign(q - 1)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((theta, 0), ValueError, "singular.*limit"),
        ((sp.Symbol("theta", positive=True), 1), ValueError, "The parameter is"),
        (("thetta", 1), ValueError, "Unknown parameter 'thetta'. Did you mean 'theta'"),
        (({theta: 4, k: 1},), ValueError, "Unknown parameter 'k'"),
        ((ll.V(q), q**2), ValueError, r"holds no V\(q\(t\)\)"),
        ((sp.Function("U"), bowl), ValueError, "holds no U"),
        ((q, t), ValueError, "variable of the law"),
        ((ll.V, q**2), TypeError, "replaced by a function"),
        ((theta,), TypeError, "old and a new value"),
    ],
)
def test_bad_substitutions_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ll.growing_action(theta=theta).law().subs(*arguments)


@pytest.mark.parametrize("scale", [m, 1 / m**2])
def test_a_limit_is_rescaled_to_its_dominant_terms(scale):
    law = ll.Action(scale * (m * q1**2 / 2 - ll.V(t, q)), [q], kernel=sp.exp(t / m)).law()
    assert law.limit(m, 0).equations == [q1 + slope]


def test_a_limit_reaches_inside_nonlinear_terms():
    law = ll.Action(k**2 * sp.sqrt(1 + q1**2 / k**2) - ll.V(t, q), [q]).law()
    assert law.limit(k, sp.oo).equations == [q2 + slope]


def test_limits_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="Unknown parameter 'theta'"):
        ll.growing_action(theta=4).law().limit(theta, sp.oo)
    with pytest.raises(ValueError, match="no limit"):
        ll.damped_action(friction=2 + sp.sin(k)).law().limit(k, sp.oo)


def test_laws_print_as_in_a_textbook():
    law = ll.damped_action(mass=m, friction=theta).law()
    assert str(law) == "m*q'' + theta*q' + V_q = 0"
    assert sp.latex(law) == r"m \ddot{q} + \theta \dot{q} + V_{q} = 0"
    assert sp.latex(law) in law._repr_latex_()
    assert str(ll.decaying_action(1, 1, k).law()) == "q'''' - 2*q''' - (k - 1)*q'' + k*q' + V_q = 0"
    pair = ll.Action((q1**2 + w.diff(t) ** 2) / 2 - ll.V(t, q, w), [q, w]).law()
    assert str(pair) == "q'' + V_q = 0\nw'' + V_w = 0"
    assert r"\ddot{q} + V_{q} &= 0 \\ \ddot{w} + V_{w} &= 0" in sp.latex(pair)


def test_laws_pickle():
    law = ll.growing_action(theta=theta).law()
    assert pickle.loads(pickle.dumps(law)) == law


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"method": "dop853", **TIGHT}, 1e-8),
        ({"method": "rodas4", **TIGHT}, 1e-8),
        ({"method": "rk4", "dt": 1e-2}, 1e-8),
        ({"method": "imex_euler", "dt": 1e-4}, 1e-4),
        ({"method": "exponential_euler", "dt": 0.5}, 1e-12),
    ],
)
def test_the_fourth_order_law_integrates_with_any_method(options, error):
    law = ll.growing_action(theta=4, potential=lambda t, q: q**2 / 16).law()
    roots = -2 + np.array([1, -1, 0, 0]) * np.sqrt(2) + np.array([0, 0, 1, -1]) * np.sqrt(3)
    modes = np.vander(roots, increasing=True).T
    expected = modes @ (np.linalg.solve(modes, [1, 0, 0, 0]) * np.exp(3 * roots))
    solution = oc.solve(law.to_ode(), (0, 3), [1, 0, 0, 0], **options)
    np.testing.assert_allclose(solution.y_final, expected, atol=error, rtol=0)


def test_equation_26_integrates_with_its_parameters_left_free():
    law = ll.decaying_action(epsilon=k, rho=m, potential=bowl).law().limit(k, 0)
    solution = solve(law.to_ode(), (0, 1), {q: 1, q1: 0}, params={m: 1}, **TIGHT)
    frequency = np.sqrt(3) / 2
    expected = np.exp(-0.5) * (np.cos(frequency) + np.sin(frequency) / np.sqrt(3))
    assert solution[q][-1] == pytest.approx(expected, abs=1e-8)


def test_the_cubic_kernel_gives_a_bessel_function():
    law = ll.Action(q1**2 / 2 - bowl(t, q), [q], kernel=t**3).law()
    start = [2 * j1(1e-3) / 1e-3, -1e-3 / 4]
    solution = solve(law.to_ode(), (1e-3, 6), start, **TIGHT)
    np.testing.assert_allclose(solution[q], 2 * j1(solution.t) / solution.t, atol=1e-8)


def test_coupled_coordinates_conserve_their_energy():
    w1 = w.diff(t)
    kinetic = q1**2 + w1**2 / 2 + q1 * w1 * sp.cos(q - w)
    potential = -2 * sp.cos(q) - sp.cos(w)
    system = ll.Action(kinetic - potential, [q, w]).law().to_ode()
    solution = solve(system, (0, 5), [1, 2, 0, 0], **TIGHT)
    assert np.ptp(solution[q]) > 1
    np.testing.assert_allclose(solution[kinetic + potential], -2 * np.cos(1) - np.cos(2), atol=1e-7)


@pytest.mark.parametrize(
    ("lagrangian", "message"),
    [
        (q1**2 + w.diff(t) ** 2 - ll.V(t, q, w), "abstract loss V"),
        (w.diff(t) ** 2 - (q - w) ** 2, r"degenerate in q\(t\): no derivative"),
        ((q1 + w.diff(t)) ** 2 - q**2 - w**2, r"degenerate in q\(t\), w\(t\)"),
    ],
)
def test_a_law_that_is_no_ode_says_why(lagrangian, message):
    with pytest.raises(ValueError, match=message):
        ll.Action(lagrangian, [q, w]).law().to_ode()
