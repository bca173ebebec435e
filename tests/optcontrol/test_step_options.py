"""The first and shortest step, rtol by component, the counts of work, and radau5's outputs."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v = sp.symbols("t x v")
SPRING = oc.ODE({x: v, v: -x})


@pytest.mark.parametrize("end", [3, -3])
def test_the_first_step_is_as_given(end, backend):
    solution = oc.solve(SPRING, (0, end), [1, 0], first_step=1e-4, backend=backend)
    assert solution.t[1] == np.sign(end) * 1e-4


def test_scipy_takes_the_first_step_too():
    assert oc.solve(SPRING, (0, 1), [1, 0], first_step=1e-4, method="scipy:RK45").t[1] == 1e-4


def test_no_step_is_shorter_than_min_step(backend):
    solution = oc.solve(SPRING, (0, 5), [1, 0], min_step=0.1, backend=backend)
    assert np.diff(solution.t)[:-1].min() >= 0.1 - 1e-15
    with pytest.raises(oc.SolverError, match=r"min_step = 0\.1 missed"):
        oc.solve(SPRING, (0, 5), [1, 0], method="bosh3", min_step=0.1, backend=backend)


def test_auto_tries_its_stiff_method_before_it_fails_at_min_step():
    system = oc.ODE({x: -1e6 * (x - sp.cos(t)) - sp.sin(t)}, time=t)
    solution = oc.solve(system, (0, 1), [1], min_step=1e-3)
    assert solution.y_final == pytest.approx([np.cos(1)])


@pytest.mark.parametrize("size", [2, 30])
def test_each_component_has_its_own_rtol(size, backend):
    states = sp.symbols(f"y:{size}")
    system = oc.ODE({y: (5 if y == states[0] else 0.5) * y for y in states})

    def solve(rtol):
        return oc.solve(system, (0, 1), np.ones(size), method="tsit5", rtol=rtol, backend=backend)

    tight, mixed = solve(1e-10), solve([1e-3] + [1e-10] * (size - 1))
    assert mixed.stats.steps < tight.stats.steps / 4
    assert mixed.y_final[1:] == pytest.approx(np.exp(0.5), rel=1e-9)


def test_jacobians_and_factorizations_are_counted(backend):
    explicit = oc.solve(SPRING, (0, 5), [1, 0], backend=backend).stats
    assert (explicit.jacobians, explicit.factorizations) == (0, 0)
    stats = oc.solve(SPRING, (0, 5), [[1, 0], [0, 1e3]], method="rodas4", backend=backend).stats
    assert (stats.jacobians == stats.steps + stats.rejected).all()
    assert (stats.factorizations == stats.jacobians).all()


@pytest.mark.parametrize("method", ["radau5", "scipy:Radau"])
def test_the_count_of_jacobians_is_that_of_the_calls(method):
    calls = []

    def jacobian(t, y):
        calls.append(t)
        return np.diag(-3 * y**2)

    solution = oc.solve(lambda t, y: -(y**3), (0, 5), [9.0], method=method, jacobian=jacobian)
    assert solution.stats.jacobians == len(calls) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first_step": 0}, "first_step must be positive"),
        ({"first_step": 0.1, "dt": 0.1}, "adaptive steps"),
        ({"min_step": 0.2, "max_step": 0.1}, "at most max_step"),
        ({"min_step": 0.2, "method": "scipy:RK45"}, "only LSODA"),
        ({"rtol": [1e-3, -1]}, "rtol must be at least 0"),
        ({"rtol": [1e-3] * 3}, "rtol must broadcast"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        oc.solve(SPRING, (0, 1), [1, 0], **options)


@pytest.mark.parametrize("stiffness", [1, 1e2, 1e4, 1e8])
@pytest.mark.parametrize("rtol", [1e-4, 1e-8])
def test_radau_interpolates_within_the_tolerance_at_any_stiffness(stiffness, rtol):
    rate = sp.Symbol("rate")
    system, times = oc.ODE({x: sp.cos(t) - rate * (x - sp.sin(t))}, time=t), np.linspace(0, 9, 500)
    options = {"method": "radau5", "rtol": rtol, "atol": rtol, "params": {rate: stiffness}}
    sampled = oc.solve(system, (0, 9), [0], t_eval=times, **options).y
    dense = oc.solve(system, (0, 9), [0], dense=True, **options)(times)
    assert abs(np.array([sampled, dense])[..., 0] - np.sin(times)).max() < 6 * rtol


def test_many_outputs_cost_radau_no_further_steps(backend):
    options = {"method": "radau5", "rtol": 1e-5, "backend": backend}
    times = np.linspace(0, 5, 400)
    solution = oc.solve(SPRING, (0, 5), [1, 0], t_eval=times, **options)
    plain = oc.solve(SPRING, (0, 5), [1, 0], **options)
    assert solution.stats.factorizations == plain.stats.factorizations
    assert np.asarray(solution.y[:, 0]) == pytest.approx(np.cos(times), abs=1e-6)
