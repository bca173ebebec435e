"""Controllers of the step size."""

from dataclasses import dataclass

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v = sp.symbols("t x v")
OSCILLATOR = oc.ODE({x: v, v: -x})


@dataclass
class Geometric:
    factor: float

    def start(self):
        return (0.0,)

    def adapt(self, ops, memory, error, order):
        return ops.where(memory[0] < 3, self.factor, 1.0), (memory[0] + 1,)


def test_a_controller_sets_the_steps_and_keeps_its_memory(backend):
    controller = Geometric(2.0)
    for controller.factor in (2.0, 1.5):
        solution = oc.solve(
            OSCILLATOR, (0, 1), [1, 0], controller=controller, first_step=0.01, backend=backend
        )
        expected = 0.01 * controller.factor ** np.array([0, 1, 2, 3, 3, 3])
        assert np.diff(solution.t)[:6] == pytest.approx(expected)


def test_a_reckless_controller_cannot_pass_a_bad_step():
    solution = oc.solve(OSCILLATOR, (0, 9), [1, 0], controller=Geometric(1e3), first_step=0.1)
    assert solution.y_final == pytest.approx([np.cos(9), -np.sin(9)], abs=1e-7)


@pytest.mark.parametrize("method", ["auto", "rk4", "radau5", "kencarp4"])
def test_pid_meets_the_tolerance(method):
    options = {"method": method, "rtol": 1e-8, "dense": True, "controller": oc.PID(d=0.05)}
    solution = oc.solve(lambda t, y: [y[1], -y[0]], (0, 9), [1.0, 0.0], **options)
    assert solution.stats.backend == "llvm"
    assert solution(7.7) == pytest.approx([np.cos(7.7), -np.sin(7.7)], abs=3e-7)


def test_the_pi_rule_steadies_steps_that_stability_limits():
    system = oc.ODE({x: -2000 * (x - sp.cos(t)), v: x - v}, time=t)
    elementary, pi = (
        oc.solve(system, (0, 2), [0, 0], method="dopri5", rtol=1e-4, controller=rule).stats
        for rule in (oc.PID(p=0, i=1), oc.PID())
    )
    assert pi.rejected < 10 < elementary.rejected / 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"controller": oc.PID}, TypeError, "start and adapt"),
        ({"controller": oc.PID(), "dt": 0.1}, ValueError, "adaptive steps"),
        ({"controller": oc.PID(), "method": "bdf"}, ValueError, "its own steps"),
    ],
)
def test_a_controller_that_would_not_act_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        oc.solve(OSCILLATOR, (0, 1), [1, 0], **options)
    with pytest.raises(ValueError, match="i positive"):
        oc.PID(i=0)
