"""`gradient="adjoint"` on smooth systems, against closed forms and forward sensitivities."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.integrate.native import checkpoints

from .routes import assert_close, assert_routes_agree, gradient, leaf, squares, took_adjoint

x, v, k, c, t = sp.symbols("x v k c t")
DECAY = oc.ODE({x: -k * x})
SPRING = oc.ODE({x: v, v: -k * x - c * v})
PENDULUM = oc.ODE({x: v, v: -k * sp.sin(x) - c * v + sp.cos(t)}, time=t)


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1.0, 1e150])
def test_the_scale_of_the_loss_does_not_matter(scale):
    found = gradient("adjoint", DECAY, (0, 2), [3.0], {k: 1.5}, lambda sol: scale * sol.y_final[0])
    np.testing.assert_allclose(found / scale, np.array([1, -6]) * math.exp(-3), rtol=1e-7)


def test_a_costate_that_decays_where_the_state_is_large_keeps_its_digits():
    found = gradient("adjoint", DECAY, (0, 30), [1e13], {k: 1.0}, lambda sol: sol.y_final[0])
    np.testing.assert_allclose(found, np.array([1, -30e13]) * math.exp(-30), rtol=1e-6)


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_at_an_equilibrium_the_adjoint_takes_its_own_steps(method):
    y0 = leaf([0.0, 0.0])
    sol = oc.solve(SPRING, (0, 40), y0, params={k: 4, c: 0}, gradient="adjoint", method=method)
    sol.y_final[0].backward()
    assert sol.stats.steps < 15
    np.testing.assert_allclose(y0.grad, [math.cos(80), math.sin(80) / 2], atol=1e-6)


def test_a_parameter_at_zero_that_would_force_the_system():
    forced = oc.ODE({x: -x + k * sp.sin(30 * t)}, time=t)
    found = gradient("adjoint", forced, (0, 2), [1.0], {k: 0.0}, lambda sol: sol.y_final[0])
    exact = (math.sin(60) - 30 * math.cos(60) + 30 * math.exp(-2)) / 901
    assert found[1] == pytest.approx(exact, rel=1e-7)


def test_a_loss_on_the_difference_of_equal_states():
    """The gradient by k is rounding, to which no tolerance can be relative."""
    a, b = sp.symbols("a b")
    system = oc.ODE({a: sp.sin(k * a), b: sp.sin(k * b / 3 * 3.0), x: 0.3 * a - 0.3 * b - x})
    found = gradient("adjoint", system, (0, 3), [0.7, 0.7, 0], {k: 1.1}, lambda s: s.y_final[2])
    np.testing.assert_allclose(found[1:], [-found[0], math.exp(-3), 0], atol=1e-9)


def test_the_way_back_does_not_pass_over_a_pulse():
    pulsed = oc.ODE({x: k * sp.exp(-(((t - 6.1) / 1e-3) ** 2))}, time=t)
    found = gradient("adjoint", pulsed, (0, 10), [1.0], {k: 500.0}, lambda sol: sol.y_final[0])
    assert found[1] == pytest.approx(1e-3 * math.sqrt(math.pi), rel=1e-5)


def test_a_loss_on_every_step():
    rate = leaf(0.7)
    sol = oc.solve(DECAY, (0, 5), [2.0], params={k: rate}, gradient="adjoint")
    sol.y.sum().backward()
    assert float(rate.grad) == pytest.approx(float((-2 * sol.t * (-0.7 * sol.t).exp()).sum()), 1e-7)


def test_a_batch_backward_in_time_with_repeated_times_and_spans_by_row():
    y0, params = [[1.0, 0], [2, 1], [0, 0], [-1, 3], [1, 1]], {k: [1.0, 2, 3, 4, 5], c: 0.1}
    span = np.array([8.0, 8, 7, 5, 8]), np.array([1.0, 2, 1, 5, 1])
    times = [8, 7.5, 5, 5, 3.3, 1]

    def loss(sol):
        return sol.y.nan_to_num().square().sum() + sol.y_final[:4].sum()

    assert_routes_agree(PENDULUM, span, y0, params, loss, t_eval=times, lanes=2)


def test_dense_output_at_an_equilibrium_and_by_its_own_time():
    y0, time = leaf([0.0, 0.0]), leaf(7.3)
    sol = oc.solve(SPRING, (0, 9), y0, params={k: 1, c: 0}, gradient="adjoint", dense=True)
    (sol(time)[0] + sol([0.0, 2.0])[:, 1].sum()).backward()
    expected = [math.cos(7.3) - math.sin(2), math.sin(7.3) + 1 + math.cos(2)]
    np.testing.assert_allclose(y0.grad, expected, rtol=1e-7)
    assert time.grad == 0
    assert pickle.loads(pickle.dumps(sol))(1.0).tolist() == [0, 0]


def test_gradients_by_the_times():
    start, end, times, rate = leaf(0.5), leaf(2.0), leaf([1.0, 1.5]), leaf(0.8)
    sol = oc.solve(DECAY, (start, end), [1.0], params={k: rate}, t_eval=times, gradient="adjoint")
    inputs = start, end, times, rate
    exact = (-rate * (times - start)).exp().sum() + (-rate * (end - start)).exp()
    found = torch.autograd.grad(sol.y.sum() + sol.y_final[0], inputs)
    torch.testing.assert_close(found, torch.autograd.grad(exact, inputs))


@pytest.mark.parametrize("method", ["auto", "bdf"])
def test_robertson(method):
    a, b, z, k3 = sp.symbols("a b z k3")
    rates = {a: -k * a + c * b * z, b: k * a - c * b * z - k3 * b * b, z: k3 * b * b}
    params = {k: 0.04, c: 1e4, k3: 3e7}
    arguments = oc.ODE(rates), (0, 1e6), [1.0, 0, 0], params, lambda s: s.y[..., :2].log().sum()
    options = {"t_eval": np.logspace(-2, 6, 5), "atol": 1e-16}
    found = gradient("adjoint", *arguments, method=method, **options)
    expected = gradient("forward", *arguments, rtol=1e-10, method="radau5", **options)
    np.testing.assert_allclose(found[3:], expected[3:], rtol=3e-6)


def test_a_transient_that_is_too_late_and_fast_for_the_time_to_show():
    """After a dose at t = 10⁶, x drains into v within the rounding of the time."""
    system, dose = oc.ODE({x: -k * x, v: c * k * x}), oc.Event.at([1e6], reset={x: x + 1})
    arguments = system, (0, 2e6), [0.0, 0], {k: 1e11, c: 0.3}, lambda sol: sol.y_final[1]
    found = gradient("adjoint", *arguments, events=dose)
    np.testing.assert_allclose(found * [1, 1, 1e11, 1], [0.3, 1, 0, 1], atol=1e-6)


def test_fixed_steps_and_a_signal():
    signal = oc.Signal([0, 1, 2.5, 4], [0.2, 1.0, 0.1, 0.5])
    found = []
    for route in ("adjoint", "forward"):
        rate = leaf(2.0)
        options = {"method": "rk4", "dt": 0.01, "gradient": route}
        oc.solve(SPRING, (0, 4), [1, 0], params={k: rate, c: signal}, **options).y[-1, 0].backward()
        found.append(float(rate.grad))
    assert found[0] == pytest.approx(found[1], rel=1e-6)


def test_a_failed_row_leaves_the_others_alone():
    rate = leaf(1.0)
    options = {"params": {k: rate}, "gradient": "adjoint", "on_failure": "status", "t_eval": [1]}
    sol = oc.solve(oc.ODE({x: k * x**2}), (0, 1), [[0.5], [2.0], [np.nan]], **options)
    sol.y.nansum().backward()
    assert sol.status[0] == 0 > sol.status[1]
    assert float(rate.grad) == pytest.approx(1.0, rel=1e-7)


def test_an_infinite_derivative_is_an_error_and_a_nan_loss_gives_nan():
    with pytest.raises(oc.SolverError, match="adjoint failed"):
        gradient("adjoint", oc.ODE({x: sp.sqrt(k) * x}), (0, 1), [1.0], {k: 0.0}, squares)
    found = gradient("adjoint", DECAY, (0, 2), [3.0], {k: 1.5}, lambda sol: np.nan * sol.y[-1, 0])
    assert np.isnan(found).all()


@pytest.mark.parametrize(
    ("y0", "method"), [([1.0, 0], "bdf"), ([[1.0, 0], [2, 1], [0, 3]], "tsit5")]
)
def test_checkpoints_bound_the_memory_and_change_nothing(monkeypatch, y0, method):
    arguments = "adjoint", PENDULUM, (0, 1500), y0, {k: 1.0, c: 0.9}, squares
    options = {"t_eval": np.linspace(0, 1500, 9), "method": method}
    peaks, found = [], []
    gradient(*arguments, **options)
    for limit in (2**30, 2**16):
        monkeypatch.setattr(checkpoints, "KEPT_BYTES", limit)
        monkeypatch.setattr(checkpoints, "STRETCH_BYTES", limit)
        tracemalloc.start()
        found.append(gradient(*arguments, **options))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_close(*found, 1e-6)
    assert peaks[1] < peaks[0] / 5


def lotka_volterra(n):
    y, r, a = sp.symbols(f"y:{n}"), sp.IndexedBase("r", n), sp.IndexedBase("a", (n, n))
    rates = {y[i]: y[i] * (r[i] + sum(a[i, j] * y[j] for j in range(n))) for i in range(n)}
    rng = np.random.default_rng(0)
    return oc.ODE(rates), {r: rng.uniform(0.5, 1, n), a: -rng.uniform(0, 0.2, (n, n)) - np.eye(n)}


def test_many_parameters_against_finite_differences():
    system, params = lotka_volterra(13)
    y0, times = np.linspace(0.1, 2, 13), np.linspace(0, 10, 11)
    found = gradient("auto", system, (0, 10), y0, params, squares, t_eval=times)[13:]
    direction = np.random.default_rng(1).normal(size=182)

    def loss(step):
        pairs = zip(params.items(), np.split(step * direction, [13]), strict=True)
        moved = {key: value + change.reshape(value.shape) for (key, value), change in pairs}
        return (oc.solve(system, (0, 10), y0, params=moved, t_eval=times, rtol=1e-12).y ** 2).sum()

    assert found @ direction == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


def test_auto_takes_the_cheaper_route_and_keeps_fixed_steps_exact():
    system, params = lotka_volterra(6)
    many = {key: leaf(value) for key, value in params.items()}
    assert took_adjoint(oc.solve(system, (0, 300), np.ones(6), params=many, t_eval=[300]))
    assert not took_adjoint(oc.solve(SPRING, (0, 300), [1, 0], params={k: leaf(1.0), c: 0}))
    assert not took_adjoint(
        oc.solve(system, (0, 1), np.ones(6), params=many, dt=0.1, method="euler")
    )


def test_auto_takes_forward_sensitivities_for_a_dae():
    symbols = sp.IndexedBase("w", 30)
    system = oc.DAE({x: -v}, algebraic={v: v - x * sum(symbols[j] for j in range(30))})
    weights = leaf([0.05] * 30)
    sol = oc.solve(system, (0, 1), [[1.0, 1.5]] * 200, params={symbols: weights}, lanes=1)
    sol.y_final[0, 0].backward()
    np.testing.assert_allclose(weights.grad, -math.exp(-1.5), rtol=1e-6)
    with pytest.raises(ValueError, match="no mass matrix"):
        oc.solve(system, (0, 1), [1.0, 1.5], params={symbols: weights}, gradient="adjoint")


def test_an_entry_overrides_its_array_and_expressions_keep_their_gradient():
    system, params = lotka_volterra(2)
    (r, rates), alone = next(iter(params.items())), leaf(0.3)
    rates = leaf(rates)
    sol = oc.solve(
        system, (0, 1), [1, 1], params=params | {r: rates, r[1]: alone}, gradient="adjoint"
    )
    (sol[r[0] * r[1]][0] + 0 * sol.y.sum()).backward()
    assert rates.grad.tolist() == [0.3, 0]
    assert alone.grad == rates[0]


def test_the_later_of_two_arrays_gets_the_gradient_of_an_entry_that_they_share():
    first, second = leaf([1.0, 2.0]), leaf([3.0])
    params = {(k, c): first, (c,): second}
    oc.solve(SPRING, (0, 1), [1, 0], params=params, gradient="adjoint").y_final[0].backward()
    assert first.grad[1] == 0 != second.grad[0]


def test_second_derivatives_and_vectorised_jacobians():
    def outputs(point):
        options = {"params": {k: point[1]}, "gradient": "adjoint", "dense": True}
        sol = oc.solve(DECAY, (0, point[2]), point[:1], **options)
        return torch.cat([sol.y[-1], sol(0.5), sol.y[0]])

    def exact(point):
        return point[0] * torch.stack([-point[1] * point[2], -point[1] / 2, 0 * point[1]]).exp()

    point, functional = leaf([2.0, 0.7, 1.3]), torch.autograd.functional
    found = functional.jacobian(outputs, point, vectorize=True)
    torch.testing.assert_close(found, functional.jacobian(exact, point))
    found, expected = (
        functional.hessian(lambda p, f=f: f(p).square().sum(), point) for f in (outputs, exact)
    )
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-5, atol=1e-6)


def test_float32_and_changing_the_inputs_before_the_way_back():
    y0, rate = torch.tensor([3.0], requires_grad=True), torch.tensor(1.5, requires_grad=True)
    sol = oc.solve(DECAY, (0, 2), y0, params={k: rate}, gradient="adjoint")
    with torch.no_grad():
        y0 += 1
        rate += 1
    sol.y_final.backward()
    assert sol.y.dtype == rate.grad.dtype == torch.float32
    assert float(rate.grad) == pytest.approx(-6 * math.exp(-3), rel=1e-4)
