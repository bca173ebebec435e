"""`solve_ivp` and `odeint`, beside scipy's."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import integrate, sparse

import optcontrol as oc
from optcontrol.compat.scipy import odeint

METHODS = ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"]
TIGHT = {"rtol": 1e-8, "atol": 1e-10}
FIELDS = {"t", "y", "sol", "t_events", "y_events", "nfev", "njev", "nlu", "status", "message"}


def pendulum(t, y, damping=0.2):
    return [y[1], -np.sin(y[0]) - damping * y[1]]


def fall(t, y):
    return [y[1], -2.0]


def heat(t, u):
    rate = -2 * u - u**3 / 400
    rate[1:] += u[:-1]
    rate[:-1] += u[1:]
    return 400 * rate


def counted(function):
    """The function, made to stay eager, and the times at which it is called."""
    times = []

    def recording(*arguments):
        times.append(arguments[0])
        return function(*arguments)

    return recording, times


def event(function, **attributes):
    vars(function).update(attributes)
    return function


def both(*arguments, **options):
    """Our result and scipy's, once they are seen to end alike."""
    ours, theirs = (f(*arguments, **options) for f in (oc.solve_ivp, integrate.solve_ivp))
    assert set(theirs) == FIELDS | {"success"} <= set(ours)
    for name in ("status", "success", "message"):
        assert ours[name] == getattr(ours, name) == theirs[name]
    for name in ("t_events", "y_events"):
        assert (ours[name] is None) == (theirs[name] is None)
        for found, expected in zip(ours[name] or (), theirs[name] or (), strict=True):
            assert found.shape == expected.shape
            assert found == pytest.approx(expected, abs=1e-5)
    assert (ours.sol is None) == (theirs.sol is None)
    return ours, theirs


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("span", "eager"), [((0, 3), False), ((3, 0), False), ((3, 0), True)])
def test_outputs_events_and_dense_output_are_scipys(method, span, eager):
    field = counted(pendulum)[0] if eager else pendulum
    events = [lambda t, y, c: y[0], event(lambda t, y, c: y[0] - 50 * c, direction=1)]
    times = np.linspace(*span, 7)
    ours, theirs = both(field, span, [1, 0], method, times, True, events, args=[0.1], **TIGHT)
    assert np.array_equal(ours.t, times)
    assert ours.y == pytest.approx(theirs.y, abs=1e-5)
    for at in (1.5, [2.0], [2.5, 0.5, 1], [3.001, -1e-5]):
        assert ours.sol(at).shape == theirs.sol(at).shape
        assert ours.sol(at) == pytest.approx(theirs.sol(at), abs=1e-4)
    assert (ours.sol.t_min, ours.sol.t_max, ours.sol.ascending) == (0, 3, span[0] == 0)


@pytest.mark.parametrize("method", ["RK45", integrate.DOP853, "Radau", "tsit5", "rodas4", "auto"])
def test_without_t_eval_every_step_is_kept(method):
    result = oc.solve_ivp(pendulum, (0, 5), [1, 0], method, dense_output=True)
    assert result.y.shape == (2, len(result.t))
    assert (np.diff(result.t) > 0).all()
    assert np.array_equal(result.sol.ts, result.t)
    assert np.array_equal(result.sol(result.t), result.y)
    last = result.sol.interpolants[-1]
    assert (last.t_min, last.t_max) == tuple(result.t[-2:])
    expected = integrate.solve_ivp(pendulum, (0, 5), [1, 0], **TIGHT).y[:, -1]
    assert result.y[:, -1] == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_plain_function_is_compiled_whatever_its_jacobian(method):
    options = {"jac": counted(lambda t, y, c: np.eye(2))[0]} if method in METHODS[3:] else {}
    events = [lambda t, y, c: y[0] - c]
    result = oc.solve_ivp(
        pendulum, (0, 2), [1, 0], method, events=events, vectorized=True, args=(0.1,), **options
    )
    assert (result.backend, result.eager_reason) == ("llvm", None)


def test_the_result_is_a_dict_with_attributes_that_pickles():
    result = oc.solve_ivp(pendulum, (0, 1), [1, 0], dense_output=True)
    result.label = "swing"
    copy = pickle.loads(pickle.dumps(result))
    assert copy["label"] == "swing"
    assert np.array_equal(copy.sol(0.5), result.sol(0.5))
    assert "success: True" in repr(result)
    assert not hasattr(result, "x")


@pytest.mark.parametrize("speed", [0, 1])
@pytest.mark.parametrize(
    ("direction", "terminal"), [(-1, False), (-1, True), (0, True), (0, 2), (1, False), (1, 2)]
)
def test_an_event_that_is_zero_at_the_start(speed, direction, terminal):
    ground = event(lambda t, y: y[0], direction=direction, terminal=terminal)
    ours, theirs = both(fall, (0, 2), [0, speed], events=ground, max_step=0.3)
    assert ours.t[[0, -1]] == pytest.approx(theirs.t[[0, -1]])
    assert len(ours.t) > 1


@pytest.mark.parametrize("end", [np.inf, -np.inf])
def test_a_counted_event_ends_an_infinite_span_and_cuts_t_eval(end):
    third = event(lambda t, y: y[0], terminal=3)
    times = int(np.sign(end)) * np.arange(20)
    ours, theirs = both(pendulum, (0, end), [0.1, 0], t_eval=times, events=third, **TIGHT)
    assert np.array_equal(ours.t, theirs.t)
    assert ours.y == pytest.approx(theirs.y, abs=1e-6)


def test_a_blow_up_is_a_status_and_keeps_the_outputs_before_it():
    ours, theirs = both(lambda t, y: y**2, (0, 2), [1], t_eval=[0, 0.5, 1.5], **TIGHT)
    assert ours.status == -1
    assert ours.y == pytest.approx(theirs.y)
    assert (np.diff(oc.solve_ivp(lambda t, y: y**2, (0, 2), [1]).t) > 0).all()


@pytest.mark.parametrize(("span", "y0"), [((1, 1), [2, 3]), ((0, 1), [])])
def test_an_empty_span_or_state(span, y0):
    ours, theirs = both(lambda t, y: -y, span, y0, dense_output=True)
    assert np.array_equal(ours.t, theirs.t)
    assert np.array_equal(ours.y, theirs.y)
    for at in (1, [0, 1, 2]):
        assert np.array_equal(ours.sol(at), theirs.sol(at))


@pytest.mark.parametrize("method", METHODS)
def test_a_complex_state(method):
    result = oc.solve_ivp(lambda t, y: 1j * y, (0, 1), [1 + 0j], method, dense_output=True, **TIGHT)
    assert [result.y[0, -1], *result.sol(0.5)] == pytest.approx(np.exp([1j, 0.5j]))


def test_a_result_is_broadcast_and_cast_to_the_state():
    ours, theirs = both(lambda t, y: 1, (0, 1), [0, 2], t_eval=[1])
    assert ours.y == pytest.approx(theirs.y)
    with pytest.warns(np.exceptions.ComplexWarning):
        ours, theirs = both(lambda t, y: 1j * 1j * y, (0, 1), [1], t_eval=[1], **TIGHT)
    assert ours.y == pytest.approx(theirs.y)
    with pytest.raises(TypeError, match="return statement"):
        oc.solve_ivp(lambda t, y: None, (0, 1), [1])


def test_a_division_by_zero_in_the_time_is_a_failure_and_not_an_exception():
    with np.errstate(all="ignore"):
        ours, _ = both(lambda t, y: [1 / (1 - t)], (0, 1), [0], **TIGHT)
    assert ours.status == -1


def test_a_vectorized_function_gets_columns():
    def columns(t, y):
        return np.vstack([y[1, :], -y[0, :]])

    ours, theirs = both(columns, (0, 1), [1, 0], "Radau", [1], vectorized=True, **TIGHT)
    assert ours.y == pytest.approx(theirs.y)


def test_tolerances_by_component_and_limits_on_the_step():
    options = {"rtol": [1e-9, 1e-8], "atol": [1e-9, np.inf], "first_step": 1e-3, "max_step": 0.05}
    ours, theirs = both(pendulum, (0, 2), [1, 0], **options)
    assert ours.t[1] == 1e-3
    assert np.diff(ours.t).max() == pytest.approx(0.05)
    assert ours.y[:, -1] == pytest.approx(theirs.y[:, -1])


LAPLACIAN = sparse.diags_array([400.0, -800.0, 400.0], offsets=[-1, 0, 1], shape=(40, 40))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("Radau", {"jac": LAPLACIAN}),
        ("Radau", {"jac": LAPLACIAN.toarray().tolist()}),
        ("Radau", {"jac": lambda t, u: LAPLACIAN - sparse.diags_array(3 * u**2)}),
        ("Radau", {"jac_sparsity": LAPLACIAN}),
        ("rodas4", {"jac_sparsity": LAPLACIAN.toarray()}),
        ("rodas4", {"lband": 1, "uband": 1}),
    ],
)
def test_a_jacobian_or_its_pattern_spares_an_eager_function_calls(method, options):
    (field, calls), u0 = counted(heat), np.linspace(0, 1, 40)
    result = oc.solve_ivp(field, (0, 0.1), u0, method, rtol=1e-6, **options)
    expected = integrate.solve_ivp(heat, (0, 0.1), u0, "LSODA", **TIGHT).y[:, -1]
    assert result.y[:, -1] == pytest.approx(expected, abs=1e-5)
    assert result.backend == "numpy"
    assert len(calls) <= result.nfev + 7 * result.njev


@pytest.mark.parametrize("method", ["BDF", "LSODA"])
def test_an_eager_function_gets_scipys_own_multistep_method(method):
    ours, theirs = both(counted(pendulum)[0], (0, 5), [1, 0], method)
    assert np.array_equal(ours.y, theirs.y)
    assert ours.backend == "scipy"
    assert ours.eager_reason


def test_a_solver_class_of_the_users_own_is_used():
    class Halting(integrate.RK45):
        def _step_impl(self):
            return False, "Halted."

    assert oc.solve_ivp(pendulum, (0, 1), [1, 0], Halting).message == "Halted."


def test_the_options_of_solve_pass_through():
    result = oc.solve_ivp(lambda t, y: y, (0, 1), [1], "euler", dt=0.5, backend="numpy")
    assert result.y.tolist() == [[1, 1.5, 2.25]]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "RK54"},
        {"y0": [[1, 0]]},
        {"y0": [1, np.nan]},
        {"t_eval": [0, 2]},
        {"t_eval": [0.5, 0.5]},
        {"t_eval": 0.5},
        {"atol": [1e-6] * 3},
        {"atol": -1.0},
        {"first_step": 2},
        {"max_step": 0},
        {"method": "LSODA", "min_step": -1},
        {"method": "Radau", "jac": np.eye(3)},
        {"method": "BDF", "jac_sparsity": np.eye(3)},
        {"events": event(lambda t, y: t, terminal=1.5)},
        {"args": 0.1},
    ],
)
def test_bad_arguments_raise_as_in_scipy(options):
    call = {"fun": pendulum, "t_span": (0, 1), "y0": [1, 0]} | options
    with pytest.raises((ValueError, TypeError)) as theirs:
        integrate.solve_ivp(**call)
    with pytest.raises(theirs.type, match=list(options)[-1].replace("events", "terminal")):
        oc.solve_ivp(**call)


@pytest.mark.parametrize(
    ("options", "message"), [({"jac": None}, "no effect.*`jac`"), ({"rtol": 0.0}, "too small")]
)
def test_warnings_point_at_the_caller(options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert oc.solve_ivp(pendulum, (0, 1), [1, 0], **options).success
    assert caught[0].filename == __file__


def test_a_solve_imports_neither_scipy_nor_sympy_nor_torch():
    script = (
        "import sys; from optcontrol import solve_ivp; solve_ivp(lambda t, y: -y, (0, 1), [1]); "
        "assert not {'scipy', 'sympy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def swing(y, t, damping):
    return pendulum(t, y, damping)


@pytest.mark.parametrize("times", [[0, 0, 1, 1, 2.5], [2, 1, -1], [3], [3, 3], []])
@pytest.mark.parametrize(
    "options",
    [{}, {"tfirst": True}, {"tcrit": [0.5], "h0": 0.0, "hmax": 0.2, "atol": [1e-9] * 2}],
)
def test_odeint_gives_scipys_states(times, options):
    function = pendulum if options.get("tfirst") else swing
    ours = odeint(function, [1, 0], times, (0.1,), **options)
    theirs = integrate.odeint(function, [1, 0], times, (0.1,), tfirst=function is pendulum)
    assert ours.shape == theirs.shape
    assert ours == pytest.approx(theirs, abs=1e-6)


def test_odeint_reports_scipys_statistics():
    times = np.linspace(0, 5, 6)
    (ours, info), (theirs, expected) = (
        f(swing, [1, 0], times, (0.1,), full_output=True) for f in (odeint, integrate.odeint)
    )
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert {k: np.shape(x) for k, x in info.items()} == {
        k: np.shape(x) for k, x in expected.items()
    }
    assert info["message"] == expected["message"]
    assert (info["tcur"] >= times[1:]).all()
    assert (info["tcur"] - info["hu"] < times[1:]).all()
    assert (info["mused"] == 1).all()


def test_odeint_takes_a_banded_jacobian_by_columns():
    def bands(u, t):
        return np.stack([np.full(40, 400), -800 - 3 * u**2, np.full(40, 400)], axis=1)

    call = (lambda u, t: heat(t, u), np.linspace(0, 1, 40), [0, 1, 5], (), bands, True, False, 1, 1)
    assert odeint(*call) == pytest.approx(integrate.odeint(*call), abs=1e-6)


def test_odeint_warns_of_failure():
    with pytest.warns(integrate.ODEintWarning, match="Excess work"):
        states = odeint(swing, [1, 0], [0, 1e-3, 500], (0.0,), mxstep=20)
    assert states[1] == pytest.approx([1, 0], abs=1e-3)
    assert np.isnan(states[2]).all()


@pytest.mark.parametrize(
    "options",
    [
        {"y0": [[1, 0]]},
        {"y0": [1j, 0]},
        {"y0": [1, 0, 0]},
        {"t": [0, 2, 1]},
        {"t": [0, 1, 0]},
        {"args": [0.1]},
    ],
)
def test_odeint_refuses_what_scipy_refuses(options):
    call = {"func": swing, "y0": [1, 0], "t": [0, 1], "args": (0.1,)} | options
    with pytest.raises(Exception, match=r"\w") as theirs:
        integrate.odeint(**call)
    with pytest.raises(theirs.type if theirs.type.__module__ == "builtins" else TypeError):
        odeint(**call)


def fires(t, v):
    if v[0] > 1:
        v[0] = 0.0
    return 2 - v


def drains(t, y):
    y[y < 0] = 0
    return -np.ones_like(y)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("function", [fires, drains, counted(fires)[0]])
def test_a_function_that_changes_its_state_gets_scipys_answer(function, vectorized):
    ours, theirs = both(function, (0, 3), [0.5], max_step=0.01, vectorized=vectorized)
    assert np.array_equal(ours.y, theirs.y)
    assert ours.backend == "scipy"
    assert "changes y" in ours.eager_reason


@pytest.mark.parametrize("function", [fires, drains])
def test_a_write_that_never_changes_the_state_is_compiled(function):
    assert oc.solve_ivp(function, (0, 0.1), [0.5]).backend == "llvm"
