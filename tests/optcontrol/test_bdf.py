"""Variable-order BDF: its accuracy, its savings, and what the loop asks of it."""

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.linalg import expm

import optcontrol as oc

t, x, v, w, k = sp.symbols("t x v w k")
ROBERTSON = oc.ODE(
    {x: -0.04 * x + 1e4 * v * w, v: 0.04 * x - 1e4 * v * w - 3e7 * v**2, w: 3e7 * v**2}
)
PROTHERO = oc.ODE({x: -k * (x - sp.sin(t)) + sp.cos(t), v: -v}, time=t)


def test_robertson_reaches_its_published_end_with_few_factors():
    solution = oc.solve(ROBERTSON, (0, 1e11), [1, 0, 0], method="bdf", rtol=1e-8, atol=1e-18)
    published = [0.2083340149701255e-7, 0.8333360770334713e-13, 0.9999999791665050]
    assert solution.y_final == pytest.approx(published, rel=2e-6, abs=0)
    assert solution.y.sum(-1) == pytest.approx(1, abs=1e-12)
    stats = solution.stats
    assert stats.evaluations < 3 * stats.steps  # one in each step tests the Jacobian
    assert stats.jacobians < stats.factorizations < stats.steps / 20


@pytest.mark.parametrize("rtol", [1e-4, 1e-6, 1e-9])
def test_van_der_pol_keeps_its_phase_through_the_jumps(rtol):
    system = oc.ODE({x: v, v: ((1 - x**2) * v - x) / 1e-6})
    end = oc.solve(system, (0, 2), [2, 0], method="bdf", rtol=rtol).y_final
    assert end == pytest.approx([1.706167732170483, -0.8928097010247975], abs=100 * rtol)


def test_the_steps_grow_as_those_of_fifth_order():
    coarse, fine = (
        oc.solve(PROTHERO, (0, 30), [0, 1], params={k: 1e6}, method="bdf", rtol=r, atol=r).stats
        for r in (1e-6, 1e-12)
    )
    assert 6 < fine.steps / coarse.steps < 15  # 16 at fourth order


@pytest.mark.parametrize(("backend", "span"), [("llvm", (0, 6)), ("numpy", (6, 0))])
def test_outputs_dense_output_and_events(backend, span):
    times, stiffness = np.linspace(*span, 25), 1e4 * np.sign(span[1] - span[0])
    solution = oc.solve(
        PROTHERO,
        span,
        [np.sin(span[0]), np.exp(-span[0])],
        params={k: [stiffness, stiffness / 1e4]},
        method="bdf",
        t_eval=times,
        dense=True,
        events=x - 0.5,
        backend=backend,
    )
    for s, y in [(times, solution.y), (0.97 * times, solution(0.97 * times))]:
        assert y[..., 0] == pytest.approx(np.sin(s)[:, None] + [0, 0], abs=1e-6)
        assert y[:, 0, 1] == pytest.approx(np.exp(-s), rel=1e-5)
    assert np.sort(solution.t_events[0]) == pytest.approx(np.repeat([1, 5], 2) * np.pi / 6)


def test_a_row_does_not_feel_its_neighbours():
    rates = np.geomspace(1, 1e7, 11)
    options = {"method": "bdf", "rtol": 1e-5}
    batch = oc.solve(PROTHERO, (0, 5), [1, 1], params={k: rates}, **options)
    for row, rate in enumerate(rates):
        alone = oc.solve(PROTHERO, (0, 5), [1, 1], params={k: np.full(11, rate)}, **options)
        assert list(batch.y_final[row]) == list(alone.y_final[row])
        assert batch.stats.factorizations[row] == alone.stats.factorizations[row]


def test_it_starts_afresh_after_switches_and_resets():
    system = oc.ODE({x: v, v: -2, w: 1e5 * (sp.Heaviside(t - 1.7) - w)}, time=t)
    bounce = oc.Event(x, direction=-1, reset={v: -v / 2})
    solution = oc.solve(system, (0, 2.6), [1, 0, 0], events=bounce, method="bdf")
    assert solution.t_events[0] == pytest.approx([1, 2, 2.5], abs=1e-6)
    assert solution.y_final[2] == pytest.approx(1)


def test_a_jump_in_an_eager_function_is_resolved():
    solution = oc.solve(
        lambda t, y: (t > 1.234) - y, (0, 3), [1.0], method="bdf", backend="numpy", rtol=1e-8
    )
    assert solution.y_final == pytest.approx(np.exp(-3) + 1 - np.exp(1.234 - 3), abs=3e-7)


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
def test_gradients_through_a_torch_function(gradient):
    matrix = torch.tensor([[-300.0, 1.0], [2.0, -0.5]], dtype=torch.float64)
    y0 = torch.ones(2, dtype=torch.float64, requires_grad=True)
    end = oc.solve(lambda t, y: matrix @ y, (0, 2), y0, method="bdf", rtol=1e-4, gradient=gradient)
    end.y_final[1].backward()
    assert y0.grad.numpy() == pytest.approx(expm(2 * matrix.numpy())[1], rel=1e-3)


def test_its_fixed_steps_are_bdf2():
    found = oc.stability("bdf")
    roots = np.roots([1.5 + 0.7, -2, 0.5])
    assert abs(found(-0.7)) == pytest.approx(abs(roots).max())
    assert found.a_stable


def oscillators(damping, frequency, fading=0.0):
    """Twelve fast modes about a slow path, which is the solution."""
    speeds = frequency * np.linspace(0.5, 1, 12)

    def field(t, y):
        a, b = y[:12] - np.sin(t), y[12:] - np.cos(t)
        rate = 1 + damping * np.exp(-fading * t)
        return np.concatenate(
            [np.cos(t) - rate * a + speeds * b, -np.sin(t) - speeds * a - rate * b]
        )

    return field, np.repeat([0.0, 1.0], 12)


@pytest.mark.parametrize(
    ("damping", "frequency", "methods"),
    [(1e5, 1.0, ("dop853", "bdf")), (300.0, 1e4, ("dop853", "bdf", "radau5"))],
)
def test_auto_takes_it_for_a_large_system_unless_oscillations_hold_it(damping, frequency, methods):
    field, y0 = oscillators(damping, frequency)
    solution = oc.solve(field, (0, 20), y0, t_eval=[20])
    assert solution.y_final == pytest.approx(np.repeat([np.sin(20), np.cos(20)], 12), abs=1e-6)
    assert solution.stats.methods == methods
    assert solution.stats.steps < 5000


def test_auto_leaves_it_when_the_stiffness_ends():
    field, y0 = oscillators(1e6, 0.1, fading=1.0)
    solution = oc.solve(field, (0, 3000), y0, t_eval=[3000])
    assert solution.stats.methods == ("dop853", "bdf", "radau5", "dop853")
    assert solution.y_final == pytest.approx(np.repeat([np.sin(3000), np.cos(3000)], 12), abs=1e-6)


def test_auto_leaves_a_damped_wave_with_radau():
    def string(t, y):
        return np.array([y[1], 101**2 * np.diff(y[0], 2, prepend=0, append=0) - 2 * y[1]])

    shape = np.sin(np.pi * np.arange(1, 101) / 101)
    solution = oc.solve(string, (0, 200), np.array([shape, 0 * shape]), t_eval=[200])
    assert solution.stats.steps < 5000
    assert abs(solution.y_final).max() < 1e-9
