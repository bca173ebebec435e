"""A free particle must not pass through a barrier that it lacks the energy for."""

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

x, y, u, v, w, t = sp.symbols("x y u v w t", real=True)
POTENTIALS = {
    "gaussian": sp.exp(-((x / w) ** 2)),
    "flat top": sp.exp(-((x / w) ** 4)),
    "rational": 1 / (1 + (x / w) ** 8),
    "power of two": 2 ** -((x / w) ** 2),
    "soliton": 1 - sp.tanh(x / w) ** 2,
    "edge": 1 + sp.tanh(x / w),
    "box": sp.Piecewise((1 - (x / w) ** 2, abs(x) < w), (0, True)),
    "cushion": sp.Max(0, 1 - (x / w) ** 2) ** 2,
}


def particle(name):
    return oc.ODE({x: v, v: -POTENTIALS[name].diff(x)})


@pytest.mark.parametrize("name", POTENTIALS)
def test_it_comes_back_at_its_speed(name):
    rng = np.random.default_rng(0)
    start, widths = {x: -rng.uniform(20, 60, 200), v: 1}, 10 ** rng.uniform(-2, 0.3, 200)
    sol = oc.solve(particle(name), (0, 100), start, params={w: widths}, lanes=2)
    np.testing.assert_allclose(sol[v][-1], -1, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flat top", {"method": "radau5"}),
        ("cushion", {"method": "rodas4"}),
        ("cushion", {"rtol": 1e-5}),
        ("flat top", {"backend": "numpy"}),
        ("cushion", {"backend": "numpy"}),
    ],
    ids=str,
)
def test_with_other_settings_and_backward(name, options):
    sol = oc.solve(particle(name), (0, -100), [[31.4, 1], [47, 1]], params={w: 0.1}, **options)
    np.testing.assert_allclose(sol[v][-1], -1, atol=1e-2)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_the_gradient_is_that_of_a_mirror(backend):
    start = torch.tensor([-37.0, 1.0], dtype=torch.float64, requires_grad=True)
    sol = oc.solve(particle("gaussian"), (0, 100), start, params={w: 0.1}, backend=backend)
    sol.y_final[0].backward()
    assert float(start.grad[0]) == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_a_barrier_behind_a_remainder_in_a_function(method):
    def field(t, state):
        z = (state[0] % 100 - 50) / 0.01
        return [state[1], 800 * z**7 / (1 + z**8) ** 2]

    assert oc.solve(field, (0, 100), [110, 1], method=method).y_final[1] == pytest.approx(-1)


def test_a_callable_meets_a_barrier_that_is_not_too_narrow(traced_or_eager):
    def field(t, state):
        place, speed = state[:, 0], state[:, 1]
        return np.stack([speed, 2 * place / 0.25 * np.exp(-(place**2) / 0.25)], -1)

    start = np.c_[-np.linspace(20, 60, 30), np.ones(30)]
    sol = oc.solve(field, (0, 100), start, batch_dims=1, backend=traced_or_eager)
    np.testing.assert_allclose(sol.y_final[:, 1], -1, atol=1e-4)


def test_a_glancing_blow_in_the_plane_is_felt():
    potential = sp.exp(-(x**2 + y**2) / 0.01)
    system = oc.ODE({x: u, y: v, u: -potential.diff(x), v: -potential.diff(y)})
    start = {x: -40, y: np.linspace(0.01, 0.3, 20), u: 1, v: 0}
    free, careful = (oc.solve(system, (0, 80), start, max_step=h)[v][-1] for h in (None, 0.02))
    np.testing.assert_allclose(free, careful, atol=1e-6)


def test_a_ball_thrown_up_meets_a_soft_ceiling():
    ceiling = sp.exp(-(((x - 30) / 0.05) ** 2)) * 1000
    system = oc.ODE({x: v, v: -1 - ceiling.diff(x)})
    start = {x: 0, v: np.linspace(8, 12, 500)}
    sol = oc.solve(system, (0, 40), start, t_eval=np.linspace(0, 40, 400))
    assert sol[x].max() < 30


def test_a_pulse_that_a_signal_places_is_found():
    system = oc.ODE({x: sp.exp(-((u / 0.01) ** 2))}, time=t)
    sol = oc.solve(system, (0, 100), [0], params={u: oc.Signal([0, 100], [-37, 63])})
    assert sol.y_final[0] == pytest.approx(0.01 * np.sqrt(np.pi), rel=1e-6)


def test_rest_on_a_switch_does_not_hold_the_steps_back():
    system = oc.ODE({x: -1e4 * (x - y) - sp.Max(x - y, 0), y: 1 - y, u: 1})
    assert oc.solve(system, (0, 1e9), [3, 0, 0]).stats.steps < 300


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_stiff_tracking_of_a_moving_switch_does_not_hold_the_steps_back(method):
    lag = x - sp.cos(t)
    sol = oc.solve(
        oc.ODE({x: -1e6 * lag, y: sp.Max(lag, 0)}, time=t), (0, 100), [1, 0], method=method
    )
    assert sol.y_final[1] == pytest.approx(32e-6, rel=1e-3)
    assert sol.stats.steps < 5000


def test_a_late_switch_is_not_approached_in_steps_that_leave_the_time_behind():
    system, start, span = oc.ODE({x: 1, y: 1e-20 * sp.Max(x, 0)}), 2.0**31, 2.0**-7
    sol = oc.solve(system, (start, start + span), [-1e-3, 1])
    assert sol.y_final[0] == pytest.approx(span - 1e-3, abs=np.spacing(start))


@pytest.mark.parametrize(
    "argument", [sp.UnevaluatedExpr(x) ** 2, abs(sp.erf(sp.sqrt(x + 3)) - 1)], ids=str
)
def test_an_argument_that_sympy_differentiates_badly_is_no_obstacle(argument):
    sol = oc.solve(oc.ODE({x: sp.exp(-argument)}), (0, 1), [0], backend="numpy")
    slowness = sp.exp(argument.doit())
    assert float(sp.Integral(slowness, (x, 0, sol.y_final[0])).evalf(9)) == pytest.approx(1)


def test_an_implicit_method_meets_a_barrier_on_a_slope():
    system = oc.ODE({x: v, v: -POTENTIALS["cushion"].diff(x) - 1e-3})
    start = {x: -np.linspace(20, 60, 50), v: 1}
    assert oc.solve(system, (0, 100), start, params={w: 0.1}, method="radau5")[x][-1].max() < 0
