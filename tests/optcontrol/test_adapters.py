"""scipy's and torchdiffeq's methods behind `solve`, against closed forms and the libraries."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
import torchdiffeq
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.integrate import solve_ivp

import optcontrol as oc

t, x, v, k, z = sp.symbols("t x v k z")
DECAY = oc.ODE({x: -k * x})
SCIPY = [f"scipy:{name}" for name in ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")]
EMBEDDED = [f"torchdiffeq:{name}" for name in ("dopri5", "dopri8", "bosh3")]
LOW_ORDER = ["torchdiffeq:fehlberg2", "torchdiffeq:adaptive_heun"]
SAMPLE = pytest.mark.parametrize(
    "method", ["scipy:RK45", "scipy:Radau", "scipy:LSODA", "torchdiffeq:dopri5"]
)


def double(value, grad=False):
    return torch.tensor(value, dtype=torch.float64, requires_grad=grad)


@pytest.mark.parametrize("method", SCIPY + EMBEDDED + LOW_ORDER)
@pytest.mark.parametrize("span", [(0.0, 2.0), (2.0, 0.0)])
def test_outputs_dense_output_and_events_stay_in_the_span(method, span):
    def field(t, y):
        assert 0 <= t <= 2
        return y * np.cos(t)

    rtol, bound = (1e-4, 1e-2) if method in LOW_ORDER else (1e-7, 1e-5)
    times = np.linspace(*span, 7)
    sol = oc.solve(
        field,
        span,
        np.exp(np.sin(span[:1])),
        method=method,
        rtol=rtol,
        t_eval=times,
        dense=True,
        events=lambda t, y: y[0] - math.exp(0.5),
    )
    assert_allclose(sol.y[:, 0], np.exp(np.sin(times)), bound)
    assert_allclose(sol([0.123, 1.9])[:, 0], np.exp(np.sin([0.123, 1.9])), bound)
    assert_allclose(sol.t_events[0], [math.pi / 6], 5 * bound)
    assert sol.stats.methods == (method,)


@pytest.mark.parametrize("method", SCIPY)
def test_scipy_takes_the_steps_of_solve_ivp(method):
    def field(t, y):
        return [y[1], (1 - y[0] ** 2) * y[1] - y[0]]

    options = {"rtol": 1e-5, "atol": [1e-7, 1e-6], "max_step": 0.3}
    sol = oc.solve(field, (0, 3), [2, 0], method=method, dense=True, **options)
    peer = solve_ivp(field, (0, 3), [2, 0], method=method[6:], dense_output=True, **options)
    assert_allclose(sol.t, peer.t, 1e-12)
    assert_allclose(sol.y, peer.y.T, atol=1e-12)
    assert_allclose(sol(1.234), peer.sol(1.234), atol=1e-5)


@pytest.mark.parametrize("name", ["euler", "midpoint", "heun2", "heun3", "rk4", "implicit_adams"])
def test_fixed_steps_are_those_of_torchdiffeq(name):
    def field(t, y):
        return torch.sin(t) - y**2

    options = {"step_size": 0.05} | ({"max_order": 5} if "adams" in name else {})
    peer = torchdiffeq.odeint(field, double([1.0]), double([0, 1]), method=name, options=options)
    sol = oc.solve(field, (0, 1), double([1.0]), method=f"torchdiffeq:{name}", dt=0.05)
    assert_allclose(sol.y_final, peer[-1], 1e-8 if "adams" in name else 1e-13)
    assert sol.stats.steps == 20


@pytest.mark.parametrize("name", ["rk4", "dopri5", "explicit_adams", "fixed_adams"])
def test_outputs_between_fixed_steps_keep_the_order(name):
    times = np.array([0.013, 0.51, 1.013])
    sol = oc.solve(
        lambda t, y: -y, (0, 1.013), 1.0, method=f"torchdiffeq:{name}", dt=0.02, t_eval=times
    )
    assert_allclose(sol.y, np.exp(-times), 1e-7)
    assert sol.stats.steps == 51


@SAMPLE
def test_jumps_and_signals(method):
    pulse = oc.ODE({x: sp.Piecewise((100, (t >= 5) & (t < 5.01)), (0, True))}, time=t)
    assert_allclose(oc.solve(pulse, (10, 0), [0], method=method).y_final, -1, 1e-7)
    close = [5, np.nextafter(5, 6), 5.01]
    sol = oc.solve(
        lambda t, y: 100.0 * (5 <= t < 5.01), (0, 10), 0, method=method, breakpoints=close
    )
    assert_allclose(sol.y_final, 1, 1e-7)
    signal = oc.Signal([0, 1, 2], [[0, 1], [2, 1], [0, 3]])
    sol = oc.solve(oc.ODE({x: z}), (0, 2), [0], params={z: signal}, method=method)
    assert_allclose(sol.y_final[:, 0], [2, 3], 1e-6)
    law = oc.Feedback(lambda t, y: -y[..., 0])
    sol = oc.solve(oc.ODE({x: z}), (0, 1), [[1], [2]], params={z: law}, method=method)
    assert_allclose(sol.y_final[:, 0], np.array([1, 2]) / math.e, 1e-6)


@SAMPLE
@pytest.mark.parametrize("symbolic", [True, False])
def test_rows_have_their_own_spans_steps_and_events(method, symbolic):
    rates, ends = np.array([5.0, 0.0, 1.0]), np.array([1.0, 1.0, 0.5])
    if symbolic:
        system, options = DECAY, {"params": {k: rates}, "events": oc.Event(x - 0.1, terminal=True)}
    else:
        event = oc.Event(lambda t, y: y - 0.1, terminal=True)
        system, options = lambda t, y: -rates[:, None] * y, {"batch_dims": 1, "events": event}
    sol = oc.solve(
        system, (0, ends), np.ones((3, 1)), method=method, t_eval=[0.25, 1], dense=True, **options
    )
    assert_allclose(sol.t_final, [math.log(10) / 5, 1, 0.5], 1e-6)
    assert sol.status.tolist() == [oc.Status.EVENT, 0, 0]
    assert sol.event_rows[0].tolist() == [0]
    assert_allclose(sol.y[..., 0], [np.exp(-rates / 4), [np.nan, 1, np.nan]], 1e-6)
    assert_allclose(sol(0.3)[:, 0], np.exp(-0.3 * rates), 1e-6)
    alone = oc.solve(DECAY, (0, 0.5), [1], params={k: 1}, method=method)
    assert sol.stats.steps[2] == alone.stats.steps


@pytest.mark.parametrize("method", ["scipy:RK45", "torchdiffeq:dopri5"])
def test_constant_rows_of_one_state_do_not_hide_an_error(method):
    def error(rows):
        rates = np.eye(rows, 1) * 5
        sol = oc.solve(lambda t, y: -rates * y, (0, 1), rates * 0 + 1, method=method, rtol=1e-5)
        return abs(sol.y_final[0, 0] - math.exp(-5))

    assert error(10_000) < 1.5 * error(1)


@SAMPLE
def test_arrays_keep_their_kind(method):
    sol = oc.solve(DECAY, (0, 1), torch.ones(2, 1), params={k: 1}, method=method)
    torch.testing.assert_close(sol.y_final, torch.full((2, 1), 1 / math.e), rtol=1e-4, atol=0)
    sol = oc.solve(lambda t, y: -y.clone(), (0, 1), torch.ones(2, 1), method=method, batch_dims=1)
    torch.testing.assert_close(sol.y_final, torch.full((2, 1), 1 / math.e), rtol=1e-4, atol=0)
    sol = oc.solve(lambda t, y: -y, (0, 1), np.ones(2, np.float32), method=method)
    assert sol.y.dtype == np.float32
    assert_allclose(sol.y_final, 1 / math.e, 1e-4)
    y0 = (np.ones(2) + 0j, np.array(2.0))
    sol = oc.solve(lambda t, y: (1j * y[0], -y[1]), (0, 1), y0, method=method)
    assert_allclose(sol.y_final[0], np.exp(1j), 1e-6)
    assert oc.solve(lambda t, y: -y, (1, 1), 3.0, method=method).y.tolist() == [3]


@SAMPLE
def test_a_purely_relative_tolerance_from_zero(method):
    sol = oc.solve(lambda t, y: 1 - y, (0, 1), 0.0, atol=0, method=method)
    assert_allclose(sol.y_final, 1 - 1 / math.e, 1e-6)


@pytest.mark.parametrize("method", SCIPY[3:])
def test_stiff_methods_get_the_jacobian(method):
    a, b, c = sp.symbols("a b c")
    slow, fast = 1e4 * b * c - 0.04 * a, 3e7 * b**2
    robertson = oc.ODE({a: slow, b: -slow - fast, c: fast})
    sol = oc.solve(robertson, (0, 40), [1, 0, 0], method=method, rtol=1e-6, atol=1e-11)
    assert_allclose(sol.y_final, [0.7158270687, 9.185534765e-6, 0.2841637457], 1e-4)
    calls = []

    def jacobian(t, y):
        calls.append(t)
        return sparse.eye_array(2) * -1e6

    sol = oc.solve(
        lambda t, y: 1e6 * (t - y), (0, 1), [1, 2], method=method, jacobian=jacobian, rtol=1e-5
    )
    assert calls
    assert_allclose(sol.y_final, 1 - 1e-6, 1e-5)


@pytest.mark.parametrize("method", [*SCIPY[1:], "torchdiffeq:dopri5"])
def test_failure_is_an_error_or_a_status(method):
    options = {"method": method, "rtol": 1e-3}
    with pytest.raises(oc.SolverError) as failure:
        oc.solve(lambda t, y: y**2, (0, 2), 1.0, **options)
    assert failure.value.t == pytest.approx(1, abs=0.02)
    with pytest.raises(oc.SolverError, match="3 steps"):
        oc.solve(lambda t, y: np.cos(t), (0, 100), 1.0, max_steps=3, **options)
    y0 = np.array([[0.25], [4.0], [-1.0], [np.nan]])
    sol = oc.solve(
        lambda t, y: np.where(y > 0.1, -1.0, np.nan),
        (0, 1),
        y0,
        batch_dims=1,
        on_failure="status",
        **options,
    )
    assert (sol.status < 0).tolist() == [True, False, True, True]
    assert_allclose(sol.y_final[1], 3)


def test_an_adams_corrector_that_does_not_converge_fails():
    with pytest.raises(oc.SolverError, match="too long"):
        oc.solve(lambda t, y: -50 * y, (0, 1), 1.0, method="torchdiffeq:implicit_adams", dt=0.1)


@SAMPLE
def test_an_error_in_the_field_reaches_the_caller(method):
    def field(t, y):
        if t > 0.5:
            raise ValueError("from the field")
        return -y

    with pytest.raises(ValueError, match="from the field"):
        oc.solve(field, (0, 1), 1.0, method=method)


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
@pytest.mark.parametrize(("name", "dt"), [("dopri5", None), ("rk4", 0.05), ("fixed_adams", 0.05)])
def test_gradients_through_torchdiffeq(name, dt, gradient):
    rate, y0 = double(0.5, True), double([2.0], True)
    options = {"method": f"torchdiffeq:{name}", "dt": dt, "gradient": gradient, "t_eval": [0.52]}
    for system, params in ((lambda t, y: -rate * y, None), (DECAY, {k: rate})):
        sol = oc.solve(system, (0, 1), y0, params=params, **options)
        by_rate, by_y0 = torch.autograd.grad(sol.y.sum(), (rate, y0))
        assert_allclose([by_rate, by_y0[0]], np.array([-1.04, 1]) * math.exp(-0.26), 1e-6)


def test_the_gradient_through_torchdiffeq_at_an_equilibrium():
    y0 = double([0.0], True)
    oc.solve(lambda t, y: -y, (0, 10), y0, method="torchdiffeq:dopri5").y_final.sum().backward()
    assert_allclose(y0.grad, math.exp(-10), 0.02)


def test_the_gradient_by_the_end_time_is_given_or_refused():
    end, y0 = double(1.0, True), double(1.0)
    oc.solve(lambda t, y: -y, (0, end), y0, method="torchdiffeq:dopri5").y_final.backward()
    assert_allclose(end.grad, -1 / math.e, 1e-6)
    with pytest.raises(ValueError, match="gives no gradients"):
        oc.solve(lambda t, y: -y, (0, end), y0, method="scipy:RK45")


@pytest.mark.parametrize("method", ["scipy:RK45", "scipy:LSODA"])
def test_scipy_refuses_to_lose_a_gradient(method):
    one, y0 = double(1.0, True), double([1.0])
    for system, start, options in [
        (lambda t, y: -y, one, {}),
        (lambda t, y: -one * y if t > 0.5 else -y, y0, {}),
        (lambda t, y: -y, y0, {"events": lambda t, y: y - one / 2}),
        (lambda t, y: -y, y0, {"t_eval": one[None]}),
        (DECAY, y0, {"params": {k: one}}),
    ]:
        with pytest.raises(ValueError, match="gives no gradients"):
            oc.solve(system, (0, 1), start, method=method, **options)
        with torch.no_grad():
            sol = oc.solve(system, (0, 1), start, method=method, **options)
        assert_allclose(sol.y_final, 1 / math.e, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "scipy:lsoda"}, "Did you mean 'LSODA'"),
        ({"method": "torchdiffeq:dopri"}, "Did you mean 'dopri"),
        ({"method": "scipi:RK45"}, "Did you mean 'scipy'"),
        ({"method": "scipy:RK45", "dt": 0.1}, "cannot take dt="),
        ({"method": "scipy:RK45", "rtol": 1e-15}, "rtol below"),
        ({"method": "scipy:RK45", "backend": "llvm"}, "backend='llvm'"),
        ({"method": "scipy:RK45", "batch_dims": 1}, "at most 10000"),
        ({"method": "torchdiffeq:rk4"}, "Give dt="),
        ({"method": "torchdiffeq:dopri5", "threads": 2}, "threads=2"),
        ({"method": "torchdiffeq:explicit_adams"}, "needs dt="),
        ({"method": "torchdiffeq:explicit_adams", "dt": 0.1, "batch_dims": 1}, "batch"),
    ],
)
def test_what_a_library_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        oc.solve(lambda t, y: -y, (0, 1), np.ones(10_001), **options)
