"""Every entry point reads labels, times, masks and complex values alike."""

import datetime
import math

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.compat.scipy import odeint
from optcontrol.integrate.posing import problem as posing

x, v, u, k = sp.symbols("x v u k")
SPRING = oc.ODE({x: v, v: -x})
DECAY = oc.ODE({x: -k * x})
TURNED = [math.cos(1), -math.sin(1)]


class Series:
    """As pandas's: no Mapping, and an array of its values to all but `items`."""

    ndim = 1

    def __init__(self, data, index=None):
        self.labels = index or list(data if isinstance(data, dict) else range(len(data)))
        self.values = (
            np.stack(list(data.values()), -1) if isinstance(data, dict) else np.array(data)
        )

    def items(self):
        return zip(self.labels, self.values.T, strict=True)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)

    def __iter__(self):
        return iter(self.values)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        raise ValueError("The truth value is ambiguous.")

    def tolist(self):
        return self.values.tolist()


class DataFrame(Series):
    ndim = 2


def steering(initial=None, **options):
    options = {"t_span": (0, 1), "initial": initial} | options
    return oc.ControlProblem({x: v, v: u}, [u], x**2 + u**2, **options)


def scaled():
    return oc.ControlProblem({x: k * u}, [u], x**2 + u**2, t_span=(0, 1), initial=[1])


@pytest.fixture(scope="module")
def problem():
    return steering()


@pytest.fixture(scope="module")
def value_functions(problem):
    return oc.lqr(problem), oc.solve_hjb(problem, {x: (-2, 2, 11), v: (-2, 2, 11)})


@pytest.fixture(params=[{"v": 0, "x": 1}, {v: 0.0, x: 1.0}, [1, 0]], ids=str)
def state(request):
    """x = 1 and v = 0."""
    return Series(request.param)


def test_solve_and_step_read_labels(state):
    assert oc.solve(SPRING, (0, 1), state).y_final == pytest.approx(TURNED)
    assert oc.step(SPRING, 0, state, 0.5, method="euler") == pytest.approx([1, -0.5])


def test_optimize_reads_labels(state, problem):
    for best in (oc.optimize(problem, initial=state), oc.optimize(steering(state))):
        assert [best[x][0], best[v][0]] == pytest.approx([1, 0], abs=1e-9)


def test_value_functions_read_labels(state, problem, value_functions):
    for value in value_functions:
        assert value(0, state) == value(0, [1, 0]) != value(0, [0, 1])
        assert value.policy(0, state) == value.policy(0, [1, 0])
    assert problem.pontryagin().control(0, state, state) == [0]


def test_an_expansion_reads_labels(state):
    cubic = oc.ControlProblem({x: v, v: u - x**3}, [u], x**2 + u**2, t_span=(0, 1))
    for point in (state, lambda t: state):
        assert oc.linearize(cubic, point, [1]).at(0).A[1, 0] == pytest.approx(-3)


def test_solve_bvp_reads_labels(state):
    assert oc.solve_bvp(SPRING, (0, 1), state, {}).y[-1] == pytest.approx(TURNED)
    # Which of the two solutions v = ±1 is found depends on the guess.
    system, ends = oc.ODE({x: 0, v: 0}), ({(x - v) ** 2: 1}, {x + v: 0})
    for guess in (state, lambda t: state):
        assert oc.solve_bvp(system, (0, 1), *ends, guess=guess).y[0] == pytest.approx([0.5, -0.5])


def test_columns_are_states(value_functions):
    for table in (DataFrame({"v": [0, 0], "x": [1, 2]}), DataFrame([[1, 0], [2, 0]])):
        assert oc.solve(SPRING, (0, 1), table).y_final == pytest.approx(np.outer([1, 2], TURNED))
        for value in value_functions:
            assert value(0, table).tolist() == value(0, [[1, 0], [2, 0]]).tolist()
        system, ends = oc.ODE({x: 0, v: 0}), ({(x - v) ** 2: 1}, {x + v: 0})
        assert oc.solve_bvp(system, (0, 1), *ends, guess=table, mesh=[0, 1]).y[0, 0] > 0


def test_parameters_and_final_values_are_read_by_label():
    params = Series({"k": 2.0})
    assert oc.solve(DECAY, (0, 1), [1], params=params).y_final == pytest.approx(math.exp(-2))
    found = oc.solve_bvp(DECAY, (0, 1), {x: 1}, {}, params=params)
    assert found.y[-1] == pytest.approx(math.exp(-2))
    assert oc.optimize(scaled(), params=params).cost == pytest.approx(math.tanh(2) / 2)
    assert steering(final=Series({"v": 3})).final == {v: 3}


@pytest.mark.parametrize(
    ("index", "message"), [(["x", "x"], "twice"), (["x", "w"], "w"), ([1, 0], "1")]
)
def test_labels_that_are_not_the_states_are_refused(index, message, problem, value_functions):
    state = Series([1.0, 0.0], index)
    for read in (
        lambda: oc.solve(SPRING, (0, 1), state),
        lambda: oc.optimize(problem, initial=state),
        lambda: value_functions[0](0, state),
        lambda: oc.solve_bvp(SPRING, (0, 1), state, {}),
    ):
        with pytest.raises(ValueError, match=message):
            read()


def decay(t, y, rate=1.0):
    return -y * rate


TAKE_TIMES = {
    "Signal": lambda times: oc.Signal(times, [0, 1]),
    "a Signal's reading": lambda times: oc.Signal([0, 1e20], [0, 1])(times),
    "span": lambda times: oc.solve(SPRING, times, [1, 0]),
    "t_eval": lambda times: oc.solve(decay, (0, 1), 1.0, t_eval=times),
    "breakpoints": lambda times: oc.solve(decay, (0, 1), 1.0, breakpoints=times),
    "dt": lambda times: oc.solve(decay, (0, 1), 1.0, dt=times[1]),
    "max_step": lambda times: oc.solve(decay, (0, 1), 1.0, max_step=times[1]),
    "step": lambda times: oc.step(decay, 0, 1.0, times[1]),
    "dense": lambda times: oc.solve(decay, (0, 1), 1.0, dense=True)(times),
    "solve_bvp": lambda times: oc.solve_bvp(SPRING, times, {x: 0}, {x: 1}),
    "ControlProblem": lambda times: steering(t_span=times),
    "Free": lambda times: oc.Free(*times),
    "lqr": lambda times: oc.lqr(0, 1, 1, 1, t_span=times),
    "a value function": lambda times: oc.lqr(0, 1, 1, 1)(times[1], [1]),
    "solve_ivp": lambda times: oc.solve_ivp(decay, times, [1.0]),
    "odeint": lambda times: odeint(decay, [1.0], times, tfirst=True),
}
TIMES = [
    np.array([0, 1], "timedelta64[ns]"),
    np.array([0, 1], "datetime64[ns]"),
    [0, np.timedelta64(1, "us")],
    [datetime.timedelta(0), datetime.timedelta(seconds=1)],
    np.array([datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (1, 2)]),
]


@pytest.mark.parametrize("entry", TAKE_TIMES)
def test_dates_and_durations_are_refused_with_the_way_to_numbers(entry):
    for times in TIMES:
        with pytest.raises(TypeError, match=r"np\.timedelta64\(1, 's'\)"):
            TAKE_TIMES[entry](times)


TAKE_REALS = {
    "a Signal's values": lambda pair: oc.Signal([0, 1], pair),
    "a Signal's rows": lambda pair: oc.Signal([0, 1], [pair, pair]),
    "a Signal's times": lambda pair: oc.Signal(pair, [0, 1]),
    "a parameter": lambda pair: oc.solve(DECAY, (0, 1), [1], params={k: pair}),
    "one parameter": lambda pair: oc.solve(DECAY, (0, 1), [1], params={k: pair[1]}),
    "a callable's parameter": lambda pair: oc.solve(decay, (0, 1), [1, 1], params={"rate": pair}),
    "a state": lambda pair: oc.solve(SPRING, (0, 1), pair),
    "a batch": lambda pair: oc.solve(SPRING, (0, 1), [[pair, pair]]),
    "a named state": lambda pair: oc.solve(SPRING, (0, 1), {x: pair, v: 0}),
    "a span": lambda pair: oc.solve(SPRING, pair, [1, 0]),
    "a problem's state": lambda pair: oc.optimize(steering(pair)),
    "a problem's named state": lambda pair: oc.optimize(steering({x: pair[1], v: 0})),
    "a final value": lambda pair: oc.optimize(steering([0, 0], final={x: pair[1]})),
    "optimize's state": lambda pair: oc.optimize(steering(), initial=pair),
    "optimize's named state": lambda pair: oc.optimize(steering(), initial={x: pair[1], v: 0}),
    "optimize's parameter": lambda pair: oc.optimize(scaled(), params={k: pair[1]}),
    "optimize's guess": lambda pair: oc.optimize(steering([1, 0]), guess={x: pair}),
    "lqr's matrix": lambda pair: oc.lqr([[0, 1], [0, 0]], pair, 1, 1),
    "lqr's state": lambda pair: oc.lqr([[0, 1], [0, 0]], [0, 1], 1, 1)(0, pair),
    "a condition": lambda pair: oc.solve_bvp(SPRING, (0, 1), {x: 0}, {x: pair[1]}),
    "a callable's condition": lambda pair: oc.solve_bvp(decay, (0, 1), {0: pair[1]}, {}, guess=[1]),
    "solve_bvp's guess": lambda pair: oc.solve_bvp(SPRING, (0, 1), {x: 0}, {x: 1}, guess=pair),
}


@pytest.mark.parametrize("entry", TAKE_REALS)
def test_masked_entries_are_refused(entry):
    with pytest.raises(ValueError, match="masked"):
        TAKE_REALS[entry](np.ma.array([0.5, 1.0], mask=[False, True]))


@pytest.mark.parametrize("entry", TAKE_REALS)
def test_complex_values_are_refused(entry):
    for pair in (np.array([0.5, 1 + 1j]), [0.5, 1 + 1j], np.array([0.5, 1 + 1j], object)):
        with pytest.raises((TypeError, ValueError), match=r"complex|real"):
            TAKE_REALS[entry](pair)


def test_a_complex_tensor_is_no_signal_and_a_masked_array_no_callable_s_state():
    with pytest.raises(ValueError, match="complex"):
        oc.Signal([0, 1], torch.tensor([0, 1j]))
    for solve in (oc.solve, oc.solve_ivp):
        with pytest.raises(ValueError, match="masked"):
            solve(decay, (0, 1), np.ma.masked_greater([1.0, 2.0], 1))


def test_an_array_with_nothing_masked_is_its_data():
    whole = np.ma.masked_invalid([1.0, 0.0])
    assert oc.Signal([0, 1], whole)(0.25) == 0.75
    final = oc.solve(SPRING, (0, 1), whole).y_final
    assert type(final) is np.ndarray
    assert final == pytest.approx(TURNED)


@pytest.mark.parametrize("options", [{}, {"t_eval": [1]}, {"dense": True}, {"backend": "numpy"}])
def test_a_step_far_too_short_is_refused_at_once(options):
    for system, y0 in ((SPRING, [1, 0]), (SPRING, [[1, 0], [0, 1]]), (decay, 1.0)):
        with pytest.raises(ValueError, match=r"needs 1e\+12 steps, but the limit, max_steps, is"):
            oc.solve(system, (1, 0), y0, method="rk4", dt=1e-12, **options)
    with pytest.raises(ValueError, match="max_steps"):
        oc.solve_ivp(decay, (0, 1), [1.0], dt=1e-12)


def test_memory_limits_only_the_steps_that_are_kept(monkeypatch):
    monkeypatch.setattr(posing, "_memory", lambda: 2**24)
    monkeypatch.setattr(posing, "_MOST_KEPT_NUMBERS", 2**20)
    with pytest.raises(ValueError, match=r"memory.*t_eval"):
        oc.solve(SPRING, (0, 1), [1, 0], method="euler", dt=1e-6)
    long = oc.solve(SPRING, (0, 1), [1, 0], method="euler", dt=1e-6, t_eval=[1])
    assert long.y_final == pytest.approx(TURNED)


def test_an_event_or_max_steps_may_end_a_span_of_too_many_steps():
    options = {"method": "rk4", "dt": 1e-2}
    ended = oc.solve(SPRING, (0, 1e10), [1, 0], events=oc.Event(x, terminal=True), **options)
    assert ended.t_final == pytest.approx(math.pi / 2)
    with pytest.raises(oc.SolverError, match="10 steps"):
        oc.solve(SPRING, (0, 1e10), [1, 0], max_steps=10, **options)
