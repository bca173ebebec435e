"""What `optimize` finds: paths, costates, and problems with parameters, signals and free ends."""

import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.integrate import odeint

import optcontrol as oc

t, x, v, u, w, r, b = sp.symbols("t x v u w r b")
z = sp.Function("z")(t)
both = pytest.mark.parametrize("transcription", ["shooting", "collocation"])

REGULATOR = oc.ControlProblem({x: u}, [u], (x**2 + u**2) / 2, initial=[1], t_span=(0, 1))
VAN_DER_POL = oc.ControlProblem(
    {x: (1 - v**2) * x - v + u, v: x},
    [u],
    x**2 + v**2 + r * u**2,
    initial=[0, 1],
    t_span=(0, 10),
    bounds={u: (-b, 1)},
)
NOMINAL = {r: 1, b: 0.3}
TRACKER = oc.ControlProblem(
    {x: u + z}, [u], u**2 / 2, initial=[0], final={x: 0}, t_span=(0, 2), time=t
)


def cart(running_cost, end=1, **stated):
    stated = {"initial": [0, 0], "t_span": (0, end), "time": t} | stated
    return oc.ControlProblem({x: v, v: u}, [u], running_cost, **stated)


@both
@pytest.mark.parametrize("end", [1, 30])
def test_the_regulator_has_its_closed_form(transcription, end):
    best = oc.optimize(REGULATOR, t_span=(0, end), transcription=transcription)
    s = np.linspace(0, end, 37)
    costate = np.sinh(end - s) / np.cosh(end)
    assert best.transcription == transcription
    assert best.costate(0) == pytest.approx([np.tanh(end)], rel=1e-7)
    assert best.cost == pytest.approx(np.tanh(end) / 2, rel=1e-7)
    assert_allclose(best.state(s)[:, 0], np.cosh(end - s) / np.cosh(end), atol=1e-6)
    assert_allclose(best.costate(s)[:, 0], costate, atol=2e-5)
    assert_allclose(best.control(s)[:, 0], -costate, atol=2e-5)


@both
def test_a_saturated_control_does_what_the_result_says(transcription):
    best = oc.optimize(VAN_DER_POL, params=NOMINAL, transcription=transcription)
    s = np.linspace(0, 10, 20001)
    control = best.control(s)[:, 0].copy()

    def field(time, y):
        push = np.interp(time, s, control)
        return [(1 - y[1] ** 2) * y[0] - y[1] + push, y[0], y[0] ** 2 + y[1] ** 2 + push**2]

    end = odeint(field, [0, 1, 0], s[::20], rtol=1e-12, atol=1e-13, hmax=0.01, tfirst=True)[-1]
    assert_allclose(end[:2], best.state(10), atol=2e-5)
    assert end[2] == pytest.approx(best.cost, rel=1e-6)
    assert control.min() == pytest.approx(-0.3)


@pytest.mark.parametrize(("transcription", "error"), [("shooting", 1e-7), ("collocation", 1e-4)])
def test_h_is_constant_and_is_the_slope_of_the_cost_by_the_final_time(transcription, error):
    def solve(end):
        return oc.optimize(
            VAN_DER_POL, params=NOMINAL, t_span=(0, end), transcription=transcription
        )

    best = solve(3)
    energy = best.hamiltonian(best.t)
    assert np.ptp(energy) < error
    assert energy[0] == pytest.approx((solve(3.01).cost - solve(2.99).cost) / 0.02, rel=1e-3)


@both
def test_the_costate_is_the_gradient_of_the_cost(transcription):
    def solve(start):
        return oc.optimize(VAN_DER_POL, params=NOMINAL, initial=start, transcription=transcription)

    start, steps = np.array([0.2, 0.9]), 2e-3 * np.eye(2)
    slopes = [(solve(start + h).cost - solve(start - h).cost) / 4e-3 for h in steps]
    assert_allclose(solve(start).costate(0), slopes, rtol=2e-4)


def test_a_bang_bang_control_switches_on_time_with_h_zero():
    problem = cart(1, oc.Free(), final={x: 1, v: 0}, bounds={u: (-1, 2)})
    best, switch = oc.optimize(problem), 1 / np.sqrt(3)
    assert best.t_final == pytest.approx(3 * switch, rel=1e-6)
    assert_allclose(best.control([switch - 2e-3, switch + 2e-3])[:, 0], [2, -1], atol=1e-3)
    assert abs(best.hamiltonian(best.t)).max() < 1e-5


def test_a_singular_control_does_not_ring():
    best = oc.optimize(cart((x**2 + v**2) / 2, 5, initial=[0, 1], bounds={u: (-1, 1)}))
    s = np.linspace(1.6, 5, 200)
    assert_allclose(best.evaluate(u, s), best.evaluate(x, s), atol=5e-3)


@pytest.mark.parametrize("method", ["auto", "dop853", "radau5", oc.get_stepper("rk4")])
def test_the_integrator_is_swappable(method):
    best = oc.optimize(REGULATOR, transcription="shooting", method=method)
    assert best.costate(0) == pytest.approx([np.tanh(1)], rel=1e-7)


@both
def test_the_error_follows_the_tolerance(transcription):
    def error(tolerance):
        best = oc.optimize(REGULATOR, t_span=(0, 9), transcription=transcription, rtol=tolerance)
        return abs(best[x] - np.cosh(9 - best.t) / np.cosh(9)).max()

    assert all(error(tolerance) < 5 * tolerance for tolerance in (1e-3, 1e-6, 1e-10))


@both
def test_a_free_final_time_with_a_cost_that_depends_on_it(transcription):
    problem = cart(u**2 / 2, oc.Free(0.1, 10), terminal_cost=t**2, final={x: 1, v: 0})
    best = oc.optimize(problem, transcription=transcription)  # the cost is 6/T³ + T²
    assert best.t_final == pytest.approx(9**0.2, rel=1e-6)
    assert best.hamiltonian(0) == pytest.approx(-2 * best.t_final, rel=1e-6)
    hurried = oc.optimize(problem, t_span=(0, oc.Free(0.1, 1.2)))
    assert (hurried.t_final, hurried.cost) == pytest.approx((1.2, 6 / 1.2**3 + 1.44), rel=1e-6)


@both
def test_a_final_inequality_binds_only_when_it_must(transcription):
    problem = cart(u**2 / 2, final={x: 1}, final_constraints=[v <= b])
    slack, tight = (
        oc.optimize(problem, params={b: k}, transcription=transcription) for k in (2, 0)
    )
    assert (slack.cost, tight.cost) == pytest.approx((1.5, 6))
    assert_allclose([slack.multipliers, tight.multipliers], [[-3, 0], [-12, 6]], atol=1e-5)


def test_an_initial_value_may_be_free_or_a_parameter():
    problem = cart(u**2 / 2, initial={x: b, v: oc.Free()}, final={x: 1, v: 0})
    best = oc.optimize(problem, params={b: -1})
    assert_allclose([best.cost, *best.state(0), best.costate(0)[1]], [6, -1, 3, 0], atol=1e-6)
    bounded = oc.optimize(problem, params={b: 0}, initial={v: oc.Free(-1, 0)})
    assert bounded.cost == pytest.approx(6)


@both
@pytest.mark.parametrize("kind", ["previous", "linear", "cubic"])
def test_a_sampled_input_is_integrated_exactly(transcription, kind):
    rng = np.random.default_rng(0)
    signal = oc.Signal(np.r_[-1, np.sort(rng.uniform(0, 2, 30)), 3], rng.random(32), kind)
    area = oc.solve(oc.ODE({x: z}, t), (0, 2), [0], params={z: signal}, rtol=1e-12).y_final[0]
    best = oc.optimize(TRACKER, params={z: signal}, transcription=transcription)
    assert best.cost == pytest.approx(area**2 / 4, rel=1e-7)


@both
def test_a_brief_pulse_is_not_stepped_over(transcription):
    pulse = sp.Piecewise((100, (t >= 0.503) & (t < 0.513)), (0, True))
    problem = oc.ControlProblem(
        {x: u + pulse}, [u], u**2, initial=[0], final={x: 0}, t_span=(0, 10), time=t
    )
    assert oc.optimize(problem, transcription=transcription).cost == pytest.approx(0.1)


@both
def test_a_brief_pulse_that_a_signal_sets_off_is_not_stepped_over(transcription):
    pulse = sp.Piecewise((100, (z >= 0.503) & (z < 0.504)), (0, True))
    problem = oc.ControlProblem(
        {x: u + pulse}, [u], u**2, initial=[0], final={x: 0}, t_span=(0, 10), time=t
    )
    ramp = oc.Signal([0, 10], [0, 1])
    best = oc.optimize(problem, params={z: ramp}, transcription=transcription)
    assert best.cost == pytest.approx(0.1)
    assert len(best.mesh) < 25


@pytest.mark.parametrize(
    ("price", "cost"),
    [
        (oc.Signal([0, 0.45, 9], [1, 4, 4], "previous"), 2.65),
        (oc.Signal([0, 9], [0, 18]), 1.889882),
    ],
)
def test_a_free_final_time_under_a_changing_price(price, cost):
    """The costs are 1/T + 0.45 + 4(T − 0.45), and 1/T + T²."""
    stated = {"initial": [0], "final": {x: 1}, "t_span": (0, oc.Free(0.1, 9)), "time": t}
    best = oc.optimize(oc.ControlProblem({x: u}, [u], u**2 + z, **stated), params={z: price})
    assert best.cost == pytest.approx(cost, rel=1e-6)


def test_a_weight_on_a_kink_may_be_a_parameter():
    problem = cart(r * abs(u), 3, final={x: 1, v: 0}, bounds={u: (-1, 1)})
    assert oc.optimize(problem, params={r: 2}).cost == pytest.approx(6 - 2 * np.sqrt(5), rel=1e-6)


@both
def test_a_control_in_a_disc(transcription):
    problem = oc.ControlProblem(
        {x: u, v: w},
        [u, w],
        (u**2 + w**2) / 2,
        -3 * x - 4 * v,
        initial=[0, 0],
        t_span=(0, 1),
        constraints=[u**2 + w**2 <= 4],
    )
    best = oc.optimize(problem, transcription=transcription)
    assert_allclose([best.cost, *best.control(0.3)], [-8, 1.2, 1.6], rtol=1e-6)


def test_a_constraint_that_the_dynamics_keep_changes_nothing():
    """A turn by u about a fixed axis costs u², and leaves the cost 30 (2 − 2 cos(1 − u/2))."""
    rates, norm = {x: -u * v / 2, v: u * x / 2}, sp.Eq(x**2 + v**2, 1)
    miss = 30 * ((x - np.cos(1)) ** 2 + (v - np.sin(1)) ** 2)
    turn = oc.ControlProblem(rates, [u], u**2, miss, t_span=(0, 1), constraints=[norm])
    best = oc.optimize(turn, initial=[1, 0])
    assert_allclose(best[u], float(sp.nsolve(u - 15 * sp.sin(1 - u / 2), 2)), rtol=1e-7)
    assert best.residuals.constraints < 1e-6
    with pytest.raises(oc.SolverError, match="initial state already breaks"):
        oc.optimize(turn, initial=[1.1, 0], max_iterations=30)
    free = oc.optimize(turn, initial=[oc.Free(guess=0.5), 0], rtol=1e-4)
    assert free.state(0) == pytest.approx([1, 0], abs=1e-4)


def test_an_angle_is_reported_within_its_bounds():
    rates = {x: sp.cos(u), v: sp.sin(u)}
    stated = {"initial": [0, 0], "t_span": (0, 1), "bounds": {u: (0, 2 * np.pi)}}
    best = oc.optimize(oc.ControlProblem(rates, [u], 0, v - x, **stated))
    assert_allclose(best[u], 7 * np.pi / 4, rtol=1e-6)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_units_do_not_matter(size):
    best = oc.optimize(cart(u**2 / 2, final={x: size, v: 0}, bounds={v: (None, 1.25 * size)}))
    assert best.cost == pytest.approx(125 / 18 * size**2, rel=1e-6)


def test_a_small_move_far_from_the_origin():
    stated = {"initial": [1e6, 0], "final": {x: 1e6 + 1, v: 0}, "bounds": {u: (-1, 2)}}
    assert oc.optimize(cart(1, oc.Free(), **stated)).cost == pytest.approx(np.sqrt(3), rel=1e-6)


def test_constant_costs_add_up_on_any_mesh():
    problem = oc.ControlProblem({x: u}, [u], 1, 2, initial=[0], t_span=(0, 1))
    costs = [oc.optimize(problem, rtol=tolerance).cost for tolerance in (1e-2, 1e-9)]
    assert costs == pytest.approx([3, 3], rel=1e-13)


def test_awkward_names_and_functions_of_time():
    q, push = sp.Function("lambda")(t), sp.Function(r"\dot{q} x")(t)
    rates = {q: q.diff(t), q.diff(t): push}
    stated = {"initial": [0, 0], "final": {q: 1, q.diff(t): 0}, "t_span": (0, 1)}
    for transcription in ("shooting", "collocation"):
        problem = oc.ControlProblem(rates, [push], push**2 / 2, **stated)
        best = oc.optimize(problem, guess={q: t**2}, transcription=transcription)
        assert_allclose(best[push], 6 - 12 * best.t, atol=1e-6)
        assert_allclose(best[q.diff(t)], 6 * best.t * (1 - best.t), atol=1e-6)


@pytest.mark.parametrize("guess", [-1, [0, -1, -1], -t, lambda s: -min(s, 1)])
def test_a_guess_in_any_form_picks_the_local_minimum(guess):
    assert oc.optimize(WELLS, guess={x: guess}).state(3) == pytest.approx([-1.41], abs=0.01)


WELLS = oc.ControlProblem({x: u}, [u], u**2 - 4 * x**2 + x**4, initial=[0], t_span=(0, 3), time=t)


def test_a_saddle_is_left_for_a_minimum():
    assert oc.optimize(WELLS).cost == pytest.approx(oc.optimize(WELLS, guess={x: 1}).cost)


def test_a_warm_solve_compiles_nothing_and_takes_few_iterations(monkeypatch):
    best = oc.optimize(VAN_DER_POL, params=NOMINAL)
    changes = {
        "params": {r: 1.1, b: 0.28},
        "initial": best.state(0.1) + 0.01,
        "t_span": (0.1, 10.1),
    }
    monkeypatch.setattr("optcontrol.backends.llvm.host.NativeCode.__init__", None)
    warm, cold = (oc.optimize(VAN_DER_POL, guess=guess, **changes) for guess in (best, None))
    assert warm.cost == pytest.approx(cold.cost, rel=1e-8)
    assert 2 * warm.iterations <= cold.iterations


def test_a_closed_loop_keeps_a_state_bound_on_a_mesh_that_stays_small():
    problem = cart(x**2 + 0.1 * u**2, bounds={v: (-0.5, 0.5), u: (-1, 1)})
    y, best, meshes, speeds = np.array([2.0, 0.0]), None, [], []
    for now in np.arange(0, 8, 0.25):
        best = oc.optimize(problem, initial=y, t_span=(now, now + 3), guess=best)
        y = best.state(now + 0.25)
        meshes.append(len(best.mesh))
        speeds.append(abs(y[1]))
    assert max(speeds) == pytest.approx(0.5, abs=1e-6)
    assert abs(y).max() < 0.01
    assert max(meshes) < 150


@both
def test_a_closed_loop_may_come_to_rest(transcription):
    best = oc.optimize(VAN_DER_POL, params=NOMINAL, transcription=transcription)
    for start in ([1e-3, 0], [0, 1e-12], [0, 0], [0, 0], [0, 1]):
        best = oc.optimize(
            VAN_DER_POL, params=NOMINAL, initial=start, guess=best, transcription=transcription
        )
    assert best.cost == pytest.approx(oc.optimize(VAN_DER_POL, params=NOMINAL).cost, rel=1e-6)


@both
def test_one_iteration_at_a_time_makes_progress(transcription):
    options = {"params": NOMINAL, "transcription": transcription, "rtol": 1e-4}
    best, moved = oc.optimize(VAN_DER_POL, **options), options | {"initial": [0.1, 1.1]}
    exact = oc.optimize(VAN_DER_POL, **moved)
    budget = 1 if transcription == "shooting" else 4
    first = oc.optimize(
        VAN_DER_POL, guess=best, max_iterations=budget, on_failure="status", **moved
    )
    assert (first.status, first.success, first.iterations) == ("iteration_limit", False, budget)
    best = first
    for _ in range(4):
        best = oc.optimize(
            VAN_DER_POL, guess=best, max_iterations=budget, on_failure="status", **moved
        )
    assert best.cost == pytest.approx(exact.cost, rel=1e-3)


@both
def test_the_result_has_shapes_limits_and_can_be_pickled(transcription):
    best = oc.optimize(VAN_DER_POL, params=NOMINAL, transcription=transcription)
    assert best.state(1).shape == best.costate(1.0).shape == (2,)
    assert best.control(np.ones((3, 4))).shape == (3, 4, 1)
    assert best.state([]).shape == (0, 2)
    assert_allclose(best["p_x"], best.costate(best.t)[:, 0])
    assert_allclose(best[r * x + b], best.state(best.t)[:, 0] + 0.3)
    assert_allclose(pickle.loads(pickle.dumps(best)).state(2.345), best.state(2.345))
    with pytest.raises(ValueError, match=r"10\.5 is outside"):
        best.state([1, 10.5])


def test_the_plot_shows_every_variable():
    import matplotlib.pyplot as plt

    best = oc.optimize(VAN_DER_POL, params=NOMINAL)
    states, controls, costates = best.plot().axes
    assert [len(ax.lines) for ax in (states, costates)] == [2, 2]
    assert_allclose(controls.lines[0].get_ydata(), best[u])
    assert controls.lines[1].get_ydata()[0] == -0.3
    assert_allclose(best.plot(x * v).axes[0].lines[0].get_ydata(), best[x * v])
    plt.close("all")


@pytest.mark.parametrize("far", [1e3, 6.378e6])
def test_a_bound_far_from_the_origin(far):
    stated = {"initial": [far, 1], "final": [far, -1], "bounds": {x: (None, far + 1 / 9)}}
    assert oc.optimize(cart(u**2 / 2, 1, **stated)).cost == pytest.approx(4, rel=1e-6)


def test_a_cost_that_only_falls_with_time_has_no_minimum():
    with pytest.raises(oc.SolverError, match="infimum at infinity"):
        oc.optimize(cart(u**2, oc.Free(), final={x: 1, v: 0}))


@pytest.mark.parametrize("far", [101325, 2.4e6])
def test_a_control_far_from_the_origin(far):
    def cost(trim):
        stated = {"initial": [1], "bounds": {u: (trim - 0.3, trim + 0.3)}, "t_span": (0, 3)}
        problem = oc.ControlProblem({x: u - trim}, [u], (u - trim) ** 2 + x**2, **stated)
        return oc.optimize(problem).cost

    assert cost(far) == pytest.approx(cost(0), rel=1e-6)
