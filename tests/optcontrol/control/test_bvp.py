"""Two-point boundary-value problems, against closed forms."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from scipy import optimize, sparse, special

import optcontrol as oc

t, x, v, k = sp.symbols("t x v k")
TIMES = np.linspace(0, 1, 501)


def second_order(acceleration):
    return oc.ODE({x: v, v: acceleration}, time=t)


@pytest.mark.parametrize("rtol", [1e-4, 1e-8, 1e-12])
def test_the_error_is_within_the_tolerance_and_its_estimate(rtol):
    sol = oc.solve_bvp(second_order(-900 * x), (0, 1), {x: 0}, {x: np.sin(30)}, rtol=rtol)
    error = abs(sol(TIMES)[:, 0] - np.sin(30 * TIMES)).max()
    assert error <= sol.error[0] <= 1.1 * rtol
    assert sol.residual < 1e-13


@pytest.mark.parametrize(("height", "bracket"), [(0, (0, 4)), (4, (5, 20))])
def test_the_guess_picks_one_of_bratus_two_solutions(height, bracket):
    theta = optimize.brentq(lambda a: a - np.sqrt(2) * np.cosh(a / 4), *bracket)
    guess = {x: 4 * height * t * (1 - t), v: 4 * height * (1 - 2 * t)}
    sol = oc.solve_bvp(second_order(-sp.exp(x)), (0, 1), [x], [x], guess=guess)
    exact = -2 * np.log(np.cosh((sol.t - 0.5) * theta / 2) / np.cosh(theta / 4))
    np.testing.assert_allclose(sol[x], exact, atol=1e-8)


@pytest.mark.parametrize("width", [1e-2, 1e-5, 1e-8])
def test_layers_at_both_ends_need_no_mesh(width):
    sol = oc.solve_bvp(second_order(x / k**2), (0, 1), {x: 1}, {x: 2}, params={k: width})
    exact = np.exp(-sol.t / width) + 2 * np.exp((sol.t - 1) / width)
    np.testing.assert_allclose(sol[x], exact, atol=5e-8)
    assert len(sol.mesh) < 200


def test_an_interior_layer_is_found():
    sol = oc.solve_bvp(second_order(-t * v / 1e-6), (-1, 1.3), {x: -1}, {x: 1})
    np.testing.assert_allclose(sol[x], special.erf(sol.t / np.sqrt(2e-6)), atol=1e-8)
    assert len(sol.mesh) < 1000


def test_blasius_wall_shear():
    a = sp.Symbol("a")
    sol = oc.solve_bvp(oc.ODE({x: v, v: a, a: -x * a / 2}), (0, 20), {x: 0, v: 0}, {v: 1})
    assert sol[a][0] == pytest.approx(0.332057336215196, abs=1e-9)


def test_troesch_by_continuation():
    system, sol = second_order(k * sp.sinh(k * x)), None
    for gain in (5, 10):
        sol = oc.solve_bvp(system, (0, 1), {x: 0}, {x: 1}, params={k: gain}, guess=sol)
    assert sol[v][0] == pytest.approx(3.58337785e-4, rel=1e-6)


def test_an_eigenvalue_is_a_constant_state():
    system = oc.ODE({x: v, v: -k * x, k: 0}, time=t)
    guess = {x: t * (1 - t), v: 1 - 2 * t, k: 8}
    sol = oc.solve_bvp(system, (0, 1), {"x": 0, "v": 1}, {x: 0}, guess=guess)
    assert sol[k][0] == pytest.approx(np.pi**2, rel=1e-9)


def test_conditions_may_be_nonlinear_and_have_parameters_of_their_own():
    final = sp.Eq(x**3 + v, k * t)
    sol = oc.solve_bvp(second_order(0), (0, 2), x, final, params={k: 4.5}, guess=1.0)
    np.testing.assert_allclose(sol[x], sol.t, atol=1e-9)


def test_jumps_in_a_signal_or_in_the_equations_are_nodes():
    z = sp.Function("z")(t)
    held = oc.Signal([0, 1 / np.pi, 1], [0, 1, 1], kind="previous")
    exact = np.maximum(TIMES - 1 / np.pi, 0) ** 2 / 2 - TIMES * (1 - 1 / np.pi) ** 2 / 2
    for force, params in ((z, {z: held}), (sp.Heaviside(t - 1 / sp.pi), {})):
        sol = oc.solve_bvp(second_order(force), (0, 1), [x], [x], params=params)
        np.testing.assert_allclose(sol(TIMES)[:, 0], exact, atol=1e-14)


@pytest.mark.parametrize("when", [1 / np.pi, 0.301, 0.69999, 0.5])
def test_a_callables_jump_is_found_even_beside_a_node(when):
    sol = oc.solve_bvp(lambda t, y: [y[1], float(t > when)], (0, 1), {0: 0}, {0: 0}, guess=[0, 0])
    assert sol(0)[1] == pytest.approx(-((1 - when) ** 2) / 2, abs=1e-8)


@pytest.mark.parametrize("side", [sp.sign(x), x / abs(x), 2 * sp.floor(x / 10) + 1])
def test_a_jump_in_the_state_is_crossed(side):
    sol = oc.solve_bvp(oc.ODE({x: v * (2 + side), v: 0}), (0, 1), {x: -1}, {x: 1.3})
    assert sol(1)[1] == pytest.approx(1 + 1.3 / 3, abs=1e-7)


@pytest.mark.parametrize("crossing", [0.3, 0.77, 1, 1.21])
def test_a_jump_whose_time_depends_on_both_ends(crossing):
    """x″ is 3 until x falls to zero, and then 1 until it stops at t = 2."""
    start = (2 - crossing) * crossing + 1.5 * crossing**2
    sol = oc.solve_bvp(second_order(2 + sp.sign(x)), (0, 2), {x: start}, {v: 0})
    assert sol(2)[0] == pytest.approx(-((2 - crossing) ** 2) / 2, abs=1e-7)


AT = (x - 0.3333) / 1e-4


@pytest.mark.parametrize(
    "pulse",
    [
        sp.Heaviside(AT) - sp.Heaviside(AT - 1),
        sp.Piecewise((1, AT**2 < 0.25), (0, True)),
        sp.Max(0, 1 - abs(AT)),
        sp.exp(-sp.pi * AT**2),
        sp.sqrt(2) / sp.pi / (1 + AT**4),
    ],
)
def test_a_narrow_feature_in_the_state_is_not_passed_unseen(pulse):
    sol = oc.solve_bvp(oc.ODE({x: v, v: 0, k: 1e4 * pulse}), (0, 1), [x, k], {x: 1})
    assert sol(1)[2] == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize(
    ("pulse", "vectorized"),
    [
        (lambda t, x: 0.3333 < t < 0.3334, False),
        (lambda t, x: 0.3333 < x < 0.3334, False),
        (lambda t, x: np.exp(-np.pi * ((x - 0.3333) / 1e-4) ** 2), True),
    ],
)
def test_a_numpy_functions_narrow_features_are_found(pulse, vectorized):
    def field(t, y):
        if vectorized:
            return np.hstack([1 + 0 * t, 1e4 * pulse(t, y[:, :1])])
        return [1, 1e4 * pulse(t, y[0])]

    sol = oc.solve_bvp(field, (0, 1), {0: 0, 1: 0}, guess=[0, 0], vectorized=vectorized)
    assert sol(1)[1] == pytest.approx(1, abs=1e-7)


def test_a_function_that_is_singular_at_an_end_or_reads_a_table():
    """Lane–Emden's equation of index 1 is solved by sin(t)/t."""
    knots = np.linspace(0, 1, 4)

    def field(t, y):
        return [y[1], -2 * y[1] / t - abs(np.interp(t, knots, knots**0)) * y[0]]

    sol = oc.solve_bvp(field, (0, 1), {1: 0}, {0: np.sin(1)}, guess=[1, 0])
    assert sol(0)[0] == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize(
    ("rates", "name"),
    [({x: -sp.sign(x - 0.3), v: 0}, "sign"), ({x: 1 / (1 + 5e3 * sp.exp(-(AT**2))), v: 0}, "exp")],
)
def test_a_feature_that_newtons_method_cannot_cross_is_named(rates, name):
    with pytest.raises(oc.SolverError, match=rf"Near t = 0\..* feature of .*{name}"):
        oc.solve_bvp(oc.ODE(rates), (0, 1), [x, v])


def test_a_kink_in_the_state_is_resolved():
    """x″ = −|x| is a sine while x is positive, and then a hyperbolic sine."""
    sol = oc.solve_bvp(second_order(-abs(x)), (0, 4), {x: 0}, {x: -np.sinh(4 - np.pi)}, guess=1.0)
    exact = np.where(sol.t < np.pi, np.sin(sol.t), -np.sinh(sol.t - np.pi))
    np.testing.assert_allclose(sol[x], exact, atol=1e-7)


@pytest.mark.parametrize(
    ("epsilon", "expected"),
    [
        (0.1, (0.69795550506137, -0.0843179660780416)),
        (1e-3, (0.660107325519738, -0.0747445910176947)),
    ],
)
def test_the_minimiser_of_an_action_with_a_decaying_kernel(epsilon, expected):
    a, j = sp.symbols("a j")
    system = oc.ODE({x: v, v: a, a: j / k, j: (2 * j - a - v - x) / k + a})
    sol = oc.solve_bvp(system, (0, 5), {x: 1, v: 0}, [a, v - j], params={k: epsilon})
    np.testing.assert_allclose(sol([1, 5])[:, 0], expected, atol=1e-9)


@pytest.mark.parametrize("jacobian", [None, lambda t, y: [[0, 1], [3 * y[0], 0]]])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_callables(array, jacobian):
    sol = oc.solve_bvp(
        lambda t, y: [y[1], 1.5 * y[0] ** 2],
        (0, 1),
        {0: 4},
        lambda y: y[0] ** 3 - 1,
        guess=array([2.0, -3.0]),
        jacobian=jacobian,
    )
    assert type(sol.y) is type(array([0.0]))
    np.testing.assert_allclose(sol.y[:, 0], 4 / (1 + sol.t) ** 2, rtol=1e-8)


@pytest.mark.parametrize(
    "jacobian", [None, "differences", lambda t, y: sparse.csr_array([[0, 1], [3 * y[0], 0]])]
)
def test_a_function_that_stays_eager(jacobian):
    calls = []

    def field(t, y):
        calls.append(t)
        return [y[1], 1.5 * y[0] ** 2]

    sol = oc.solve_bvp(field, (0, 1), {0: 4}, {0: 1}, guess=[2, -3], jacobian=jacobian)
    np.testing.assert_allclose(sol.y[:, 0], 4 / (1 + sol.t) ** 2, rtol=1e-8)


def test_a_guess_at_which_the_exact_jacobian_is_infinite():
    """x′ = 2 √v with v′ = 2 (1 + t) has x = v = (1 + t)²."""
    sol = oc.solve_bvp(
        lambda t, y: [2 * np.sqrt(y[1]), 2 + 2 * t], (0, 1), {1: 1}, {0: 4}, guess=[0, 0]
    )
    np.testing.assert_allclose(sol.y.T, [(1 + sol.t) ** 2] * 2, rtol=1e-8)


def test_a_compiled_function_raises_where_python_would():
    def field(t, y):
        if 0.12 < t < 0.18:
            raise LookupError("no data")
        return [y[0]]

    with pytest.raises(LookupError, match="no data"):
        oc.solve_bvp(field, (0, 1), {0: 1}, guess=[1])
    with pytest.raises(ValueError, match="domain"):
        oc.solve_bvp(lambda t, y: [math.log(y[0])], (0, 1), {0: 1}, guess=[-1])


@pytest.mark.parametrize("coupling", ["none", "neighbours", "all"])
def test_many_states(coupling):
    """x″ = Kx, whose modes are hyperbolic sines."""
    reach, size = {"none": 0, "neighbours": 1, "all": 12}[coupling], 12
    distance = abs(np.arange(size)[:, None] - np.arange(size))
    stiffness = np.diag(np.arange(2.0, size + 2)) + (distance <= reach) / (1 + distance)
    sol = oc.solve_bvp(
        lambda t, y: np.concatenate([y[size:], stiffness @ y[:size]]),
        (0, 1),
        lambda y: y[:size],
        lambda y: y[:size] - 1,
        guess=np.zeros(2 * size),
    )
    squares, modes = np.linalg.eigh(stiffness)
    shares = np.sinh(np.sqrt(squares) * 0.3) / np.sinh(np.sqrt(squares))
    np.testing.assert_allclose(sol(0.3)[:size], modes @ (shares * modes.sum(0)), atol=1e-8)


def test_a_mesh_with_a_guess_at_each_time():
    mesh = np.array([0, 0.1, 0.7, 1])
    sol = oc.solve_bvp(lambda t, y: y, (0, 1), final={0: np.e}, mesh=mesh, guess=mesh[:, None])
    assert set(mesh) <= set(sol.mesh)
    assert sol(0.5) == pytest.approx(np.exp(0.5), rel=1e-8)


@pytest.mark.parametrize(
    ("system", "t_end"),
    [
        (oc.ODE({x: 0, v: 0}), 1),
        (second_order(-x), np.pi),
        (second_order(-10 * sp.exp(x)), 1),
        (second_order(1 / (t**2 - 0.2) ** 2), 1),
    ],
)
def test_a_problem_with_no_solution_raises_with_the_residual(system, t_end):
    with pytest.raises(oc.SolverError, match=r"residual is (\d|inf)"):
        oc.solve_bvp(system, (0, t_end), {x: 0}, {x: 1}, max_intervals=2000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"final": None}, "2 states need 2 conditions"),
        ({"final": {x: k}}, "k has no value"),
        ({"final": [k - 1]}, "not an equation in the states"),
        ({"final": [x <= 1]}, "not an equation in the states"),
        ({"final": {"w": 1}}, "Unknown state"),
        ({"final": {x: k}, "params": {k: [1, 2]}}, "one number"),
        ({"t_span": (1, 0)}, "smaller first"),
        ({"mesh": [0, 0.5]}, "mesh runs from"),
        ({"guess": [1, 2, 3]}, "shape"),
        ({"guess": np.nan}, "not finite"),
        ({"rtol": 0}, "rtol"),
        ({"max_intervals": 3}, "max_intervals"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"t_span": (0, 1), "initial": {x: 0}, "final": {x: 1}} | changes
    with pytest.raises(ValueError, match=message):
        oc.solve_bvp(second_order(x), **arguments)


def test_the_solution_is_not_extrapolated():
    sol = oc.solve_bvp(second_order(x), (0, 1), {x: 0}, {x: 1})
    with pytest.raises(ValueError, match="outside"):
        sol(1.01)


@pytest.mark.parametrize("derived", [True, False])
@pytest.mark.parametrize("xp", [np, torch])
def test_a_vectorized_callable_gets_many_points_at_once(xp, derived):
    """x″ = 6x/(1 + t)² is solved by (1 + t)³."""
    sizes = []

    def field(t, y, shift):
        sizes.append(len(y))
        return xp.hstack([y[:, 1:], 6 * y[:, :1] / (t + shift) ** 2])

    def jacobian(t, y, shift):
        return xp.hstack([0 * t, 1 + 0 * t, 6 / (t + shift) ** 2, 0 * t]).reshape(-1, 2, 2)

    sol = oc.solve_bvp(
        field,
        (0, 1),
        {0: 1},
        lambda y: y[0] - 8,
        guess=lambda t: xp.asarray(t * [1, 0]),
        params={"shift": oc.Signal([0, 1], [1, 1])},
        jacobian=None if derived else jacobian,
        vectorized=True,
    )
    np.testing.assert_allclose(sol.y[:, 0], (1 + sol.t) ** 3, rtol=1e-8)
    assert max(sizes) >= 6 * (len(sol.mesh) - 1)


def test_a_vectorized_result_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"result has shape \(2, \d+\), but the state"):
        oc.solve_bvp(lambda t, y: y.T, (0, 1), {0: 1}, {0: 2}, guess=[0, 0], vectorized=True)
