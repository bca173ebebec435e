"""Mass matrices and differential-algebraic equations, against closed forms and the IVP Test Set."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sympy as sp
import torch
from scipy.linalg import expm

import optcontrol as oc

t, x, v, z, w, k = sp.symbols("t x v z w k")
SOLVERS = ["radau5", "rodas4", "bdf"]
# z = x², so x = x₀ / (1 + k x₀ t).
SQUARE = oc.DAE({x: -k * z}, algebraic={z: z**3 + z - x**6 - x**2})
CYCLE = oc.DAE({x: v - k * x * z, v: -x - k * v * z}, algebraic={z: z - (x**2 + v**2 - 1)})


def akzo_nobel(t, y):
    root = np.sqrt(np.maximum(y[1], 0))
    r1, r2, r3 = 18.7 * y[0] ** 4 * root, 0.58 * y[2] * y[3], 0.58 / 34.4 * y[0] * y[4]
    r4, r5, inflow = 0.09 * y[0] * y[3] ** 2, 0.42 * y[5] ** 2 * root, 3.3 * (0.9 / 737 - y[1])
    return [
        -2 * r1 + r2 - r3 - r4,
        -r1 / 2 - r4 - r5 / 2 + inflow,
        r1 - r2 + r3,
        -r2 + r3 - 2 * r4,
        r2 - r3 + r5,
        115.83 * y[0] * y[3] - y[5],
    ]


def amplifier(t, u):
    first, second = (1e-6 * np.expm1((u[j] - u[j + 1]) / 0.026) for j in (1, 4))
    return [
        (0.1 * np.sin(200 * np.pi * t) - u[0]) / 1000,
        (6 - 2 * u[1]) / 9000 - 0.01 * first,
        first - u[2] / 9000,
        (6 - u[3]) / 9000 - 0.99 * first,
        (6 - 2 * u[4]) / 9000 - 0.01 * second,
        second - u[5] / 9000,
        (6 - u[6]) / 9000 - 0.99 * second,
        -u[7] / 9000,
    ]


@pytest.mark.parametrize("method", ["auto", "bdf"])
def test_akzo_nobel_from_its_differential_states_alone(method):
    y0, mass = [0.444, 0.00123, 0, 0.007, 0, 0], [1, 1, 1, 1, 1, 0]
    solution = oc.solve(akzo_nobel, (0, 180), y0, mass=mass, method=method)
    published = [0.1150794920661702, 0.1203831471567715e-2, 0.1611562887407974]
    published += [0.3656156421249283e-3, 0.1708010885264404e-1, 0.4873531310307455e-2]
    assert solution.y_final == pytest.approx(published, rel=1e-6)
    assert solution.y[0] == pytest.approx([*y0[:5], 115.83 * 0.444 * 0.007], rel=1e-14)
    assert solution.stats.backend == "llvm"


@pytest.mark.parametrize("method", SOLVERS)
def test_the_transistor_amplifier(method):
    bridge = np.array([[1, -1], [-1, 1]])
    mass = 1e-6 * scipy.sparse.block_diag([bridge, [[2]], 3 * bridge, [[4]], 5 * bridge])
    start, options = [0.0, 3, 3, 6, 3, 3, 6, 0], {"mass": mass, "method": method}
    for rtol in np.geomspace(1e-3, 1e-8, 11):  # an old Jacobian can spoil any one of them
        solution = oc.solve(amplifier, (0, 0.2), start, rtol=rtol, **options)
    published = [-0.5562145012262709e-2, 3.006522471903042, 2.849958788608128, 2.926422536206241]
    published += [2.704617865010554, 2.761837778393145, 4.770927631616772, 1.236995868091548]
    assert solution.y_final == pytest.approx(published, rel=1e-6)


def test_a_batch_with_outputs_dense_output_and_an_event_on_an_algebraic_state(backend):
    rates = np.array([1.0, 3.0])
    solution = oc.solve(
        SQUARE, (0, 2), {x: 2}, params={k: rates}, dense=True, events=z - 1, backend=backend
    )
    assert solution[z] == pytest.approx(4 / (1 + np.outer([0, 4], rates)) ** 2, rel=1e-7)
    assert solution(0.3)[:, 1] == pytest.approx(4 / (1 + 0.6 * rates) ** 2, rel=1e-7)
    assert solution.t_events[0] == pytest.approx(0.5 / rates)


@pytest.mark.parametrize(("method", "order"), [("backward_euler", 1), ("bdf", 2), ("rodas4", 4)])
def test_fixed_steps_keep_their_order(method, order):
    options = {"params": {k: 1}, "method": method}
    coarse, fine = (
        oc.solve(SQUARE, (0, 1), [1], dt=dt, **options).y_final[1] - 0.25
        for dt in (1 / 64, 1 / 128)
    )
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.3)


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        ("auto", "llvm"),
        ("bdf", "llvm"),
        *((name, "numpy") for name in ("auto", "gauss4", "rodas4", "bdf")),
    ],
)
def test_a_regular_mass_matrix_suits_any_family(method, backend):
    mass, stiffness = np.array([[0, 2e-3], [5.0, 1.0]]), np.array([[-2e-3, 0], [-1, 4]])
    options = {"method": method, "backend": backend, "rtol": 1e-8, "t_eval": [0.4, 1]}
    solution = oc.solve(lambda t, y: stiffness @ y, (0, 1), [1.0, 2.0], mass=mass, **options)
    expected = [expm(s * np.linalg.solve(mass, stiffness)) @ [1, 2] for s in solution.t]
    assert solution.y == pytest.approx(np.array(expected), rel=1e-6)


def test_finite_elements_with_algebraic_boundary_rows():
    size = 401
    ones, nodes = np.ones(size), np.linspace(0, 1, size)
    mass = scipy.sparse.diags([ones[1:], 4 * ones, ones[1:]], [-1, 0, 1], format="lil") / 6
    mass[[0, -1]] = 0

    def heat(t, u):
        return np.concatenate([u[:1], np.diff(u, 2) * (size - 1) ** 2, u[-1:]])

    solution = oc.solve(heat, (0, 0.1), np.sin(np.pi * nodes), mass=mass, t_eval=[0.1])
    cosine = np.cos(np.pi / (size - 1))
    decay = np.exp(-0.6 * (size - 1) ** 2 * (1 - cosine) / (2 + cosine))
    assert solution.y_final == pytest.approx(decay * np.sin(np.pi * nodes), abs=1e-7)


@pytest.mark.parametrize(
    ("method", "backend"), [("radau5", "llvm"), ("rodas4", "numpy"), ("bdf", "numpy")]
)
def test_algebraic_states_follow_switches_signals_and_resets(method, backend):
    u = sp.Function("u")(t)
    system = oc.DAE(
        {x: z + w},
        algebraic={z: sp.Eq(z, sp.Heaviside(t - 1) + u), w: w + sp.Max(w, 0) - x},
        time=t,
    )
    solution = oc.solve(
        system,
        (0, 4),
        {x: 0},
        params={u: oc.Signal([0, 2, 4], [0, -1, -1], kind="previous")},
        events=oc.Event.at([3], reset={x: -1}),
        t_eval=[0.5, 1.5, 2.5, 4],
        method=method,
        backend=backend,
    )
    expected = [0, 2 * np.expm1(0.25), 2 * np.expm1(0.5) * np.exp(0.25), -np.e]
    assert solution[x] == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert solution[z] == pytest.approx([0, 1, 0, 0], abs=1e-9)


@pytest.mark.parametrize(("radius", "pull"), [(1, 0), (2, 3)], ids=["at once", "on a limit cycle"])
def test_an_algebraic_state_that_cancels_to_zero_does_not_stall_the_steps(radius, pull):
    options = {"y0": [radius, 0], "params": {k: pull}}
    solution = oc.solve(CYCLE, (0, 10), **options)
    assert solution.y_final == pytest.approx([np.cos(10), -np.sin(10), 0], abs=1e-7)
    assert solution.stats.steps < 3000
    assert oc.solve(CYCLE, (0, 10), rtol=1e-4, **options).stats.steps < 1000


@pytest.mark.parametrize("method", ["auto", "bdf"])
def test_a_titration_keeps_its_root_over_eight_decades(method):
    def base_added(h):
        return 1e-14 / h - h + 1e-2 * 1.8e-5 / (1.8e-5 + h)

    system, h = oc.DAE({x: 1}, algebraic={z: x - base_added(z)}), np.geomspace(1e-4, 1e-12, 9)
    solution = oc.solve(system, (0, 0.021), {x: 0, z: 1e-7}, t_eval=base_added(h), method=method)
    assert solution[z] == pytest.approx(h, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("current", "peak"), [(100 * sp.Max(w, 0), 5), (1e-14 * (sp.exp(w / 0.02585) - 1), 325)]
)
def test_bdf_gets_past_a_diode_that_turns_off(current, peak):
    source = peak * sp.cos(100 * sp.pi * t)
    algebraic = {z: z - current, w: source - 10 * z - w - v}
    system = oc.DAE({v: 1e4 * z - 10 * v}, algebraic=algebraic, time=t)
    found, other = (oc.solve(system, (0, 0.1), {v: 0}, method=m)[v][-1] for m in ("bdf", "rodas4"))
    assert found == pytest.approx(other, rel=1e-6)


def test_a_temperature_is_found_without_a_guess():
    system = oc.DAE({x: -x}, algebraic={z: sp.exp(20 - 7000 / z) - x})
    assert oc.solve(system, (0, 1), {x: 1}, backend="numpy").y[[0, -1], 1] == pytest.approx(
        [350, 7000 / 21]
    )


def test_the_guess_picks_the_root_and_a_singular_guess_is_left():
    system = oc.DAE({x: z}, algebraic={z: z**2 - x})
    starts = [[4, -3], [4, 0.5], [4, 0]]
    assert oc.solve(system, (0, 1), starts).y_final[:, 1] == pytest.approx([-1.5, 2.5, 2.5])
    alone = oc.solve(oc.DAE({}, {z: sp.log(z) - t}, t), (0, 1), {}, backend="numpy")
    assert alone.y_final == pytest.approx([np.e])


def test_sensitivities_and_gradients():
    found = oc.solve(SQUARE, (0, 1), [2], params={k: 1.0}, sensitivities=[k, x], t_eval=[0, 1])
    assert found.sensitivity(z, k) == pytest.approx([0, -16 / 27], abs=1e-7)
    assert found.sensitivity(z, x) == pytest.approx([4, 4 / 27], abs=1e-7)
    rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    stop = oc.Event(z - 1, terminal=True)
    oc.solve(SQUARE, (0, 9), [2], params={k: rate}, events=stop).t_final.backward()
    assert rate.grad.item() == pytest.approx(-0.5)


def test_a_dae_pickles_and_prints():
    again = pickle.loads(pickle.dumps(SQUARE))
    assert oc.solve(again, (0, 1), [1], params={k: 1}).y_final == pytest.approx([0.5, 0.25])
    assert repr(again) == "DAE({x: -k*z}, algebraic={z: -x**6 - x**2 + z**3 + z})"


@pytest.mark.parametrize(
    ("algebraic", "message", "backend"),
    [
        (
            {z: x - sp.sin(t), w: w - x},
            r"x - sin\(t\) = 0 cannot determine z\..*index is above 1",
            "numpy",
        ),
        (
            {z: 0.1 * z + 0.7 * w - x, w: 0.3 * z + 2.1 * w - 3 * x},
            "cannot determine z and w",
            "numpy",
        ),
        ({z: z**2 + 1 + x, w: w}, "no values satisfy", "numpy"),
        ({z: z**2 + t - 1, w: w}, "t = 1: .*as at a fold", "llvm"),
    ],
)
def test_what_cannot_be_solved_is_named(algebraic, message, backend):
    with pytest.raises(oc.SolverError, match=message):
        oc.solve(oc.DAE({x: z}, algebraic, t), (0, 2), [0], max_steps=1e4, backend=backend)


def test_the_pendulum_of_index_three_is_named_in_a_function():
    def pendulum(t, y):
        return [y[2], y[3], -y[4] * y[0], -y[4] * y[1] - 1, y[0] ** 2 + y[1] ** 2 - 1]

    with pytest.raises(oc.SolverError, match=r"equation 4 cannot determine y\[4\]"):
        oc.solve(
            pendulum, (0, 1), [1.0, 0, 0, 0, 0], mass=np.diag([1, 1, 1, 1, 0]), backend="numpy"
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": np.eye(3)}, r"shape \(3, 3\)"),
        ({"mass": [1, np.nan]}, "finite"),
        ({"mass": lambda t, y: y}, "constant"),
        ({"mass": [1, 0], "method": "dopri5"}, "cannot solve algebraic"),
        ({"mass": [1, 2], "method": "kencarp4"}, "mass matrix"),
        ({"mass": [1, 2], "method": "scipy:BDF"}, "mass matrix"),
    ],
)
def test_a_mass_that_would_be_ignored_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oc.solve(lambda t, y: -y, (0, 1), [1.0, 1.0], **options)


def test_other_solvers_refuse_a_dae():
    with pytest.raises(TypeError, match="DAE"):
        oc.solve_bvp(SQUARE, (0, 1), initial={x: 1}, final={z: 1}, params={k: 1})


def test_a_fit_to_an_algebraic_state():
    times = np.linspace(0, 2, 9)
    data = {"t": times, z: 4 / (1 + 1.4 * times) ** 2}
    found = oc.fit(SQUARE, data, {x: oc.Free(0, 5, guess=1)}, params={k: oc.Free(0, 5, guess=2)})
    assert found.params[k] == pytest.approx(0.7, rel=1e-5)
