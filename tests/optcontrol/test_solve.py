"""Shapes, spans, outputs, batches and failures."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, v, a = sp.symbols("t x v a")
DECAY = oc.ODE({x: -a * x})
SPRING = oc.ODE({x: v, v: -a * a * x})
BLOW_UP = oc.ODE({x: x**2})


def test_importing_is_light():
    heavy = {"torch", "scipy", "matplotlib"}
    code = f"import sys, optcontrol; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_one_trajectory_keeps_every_step(backend):
    solution = oc.solve(SPRING, (0, 3), {x: 1, "v": 0}, params={a: 2}, backend=backend)
    assert isinstance(solution.y, np.ndarray)
    assert solution.y.shape == (solution.stats.steps + 1, 2)
    assert (solution.t[0], solution.t[-1], solution.t_final) == (0, 3, 3)
    assert solution[x] == pytest.approx(np.cos(2 * solution.t), abs=1e-7)
    assert solution[v**2 + a**2 * x**2] == pytest.approx(4, abs=1e-6)
    assert np.array_equal(solution[x, v], solution.y.T)
    assert solution.status is oc.Status.FINISHED
    assert solution.stats.backend == backend


def test_a_batch_broadcasts_and_keeps_both_ends(backend):
    y0, rates = np.arange(1.0, 4).reshape(3, 1, 1), np.linspace(0, 2, 5)
    solution = oc.solve(DECAY, (0, 1), y0, params={"a": rates}, backend=backend)
    assert solution.y.shape == (2, 3, 5, 1)
    assert solution.t_final.shape == solution.status.shape == solution.stats.steps.shape == (3, 5)
    assert solution[x][-1] == pytest.approx(y0[..., 0] * np.exp(-rates), rel=1e-7)


@pytest.mark.parametrize("xp", [np, torch])
def test_the_kind_and_precision_of_the_input_come_back(xp, backend):
    y0 = xp.ones((2, 1), dtype=xp.float32)
    solution = oc.solve(DECAY, (1e8, 1e8 + 1), y0, params={a: 1}, backend=backend)
    assert (solution.y.dtype, solution.t.dtype) == (xp.float32, xp.float64)
    assert np.asarray(solution.y_final) == pytest.approx(np.exp(-1), rel=1e-4)


def test_rows_take_their_own_steps_whatever_the_lanes_and_threads():
    rates = np.linspace(0.1, 30, 301)
    solutions = [
        oc.solve(SPRING, (0, 20), [1, 0], params={a: rates}, t_eval=[1, 7.5, 20], **options)
        for options in ({"threads": 1}, {"threads": 3}, {"lanes": 1}, {"lanes": 4})
    ]
    assert solutions[0].stats.steps[-1] > 30 * solutions[0].stats.steps[0]
    assert np.array_equal(solutions[0].y, solutions[1].y)
    for solution in solutions:
        assert solution[x] == pytest.approx(np.cos(np.outer([1, 7.5, 20], rates)), abs=1e-5)


def test_threads_may_solve_at_once():
    def end(rate):
        return oc.solve(oc.ODE({x: -a * x**3}), (0, 1), [1], params={a: rate}).y_final[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(end, range(16))) == pytest.approx((1 + 2 * np.arange(16)) ** -0.5)


@pytest.mark.parametrize("style", ["symbolic", "coupled", "rows", "flat"])
def test_one_lively_row_among_many_is_as_accurate_as_alone(style):
    rates = np.zeros((10_000, 1))
    rates[17] = 5
    system, y0, options = {
        "symbolic": (DECAY, [1], {"params": {a: rates[:, 0]}}),
        "coupled": (lambda t, y: -rates * y, np.ones((10_000, 1)), {}),
        "rows": (lambda t, y: -rates * y, np.ones((10_000, 1)), {"batch_dims": 1}),
        "flat": (lambda t, y: -rates[:, 0] * y, np.ones(10_000), {}),
    }[style]
    tolerances = {"method": "dopri5", "rtol": 1e-5, "atol": 1e-8}
    alone = oc.solve(DECAY, (0, 1), [1], params={a: 5}, **tolerances).y_final
    among = oc.solve(system, (0, 1), y0, **options, **tolerances).y_final[17]
    assert abs(among - np.exp(-5)) <= 1.01 * abs(alone - np.exp(-5))


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "llvm"),
        ({}, "torch"),
        ({"method": "rk4", "dt": 0.003}, "llvm"),
        ({"method": "rk4", "dt": 0.003}, "numpy"),
        ({"method": "radau5"}, "numpy"),
    ],
)
def test_rows_have_their_own_spans(options, backend):
    start, end, times = np.array([0, 0.3, 0.5, 1]), np.array([1, 0.6, 0.5, 1.2]), [0, 0.5, 1]
    solution = oc.solve(
        DECAY, (start, end), [1], params={a: 2}, t_eval=times, backend=backend, **options
    )
    s = np.array(times)[:, None]
    expected = np.where((start <= s) & (s <= end), np.exp(-2 * (s - start)), np.nan)
    assert solution[x] == pytest.approx(expected, rel=1e-7, nan_ok=True)
    assert solution.t_final.tolist() == end.tolist()


def test_rows_may_run_in_both_directions(backend):
    solution = oc.solve(DECAY, (0, [-1, 1, 0]), [1], params={a: 1}, backend=backend)
    assert solution.t.tolist() == [[0, 0, 0], [-1, 1, 0]]
    assert solution.y_final[:, 0] == pytest.approx(np.exp([1, -1, 0]))


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        ("auto", "llvm"),
        ("radau5", "llvm"),
        *product(["auto", "dopri5", "rodas4", "radau5"], ["numpy", "torch"]),
    ],
)
def test_degenerate_spans_and_fields(method, backend):
    options = {"method": method, "backend": backend}
    assert oc.solve(oc.ODE({x: 0}), (0, 1), [3], **options).y_final.tolist() == [3]
    still = oc.solve(DECAY, (2, 2), [3], params={a: 1}, **options)
    assert (still.t.tolist(), still.y.tolist()) == ([2], [[3]])
    backward = oc.solve(DECAY, (1, 0), [1], params={a: 1}, t_eval=[1, 0.5, 0], **options)
    assert backward[x] == pytest.approx(np.exp([0, 0.5, 1]))
    brief = oc.solve(DECAY, (0, 1e-9), [1], params={a: 1e9}, **options)
    assert brief.y_final == pytest.approx([np.exp(-1)])


@pytest.mark.parametrize("span", [(0.1, 0.7), (0.7, 0.1)])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "dt": 0.07}, {"method": "rodas4"}])
def test_the_field_is_never_called_outside_the_span(span, options):
    seen = []
    oc.solve(lambda t, y: seen.append(t) or 1.0, span, 0.0, **options)
    assert min(seen) >= 0.1
    assert max(seen) <= 0.7


def test_fixed_steps_are_counted_without_rounding_errors(backend):
    solution = oc.solve(oc.ODE({x: 1}), (0, 0.56), [0], method="euler", dt=0.01, backend=backend)
    assert solution.stats.steps == solution.stats.evaluations == 56
    uneven = oc.solve(oc.ODE({x: 1}), (0, 1), [0], method="euler", dt=0.3, backend=backend)
    assert uneven.t == pytest.approx([0, 0.3, 0.6, 0.9, 1])


@pytest.mark.parametrize("method", ["dop853", "rodas4"])
def test_output_times_do_not_change_the_steps(method):
    def solve(**options):
        return oc.solve(SPRING, (0, 5), [1, 0], params={a: 1}, method=method, **options)

    times = np.linspace(0, 5, 5001)
    sampled = solve(t_eval=times)
    assert sampled.stats.steps == solve().stats.steps
    assert sampled[x] == pytest.approx(np.cos(times), abs=2e-7)


def test_max_step_and_vector_atol(backend):
    options = {"params": {a: 1}, "method": "bosh3", "rtol": 0, "backend": backend}
    capped = oc.solve(SPRING, (0, 1), [1, 0], max_step=0.05, atol=1.0, **options)
    assert np.diff(capped.t).max() <= 0.05 * (1 + 1e-9)
    loose, tight = (
        oc.solve(SPRING, (0, 1), [1, 0], atol=[1e-2, atol], **options) for atol in (1e-2, 1e-7)
    )
    assert tight.stats.steps > 5 * loose.stats.steps


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        ("auto", "llvm"),
        ("auto", "torch"),
        ("tsit5", "numpy"),
        ("radau5", "torch"),
        ("rodas4", "llvm"),
    ],
)
def test_dense_output(method, backend):
    rates, times = np.array([1.0, 2.0, 0.5]), np.linspace(0, 2, 41)
    options = {"method": method, "rtol": 1e-7, "dense": True, "backend": backend}
    solution = oc.solve(SPRING, (0, [2, 2, 1]), [1, 0], params={a: rates}, **options)
    expected = np.where(times[:, None] <= [2, 2, 1], np.cos(np.outer(times, rates)), np.nan)
    assert np.asarray(solution(times))[..., 0] == pytest.approx(expected, abs=3e-6, nan_ok=True)
    backward = oc.solve(SPRING, (0, -2), [1, 0], params={a: 1}, **options)
    assert backward(-1.3) == pytest.approx([np.cos(1.3), np.sin(1.3)], abs=3e-6)
    with pytest.raises(ValueError, match="outside"):
        backward(0.1)


@pytest.mark.parametrize("method", ["auto", "radau5", "rodas4"])
def test_output_between_long_stiff_steps_is_accurate(method):
    system, times = oc.ODE({x: -1e8 * (x - sp.cos(t)) - sp.sin(t)}, time=t), np.linspace(0, 20, 500)
    assert oc.solve(system, (0, 20), [1], method=method, t_eval=times)[x] == pytest.approx(
        np.cos(times), abs=1e-6
    )
    assert oc.solve(system, (0, 20), [1], method=method, dense=True)(times)[:, 0] == pytest.approx(
        np.cos(times), abs=1e-6
    )


def test_auto_switches_row_by_row(backend):
    system = oc.ODE({x: -a * (x - sp.cos(t)) - sp.sin(t)}, time=t)
    rates, times = np.array([1, 1e6, 2, 1e18]), np.linspace(1, 3, 7)
    solution = oc.solve(
        system, (1, 3), [np.cos(1)], params={a: rates}, t_eval=times, backend=backend
    )
    assert solution.stats.methods == ("dop853", "radau5")
    assert solution[x] == pytest.approx(np.tile(np.cos(times), (4, 1)).T, abs=1e-7)
    assert solution.stats.steps.max() < 200


@pytest.mark.parametrize(
    "options", [{}, {"method": "rodas4"}, {"method": "radau5"}, {"method": "rk4", "dt": 0.01}]
)
def test_blow_up_is_an_error_near_its_time(options):
    with pytest.raises(oc.SolverError, match="blows up") as caught:
        oc.solve(BLOW_UP, (0, 2), [1], **options)
    assert caught.value.t == pytest.approx(1, abs=0.05)


def test_failed_rows_can_be_marked_instead(backend):
    y0, options = (
        [[0.1], [1], [np.nan], [-1]],
        {"method": "dopri5", "rtol": 1e-6, "backend": backend},
    )
    solution = oc.solve(BLOW_UP, (0, 2), y0, on_failure="status", **options)
    assert (solution.status < 0).tolist() == [False, True, True, False]
    assert not solution.success
    assert solution[x][-1] == pytest.approx([0.125, np.nan, np.nan, -1 / 3], rel=1e-5, nan_ok=True)
    assert solution.t_final == pytest.approx([2, 1, 0, 2], abs=1e-4)


def test_a_failure_names_its_row_and_pickles():
    with pytest.raises(oc.SolverError, match="row 1") as caught:
        oc.solve(BLOW_UP, (0, 2), [[0.1], [1], [np.nan], [-1]], method="dopri5", rtol=1e-6)
    assert pickle.loads(pickle.dumps(caught.value)).row == 1


def test_nan_at_the_start_is_an_immediate_error(backend):
    with pytest.raises(oc.SolverError, match="y0 is not finite"):
        oc.solve(BLOW_UP, (0, 1), [np.nan], backend=backend)
    with pytest.raises(oc.SolverError, match="not finite at the start"):
        oc.solve(oc.ODE({x: sp.log(x)}), (0, 1), [-1], backend=backend)


def test_nan_in_a_trial_step_only_shrinks_it(backend):
    system = oc.ODE({x: -sp.sqrt(x)})
    solution = oc.solve(system, (0, 1.99), [1], method="dopri5", rtol=1e-3, backend=backend)
    assert solution.stats.rejected > 0
    assert solution.y_final == pytest.approx([0.005**2], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"method": "rk4", "t_eval": [0, 0.5, 1]}, ValueError, "dt="),
        ({"method": "dopri54"}, ValueError, "Did you mean 'dopri5'"),
        ({"method": oc.Stepper}, TypeError, "instance"),
        ({"rtoll": 1e-3}, TypeError, "Did you mean 'rtol'"),
        ({"args": (1,)}, TypeError, "params"),
        ({"backend": "lvm"}, ValueError, "Did you mean 'llvm'"),
        ({"dt": -0.1}, ValueError, "positive"),
        ({"dt": 1e-17}, ValueError, "too small"),
        ({"atol": -1}, ValueError, "negative"),
        ({"atol": [1, 2, 3]}, ValueError, "atol must broadcast"),
        ({"t_eval": [0, 2]}, ValueError, "outside the span"),
        ({"t_eval": [1, 0]}, ValueError, "sorted"),
        ({"t_span": [0, 0.5, 1]}, ValueError, "t_eval"),
        ({"t_span": (0, np.inf)}, ValueError, "finite"),
        ({"y0": [1, 2, 3]}, ValueError, r"\(3,\).*2 states"),
        ({"y0": {x: 1}}, ValueError, "no value for v"),
        ({"params": {}}, ValueError, "parameter a has no value"),
        ({"params": {a: 1, "b": 2}}, ValueError, "Unknown parameter 'b'"),
        ({"params": {a: np.sin}}, TypeError, "Feedback"),
        ({"params": {a: [1, 2]}, "y0": np.ones((3, 2))}, ValueError, "broadcast"),
        ({"system": {x: v}}, TypeError, r"oc\.ODE"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"system": SPRING, "t_span": (0, 1), "y0": [1, 0], "params": {a: 1}} | change
    with pytest.raises(error, match=message):
        oc.solve(**arguments)


def test_an_empty_batch_has_an_empty_solution():
    assert oc.solve(SPRING, (0, 1), np.empty((0, 2)), params={a: 1}).y.shape == (2, 0, 2)


def test_progress_is_shown_on_request(capsys, backend):
    oc.solve(DECAY, (0, 1), [1], params={a: 1}, backend=backend)
    assert not capsys.readouterr().err
    oc.solve(DECAY, (0, 1), [1], params={a: 1}, progress=True, backend=backend)
    assert "100%" in capsys.readouterr().err


def test_systems_and_solutions_pickle():
    y = sp.Function("y")(t)
    system = oc.ODE({y: -a * y})
    solution = oc.solve(system, (0, 1), [1], params={a: 1}, dense=True)
    system, solution = pickle.loads(pickle.dumps((system, solution)))
    assert solution(0.5) == pytest.approx([np.exp(-0.5)])
    assert oc.solve(system, (0, 1), [1], params={a: 1})[y] == pytest.approx(solution[y])


def test_a_solution_plots_its_states():
    import matplotlib.pyplot as plt

    solution = oc.solve(SPRING, (0, 1), [1, 0], params={a: 1})
    lines = solution.plot().get_lines()
    assert [line.get_label() for line in lines] == ["$x$", "$v$"]
    assert lines[1].get_ydata() == pytest.approx(solution[v])
    assert len(oc.solve(lambda t, y: -y, (0, 1), np.ones((3, 2)), batch_dims=1).plot().lines) == 6
    plt.close("all")


def test_a_step_adds_times_in_float64():
    for start in (torch.tensor(1e5), np.float32(1e5)):
        y = oc.step(lambda t, y: 1 + 0 * y, start, torch.zeros(1), 1e-3)
        assert float(y) == pytest.approx(1e-3)


def test_nan_and_overflow_are_not_hidden():
    with pytest.raises(oc.SolverError):
        oc.solve(oc.ODE({x: sp.Heaviside(a)}), (0, 1), [0], params={a: np.nan})
    with pytest.raises(oc.SolverError):
        oc.solve(DECAY, (0, 1), np.ones(1, np.float32), params={a: -100})


def test_a_solution_keeps_the_parameters_that_it_was_solved_with():
    rates = np.array([1.0, 2.0])
    solution = oc.solve(DECAY, (0, 1), [1], params={a: rates})
    rates *= 10
    assert solution[a][0].tolist() == [1, 2]


def test_a_parameter_that_is_a_time_keeps_its_precision(backend):
    system, y0 = oc.ODE({x: sp.cos(t - a)}, time=t), torch.zeros(2, 1)
    solution = oc.solve(system, (1e8 + 3, 1e8 + 4), y0, params={a: 1e8 + 3}, backend=backend)
    assert solution.y_final.numpy() == pytest.approx(np.sin(1), rel=1e-4)
