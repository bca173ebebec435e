"""Narrow pulses in time, which a quiet solution must not step over."""

import numpy as np
import pytest
import sympy as sp
from scipy.integrate import quad
from scipy.special import beta, i0e

import optcontrol as oc

t, x, v, a, w = sp.symbols("t x v a w")
ROOT_PI = np.sqrt(np.pi)
GAUSSIAN = sp.exp(-(((t - a) / w) ** 2))


def area_near(pulse, centre, reach):
    function = sp.lambdify(t, pulse, "math")
    return quad(function, centre - reach, centre + reach, points=[centre], epsabs=1e-14)[0]


QUARTIC = sp.exp(-1e4 * (t**2 - 25) ** 2)
CHIRP = sp.sin(3e4 * (t - 5) ** 2) * sp.exp(-1e4 * (t - 5) ** 2)
# Each pulse with its area from t = 1 to 1 + 10π.
AREAS = {
    "quartic": (QUARTIC, area_near(QUARTIC, 5, 0.01)),
    "expanded": (sp.exp(sp.expand(-(10**4) * (t - 5) ** 2)), ROOT_PI / 100),
    "von Mises train": (sp.exp(-1e4 * (1 - sp.cos(t)), evaluate=False), 10 * np.pi * i0e(1e4)),
    "high power": (sp.sin(t) ** 2000, 10 * beta(1000.5, 0.5)),
    "power by products": (sp.sin(t) ** 60, 10 * beta(30.5, 0.5)),
    "two high powers": ((2 * sp.sin(t) * sp.cos(t)) ** 400, 10 * beta(200.5, 0.5)),
    "Lorentzian train": (1 / (1 + 1e8 * sp.sin(t) ** 2), 10 * np.pi / np.sqrt(1 + 1e8)),
    "train by Mod": (sp.exp(-1e6 * (sp.Mod(t, sp.pi) - 2) ** 2), 10 * ROOT_PI / 1000),
    "cusp": (sp.exp(-1e3 * abs(t - 5)), 2e-3),
    "chirp": (CHIRP, ((np.pi / (1e4 - 3e4j)) ** 0.5).imag),
    "hollow": (1e6 * (t - 5) ** 2 * sp.exp(-1e6 * (t - 5) ** 2), ROOT_PI / 2000),
    "log-normal": (sp.exp(-1e6 * sp.log(t / 5) ** 2) / t, ROOT_PI / 1000),
    "synapse": (
        sp.Piecewise((10**4 * (t - 5) * sp.exp(-(10**4) * (t - 5)), t > 5), (0, True)),
        1e-4,
    ),
}


@pytest.mark.parametrize("name", AREAS)
def test_a_pulse_of_any_shape_is_integrated_in_both_directions(name):
    pulse, area = AREAS[name]
    system, span = oc.ODE({x: pulse}, time=t), (1, 1 + 10 * np.pi)
    assert oc.solve(system, span, [1]).y_final - 1 == pytest.approx(area, abs=3e-7)
    assert 1 - oc.solve(system, span[::-1], [1]).y_final == pytest.approx(area, abs=3e-7)


@pytest.mark.parametrize("method", ["tsit5", "radau5", "rodas4", "gauss4"])
def test_other_methods_find_a_pulse_from_rest(method):
    system = oc.ODE({x: QUARTIC}, time=t)
    end = oc.solve(system, (-100, 100), [0], method=method, rtol=1e-6, backend="numpy").y_final
    assert end == pytest.approx(2 * AREAS["quartic"][1], rel=1e-4)


def test_each_row_has_its_own_place_width_and_span(backend):
    places, widths = np.array([3.0, 40, 70, 70]), np.array([1e-2, 1e-5, 1e-3, 1e-3])
    system = oc.ODE({x: -x * 2 * t * sp.exp(-(((t**2 - a**2) / w) ** 2)) / w}, time=t)
    span, params = ([0, 100, 0, 0], [100, 0, 100, 60]), {a: places, w: 100 * widths}
    ends = oc.solve(system, span, [1], params=params, rtol=1e-6, backend=backend).y_final
    assert ends[:, 0] == pytest.approx(np.exp(ROOT_PI * np.array([-1, 1, -1, 0])), rel=1e-4)


def test_new_parameters_move_the_pulse():
    system = oc.ODE({x: GAUSSIAN / w}, time=t)
    for place, width, area in [(37, 1e-3, 1), (61, 1e-3, 1), (61, 1e-7, 1), (200, 1, 0)]:
        end = oc.solve(system, (0, 100), [1], params={a: place, w: width}).y_final
        assert end == pytest.approx(1 + area * ROOT_PI, abs=1e-5)


def test_a_pulse_at_the_start_is_not_hidden_by_a_slower_component(backend):
    system = oc.ODE({x: -x, v: w * w * t * sp.exp(-w * t)}, time=t)
    ends = oc.solve(system, (0, 1), [1, 1], params={w: [1e4, 1e7]}, backend=backend).y_final
    assert ends[:, 1] == pytest.approx(2)


def test_pulses_that_overlap_share_their_stops():
    system = oc.ODE({x: sum(sp.exp(-((t - 10 - k / 20) ** 2)) for k in range(20))}, time=t)
    solution = oc.solve(system, (0, 50), [1], rtol=1e-4, backend="numpy")
    assert solution.y_final == pytest.approx(1 + 20 * ROOT_PI, rel=1e-4)
    assert solution.stats.steps < 60


def test_the_state_may_be_inside_the_steep_function():
    system = oc.ODE({x: sp.exp(v * 10**4 * (sp.cos(t) - 1) - v**2), v: 0}, time=t)
    end = oc.solve(system, (1, 1 + 4 * np.pi), [1, 1]).y_final[0]
    assert end - 1 == pytest.approx(4 * np.pi * i0e(1e4) / np.e, abs=1e-7)


@pytest.mark.parametrize(
    "force", ["sin(t)", "exp(-t)*cos(3*t)", "exp(sin(t))", "1/(2 + cos(t))", "sqrt(t)", "tanh(t)"]
)
def test_ordinary_forcing_takes_the_steps_that_a_callable_takes(force):
    force, options = sp.sympify(force), {"rtol": 1e-5, "backend": "numpy"}
    function = sp.lambdify(t, force, "math")
    symbolic = oc.solve(oc.ODE({x: v, v: force - x}, time=t), (0, 20), [1, 0], **options)
    plain = oc.solve(lambda s, y: [y[1], function(s) - y[0]], (0, 20), [1, 0], **options)
    assert symbolic.t == pytest.approx(plain.t)


def test_a_terminal_event_may_end_a_long_gentle_span():
    system, stop = oc.ODE({x: 1 / (2 + sp.cos(t))}, time=t), 2 * np.pi / np.sqrt(3)
    solution = oc.solve(system, (0, 1e9), [0], events=oc.Event(x - stop, terminal=True))
    assert solution.t_final == pytest.approx(2 * np.pi)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_terminal_event_may_end_a_span_with_endless_pulses(sign):
    system, area = oc.ODE({x: sign * sp.sin(t) ** 2000}, time=t), beta(1000.5, 0.5)
    event, span = oc.Event(x - a * area, terminal=True), (0, sign * 1e9)
    solution = oc.solve(system, span, [0], events=event, params={a: 9.5})
    assert solution.t_final == pytest.approx(sign * 9.5 * np.pi)


def test_mild_forcing_in_each_row():
    rate = sp.exp(a * sp.cos(w * t)) + w / (1 + a * sp.sin(w * t))
    depths = np.linspace(0.1, 0.7, 5)
    options = {"params": {a: depths, w: np.arange(1, 6)}, "backend": "numpy", "rtol": 1e-6}
    ends = oc.solve(oc.ODE({x: rate}, time=t), (0, 2 * np.pi), [0], **options).y_final[:, 0]
    means = np.i0(depths) + np.arange(1, 6) / np.sqrt(1 - depths**2)
    assert ends == pytest.approx(2 * np.pi * means, rel=1e-5)


def test_a_moderate_peak_holds_a_loose_tolerance():
    system, phases = oc.ODE({x: 1 / (1 + 0.9 * sp.sin(t - a))}, time=t), np.arange(20.0)
    ends = oc.solve(system, (0, 20 * np.pi), [0], params={a: phases}, rtol=1e-3).y_final
    assert ends == pytest.approx(20 * np.pi / np.sqrt(1 - 0.81), rel=0.03)


def test_steep_mild_and_undefined_rows_share_a_batch():
    system = oc.ODE({x: sp.exp(a * (sp.cos(w * t) - 1))}, time=t)
    params = {a: np.array([1, 1e6, 2, 1e4]), w: [1, 2, np.nan, 3]}
    solution = oc.solve(system, (1, 1 + 2 * np.pi), [1], params=params, on_failure="status")
    assert solution.status[2] < 0
    areas = 2 * np.pi * i0e(params[a][[0, 1, 3]])
    assert solution.y_final[[0, 1, 3], 0] - 1 == pytest.approx(areas, abs=1e-7)


@pytest.mark.parametrize("sharpness", [1e4, np.array([1e4, 2e4, 3e4])])
@pytest.mark.parametrize("wave", [sp.cos(t), sp.cos(2 * t + sp.sin(t))])
def test_rows_far_apart_in_time_find_their_own_pulses(wave, sharpness):
    system = oc.ODE({x: sp.exp(a * (wave - 1))}, time=t)
    starts, options = 1 + 2 * np.pi * np.array([0, 1e5, 3e5]), {"params": {a: sharpness}}
    apart = oc.solve(system, (starts, starts + 2 * np.pi), [1], **options).y_final
    together = oc.solve(system, (1, 1 + 2 * np.pi), np.ones((3, 1)), **options).y_final
    assert together.min() > 1.01
    assert apart == pytest.approx(together, abs=1e-6)


@pytest.mark.parametrize("speed", [0, 1])
@pytest.mark.parametrize(("place", "width"), [(50, 1), (50, 0.1), (31.7, 0.5), (83.3, 0.2)])
def test_a_callable_at_rest_or_coasting_feels_a_pulse(place, width, speed, traced_or_eager):
    def field(s, y):
        return [y[1], np.exp(-(((s - place) / width) ** 2))]

    end = oc.solve(field, (0, 100), [0, speed], backend=traced_or_eager).y_final
    assert end[1] - speed == pytest.approx(width * ROOT_PI, rel=1e-5)


def test_the_rows_of_a_callable_are_watched_in_any_unit_of_time(traced_or_eager):
    spans = np.array([[1e-9], [-1e6]])

    def field(s, y):
        return np.exp(-((200 * (s / spans - 0.4)) ** 2)) * 200 / spans

    ends = oc.solve(
        field, (0, spans[:, 0]), np.ones((2, 1)), batch_dims=1, backend=traced_or_eager
    ).y_final
    assert ends == pytest.approx(1 + ROOT_PI)


@pytest.mark.parametrize(("end", "most"), [(1e-3, 1), (0.5, 4), (1e12, 110)])
def test_a_short_span_and_a_long_steady_state_take_few_steps(end, most, traced_or_eager):
    solution = oc.solve(lambda s, y: -y, (0, end), 1.0, backend=traced_or_eager)
    assert solution.y_final == pytest.approx(np.exp(-end))
    assert solution.stats.steps <= most


@pytest.mark.parametrize("speed", [0, 1])
def test_a_quiet_callable_keeps_within_a_small_budget_of_steps(speed, traced_or_eager):
    end = oc.solve(
        lambda s, y: speed + 0 * y, (0, 10), 0.0, max_steps=20, backend=traced_or_eager
    ).y_final
    assert end == pytest.approx(10 * speed)


def test_a_stiff_run_over_many_decades_is_not_held_back():
    def robertson(s, y):
        first, second, third = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return [third - first, first - second - third, second]

    times = oc.solve(robertson, (0, 1e11), [1, 0, 0], rtol=1e-4).t
    assert np.count_nonzero(times > 1e10) < 10


SPIKES = {
    "Gaussian": (2 * sp.exp(-1e8 * (t - 5) ** 2), 5 + np.array([-1e-4, 1e-4]) * np.log(2) ** 0.5),
    "train": (
        2 / (1 + 1e10 * sp.cos(t) ** 2),
        (np.pi * np.array([[0.5], [1.5], [2.5]]) + [-1e-5, 1e-5]).ravel(),
    ),
    "box": (2 * sp.Heaviside(t - 5) - 2 * sp.Heaviside(t - 5.0001), [5, 5.0001]),
    "triangle": (sp.Max(0, 2 - 1e5 * abs(t - 5)), [5 - 1e-5, 5 + 1e-5]),
}


@pytest.mark.parametrize("steps", [{}, {"method": "rk4", "dt": 0.7}])
@pytest.mark.parametrize("name", SPIKES)
def test_a_spike_in_an_event_function_is_found(name, steps):
    spike, times = SPIKES[name]
    solution = oc.solve(oc.ODE({x: 0}, time=t), (0, 10), [1], events=spike - x, **steps)
    assert solution.t_events[0] == pytest.approx(times, abs=1e-10, rel=0)


def test_a_spike_stops_each_row_at_its_own_time():
    event, places = oc.Event(sp.E * GAUSSIAN - x, terminal=True), np.array([2.0, 7.0])
    params = {a: places, w: 1e-6}
    solution = oc.solve(oc.ODE({x: 0}, time=t), (10, 0), [1], events=event, params=params)
    assert solution.t_final == pytest.approx(places + 1e-6, abs=1e-12, rel=0)
