"""`solve(..., sensitivities=)`, against closed forms and differences."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import optcontrol as oc

x, v, t, k, a, m = sp.symbols("x v t k a m")
DECAY = oc.ODE({x: a - k * x})
TIMES = np.linspace(0, 2, 5)


def decay(t, y, k, a):
    return a - k * y


def by_rate(x0, k, a, t=TIMES):
    return (a / k**2 - t * (x0 - a / k)) * np.exp(-k * t) - a / k**2


def differences(function, value, step=1e-5):
    return (function(value + step) - function(value - step)) / (2 * step)


@pytest.fixture(params=["auto", "numpy"])
def backend(request):
    return request.param


def test_parameters_initial_values_and_expressions(backend):
    options = {"params": {k: 1.5, a: 0.5}, "t_eval": TIMES, "backend": backend}
    sol = oc.solve(DECAY, (0, 2), [2.0], sensitivities=[k, "x"], **options)
    assert_allclose(sol.sensitivity(x, k), by_rate(2, 1.5, 0.5), atol=1e-6)
    assert_allclose(sol.sensitivity("x", x), np.exp(-1.5 * TIMES), atol=1e-6)
    chained = sol[x] ** 2 + 3 * sol[x] * by_rate(2, 1.5, 0.5)
    assert_allclose(sol.sensitivity(k * x**2, "k"), chained, atol=1e-5)
    assert sol.y.shape == sol.sensitivity(..., k).shape == (5, 1)
    assert_allclose(pickle.loads(pickle.dumps(sol)).sensitivity(x, k), sol.sensitivity(x, k))


def test_a_function_at_every_step(backend):
    options = {"params": {"k": 1.5, "a": 0}, "backend": backend, "dense": True}
    sol = oc.solve(decay, (0, 2), [2.0, 0.0], sensitivities=["k", "a", "y0"], **options)
    assert sol.stats.backend == ("llvm" if backend == "auto" else "numpy")
    assert_allclose(sol.sensitivity(0, "k"), by_rate(2, 1.5, 0, sol.t), atol=1e-6)
    assert_allclose(sol.sensitivity(1, "a"), (1 - np.exp(-1.5 * sol.t)) / 1.5, atol=1e-6)
    assert_allclose(sol.sensitivity(..., "y0")[-1], np.exp(-3) * np.eye(2), atol=1e-6)
    assert_allclose(sol.sensitivity(1, 1), np.exp(-1.5 * sol.t), atol=1e-6)
    assert_allclose(sol(1.0), [2 * np.exp(-1.5), 0], atol=1e-7)


def test_batches(backend):
    rates = np.array([0.5, 1.0, 2.0])
    expected = by_rate(2, rates, 0.5, TIMES[:, None])
    options = {"t_eval": TIMES, "backend": backend, "sensitivities": ["k", "a"]}
    sol = oc.solve(DECAY, (0, 2), [2.0], params={k: rates, a: 0.5}, **options)
    assert_allclose(sol.sensitivity(x, k), expected, atol=1e-6)
    options |= {"params": {"k": rates[:, None], "a": 0.5}, "batch_dims": 1}
    with ThreadPoolExecutor(1) as pool:
        for executor in (None, pool):
            sol = oc.solve(decay, (0, 2), np.full((3, 1), 2.0), executor=executor, **options)
            assert sol.stats.backend == ("llvm" if backend == "auto" else "numpy")
            assert_allclose(sol.sensitivity(0, "k"), expected, atol=1e-6)
            assert_allclose(sol.sensitivity(0, "a")[-1], -np.expm1(-2 * rates) / rates, atol=1e-6)


def test_an_array_that_only_happens_to_have_the_length_of_the_batch(backend):
    options = {"params": {"p": [1.5, 0.5]}, "batch_dims": 1, "t_eval": TIMES, "backend": backend}
    y0 = np.array([[2.0], [3.0]])
    sol = oc.solve(lambda t, y, p: p[1] - p[0] * y, (0, 2), y0, sensitivities=["p"], **options)
    expected = by_rate(y0.T, 1.5, 0.5, TIMES[:, None])
    assert_allclose(sol.sensitivity(0, "p")[..., 0], expected, atol=1e-6)


def test_an_array_of_symbols():
    p = sp.IndexedBase("p", shape=3)
    system = oc.ODE({x: p[2] - p[0] * x})
    sol = oc.solve(system, (0, 2), [2], params={p: [1.5, 9, 0.5]}, t_eval=TIMES, sensitivities=p)
    assert_allclose(sol.sensitivity(x, p)[:, :2].T, [by_rate(2, 1.5, 0.5), 0 * TIMES], atol=1e-7)


def test_the_error_control_covers_a_small_state_at_rest():
    sol = oc.solve(
        oc.ODE({x: v, v: 1e-12 * k - x}), (0, 50), [1e-12, 0], params={k: 1}, sensitivities=[k]
    )
    assert_allclose(1e12 * sol.sensitivity(x, k), 1 - np.cos(sol.t), atol=1e-6)


def test_stiffness_is_found_from_the_sensitivities_of_a_state_at_rest():
    sol = oc.solve(DECAY, (0, 50), [1], params={k: 1e4, a: 1e4}, sensitivities=[a])
    assert sol.sensitivity(x, a)[-1] == pytest.approx(1e-4)
    assert sol.stats.steps < 500


def test_a_jump_at_a_level(backend):
    def fall(t, y, speed, level):
        return [-2 * speed if y[0] > level else -speed]

    options = {"params": {"speed": 1.0, "level": 0.0}, "t_eval": [1], "backend": backend}
    sol = oc.solve(fall, (0, 1), [1.0], sensitivities=["speed", "level", 0], **options)
    found = [sol.sensitivity(0, by).item() for by in ("speed", "level", 0)]
    assert_allclose(found, [-1, 0.5, 0.5], atol=1e-5)  # y(1) = (y0 + level)/2 − speed


def test_an_algebraic_state_that_jumps():
    system = oc.DAE({x: -v}, algebraic={v: v - sp.Piecewise((2 * k, x > 0), (k, True))})
    sol = oc.solve(system, (0, 1), [1], params={k: 1}, sensitivities=[k, x], t_eval=[1])
    assert_allclose(sol.sensitivity(..., k), [[-1, 1]], atol=1e-7)  # x(1) = x0/2 − k
    assert_allclose(sol.sensitivity(..., x), [[0.5, 0]], atol=1e-7)


def test_resets(backend):
    ball, bounce = oc.ODE({x: v, v: -a}), oc.Event(x, direction=-1, reset={v: -k * v})
    options = {"params": {a: 2.0, k: 0.5}, "events": bounce, "backend": backend}
    sol = oc.solve(ball, (0, 1.5), [1, 0], sensitivities=[k, x], **options)
    # After the first bounce, x = 2k √x0 (t − √x0) − (t − √x0)².
    assert_allclose([sol.sensitivity(x, k)[-1], sol.sensitivity(x, x)[-1]], [1, 0.25], atol=1e-5)
    at_the_bounce = sol.sensitivity(x, x)[np.isclose(sol.t, 1)]
    assert_allclose(at_the_bounce, [1, -0.5] if backend == "auto" else np.nan, atol=1e-6)


def test_doses(backend):
    dose = oc.Event.at([0, 1], reset={x: x + m})
    options = {"params": {a: 0, k: 1.0, m: 3.0}, "events": dose, "backend": backend}
    sol = oc.solve(DECAY, (0, 2), [0.0], sensitivities=[m], **options)
    assert_allclose(sol.sensitivity(x, m), sol[x] / 3, atol=1e-6)


@pytest.mark.parametrize("count", [2, 10])
def test_a_long_vector_with_switches_and_a_reset(count):
    def chain(t, y, p):
        flow = np.repeat(p, 40 // len(p)) * y
        return np.roll(flow, 1) - flow - np.where(y > 0.9, 0.3, 0.0)

    halve = oc.Event(lambda t, y: y[0] - 0.5, direction=1, reset=lambda t, y: 0.5 * y + 0.1 * t)
    options = {"t_eval": [1], "events": halve, "rtol": 1e-11, "method": "tsit5"}
    y0, p = np.linspace(0, 2, 40), np.linspace(1, 2, count)
    sol = oc.solve(chain, (0, 1), y0, params={"p": p}, sensitivities=["p"], **options)
    assert sol.stats.backend == "llvm"
    assert len(sol.t_events[0])
    way = np.cos(np.arange(count))

    def moved(s):  # with a rate for each state, so that one kernel serves every count
        rates = np.repeat(p + s * way, 40 // count)
        return oc.solve(chain, (0, 1), y0, params={"p": rates}, **options).y

    assert_allclose(sol.sensitivity(..., "p") @ way, differences(moved, 0.0), atol=1e-6)


def test_a_stiff_reaction():
    A, B, C, k1, k2, k3 = sp.symbols("A B C k1 k2 k3")
    r1, r2, r3 = k1 * A, k2 * B**2, k3 * B * C
    reaction, rates = oc.ODE({A: r3 - r1, B: r1 - r2 - r3, C: r2}), {k1: 0.04, k2: 3e7, k3: 1e4}
    options = {"method": "radau5", "t_eval": [40.0]}
    sol = oc.solve(reaction, (0, 40), [1, 0, 0], params=rates, sensitivities=rates, **options)
    for rate, value in rates.items():

        def moved(factor, rate=rate, value=value):
            params = rates | {rate: factor * value}
            return oc.solve(reaction, (0, 40), [1, 0, 0], params=params, rtol=1e-11, **options).y

        assert_allclose(value * sol.sensitivity(..., rate), differences(moved, 1, 1e-4), rtol=1e-5)
    assert sol.stats.steps < 2000


def test_initial_velocities_stay_fixed(backend):
    q = sp.Function("q")(t)
    spring = oc.Hamiltonian.from_lagrangian(m * q.diff(t) ** 2 / 2 - q**2 / 2, [q])
    options = {"params": {m: 4.0}, "t_eval": TIMES, "backend": backend}
    sol = oc.solve(spring, (0, 2), {q: 0, q.diff(t): 1}, sensitivities=[m], **options)
    expected = differences(lambda mass: np.sqrt(mass) * np.sin(TIMES / np.sqrt(mass)), 4.0)
    assert_allclose(sol.sensitivity(q, m), expected, atol=1e-6)


@pytest.mark.parametrize(("frequency", "shift"), [(60.0, 1e-9), (1e-3, 0.0)])
def test_differences_find_their_own_step(frequency, shift):
    calls = []

    def impure(t, y, frequency, shift):
        calls.append(t)
        return [frequency * y[1], shift - frequency * y[0]]

    params = {"frequency": frequency, "shift": shift}
    sol = oc.solve(impure, (0, 2), [1.0, 0.0], params=params, t_eval=TIMES, sensitivities=params)
    assert "append" in sol.stats.eager_reason
    phase = frequency * TIMES
    assert_allclose(sol.sensitivity(1, "frequency"), -TIMES * np.cos(phase), atol=1e-4)
    assert_allclose(sol.sensitivity(1, "shift"), np.sin(phase) / frequency, atol=1e-5)


def test_differences_at_the_edge_of_a_domain_and_by_a_level_that_is_not_reached():
    def field(t, y, share, level):
        if share > 1:
            raise ValueError("a share is at most 1")
        return -share * y + (y < 1 / level)

    params = {"share": 1.0, "level": 1e3}
    sol = oc.solve(field, (0, 2), [1.0], params=params, sensitivities=params, backend="numpy")
    assert_allclose(sol.sensitivity(0, "share"), -sol.t * np.exp(-sol.t), atol=1e-6)
    assert not sol.sensitivity(0, "level").any()


def test_mistakes_are_named():
    params = {k: 1.0, a: oc.Signal([0, 2], [0, 1])}
    with pytest.raises(ValueError, match="Did you mean 'k'"):
        oc.solve(DECAY, (0, 1), [1], params=params, sensitivities=["k1"])
    with pytest.raises(TypeError, match="a is a Signal"):
        oc.solve(DECAY, (0, 1), [1], params=params, sensitivities=[a])
    with pytest.raises(ValueError, match="Did you mean 'k'"):
        oc.solve(decay, (0, 1), [1.0], params={"k": 1, "a": 1}, sensitivities=["kk"])
    with pytest.raises(ValueError, match="no index"):
        oc.solve(decay, (0, 1), [1.0], params={"k": 1, "a": 1}, sensitivities=[3])
    with pytest.raises(ValueError, match=r"sensitivities=\[k\]"):
        oc.solve(decay, (0, 1), [1.0], params={"k": 1, "a": 1}).sensitivity(0, k)
    with pytest.raises(ValueError, match="initial value x was not among"):
        oc.solve(DECAY, (0, 1), [1], params=params, sensitivities=[k]).sensitivity(x, x)


@pytest.mark.parametrize("method", ["bdf", "rodas4"])
def test_implicit_steps_through_a_switch_and_a_signal_in_a_batch(method):
    system = oc.ODE({x: a - sp.Piecewise((2 * k, x > 1), (k, True)) * x**2, v: 1e4 * (x - v)})
    rates, options = np.array([0.5, 1.0, 2.0]), {"t_eval": [2], "method": method, "rtol": 1e-10}

    def solve(rates, **more):
        params = {k: rates, a: oc.Signal([0, 1, 2], [0, 0.2, 0])}
        return oc.solve(system, (0, 2), [2, 0], params=params, **options | more)

    expected = differences(lambda x: solve(x, method="dop853").y, rates, 1e-4)
    assert_allclose(solve(rates, sensitivities=[k]).sensitivity(..., k), expected, 1e-5)
