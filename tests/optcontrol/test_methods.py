"""Every stepper: its order, its agreement across back ends, and what its family promises."""

import copy
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import optcontrol as oc
from optcontrol.integrate.method_choice import Stage
from optcontrol.integrate.native import kernel
from optcontrol.integrate.native.identity import identity
from optcontrol.integrate.state import Plan

t, q, p, k = sp.symbols("t q p k")
FORCED = oc.Hamiltonian(
    (1 + t / 2) * p**2 / 2 + p**2 / 2 + q**2 / 2 - k * sp.cos(q) + q * sp.sin(2 * t), [q], [p], t
)
OSCILLATOR = oc.Hamiltonian((q**2 + p**2) / 2, [q], [p])
START, PARAMS = [1.0, 0.5], {k: 2.0}


def forced(t, y):
    return [(2 + t / 2) * y[1], -y[0] - 2 * np.sin(y[0]) - np.sin(2 * t)]


TRUTH = solve_ivp(forced, (0, 2), START, "DOP853", rtol=1e-13, atol=1e-14, dense_output=True).sol


@dataclass(frozen=True)
class Theta(oc.Stepper):
    theta: float
    traits = oc.Traits(order=1, a_stable=True)

    def step(self, f, t, y, dt):
        return f.implicit(t + dt, y + (1 - self.theta) * dt * f(t, y), self.theta * dt)


GAMMA = 1 - np.sqrt(0.5)
OWN = {
    "theta": Theta(0.6),
    "ralston": oc.RungeKutta([[], [2 / 3]], [1 / 4, 3 / 4], [1, 0]),
    "sdirk2": oc.RungeKutta([[GAMMA], [1 - GAMMA, GAMMA]], [1 - GAMMA, GAMMA]),
    "lobatto3a": oc.RungeKutta(
        [[0, 0, 0], [5 / 24, 1 / 3, -1 / 24], [1 / 6, 2 / 3, 1 / 6]], [1 / 6, 2 / 3, 1 / 6]
    ),
}
ALL = {name: oc.get_stepper(name) for name in oc.methods()} | OWN
every_method = pytest.mark.parametrize("method", ALL.values(), ids=ALL)
LANES = {"lanes": 2}  # so that two tests share each method's kernel


def run(method, y0=START, **options):
    return oc.solve(FORCED, (0, 2), y0, params=PARAMS, method=method, **options)


@every_method
def test_order_at_the_end_and_between_steps(method):
    order, times = method.traits.order, np.array([0.3137, 0.777, 1.2345, 1.9, 2])
    dt = {1: 1 / 256, 2: 1 / 64, 3: 1 / 32, 4: 1 / 32, 5: 1 / 32, 6: 1 / 16, 8: 1 / 4}[order]
    coarse, fine = (
        abs(run(method, [START], dt=h, t_eval=times, **LANES).y[:, 0] - TRUTH(times).T).max()
        for h in (dt, dt / 2)
    )
    assert order - 0.35 < np.log2(coarse / fine) < order + 1


@every_method
def test_back_ends_and_lanes_agree_to_rounding(method):
    y0 = np.array([START, [-2.0, 0.0], [0.1, 3.0]])
    options = {"dt": 0.25, "t_eval": [0.3, 2]}
    compiled = run(method, y0, **options, **LANES).y
    for backend in ("numpy", "torch"):
        assert run(method, y0, backend=backend, **options).y == pytest.approx(compiled, abs=2e-13)
        alone = run(method, y0[1], backend=backend, **options).y
        assert alone == pytest.approx(compiled[:, 1], abs=2e-13)


@pytest.mark.parametrize(
    "name", ["rk4", "bosh3", "gauss4", "radau5", "rodas4", "yoshida4", "theta"]
)
def test_adaptive_steps_meet_the_tolerance(name):
    tolerance = 1e-4 if name == "theta" else 1e-8
    error = abs(run(ALL[name], rtol=tolerance, atol=tolerance).y_final - TRUTH(2)).max()
    assert error < 300 * tolerance


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("dopri5", "llvm"),
        ("backward_euler", "llvm"),
        *product(["rk4", "dopri5", "backward_euler", "rodas4", "verlet"], ["numpy", "torch"]),
    ],
)
def test_ten_single_steps_are_one_solve(name, backend):
    y = START
    for i in range(10):
        y = oc.step(FORCED, 0.2 * i, y, 0.2, method=name, params=PARAMS, backend=backend)
    assert y == pytest.approx(run(name, dt=0.2, backend=backend).y_final, abs=1e-12)


def test_a_step_can_go_backward_or_nowhere():
    there = oc.step(OSCILLATOR, 0, START, 0.3, method="verlet")
    assert oc.step(OSCILLATOR, 0.3, there, -0.3, method="verlet") == pytest.approx(START)
    assert oc.step(OSCILLATOR, 1, START, 0.0).tolist() == START


def test_traits_are_derived_from_a_tableau():
    assert [OWN[name].traits.order for name in ("ralston", "sdirk2", "lobatto3a")] == [2, 2, 4]
    assert OWN["sdirk2"].traits.l_stable
    assert OWN["lobatto3a"].traits.a_stable
    assert not OWN["lobatto3a"].traits.l_stable
    listed = oc.methods()
    assert [listed[m].order for m in ("tsit5", "dop853", "gauss4", "radau5")] == [5, 8, 4, 5]
    assert [listed[m].symplectic for m in ("implicit_midpoint", "trapezoid")] == [True, False]
    assert [listed[m].stiff for m in ("rodas4", "dopri5")] == [True, False]


@pytest.mark.parametrize(
    ("a", "b", "b_error", "message"),
    [
        ([[], [1]], [0.5, 0.4], None, "sum to 1"),
        ([[]], [0.5, 0.5], None, "2 rows"),
        ([[], [1]], [0.5, 0.5], [0.2, 0.2], "sums to 0.4"),
    ],
)
def test_a_faulty_tableau_is_refused(a, b, b_error, message):
    with pytest.raises(ValueError, match=message):
        oc.RungeKutta(a, b, b_error)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda y, dt: y if dt > 0 else -y,
        lambda y, dt: np.sin(y),
        lambda y, dt: y * np.linalg.norm(y),
        lambda y, dt: y * float(dt),
        lambda y, dt: y[0],
    ],
)
def test_python_logic_on_a_traced_value_names_the_remedy(misuse):
    class Careless(oc.Stepper):
        traits = oc.Traits(order=1)

        def step(self, f, t, y, dt):
            return misuse(y, dt)

    with pytest.raises(TypeError, match=r"f\.ops"):
        oc.step(OSCILLATOR, 0, START, 0.1, method=Careless())


def test_a_stepper_that_is_changed_is_traced_again():
    class Scaled(oc.Stepper):
        traits = oc.Traits(order=1)
        gain = 1.0

        def step(self, f, t, y, dt):
            return y + np.float64(self.gain) * dt * f(t, y)

    stepper = Scaled()
    assert oc.step(OSCILLATOR, 0, [1, 0], 0.5, method=stepper)[1] == -0.5
    stepper.gain = 2.0
    assert oc.step(OSCILLATOR, 0, [1, 0], 0.5, method=stepper)[1] == -1
    Scaled.gain = 4.0
    assert oc.step(OSCILLATOR, 0, [1, 0], 0.5, method=Scaled())[1] == -2


def test_a_stepper_is_compiled_again_just_when_what_it_does_changes(monkeypatch):
    compiled, original, system = [], kernel.Kernel, oc.ODE({q: 3})
    monkeypatch.setattr(kernel, "Kernel", lambda *x: compiled.append(x) or original(*x))
    notebook = {"settings": {"gain": np.ones(1)}}

    class Helped(oc.Stepper):
        traits, calls = oc.Traits(order=1), 0

        def step(self, f, t, y, dt):
            self.calls += 1
            return y + notebook["change"](dt, f(t, y))

    for cell, expected, kernels in [
        ("def change(dt, slope): return settings['gain'][0] * dt * slope", 6, 1),
        ("settings['gain'][0] = 2", 12, 2),
        ("def change(dt, slope): return slope / dt", 1.5, 3),
        ("def change(dt, slope): return dt - slope", -1, 4),
        ("def change(dt, slope): return slope - dt", 1, 5),
        ("def change(h, k): return 2.0 * h * k", 12, 5),
    ]:
        exec(cell, notebook)
        assert oc.step(system, 0, [0], 2.0, method=Helped()) == [expected]
        assert len(compiled) == kernels


def test_a_change_in_any_part_of_a_step_is_seen():
    class Everything(oc.StepperWithMemory):
        traits = oc.Traits(order=1)

        def start(self, f, t, y):
            return (knobs["memory"],)

        def resume(self, f, t, y, dt, memory):
            count = f.ops.while_loop(lambda n: n < knobs["loop"], lambda n, _: n + 0.25, 0 * dt)
            gain = f.ops.when(dt > 0, lambda: knobs["branch"] * count, dt)
            part = f.force if knobs["part"] == 1 else f.velocity
            change = gain * memory[0] * (part.implicit(t, y, dt) - y)
            return oc.Step(
                y + change,
                error=lambda: knobs["error"] * dt * change,
                interpolant=lambda: [knobs["interpolant"] * change],
                memory=memory,
            )

    def outputs():
        options = {"method": Everything(), "rtol": 1e-2, "atol": 1e-2, "t_eval": [0.3, 1]}
        return oc.solve(OSCILLATOR, (0, 1), START, **options).y

    plain = knobs = dict.fromkeys(["memory", "loop", "branch", "part", "error", "interpolant"], 1)
    first = outputs()
    for name in plain:
        knobs = plain | {name: 2}
        assert not np.array_equal(outputs(), first), name


@pytest.mark.parametrize("name", oc.methods())
def test_a_subclass_of_any_method_has_a_steady_identity(name):
    stepper = copy.copy(ALL[name])
    object.__setattr__(stepper, "__class__", type("Own", (type(stepper),), {}))
    stage = Stage(name, stepper, Plan(adaptive=True))
    assert len({identity(stage, FORCED.equations.graph) for _ in range(2)}) == 1


def test_the_loop_shrinks_a_step_that_reports_failure(backend):
    class Timid(oc.Stepper):
        traits = oc.Traits(order=1)

        def step(self, f, t, y, dt):
            return oc.Step(y + dt * f(t, y), error=0 * y, success=dt <= 0.01)

    solution = oc.solve(oc.ODE({q: 1}), (0, 0.2), [0], method=Timid(), backend=backend)
    assert np.diff(solution.t).max() <= 0.01 + 1e-15
    assert solution.stats.rejected > 0
    assert solution.y_final == pytest.approx([0.2])
    with pytest.raises(oc.SolverError):
        oc.solve(oc.ODE({q: 1}), (0, 1), [0], method=Timid(), dt=0.1, backend=backend)


@pytest.mark.parametrize("name", ["yoshida4", "yoshida6"])
def test_substeps_stay_in_the_span_and_keep_their_order_at_breakpoints(name):
    def error(h):
        return abs(run(name, dt=h, breakpoints=np.arange(0, 2, h)).y_final - TRUTH(2))

    assert np.log2(error(0.05).max() / error(0.025).max()) > ALL[name].traits.order - 0.3
    seen = []
    system = oc.Hamiltonian(lambda t, q, p: seen.append(t) or q + p**2, time=True)
    oc.solve(system, (0, 1), torch.ones(2), method=name, dt=0.5)
    assert 0 <= min(seen) < max(seen) <= 1


def test_symplectic_euler_preserves_area():
    columns = oc.step(OSCILLATOR, 0, np.eye(2), 0.1, method="symplectic_euler")
    assert np.linalg.det(columns) == pytest.approx(1, abs=1e-15)


def test_verlet_keeps_the_energy():
    solution = oc.solve(OSCILLATOR, (0, 1e4), [1, 0], method="verlet", dt=0.1)
    assert len(solution.t) == 100_001
    assert abs(2 * OSCILLATOR.energy(solution) - 1).max() < 0.0026


def test_a_non_separable_hamiltonian_needs_an_implicit_method():
    system = oc.Hamiltonian((q**2 + p**2 + q * p) / 2, [q], [p])
    solution = oc.solve(system, (0, 100), [1, 0], method="implicit_midpoint", dt=0.1)
    assert system.energy(solution) == pytest.approx(0.5, abs=1e-12)
    with pytest.raises(ValueError, match="gauss4"):
        oc.solve(system, (0, 1), [1, 0], method="verlet", dt=0.1)


def test_splitting_finds_the_positions_of_a_plain_ode():
    x, vx, y, vy = sp.symbols("x vx y vy")
    system = oc.ODE({x: vx, vx: -x, y: vy, vy: -y})
    both = oc.step(system, 0, START * 2, 0.3, method="verlet")
    assert both == pytest.approx(np.tile(oc.step(OSCILLATOR, 0, START, 0.3, method="verlet"), 2))
    with pytest.raises(ValueError, match="gauss4"):
        oc.step(oc.ODE({x: vx, vx: -x - vx}), 0, START, 0.1, method="verlet")


def test_the_variational_stepper_solves_the_discrete_euler_lagrange_equation():
    a, h = sp.Function("a")(t), 0.05
    lagrangian = sp.exp(t / 2) * ((1 + a**2) * a.diff(t) ** 2 / 2 - a**4)
    system = oc.Hamiltonian.from_lagrangian(lagrangian, [a])
    solution = oc.solve(system, (0, 1), {a: 1, a.diff(t): 0.3}, method="variational", dt=h)
    path = torch.tensor(solution[a], requires_grad=True)
    x, v = path[:-1], path.diff() / h
    action = h * torch.exp(torch.tensor(solution.t[:-1]) / 2) * ((1 + x**2) * v**2 / 2 - x**4)
    action.sum().backward()
    assert path.grad[1:-1].abs().max() < 1e-12


def test_backward_euler_takes_long_steps_on_robertson(backend):
    a, b, c = sp.symbols("a b c")
    system = oc.ODE(
        {a: -0.04 * a + 1e4 * b * c, b: 0.04 * a - 1e4 * b * c - 3e7 * b**2, c: 3e7 * b**2}
    )
    y = oc.solve(system, (0, 40), [1, 0, 0], method="backward_euler", dt=4, backend=backend).y
    rate = -0.04 * y[1:, 0] + 1e4 * y[1:, 1] * y[1:, 2]
    assert np.diff(y[:, 0]) == pytest.approx(4 * rate, abs=1e-12)
    assert y.min() >= 0


@pytest.mark.parametrize(
    ("rate", "start", "dt"),
    [(-sp.sqrt(q), 1.0, 10.0), (-50 * sp.tanh(q), 3.0, 1.0), (-100 * sp.atan(q), 10.0, 1.0)],
)
def test_newton_recovers_from_overshooting(rate, start, dt, backend):
    (y,) = oc.step(oc.ODE({q: rate}), 0, [start], dt, method="backward_euler", backend=backend)
    assert y == pytest.approx(start + dt * float(rate.subs(q, y)), abs=1e-11)


def test_newton_copes_with_rounding_near_a_zero_equilibrium():
    solution = oc.solve(oc.ODE({q: 1 - sp.exp(q)}), (0, 300), [1], method="backward_euler", dt=3)
    assert abs(solution.y_final[0]) < 1e-12


def test_an_implicit_step_without_a_solution_raises(backend):
    with pytest.raises(oc.SolverError, match="Newton"):
        oc.step(oc.ODE({q: q**2}), 0, [1], 1.0, method="backward_euler", backend=backend)


def test_rows_are_exchanged_lane_by_lane():
    a, b, c, s = sp.symbols("a b c s")
    matrix = sp.Matrix([[s, 1, 0], [-3, 1, 2], [50 * s, 0, -1]])
    system = oc.ODE(dict(zip((a, b, c), matrix * sp.Matrix([a, b, c]), strict=True)))
    values = np.linspace(-1, 1, 9)  # at s = 1 the first pivot of I − J is zero
    stepped = oc.step(system, 0, [1, 2, 3], 1.0, method="imex_euler", params={s: values})
    for value, y in zip(values, stepped, strict=True):
        assert (np.eye(3) - np.array(matrix.subs(s, value), float)) @ y == pytest.approx([1, 2, 3])


def test_exponential_euler_is_exact_for_constant_forcing(backend):
    linear = np.array([[-1e6, 1e6, 0], [0, -0.5, 3], [0, -3, 0]])
    x = sp.Matrix(sp.symbols("x:3"))
    system = oc.ODE(dict(zip(x, linear * x + sp.Matrix([1, 0, 2]), strict=True)))
    augmented = np.block([[linear, np.array([[1], [0], [2]])], [np.zeros((1, 4))]])
    solution = oc.solve(
        system, (0, 2.5), [1, 1, 1], method="exponential_euler", dt=1, backend=backend
    )
    assert solution.y_final == pytest.approx((expm(2.5 * augmented) @ np.ones(4))[:3], abs=1e-9)


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("kind", ["number", "diagonal", "matrix", "complex"])
def test_declared_linear_parts(xp, kind):
    linear, matrix = {
        "number": (-50, -50 * np.eye(2)),
        "diagonal": (oc.Diagonal([0.0, -7.0]), np.diag([0.0, -7.0])),
        "matrix": (np.array([[0, 1], [-4, -1]]), np.array([[0, 1], [-4, -1]])),
        "complex": (oc.Diagonal([2j, -1 + 1j]), np.diag([2j, -1 + 1j])),
    }[kind]
    y = np.array([[1, 2], [3, 4], [5, 6]], complex if kind == "complex" else float)
    system = oc.Semilinear(linear, lambda t, y: y * y)
    flow = expm(0.1 * np.block([[matrix, np.eye(2)], [np.zeros((2, 4))]]))[:2]
    expected = {
        "imex_euler": np.linalg.solve(np.eye(2) - 0.1 * matrix, (y + 0.1 * y * y).T).T,
        "exponential_euler": np.hstack([y, y * y]) @ flow.T,
        "euler": y + 0.1 * (y @ matrix.T + y * y),
    }
    for method, truth in expected.items():
        for batch_dims in (0, 1):
            dt = np.full(3, 0.1) if batch_dims else 0.1
            result = oc.step(system, 0, xp.asarray(y), dt, method=method, batch_dims=batch_dims)
            assert np.asarray(result) == pytest.approx(truth, abs=1e-12)


def test_semilinear_methods_need_a_linear_part():
    with pytest.raises(ValueError, match="Semilinear"):
        oc.step(lambda t, y: -y, 0, [1.0], 0.1, method="imex_euler")


@pytest.mark.parametrize("method", ["backward_euler", "gauss4"])
def test_newton_is_not_misled_by_a_huge_unrelated_component(method):
    def field(t, y):
        return [-y[0], -10 * (y[1] ** 3 - 1)]

    for system in (oc.ODE({p: -p, q: -10 * (q**3 - 1)}), field):
        alone, beside = (oc.step(system, 0, [x, 3], 0.1, method=method)[1] for x in (0, 1e13))
        assert beside == pytest.approx(alone, rel=1e-10)


def test_the_default_method_keeps_its_accuracy_at_every_phase():
    """At some phase, any one error estimate passes through zero on a step that is too long."""
    x, a, turns = *sp.symbols("x a"), 5
    rng = np.random.default_rng(0)
    depth, start = rng.uniform(0.2, 0.9, 4000), rng.uniform(-np.pi, np.pi, (4000, 1))
    span = (0, turns * 2 * np.pi / np.sqrt(1 - depth**2))  # whole periods of Adler's equation
    sol = oc.solve(oc.ODE({x: 1 - a * sp.sin(x)}), span, start, params={a: depth})
    np.testing.assert_allclose(sol.y_final, start + turns * 2 * np.pi, rtol=3e-7)


@pytest.mark.parametrize("declared", [False, True])
def test_the_imex_pair_takes_steps_that_the_diffusion_does_not_limit(declared):
    """u′ = u″ − u², with the source that makes u = e⁻ᵗ sin πx exact on the grid."""
    size = 200
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    laplacian = (np.eye(size, k=1) - 2 * np.eye(size) + np.eye(size, k=-1)) * (size + 1) ** 2
    lowest = -(laplacian @ mode)[0] / mode[0]

    def rest(t, u):
        return (np.exp(-t) * mode) ** 2 - u * u + (lowest - 1) * np.exp(-t) * mode

    def whole(t, u):
        padded = np.concatenate([[0.0], u, [0.0]])
        return (padded[2:] - 2 * u + padded[:-2]) * (size + 1) ** 2 + rest(t, u)

    system = oc.Semilinear(laplacian, rest) if declared else whole
    solution = oc.solve(system, (0, 2), mode, method="kencarp4", rtol=1e-6)
    assert solution.y_final == pytest.approx(np.exp(-2) * mode, abs=1e-6)
    assert solution.stats.steps < 150
    assert solution.stats.backend == ("numpy" if declared else "llvm")
