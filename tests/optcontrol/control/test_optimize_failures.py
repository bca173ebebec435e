"""`optimize` on problems with no minimum, on bad arguments, and when it is interrupted."""

import signal

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc
from optcontrol.control.trajectory.transcription.program import NonlinearProgram

t, x, y, v, u, w, r = sp.symbols("t x y v u w r")


def scalar(rate, running_cost, **stated):
    stated = {"initial": [0], "t_span": (0, 1), "time": t} | stated
    return oc.ControlProblem({x: rate}, [u], running_cost, **stated)


SPRING = scalar(u, u**2 - x**2, initial=[1])
PLAIN = scalar(u, r * u**2 + x**2, initial=[1], bounds={u: (-r, r)})


def test_an_unreachable_target_fails_with_its_residual():
    problem = scalar(0, u**2, final={x: 1})
    with pytest.raises(oc.SolverError, match=r"infeasible.*residual of 1,.*final condition"):
        oc.optimize(problem)
    result = oc.optimize(problem, on_failure="status")
    assert (result.status, result.success) == (oc.Outcome.INFEASIBLE, False)
    assert result.residuals.defect + result.residuals.boundary == pytest.approx(1, rel=1e-3)


def test_too_little_time_is_infeasible():
    problem = scalar(u, 1, final={x: 3}, bounds={u: (-1, 1)}, t_span=(0, oc.Free(0.1, 2)))
    with pytest.raises(oc.SolverError, match=r"infeasible.*residual of 1,"):
        oc.optimize(problem)


def test_a_target_outside_the_bounds_is_infeasible():
    with pytest.raises(oc.SolverError, match=r"infeasible.*residual of 1,"):
        oc.optimize(scalar(u, u**2, final={x: 2}, bounds={x: (None, 1)}))


def test_a_search_at_the_wrong_scale_does_not_prove_a_problem_infeasible():
    """To do nothing is admissible, but the first guess takes an epidemic of millions for 100."""
    new, limits = 0.3 * (1 - u) * x * y / 6e7, [y <= r, sp.Integral(u, t) <= 60]
    stated = {"initial": [6e7 - 100, 100], "t_span": (0, 365), "bounds": {u: (0, 0.6)}}
    epidemic = oc.ControlProblem(
        {x: -new, y: new - y / 10}, [u], 0, r, constraints=limits, **stated
    )
    assert oc.optimize(epidemic, params={r: oc.Free()}, on_failure="status").status != "infeasible"


def test_a_span_that_vanishes_is_named():
    with pytest.raises(oc.SolverError, match="shrinks to the start"):
        oc.optimize(scalar(u, 1, final={x: 0}, bounds={u: (-1, 1)}, t_span=(0, oc.Free())))


@pytest.mark.parametrize("start", [1.001, 3])
def test_a_start_outside_the_bounds_is_named(start):
    with pytest.raises(oc.SolverError, match="initial state already breaks the bounds of x"):
        oc.optimize(scalar(u, u**2 + x**2, bounds={x: (None, 1)}), initial=[start])


@pytest.mark.parametrize(
    ("transcription", "start", "end"),
    [
        *((each, 1, 1.6) for each in ("shooting", "collocation")),
        ("auto", 1, 2),
        *((each, 0, 2) for each in ("shooting", "collocation")),
        ("shooting", 1, 7),
        ("shooting", 0, 100.6),
    ],
)
def test_an_extremal_past_a_conjugate_point_is_not_returned(transcription, start, end):
    short = oc.optimize(SPRING, initial=[start], t_span=(0, 1.5), transcription=transcription)
    assert short.cost == pytest.approx(-start * np.tan(1.5), rel=1e-6)
    for guess in (None, short):
        with pytest.raises(oc.SolverError, match="unbounded below"):
            oc.optimize(
                SPRING, initial=[start], t_span=(0, end), guess=guess, transcription=transcription
            )


def test_two_conjugate_points_at_once_do_not_cancel():
    rates, cost = {x: u, y: w}, u**2 + w**2 - x**2 - y**2
    problem = oc.ControlProblem(rates, [u, w], cost, initial=[1, 1], t_span=(0, 1.5))
    with pytest.raises(oc.SolverError, match="unbounded below"):
        oc.optimize(problem, t_span=(0, 2), guess=oc.optimize(problem))


@pytest.mark.parametrize("transcription", ["shooting", "collocation"])
def test_a_fixed_end_puts_the_conjugate_point_off_to_pi(transcription):
    problem = scalar(u, u**2 - x**2, initial=[1], final={x: 0})
    best = oc.optimize(problem, t_span=(0, 3.1), transcription=transcription)
    assert best.cost == pytest.approx(1 / np.tan(3.1), rel=1e-6)
    with pytest.raises(oc.SolverError, match="unbounded below"):
        oc.optimize(problem, t_span=(0, 3.2), guess=best, transcription=transcription)


def test_a_final_time_of_greatest_cost_is_left():
    """The cost is r cos T: a minimum at π for r = 1 is the maximum for r = −1."""
    problem = scalar(u, u**2 + x**2, terminal_cost=r * sp.cos(t), t_span=(0, oc.Free(1, 7)))
    best = oc.optimize(problem, params={r: 1})
    assert best.t_final == pytest.approx(np.pi)
    assert oc.optimize(problem, params={r: -1}, guess=best).cost < -0.5


def test_a_weight_of_the_wrong_sign_does_not_give_the_maximum():
    problem = scalar(u, r * u**2, bounds={u: (-1, 1)})
    earlier = oc.optimize(problem, params={r: 1})
    assert oc.optimize(problem, params={r: -1}, guess=earlier).cost == pytest.approx(-1)


def test_an_impulse_is_no_optimum():
    with pytest.raises(oc.SolverError, match="impulse"):
        oc.optimize(scalar(u, x**2, initial=[1]))


def test_pieces_that_join_are_no_jump():
    problem = scalar(u, u**2 + sp.sign(x) * x**3, initial=[-1], final={x: 1})
    assert oc.optimize(problem).state(0.5) == pytest.approx([0], abs=1e-6)


def test_a_failed_result_is_a_harmless_guess():
    failed = oc.optimize(SPRING, t_span=(0, 2), on_failure="status")
    assert oc.optimize(SPRING, guess=failed).cost == pytest.approx(-np.tan(1))


def test_a_spent_budget_raises():
    with pytest.raises(oc.SolverError, match="budget of 1 iterations"):
        oc.optimize(PLAIN, params={r: 0.5}, max_iterations=1)


def test_shooting_says_why_it_cannot():
    with pytest.raises(ValueError, match="affine in u"):
        oc.optimize(scalar(u, x, bounds={u: (-1, 1)}), transcription="shooting")
    with pytest.raises(oc.SolverError, match="breaks the bounds of x"):
        oc.optimize(scalar(u, u**2 - x, bounds={x: (None, 0.1)}), transcription="shooting")


def test_a_term_that_is_not_finite_at_the_guess_is_named():
    with pytest.raises(ValueError, match="running cost is not finite"):
        oc.optimize(scalar(u, u**2 - sp.log(x), initial=[-1]))


def test_a_control_that_is_singular_on_its_bound_needs_no_guess():
    best = oc.optimize(scalar(-u, -sp.log(u), initial=[2], final={x: 0}, bounds={u: (0, None)}))
    assert best.cost == pytest.approx(-np.log(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"params": {}}, ValueError, "parameter r has no value"),
        ({"params": {"rr": 1}}, ValueError, "Did you mean 'r'"),
        ({"params": {r: np.nan}}, ValueError, "must be finite"),
        ({"params": {r: [1, 2]}}, TypeError, "one number"),
        ({"params": {r: -1}}, ValueError, "not in order"),
        ({"params": {r: oc.Signal([0, 0.5], [1, 1])}}, ValueError, "outside its record"),
        ({"initial": [np.nan]}, ValueError, "must be finite"),
        ({"initial": [1, 2]}, ValueError, "got 2"),
        ({"t_span": (1, 1)}, ValueError, "run forward"),
        ({"guess": {y: 0}}, ValueError, "Unknown variable in the guess"),
        ({"guess": {u: np.inf}}, ValueError, "guess for u"),
        ({"guess": 0.3}, TypeError, "dict or an earlier result"),
        ({"transcription": "colocation"}, ValueError, "Did you mean 'collocation'"),
        ({"method": "dop835"}, ValueError, "Did you mean 'dop853'"),
        ({"on_failure": "warn"}, ValueError, "Unknown on_failure"),
        ({"tol": 1e-3}, TypeError, "Did you mean 'rtol'"),
        ({"rtol": 0}, ValueError, "rtol must be"),
        ({"max_iterations": 0}, ValueError, "max_iterations must be"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        oc.optimize(PLAIN, **{"params": {r: 1}} | options)


def test_a_missing_initial_value_and_a_foreign_guess_are_refused():
    cart = oc.ControlProblem({x: v, v: u}, [u], u**2, initial={x: 0}, t_span=(0, 1))
    with pytest.raises(ValueError, match="state v has no initial value"):
        oc.optimize(cart)
    with pytest.raises(ValueError, match="The guess has the states"):
        oc.optimize(cart, initial={v: 0}, guess=oc.optimize(SPRING))


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("strike", "error"),
    [
        (run_out_of_memory, MemoryError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_what_a_callback_raises_stops_the_solver_and_comes_out(monkeypatch, strike, error):
    calls, hessian = [], NonlinearProgram.curvatures
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def struck(*arguments):
        calls.append(None)
        if len(calls) == 2:
            strike()
        return hessian(*arguments)

    monkeypatch.setattr(NonlinearProgram, "curvatures", struck)
    with pytest.raises(error):
        oc.optimize(PLAIN, params={r: 0.5}, transcription="collocation")
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(calls) == 2
