"""`fit`, against linear regression and data made from closed forms."""

import math
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import optcontrol as oc
from optcontrol import Free

x, v, t, a, b, k, c = sp.symbols("x v t a b k c")
DECAY, RAMP = oc.ODE({x: -k * x}), oc.ODE({x: a})
TIMES = np.linspace(0, 4, 17)
NOISE = 0.01 * np.random.default_rng(0).standard_normal(len(TIMES))
FALLING = 2 * np.exp(-0.7 * TIMES)


@pytest.fixture(params=["auto", "numpy"])
def backend(request):
    return request.param


@pytest.mark.parametrize("kind", ["plain", "weights", "sigma"])
def test_a_straight_line_is_linear_regression(kind):
    data, sigma = {t: TIMES, x: 1 - 0.5 * TIMES + NOISE}, 0.01 + 0.01 * TIMES
    options = {"plain": {}, "weights": {"weights": {x: sigma**-2}}, "sigma": {"sigma": sigma}}[kind]
    fit = oc.fit(RAMP, data, {x: Free()}, params={a: Free(guess=1)}, **options)
    line, covariance = np.polyfit(
        TIMES,
        data[x],
        1,
        w=1 / sigma if options else None,
        cov="unscaled" if kind == "sigma" else True,
    )
    assert fit.names == ("a", "x at t0")
    assert_allclose([fit.params[a], fit.y0[x]], line, 1e-7)
    assert_allclose(fit.covariance, covariance, 1e-6)
    assert_allclose([fit.stderr[a], fit.stderr[x]], np.sqrt(np.diag(covariance)), 1e-6)
    assert_allclose(fit.residuals[x], data[x] - np.polyval(line, TIMES), atol=1e-7)


def test_a_data_frame_with_gaps_and_repeated_unsorted_times():
    pd = pytest.importorskip("pandas")
    times = np.array([3, 1, 1, 0.5, np.nan, 2, 3])
    frame = pd.DataFrame({"Time": times, "x": 2 * np.exp(-0.7 * times), "note": list("abcdefg")})
    frame["x"] = frame["x"].astype("Float64")
    frame.loc[5, "x"] = pd.NA
    frame.loc[[1, 2], "x"] += [0.1, -0.1]
    for data in (frame, frame.set_index("Time")):
        fit = oc.fit(DECAY, data, [2], params={"k": Free(0, 10, guess=1)}, observe=["x"])
        assert fit.params == {"k": pytest.approx(0.7)}
        assert_allclose(fit.residuals["x"], [0, 0.1, -0.1, 0, np.nan, np.nan, 0], atol=1e-5)
        assert fit.degrees_of_freedom == 4
    with pytest.raises(ValueError, match=r"column note must hold real numbers.*observe="):
        oc.fit(DECAY, frame, [2], params={k: Free()})


def test_observed_expressions_and_initial_values_with_their_own_parameters(backend):
    data = {"t": TIMES, "signal": 0.3 + FALLING, x**2: FALLING**2}
    params = {k: Free(0, guess=1), b: Free(guess=0), c: Free(0, guess=1), a: 8}
    observe = {"signal": x + b, x**2: x**2}
    fit = oc.fit(DECAY, data, {x: a / c}, params=params, observe=observe, backend=backend)
    assert fit.params == pytest.approx({k: 0.7, b: 0.3, c: 4, a: 8})
    assert_allclose(fit.predict([5, 1])["signal"], 0.3 + 2 * np.exp([-3.5, -0.7]), 1e-6)


def test_a_function_with_named_states_and_an_observed_function(backend):
    def field(t, y, k):
        return [-k * y[0], k * y[0]]

    def signal(t, y, gain):
        return gain * y[1] + t

    data = {"t": TIMES, "left": FALLING, signal: 5 * (2 - FALLING) + TIMES}
    params = {"k": Free(0, guess=2), "gain": Free(guess=1)}
    fit = oc.fit(field, data, {"left": Free(0), "gone": 0}, params=params, backend=backend)
    assert fit.backend == ("llvm" if backend == "auto" else "numpy")
    assert fit.params | fit.y0 == pytest.approx({"k": 0.7, "gain": 5, "left": 2, "gone": 0})


def test_experiments_with_their_own_doses_parameters_and_initial_values():
    def dosed(amount, at, rate):
        return np.where(at < TIMES, amount * np.exp(-rate * (TIMES - at)), 0)

    delayed = oc.Event(t - b, direction=1, reset={x: x + c})
    experiments = [
        oc.Experiment({t: TIMES, x: FALLING}, {x: Free(0)}),
        oc.Experiment({t: TIMES, x: dosed(3, 1, 0.7)}, events=oc.Event.at(1, {x: x + c})),
        oc.Experiment(
            {t: TIMES, x: dosed(3, 0.6, 0.7)}, params={b: Free(guess=0.7)}, events=delayed
        ),
        oc.Experiment({t: TIMES + 9, x: FALLING**2}, [4], params={"k": Free(0, guess=1)}, t0=9),
    ]
    system, params = oc.ODE({x: -k * x}, time=t), {k: Free(0, guess=1), c: Free(0, guess=1)}
    fit = oc.fit(system, experiments, [0], params=params)
    assert fit.params == pytest.approx({k: 0.7, c: 3})
    assert fit.names[2:] == ("x at t0 in experiment 0", "b in experiment 2", "k in experiment 3")
    assert_allclose(fit.values[2:], [2, 0.6, 1.4], 1e-6)
    last = pickle.loads(pickle.dumps(fit)).experiments[3]
    assert last.params == pytest.approx({"k": 1.4, c: 3})
    assert_allclose(last.solve().y_final, FALLING[-1] ** 2, 1e-6)
    ax = fit.plot()
    assert len(ax.lines) == 2 * len(fit.residuals) == 8
    plt.close(ax.figure)


def test_a_dae_whose_algebraic_state_is_observed(backend):
    system, data = oc.DAE({x: -k * x}, algebraic={v: v**3 + v - a * x}), {t: TIMES}
    data[v] = np.sinh(np.arcsinh(3 * FALLING * 27**0.5 / 2) / 3) * 2 / 3**0.5  # Cardano's root
    params = {k: Free(0, guess=1), a: Free(0, guess=2)}
    fit = oc.fit(system, data, [2], params=params, backend=backend, rtol=1e-6, method="bdf")
    assert fit.params == pytest.approx({k: 0.7, a: 3}, 1e-4)


def test_one_free_for_an_array_frees_each_entry():
    p = sp.IndexedBase("p", shape=2)
    fit = oc.fit(
        oc.ODE({x: p[1] - p[0] * x}), {t: TIMES, x: 1 + FALLING}, 3, params={p: Free(guess=1)}
    )
    assert fit.names == ("p[0]", "p[1]")
    assert_allclose(fit.params[p], [0.7, 0.7], 1e-6)


def test_initial_velocities_follow_an_unknown_mass():
    q = sp.Function("q")(t)
    spring = oc.Hamiltonian.from_lagrangian(a * q.diff(t) ** 2 / 2 - q**2 / 2, [q])
    data, y0 = {t: TIMES, q: 6 * np.sin(TIMES / 2)}, {q: 0, q.diff(t): Free(guess=1)}
    fit = oc.fit(spring, data, y0, params={a: Free(0, guess=2)})
    assert_allclose(fit.values, [4, 3], 1e-6)


@pytest.mark.parametrize(("lower", "upper", "found"), [(0, 0.5, 0.5), (1, 9, 1), (-9, 0, 0)])
def test_a_bound_holds(lower, upper, found):
    params = {k: Free(lower, upper, guess=(lower + upper) / 2)}
    fit = oc.fit(DECAY, {t: TIMES, x: FALLING}, [2], params=params)
    assert (fit.params[k], fit.at_bounds, fit.success) == (found, ("k",), True)


def test_many_starts_find_the_frequency_that_one_misses():
    spring, data = oc.ODE({x: v, v: -(k**2) * x}), {t: 2 * TIMES, x: np.cos(9 * TIMES)}
    params = {k: Free(0.5, 6, guess=1)}
    assert oc.fit(spring, data, [1, 0], params=params, starts=1).sum_of_squares > 1
    assert oc.fit(spring, data, [1, 0], params=params).params[k] == pytest.approx(4.5)


def test_nanomolar_kinetics_over_hours_need_no_guess():
    amounts = np.linspace(100, 10, 19) * 1e-9
    times = (amounts[0] - amounts + 4e-8**2 * (1 / amounts - 1 / amounts[0])) / 1e-11
    hill = oc.ODE({x: -a * x**c / (k**c + x**c)})
    found = oc.fit(hill, {t: times, x: amounts}, [1e-7], params=dict.fromkeys([a, k, c], Free(0)))
    assert_allclose(found.values, [1e-11, 4e-8, 2], 1e-4)


def test_a_stiff_reaction_with_rates_nine_decades_apart():
    def robertson(t, y, k):
        r1, r2, r3 = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return [r3 - r1, r1 - r2 - r3, r2]

    times, true = np.logspace(-3, 4, 15), [0.04, 3e7, 1e4]
    options = {"t_eval": times, "method": "scipy:LSODA", "rtol": 1e-10, "atol": 1e-16}
    y = oc.solve(robertson, (0, 1e4), [1.0, 0, 0], params={"k": true}, **options).y
    params = {"k": [Free(0, guess=x) for x in (1, 1e5, 1e6)]}
    fit = oc.fit(
        robertson, {"t": times, "y": y}, [1, 0, 0], params=params, sigma=0.01 * y, method="bdf"
    )
    assert_allclose(fit.params["k"], true, 1e-5)


@pytest.mark.parametrize(("guess", "backend"), [(0.01, "auto"), (0.01, "numpy"), (5, "auto")])
def test_points_at_which_the_solution_blows_up(guess, backend):
    def field(t, y, k):
        return [k * math.exp(2 * math.log(y[0]))]

    data = {"t": TIMES, 0: 1 / (1 - 0.24 * TIMES)}
    fit = oc.fit(field, data, [1], params={"k": Free(guess=guess)}, backend=backend, rtol=1e-6)
    assert fit.params["k"] == pytest.approx(0.24, 1e-5)


def test_a_function_that_raises_at_some_points_is_called_eagerly():
    def field(t, y, k):
        if k > 0.8:
            raise ValueError("too fast")
        return -k * y

    fit = oc.fit(field, {"t": TIMES, "y": FALLING}, 2, params={"k": Free(0, guess=1)}, starts=2)
    assert (fit.params["k"], fit.backend) == (pytest.approx(0.7), "numpy")
    assert "too fast" in fit.eager_reason


@pytest.mark.parametrize(
    ("rate", "message", "group"),
    [
        (a * b, r"only a\*b,", ("a", "b")),
        (a / b**2, r"only a/b\*\*2,", ("a", "b")),
        (a + b, r"only a \+ b,", ("a", "b")),
        (a + sp.sin(b) ** 2, "a and b separately", ("a", "b")),
        (a + sp.Max(0, x - 50 * b), "cannot determine b", ("b",)),
    ],
)
def test_what_the_data_cannot_determine_is_named(rate, message, group):
    params, data = dict.fromkeys([a, b], Free(0, guess=0.5)), {t: TIMES, x: FALLING + NOISE}
    with pytest.warns(UserWarning, match=message):
        fit = oc.fit(oc.ODE({x: -rate * x}), data, [Free()], params=params, starts=1)
    assert fit.undetermined == (group,)
    assert fit.stderr[b] == np.inf
    plain = oc.fit(DECAY, data, [Free()], params={k: Free(0, guess=1)})
    assert fit.stderr[x] == pytest.approx(plain.stderr[x], 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"hours": TIMES, x: FALLING}}, "time="),
        ({"data": {t: TIMES, "X": FALLING}}, "Did you mean 'x'"),
        ({"data": {t: TIMES, x: FALLING[1:]}}, "for 17 times"),
        ({"data": {t: TIMES, x: np.nan * FALLING}}, "no measurement"),
        ({"data": {t: TIMES + 1900, x: FALLING}}, "t0=1900"),
        ({"data": {t: TIMES, a * x: FALLING}}, "parameter a has no value"),
        ({"t0": 1}, "before the start"),
        ({"params": {k: 1}}, "nothing to fit"),
        ({"params": {k: 1, "kk": Free()}}, "Did you mean 'k'"),
        ({"sigma": 0}, "positive"),
        ({"weights": {"y": 1}}, "Unknown column 'y'"),
        ({"y0": None}, "y0 is missing"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"data": {t: TIMES, x: FALLING}, "y0": [2], "params": {k: Free()}} | changes
    with pytest.raises(ValueError, match=message):
        oc.fit(DECAY, **arguments)


def test_a_model_that_can_never_be_solved():
    with pytest.raises(oc.SolverError, match=r"At the guess.*y0 is not finite"):
        oc.fit(DECAY, {t: TIMES, x: FALLING}, [np.nan], params={k: Free()})
