"""Stability functions and limits, against closed forms and published values."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import sympy as sp
from matplotlib.figure import Figure

import optcontrol as oc

z, h = sp.symbols("z h")
ROOT2 = math.sqrt(2)
SDIRK2 = oc.RungeKutta([[1 - ROOT2 / 2], [ROOT2 / 2, 1 - ROOT2 / 2]], [ROOT2 / 2, 1 - ROOT2 / 2])


def taylor(degree):
    return sum(z**k / sp.factorial(k) for k in range(degree + 1))


def stepper(step, **traits):
    members = {"traits": oc.Traits(order=1, **traits), "step": staticmethod(step)}
    return type("Custom", (oc.Stepper,), members)()


@dataclass(frozen=True)
class Theta(oc.Stepper):
    theta: float
    traits = oc.Traits(order=1, a_stable=True)

    def step(self, f, t, y, dt):
        return f.implicit(t + dt, y + (1 - self.theta) * dt * f(t, y), self.theta * dt)


@dataclass(frozen=True)
class Chebyshev(oc.Stepper):
    """R(z) = Tₛ(1 + z/s²), which touches ±1 all along [−2s², 0]."""

    stages: int
    traits = oc.Traits(order=1)

    def step(self, f, t, y, dt):
        h = dt / self.stages**2
        before, now = y, y + h * f(t, y)
        for j in range(1, self.stages):
            before, now = now, 2 * (now + h * f(t + j * j * h, now)) - before
        return now


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("euler", taylor(1)),
        ("heun", taylor(2)),
        ("midpoint", taylor(2)),
        ("bosh3", taylor(3)),
        ("rk4", taylor(4)),
        ("dopri5", taylor(5) + z**6 / 600),
        ("backward_euler", 1 / (1 - z)),
        ("implicit_midpoint", (2 + z) / (2 - z)),
        ("trapezoid", (2 + z) / (2 - z)),
        ("gauss4", (12 + 6 * z + z**2) / (12 - 6 * z + z**2)),
        ("radau5", (60 + 24 * z + 3 * z**2) / (60 - 36 * z + 9 * z**2 - z**3)),
        ("imex_euler", 1 / (1 - z)),
        ("exponential_euler", sp.exp(z)),
        (Theta(0.6), (5 + 2 * z) / (5 - 3 * z)),
        (SDIRK2, (1 + (sp.sqrt(2) - 1) * z) / (1 - (1 - sp.sqrt(2) / 2) * z) ** 2),
        (Chebyshev(4), sp.chebyshevt(4, 1 + z / 16)),
    ],
)
def test_the_function_is_the_known_one_exactly(method, expected):
    found = oc.stability(method).function
    assert not found.atoms(sp.Float)
    assert sp.expand(sp.numer(sp.together(found - expected))) == 0


def test_dop853_is_exact_as_far_as_its_order():
    rest = sp.Poly(oc.stability("dop853").function - taylor(8), z)
    assert rest.monoms() == [(12,), (11,), (10,), (9,)]


@pytest.mark.parametrize("name", oc.methods())
def test_verdicts_match_the_traits_and_the_function_matches_a_step(name):
    found, traits = oc.stability(name), oc.methods()[name]
    assert (found.a_stable, found.l_stable) == (traits.a_stable, traits.l_stable)
    if name == "bdf":  # one step alone is its start-up
        return
    if traits.splitting:
        q, p = sp.symbols("q p")
        system, point = oc.Hamiltonian((q**2 + p**2) / 2, [q], [p]), 0.7j
        matrix = oc.step(system, 0.0, np.eye(2), 0.7, method=name, backend="numpy").T
        assert np.array(found.matrix.subs(h, 0.7), float) == pytest.approx(matrix)
        factor = max(np.linalg.eigvals(matrix), key=np.imag)
    else:
        point = -0.8 + 1.1j
        system = oc.Semilinear(np.array(point), lambda t, y: 0 * y)
        factor = oc.step(system, 0, 1 + 0j, 1, method=name, jacobian=lambda t, y: [[point]])
    assert found(point) == pytest.approx(factor, rel=1e-11)
    assert complex(found.function.subs(found.z, point)) == pytest.approx(factor, rel=1e-11)


LOBATTO_3A = oc.RungeKutta(
    [[0], [5 / 24, 1 / 3, -1 / 24], [1 / 6, 2 / 3, 1 / 6]], [1 / 6, 2 / 3, 1 / 6]
)
LOBATTO_3B = oc.RungeKutta([[1 / 6, -1 / 6], [1 / 6, 1 / 3], [1 / 6, 5 / 6]], [1 / 6, 2 / 3, 1 / 6])
LOBATTO_3C = oc.RungeKutta([[1 / 2, -1 / 2], [1 / 2, 1 / 2]], [1 / 2, 1 / 2])


def sdirk3(gamma):
    return oc.RungeKutta([[gamma], [1 - 2 * gamma, gamma]], [1 / 2, 1 / 2])


@pytest.mark.parametrize(
    ("method", "a_stable", "l_stable"),
    [
        (Theta(0.499999), False, False),
        (Theta(0.5), True, False),
        (Theta(0.999999), True, False),
        (Theta(1.0), True, True),
        (SDIRK2, True, True),
        (sdirk3((3 + math.sqrt(3)) / 6), True, False),
        (sdirk3((3 - math.sqrt(3)) / 6), False, False),
        (LOBATTO_3A, True, False),
        (LOBATTO_3B, True, False),
        (LOBATTO_3C, True, True),
    ],
)
def test_verdicts_come_from_the_step_and_not_from_the_claim(method, a_stable, l_stable):
    found = oc.stability(method)
    assert (found.a_stable, found.l_stable) == (a_stable, l_stable)


@pytest.mark.parametrize(
    ("method", "real", "imaginary"),
    [
        ("euler", 2, 0),
        ("heun", 2, 0),
        ("bosh3", 2.5127453, math.sqrt(3)),
        ("rk4", 2.7852936, math.sqrt(8)),
        ("dopri5", 3.3065679, 0.9971890),
        ("trapezoid", math.inf, math.inf),
        ("rodas4", math.inf, math.inf),
        ("exponential_euler", math.inf, math.inf),
        (Theta(0.3), 2 / (1 - 2 * 0.3), 0),
        (Chebyshev(5), 50, 0),
        (Chebyshev(20), 800, 0),
    ],
)
def test_limits_on_the_axes(method, real, imaginary):
    found = oc.stability(method)
    assert found.max_step(-1) == pytest.approx(real, rel=1e-7)
    assert found.max_step([4j, -4j]) == pytest.approx(imaginary / 4, rel=1e-7, abs=0)


@pytest.mark.parametrize("name", ["euler", "rk4", "tsit5", "dop853"])
def test_a_solve_decays_just_below_the_limit_and_grows_just_above(name):
    A = np.array([[-1.0, 30, 0], [-30, -4, 2], [0, 0, -9]])
    limit = oc.stability(name).max_step(A)

    def radius(dt):
        return abs(
            np.linalg.eigvals(oc.step(lambda t, y: A @ y, 0, np.eye(3), dt, method=name))
        ).max()

    assert radius(limit * (1 - 1e-6)) < 1 < radius(limit * (1 + 1e-6))


def test_many_complex_eigenvalues():
    values = np.random.default_rng(0).normal(size=(2, 20_000))
    values = -0.1 - abs(values[0]) + 1j * values[1]
    expected = (-2 * values.real / abs(values) ** 2).min()
    assert oc.stability("euler").max_step(values) == pytest.approx(expected)
    limit = oc.stability("rk4").max_step(values)
    assert abs(sp.lambdify(z, taylor(4))(limit * values)).max() == pytest.approx(1)


def test_modes_that_grow_stand_still_or_are_blurred_by_rounding():
    rk4 = oc.stability("rk4")
    assert rk4.max_step([-1, 0.01]) == 0 == rk4.max_step(np.diag([-1e9, 1]))
    assert rk4.max_step(0) == math.inf
    assert rk4.max_step([0, -1e-20]) == pytest.approx(2.7852936e20)
    basis = np.array([[1, 0.3], [0.7, 2]])
    oscillator, drift = (basis @ [[0, 1], [-k, 0]] @ np.linalg.inv(basis) for k in (4, 0))
    assert rk4.max_step(oscillator) == pytest.approx(ROOT2)
    assert rk4.max_step(drift) == math.inf
    assert rk4.max_step(sp.Matrix([[0, 1], [-1, -2]])) == pytest.approx(2.7852936)


def test_splitting_methods_on_the_oscillator():
    verlet = oc.stability("verlet")
    assert verlet.matrix == sp.Matrix([[1 - h**2 / 2, h], [h**3 / 4 - h, 1 - h**2 / 2]])
    for name in ("verlet", "symplectic_euler", "variational"):
        assert oc.stability(name).max_step([5j, -5j, 1j]) == pytest.approx(2 / 5)
    assert verlet.max_step([[0, 1], [-9, 0]]) == pytest.approx(2 / 3)
    assert oc.stability("yoshida4").max_step(1j) == pytest.approx(1.5734, abs=1e-4)
    with pytest.raises(ValueError, match="not imaginary"):
        verlet.max_step(-1)


def test_a_semilinear_method_is_limited_by_its_explicit_part():
    imex, exponential = oc.stability("imex_euler"), oc.stability("exponential_euler")
    assert imex.max_step(-1, explicit=-3) == pytest.approx(1)  # (1 − 3h)/(1 + h) = −1
    assert imex.max_step(-3, explicit=-1) == math.inf
    assert exponential.max_step(-1, explicit=-3) == pytest.approx(math.log(2))
    friction, k = 2.0, 7.0  # momentum descent is stable while kh² < 4 + 2h·friction
    linear, spring = [[0, 1], [0, -friction]], [[0, 0], [-k, 0]]
    expected = (friction + math.sqrt(friction**2 + 4 * k)) / k
    assert imex.max_step(linear, explicit=spring) == pytest.approx(expected)
    assert imex.max_step([[0, 1], [0, 0]], explicit=spring) == pytest.approx(2 / math.sqrt(k))
    assert exponential.max_step([[0, 1], [0, 0]], explicit=spring) == 0
    assert oc.stability("euler").max_step(-1, explicit=-3) == 0.5


def test_rosenbrock_and_mixed_exponential_steps():
    def linearly_implicit(f, t, y, dt):
        return y + f.linearize(t, y).shifted(dt, 0.5)(dt * f(t, y))

    def half_and_half(f, t, y, dt):
        y = y + dt / 2 * f(t, y)
        return f.linear.flow(dt / 2, y, f.nonlinear(t, y))

    assert sp.cancel(oc.stability(stepper(linearly_implicit)).function - (2 + z) / (2 - z)) == 0
    mixed = oc.stability(stepper(half_and_half, semilinear=True))
    assert mixed.function == (1 + z / 2) * sp.exp(z / 2)
    assert (mixed.a_stable, mixed.max_step(-1)) == (False, math.inf)


def test_an_error_estimate_may_be_nonlinear():
    def step(f, t, y, dt):
        change = dt * f(t, y)
        return oc.Step(y + change, abs(change) / f.scale(y, y), success=f.ops.finite(change))

    assert oc.stability(stepper(step)).function == 1 + z


def test_methods_without_a_stability_function_are_refused():
    tamed = stepper(lambda f, t, y, dt: y + dt * f(t, y) / (1 + dt * f.ops.largest(f(t, y))))
    with pytest.raises(ValueError, match="not linear"):
        oc.stability(tamed)
    with pytest.raises(ValueError, match="dt alone"):
        oc.stability(stepper(lambda f, t, y, dt: y + f.ops.sin(dt) * f(t, y)))
    with pytest.raises(ValueError, match="splitting=True"):
        oc.stability(stepper(lambda f, t, y, dt: f.drift(t, f.kick(t, y, dt), dt)))


@pytest.mark.parametrize("spectrum", [[], np.ones((2, 3)), [math.nan], [z], "fast"])
def test_bad_spectra(spectrum):
    with pytest.raises((TypeError, ValueError), match="spectrum"):
        oc.stability("euler").max_step(spectrum)


def test_the_plot_shows_the_region_and_the_spectrum():
    ax = oc.stability("euler").plot([-10, -5 + 5j], ax=Figure().subplots())
    _, edge, marks = ax.collections
    assert np.hypot(*(edge.get_paths()[0].vertices + np.array([1, 0])).T) == pytest.approx(1, 1e-3)
    assert np.array(marks.get_offsets()) == pytest.approx(np.array([[-2, 0], [-1, 1]]))
    for name in ("radau5", "trapezoid", "exponential_euler", "verlet", "dop853"):
        oc.stability(name).plot(ax=ax)
    assert len(ax.get_legend().get_texts()) == 6
    assert -20 < ax.get_xlim()[0] < -6.39
    with pytest.raises(ValueError, match="dt="):
        oc.stability("radau5").plot([-1], ax=ax)
