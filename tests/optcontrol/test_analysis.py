"""Observed orders and work–precision comparisons."""

import math

import numpy as np
import pytest
import sympy as sp
from matplotlib.figure import Figure

import optcontrol as oc

t, x, q, p = sp.symbols("t x q p")
LOGISTIC = oc.ODE({x: x * (1 - x)}), (0, 4), [0.1]
LOGISTIC_END = 1 / (1 + 9 * math.exp(-4))


@pytest.mark.parametrize(
    "name",
    ["euler", "heun", "rk4", "dopri5", "dop853", "radau5", "yoshida4", "verlet", "imex_euler"],
)
def test_the_default_problem_shows_the_order(name):
    assert oc.observed_order(name) == pytest.approx(oc.methods()[name].order, abs=0.4)


def test_order_on_a_given_problem():
    pendulum = oc.Hamiltonian(p**2 / 2 - sp.cos(q), [q], [p])
    assert oc.observed_order("yoshida6", pendulum, (0, 5), [1, 0]) == pytest.approx(6, abs=0.1)
    assert oc.observed_order("heun", *LOGISTIC, exact=LOGISTIC_END) == pytest.approx(2, abs=0.05)
    backward = oc.observed_order("rk4", lambda t, y: 1j * t * y, (2, 0), np.array([1j, 2]))
    assert backward == pytest.approx(4, abs=0.1)


def test_order_is_measured_and_not_read_from_the_traits():
    class FrozenTime(oc.Stepper):
        traits = oc.Traits(order=2)

        def step(self, f, t, y, dt):
            return y + dt * f(t, y + dt / 2 * f(t, y))

    assert oc.observed_order(FrozenTime()) == pytest.approx(1, abs=0.05)
    assert oc.observed_order(FrozenTime(), *LOGISTIC) == pytest.approx(2, abs=0.05)


def test_steps_that_are_unstable_at_first_do_not_count():
    stiff = oc.ODE({x: -2000 * (x - sp.cos(t))}, time=t)
    assert oc.observed_order("euler", stiff, (0, 2), [0]) == pytest.approx(1, abs=0.05)


def test_an_order_that_cannot_be_seen_is_refused():
    with pytest.raises(ValueError, match="rounding"):
        oc.observed_order("rk4", oc.ODE({x: t}, time=t), (0, 1), [0])
    with pytest.raises(TypeError, match="all of system"):
        oc.observed_order("rk4", LOGISTIC[0])
    with pytest.raises(TypeError, match="dt="):
        oc.observed_order("rk4", dt=0.1)


def test_fixed_steps_have_the_error_and_cost_of_the_closed_form():
    result = oc.work_precision(oc.ODE({x: -x}), (0, 1), [1], ["euler", "heun"], dt=[0.1, 0.01])
    for m in result.measurements:
        steps, stages = round(1 / m.setting), 1 + (m.method == "heun")
        factor = 1 - m.setting + (stages - 1) * m.setting**2 / 2
        assert m.error == pytest.approx(abs(factor**steps - math.exp(-1)), rel=1e-6)
        assert (m.steps, m.evaluations) == (steps, stages * steps)
    header, *rows = (line.split() for line in str(result).splitlines())
    assert header == ["method", "dt", "error", "seconds", "evaluations", "steps"]
    assert [row[:3] for row in rows[:2]] == [
        ["euler", "0.1", "1.92e-02"],
        ["euler", "0.01", "1.85e-03"],
    ]


def test_tolerances_labels_and_the_plot():
    methods = {
        "low": "bosh3",
        "mine": oc.RungeKutta([[], [2 / 3]], [1 / 4, 3 / 4]),
        "high": "dop853",
    }
    result = oc.work_precision(*LOGISTIC, methods, rtol=[1e-4, 1e-9], exact=LOGISTIC_END)
    groups = result.by_method()
    for loose, tight in groups.values():
        assert tight.error < 1e-6
        assert tight.error < loose.error
    assert groups["high"][1].evaluations < groups["low"][1].evaluations
    ax = result.plot("evaluations", ax=Figure().subplots())
    assert [line.get_label() for line in ax.lines] == list(methods)
    assert ax.lines[0].get_xydata().tolist() == [[m.error, m.evaluations] for m in groups["low"]]
    with pytest.raises(ValueError, match="seconds"):
        result.plot("second")


def test_a_failure_is_a_row_of_the_table():
    stiff = oc.ODE({x: -1e6 * (x - sp.cos(t))}, time=t)
    result = oc.work_precision(stiff, (0, 1), [0], ["bosh3", "rodas4"], rtol=1e-4, max_steps=500)
    explicit, implicit = result.measurements
    assert "500 steps" in explicit.failure
    assert implicit.error < 1e-3
    assert str(result).splitlines()[1].endswith("failed")


def test_bad_comparisons():
    with pytest.raises(ValueError, match="not both"):
        oc.work_precision(*LOGISTIC, ["rk4"], rtol=[1e-3], dt=[0.1])
    with pytest.raises(ValueError, match="at least one"):
        oc.work_precision(*LOGISTIC, [])
    with pytest.raises(ValueError, match="2 components"):
        oc.work_precision(*LOGISTIC, ["euler"], dt=0.1, exact=[1, 2])
