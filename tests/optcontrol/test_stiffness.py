"""When `auto` hands a row to its stiff method, and back."""

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.integrate.stepsize import stiffness


def spiral(t, y, damping):
    x, v = y - 1
    return [-damping * x + v, -x - damping * v]


@pytest.mark.parametrize("rtol", [1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize(
    ("field", "params", "rest"),
    [
        (lambda t, y: [1 - y[0] * y[1], y[0] * y[1] - 2 * y[1]], {}, [2, 0.5]),
        (lambda t, y: [y[0] * (1 - y[0] / 5 - y[1]), y[1] * (y[0] - 1)], {}, [1, 0.8]),
        *((spiral, {"damping": damping}, [1, 1]) for damping in (1.0, 0.2, 0.05)),
    ],
)
def test_a_spiral_into_equilibrium_takes_few_steps(field, params, rest, rtol):
    solution = oc.solve(field, (0, 1e9), [1.5, 1], params=params, rtol=rtol)
    assert solution.y_final == pytest.approx(rest, rel=rtol)
    assert solution.stats.steps < 2000


@pytest.mark.parametrize("rtol", [1e-2, 1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize("frequency", [0.01, 1.0, 100.0])
def test_an_oscillation_that_matters_stays_explicit(frequency, rtol):
    def oscillator(t, y):
        return [y[1], -(frequency**2) * y[0]]

    def van_der_pol(t, y):
        return frequency * np.array([y[1], (1 - y[0] ** 2) * y[1] - y[0]])

    for field in (oscillator, van_der_pol):
        assert len(oc.solve(field, (0, 1000 / frequency), [2, 0], rtol=rtol).stats.methods) == 1


t, x, v, w, a, b, k = sp.symbols("t x v w a b k")


def relaxing(rate):
    """From (2, 1, 0), x relaxes at this rate to cos t, which v is too."""
    return oc.ODE({x: -rate * (x - sp.cos(t)) - sp.sin(t), v: w, w: -v}, time=t)


def test_a_slow_approach_to_equilibrium_takes_few_steps(backend):
    system = oc.ODE({a: 1 - a * b, b: a * b - 2 * b})
    solution = oc.solve(system, (0, 1e9), [1, 1], backend=backend)
    assert solution.y_final == pytest.approx([2, 0.5], rel=1e-8)
    assert solution.stats.steps < 300


@pytest.mark.parametrize(("end", "backend"), [(60, "llvm"), (-60, "llvm"), (-60, "numpy")])
def test_a_problem_that_is_stiff_at_first_returns_to_the_explicit_method(end, backend):
    system = relaxing(a * sp.exp(-4 * t**2))
    times = np.linspace(end / 60, end, 60)
    options = {"params": {a: np.sign(end) * 1e5}, "t_eval": times, "backend": backend}
    solution = oc.solve(system, (0, end), [2, 1, 0], **options)
    assert solution.stats.methods == ("dop853", "radau5", "dop853")
    assert solution[x] == pytest.approx(np.cos(times), abs=1e-6)
    assert solution.stats.steps < 800  # radau5 takes twice as many


@pytest.mark.parametrize(
    ("rtol", "explicit", "traced_or_eager"), [(1e-8, "dop853", "auto"), (1e-5, "tsit5", "numpy")]
)
def test_it_can_turn_stiff_again(rtol, explicit, traced_or_eager):
    def field(t, y):
        rate = 1e5 * np.exp(-200 * np.sin(np.pi * t / 400) ** 2)
        return [-rate * (y[0] - np.cos(t)) - np.sin(t), y[2], -y[1]]

    options = {"rtol": rtol, "backend": traced_or_eager, "events": lambda t, y: y[1]}
    solution = oc.solve(field, (0, 420), [2, 1, 0], **options)
    assert solution.stats.methods == (explicit, "radau5") * 2
    assert solution.t_events[0] == pytest.approx(np.pi * np.arange(0.5, 134), abs=300 * rtol)


def test_each_row_switches_for_itself():
    system, rates = relaxing(a * sp.exp(-k * t)), {a: [1, 1e5, 1e5, 1e5, 1], k: [1, 5, 0, 1, 0]}
    batch = oc.solve(system, (0, 100), [2, 1, 0], params=rates, lanes=2)
    assert batch.stats.methods == ("dop853", "radau5")
    assert batch[v][-1] == pytest.approx(np.cos(100), abs=1e-6)
    for row, params in enumerate(zip(*rates.values(), strict=True)):
        alone = oc.solve(system, (0, 100), [2, 1, 0], params=dict(zip(rates, params, strict=True)))
        assert batch.stats.steps[row] == pytest.approx(alone.stats.steps, rel=0.02)
        assert len(alone.stats.methods) == [1, 3, 2, 3, 1][row]


def test_the_rows_of_an_eager_batch_switch_for_themselves():
    system = relaxing(a * sp.exp(-k * t))
    options = {"params": {a: [1, 1e5, 1e5], k: [1, 5, 0]}, "rtol": 1e-7, "lanes": 2}
    eager, compiled = (
        oc.solve(system, (0, 50), [2, 1, 0], backend=name, **options) for name in ("numpy", "llvm")
    )
    assert eager[v][-1] == pytest.approx(np.cos(50), abs=1e-5)
    assert eager.stats.steps == pytest.approx(compiled.stats.steps, rel=0.05)
    assert eager.stats.steps[1] < 0.7 * eager.stats.steps[2]


def test_a_checkpointed_gradient_passes_through_a_return(monkeypatch):
    for name in ("_STIFF_COUNT", "_INTERVAL", "_WAIT", "_STEPS_TO_GO"):
        monkeypatch.setattr(stiffness, name, 3.0)  # the usual ones take 500 steps to return

    def field(t, y):
        return torch.stack([-1e3 * torch.exp(-20 * t) * (y[0] - y[1]), y[2], -y[1]])

    y0 = torch.tensor([1.0, 1, 0], dtype=torch.float64, requires_grad=True)
    solution = oc.solve(field, (0, 2), y0, rtol=5e-7, gradient="checkpoint")
    assert solution.stats.methods == ("dop853", "radau5", "dop853")
    (found,) = torch.autograd.grad(solution.y_final[1], y0)
    assert found.tolist() == pytest.approx([0, np.cos(2), np.sin(2)], abs=1e-5)


@pytest.mark.parametrize("rtol", [1e-3, 1e-6, 1e-8])
def test_relaxation_oscillations_do_not_thrash(rtol):
    system = oc.ODE({x: v, v: 1000 * (1 - x**2) * v - x})
    auto, stiff = (
        oc.solve(system, (0, 1e5), [2, 0], method=method, rtol=rtol).stats
        for method in ("auto", "radau5")
    )
    assert len(auto.methods) <= 6  # in 120 jumps
    assert auto.steps < 1.01 * stiff.steps
