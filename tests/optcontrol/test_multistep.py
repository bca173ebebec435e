"""Multistep methods, against the values in Hairer and Wanner's tables (sections V.1 and V.2)."""

import math
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import sympy as sp
from matplotlib.figure import Figure

import learning_laws as ll
import optcontrol as oc
from optcontrol.testing import check_stepper

z, zeta = sp.symbols("z zeta")
FIRST_ORDER = oc.Traits(order=1)


@dataclass(frozen=True)
class Multistep(oc.StepperWithMemory):
    """y₊ = Σ aⱼ y₋ⱼ + dt Σ bⱼ f₋ⱼ + dt·c·f₊, after as many steps of `starter` as it needs."""

    a: tuple
    b: tuple
    c: float = 0.0
    traits: oc.Traits = FIRST_ORDER
    starter: str | None = "rk4"
    lag: float = 0.0

    def start(self, f, t, y):
        earlier = max(len(self.a), len(self.b)) - 1
        return 0.0, (y,) * earlier, (f(t, y),) * earlier

    def resume(self, f, t, y, dt, memory):
        taken, states, slopes = memory[0], (y, *memory[1]), (f(t - self.lag * dt, y), *memory[2])
        new = sum(a * x for a, x in zip(self.a, states, strict=False))
        new = new + dt * sum(b * x for b, x in zip(self.b, slopes, strict=False))
        if self.c:
            new = f.implicit(t + dt, new, self.c * dt)
        if self.starter:
            first = oc.get_stepper(self.starter).step(f, t, y, dt).y
            new = f.ops.where(taken < len(states) - 1, first, new)
        return oc.Step(new, memory=(taken + 1, states[:-1], slopes[:-1]))


def adams(order, numerators, denominator, implicit=0, **options):
    b = tuple(x / denominator for x in numerators)
    return Multistep((1.0,), b, implicit / denominator, oc.Traits(order), **options)


def bdf(order, starter="backward_euler", **claims):
    rho = sp.Poly(sum(zeta ** (order - j) * (zeta - 1) ** j / j for j in range(1, order + 1)))
    lead, *rest = rho.all_coeffs()
    a = tuple(float(-x / lead) for x in rest)
    return Multistep(a, (0.0,), float(1 / lead), oc.Traits(order, **claims), starter)


AB2, AB3 = adams(2, (3, -1), 2), adams(3, (23, -16, 5), 12)
LEAPFROG = Multistep((0.0, 1.0), (2.0,), traits=oc.Traits(2), starter="euler")
DAHLQUIST = Multistep((-4.0, 5.0), (4.0, 2.0), traits=oc.Traits(3))


@dataclass(frozen=True)
class Differences(oc.StepperWithMemory):
    """Adams–Bashforth 3 in backward differences of dt·f, with the time and a sum it never uses."""

    traits = oc.Traits(order=2)

    def start(self, f, t, y):
        return (0 * y, 0 * y), t, 0.0, y

    def resume(self, f, t, y, dt, memory):
        (last, change), _, taken, total = memory
        now = dt * f(t, y)
        first = f.ops.where(taken > 0, now - last, 0 * y)
        second = f.ops.where(taken > 1, first - change, 0 * y)
        kept = (now, first), t, f.ops.minimum(taken + 1, 2.0), 2 * total + y
        return oc.Step(y + now + first / 2 + 5 / 12 * second, memory=kept)


@dataclass(frozen=True)
class Ring(oc.StepperWithMemory):
    """Adams–Bashforth 3, which overwrites the older of two slots."""

    traits = oc.Traits(order=2)

    def start(self, f, t, y):
        return f(t, y), f(t, y), 0.0

    def resume(self, f, t, y, dt, memory):
        (a, b, turn), slope = memory, f(t, y)
        last, older = f.ops.select(turn > 0, (a, b), (b, a))
        kept = f.ops.select(turn > 0, (a, slope), (slope, b))
        return oc.Step(y + dt * (23 * slope - 16 * last + 5 * older) / 12, memory=(*kept, 1 - turn))


@dataclass(frozen=True)
class Corrected(oc.StepperWithMemory):
    """Adams–Bashforth 2 and the trapezoidal rule, with an error estimate and an interpolant."""

    gain: float = 1 / 6
    traits = oc.Traits(order=2)

    def start(self, f, t, y):
        return f(t, y)

    def resume(self, f, t, y, dt, memory):
        slope = f(t, y)
        predicted = y + dt * (1.5 * slope - 0.5 * memory)
        bend = dt / 2 * (f(t + dt, predicted) - slope)
        new = y + dt * slope + bend
        return oc.Step(new, self.gain * (new - predicted), lambda: [dt * slope, bend], slope)


@dataclass(frozen=True)
class ExponentialAdams(oc.StepperWithMemory):
    traits = oc.Traits(order=1, semilinear=True)

    def start(self, f, t, y):
        return f.nonlinear(t, y)

    def resume(self, f, t, y, dt, memory):
        rest = f.nonlinear(t, y)
        return oc.Step(f.linear.flow(dt, y, 1.5 * rest - 0.5 * memory), memory=rest)


LIMITS = {
    "AB2": (AB2, 1, 0),
    "AB3": (AB3, 6 / 11, 0.723627),
    "AB3 from a flat history": (replace(AB3, starter=None), 6 / 11, 0.723627),
    "AB3 in differences": (Differences(), 6 / 11, 0.723627),
    "AB3 in a ring": (Ring(), 6 / 11, 0.723627),
    "AB4": (adams(4, (55, -59, 37, -9), 24), 0.3, 0.429987),
    "AM3": (adams(3, (8, -1), 12, implicit=5), 6, 0),
    "AM4": (adams(4, (19, -5, 1), 24, implicit=9), 3, 0),
    "leapfrog": (LEAPFROG, 0, 1),
    "Milne": (Multistep((0.0, 1.0), (4 / 3, 1 / 3), 1 / 3), 0, math.sqrt(3)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    method, real, imaginary = LIMITS[name]
    found = oc.stability(method)
    assert (found.multistep, found.zero_stable, found.a_stable) == (True, True, False)
    assert found.angle == 0
    assert found.real_limit == pytest.approx(real, rel=1e-9, abs=0)
    assert found.imaginary_limit == pytest.approx(imaginary, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("order", "angle"), [(2, 90), (3, 86.03), (4, 73.35), (5, 51.84), (6, 17.84), (7, 0)]
)
def test_the_angles_of_bdf(order, angle):
    found = oc.stability(bdf(order))
    assert found.angle == pytest.approx(angle, abs=0.005)
    assert found.a_stable == found.l_stable == (order == 2)
    assert found.zero_stable == (order < 7)
    assert found.real_limit == (math.inf if order < 7 else 0)


def test_a_repeated_root_on_the_circle_is_not_zero_stable():
    assert not oc.stability(Multistep((2.0, -1.0), (1.0, -1.0))).zero_stable
    assert "not zero-stable" in repr(oc.stability(DAHLQUIST))


def test_the_matrix_and_the_polynomial():
    found = pickle.loads(pickle.dumps(oc.stability(AB2)))
    assert found.matrix == sp.Matrix([[1 + 3 * z / 2, 0, -sp.S.Half], [1, 0, 0], [z, 0, 0]])
    assert found.polynomial == sp.expand(zeta**2 - zeta - z * (3 * zeta - 1) / 2)
    assert found(-0.01) == pytest.approx(math.exp(-0.01), abs=1e-6)
    with pytest.raises(ValueError, match="polynomial"):
        _ = found.function


def test_a_solve_decays_just_below_the_limit_and_grows_just_above():
    matrix = np.array([[-1.0, 2.0], [-2.0, -1.0]])
    limit = oc.stability(AB3).max_step(matrix)
    for factor in (0.97, 1.03):
        dt = factor * limit
        end = oc.solve(lambda t, y: matrix @ y, (0, 600 * dt), [1.0, 0], method=AB3, dt=dt).y_final
        assert (abs(end).max() > 1) == (factor > 1)


def test_the_region_is_drawn():
    ax = oc.stability(AB2).plot(ax=Figure().subplots())
    assert ax.collections[1].get_paths()[0].vertices[:, 0].min() == pytest.approx(-1, abs=0.01)
    (line,) = oc.stability(LEAPFROG).plot(ax=Figure().subplots()).lines
    assert line.get_ydata() == pytest.approx([-1, 1])


def test_one_step_methods_have_the_same_attributes():
    for name, angle in ("rk4", 0), ("radau5", 90), ("exponential_euler", 90), ("verlet", 0):
        found = oc.stability(name)
        assert (found.multistep, found.zero_stable, found.angle) == (False, True, angle)
    assert oc.stability("euler").polynomial == zeta - z - 1
    extrapolated = oc.RungeKutta([[1], [0, 0.5], [0, 0.5, 0.5]], [-1, 1, 1])
    assert oc.stability(extrapolated).angle == 90


def test_a_history_that_is_not_in_tuples_is_refused():
    class Listed(Corrected):
        def start(self, f, t, y):
            return [f(t, y)]

        def resume(self, f, t, y, dt, memory):
            return super().resume(f, t, y, dt, memory[0])._replace(memory=[f(t, y)])

    with pytest.raises(ValueError, match=r"tuples .* holds a list"):
        oc.stability(Listed())


def test_what_is_not_analysed_is_refused():
    found = oc.stability(ExponentialAdams())
    assert (found.function, found.multistep) == (sp.exp(z), True)
    with pytest.raises(ValueError, match="multistep"):
        found.max_step(-1, explicit=-1)


@pytest.mark.parametrize("method", [AB3, bdf(3), ExponentialAdams()], ids=["AB3", "BDF3", "ETD"])
def test_a_law_is_not_certified_under_a_multistep_method(method):
    with pytest.raises(ValueError, match="multistep"):
        _ = ll.growing_action(theta=4).law().stability(curvature=1, method=method, dt=0.1).verdict


SOUND = {
    "AB2 from a flat history": replace(AB2, starter=None),
    "AB4": LIMITS["AB4"][0],
    "BDF2": bdf(2, "euler", l_stable=True),
    "leapfrog": LEAPFROG,
    "predictor and corrector": Corrected(),
}
BROKEN = {
    "order": (replace(AB2, traits=oc.Traits(3)), "order 3"),
    "weight": (adams(2, (3, -1.0001), 2), "order 2"),
    "time": (replace(AB2, lag=0.5), "order 2"),
    "start-up": (replace(AB3, starter="euler"), "start-up"),
    "roots": (DAHLQUIST, "zero-stable"),
    "A-stability": (bdf(3, "trapezoid", a_stable=True), "86.03"),
    "estimate": (Corrected(0.0), "error estimate"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_method_passes(name):
    assert check_stepper(SOUND[name]) is None


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_method_fails(name):
    method, cause = BROKEN[name]
    with pytest.raises(AssertionError, match=cause):
        check_stepper(method, examples=1)
