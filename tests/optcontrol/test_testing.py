"""`check_stepper` passes sound methods, and catches broken ones with code that runs."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings

import optcontrol as oc
from optcontrol import testing
from optcontrol.testing import check_stepper

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)


@dataclass(frozen=True)
class Theta(oc.Stepper):
    theta: float
    traits = oc.Traits(order=1, a_stable=True)

    def step(self, f, t, y, dt):
        return f.implicit(t + dt, y + (1 - self.theta) * dt * f(t, y), self.theta * dt)


@dataclass(frozen=True)
class Boasting(oc.StepperWithMemory):
    """A sound method with other traits."""

    method: oc.Stepper
    claimed: oc.Traits

    @property
    def traits(self):
        return self.claimed

    def start(self, f, t, y):
        return self.method.start(f, t, y)

    def resume(self, f, t, y, dt, memory):
        return self.method.resume(f, t, y, dt, memory)


def boasting(method, **claims):
    stepper = oc.get_stepper(method)
    return Boasting(stepper, replace(stepper.traits, **claims))


@dataclass(frozen=True)
class Heun(oc.StepperWithMemory):
    """Heun's method with Euler's embedded, and at most one fault."""

    fault: str = ""
    traits = oc.Traits(order=2, error_order=1)

    def start(self, f, t, y):
        return f(t, y)

    def resume(self, f, t, y, dt, memory):
        first = dt * memory
        second = dt * f(t if self.fault == "time" else t + dt, y + first)
        bend = (second - first) / 2
        new = y + first + bend
        if self.fault == "numpy":
            new = np.nan_to_num(new)
        error = {"coarse": first, "silent": 0 * bend, "missing": None}.get(self.fault, bend)
        powers = {"gap": [first], "detour": [2 * first, bend - first]}.get(
            self.fault, [first, bend]
        )
        slope = memory if self.fault == "stale" else f(t + dt, new)
        return oc.Step(new, error, lambda: powers, slope, success=self.fault != "fails")


class LinearOrderOnly(oc.Stepper):
    """The Taylor polynomial of degree 3 on y′ = λy, but of order 2 otherwise."""

    traits = oc.Traits(order=3)

    def step(self, f, t, y, dt):
        return y + dt * f(t + dt / 2, y + dt / 2 * f(t + dt / 3, y + dt / 3 * f(t, y)))


@pytest.mark.parametrize("name", oc.methods())
def test_every_built_in_method_passes(name):
    assert check_stepper(name, examples=5) is None


def test_a_sound_stepper_of_the_users_passes():
    assert check_stepper(Heun()) is None
    assert check_stepper(Theta(0.6), examples=5) is None


BROKEN = {
    "order": (boasting("rk4", order=5), "order 5"),
    "high order": (boasting("dop853", order=9), "order 9"),
    "splitting order": (boasting("verlet", order=3), "order 3"),
    "linear order": (LinearOrderOnly(), "order 3"),
    "time": (Heun("time"), "order 2"),
    "memory": (Heun("stale"), "two steps"),
    "no success": (Heun("fails"), "Even a step"),
    "coarse estimate": (Heun("coarse"), "error estimate"),
    "silent estimate": (Heun("silent"), "error estimate"),
    "missing estimate": (Heun("missing"), "returns no error"),
    "interpolant's end": (Heun("gap"), "interpolant ends"),
    "interpolant's order": (Heun("detour"), "interpolant's error"),
    "estimate's order": (boasting("dopri5", error_order=3), "error estimate"),
    "back ends": (Heun("numpy"), "back ends"),
    "A-stability": (Theta(0.4), "A-stability"),
    "A-stability, narrowly": (Theta(0.4999999), "A-stability"),
    "explicit A-stability": (boasting("rk4", a_stable=True), "A-stability"),
    "L-stability": (boasting("trapezoid", l_stable=True), "L-stability"),
    "L-stability, narrowly": (boasting(Theta(0.999), l_stable=True), "L-stability"),
    "symplectic": (boasting("rk4", symplectic=True), "symplecticity"),
    "symplectic if linear": (boasting("trapezoid", symplectic=True), "symplecticity"),
}


def report(stepper):
    with pytest.raises(AssertionError) as caught:
        check_stepper(stepper, examples=6)
    finding, _, code = str(caught.value).rsplit("\n\n", 2)
    return finding, code


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_stepper_fails_and_the_pasted_code_fails_alike(case):
    stepper, cause = BROKEN[case]
    finding, code = report(stepper)
    assert cause in finding
    classes = {kind.__name__: kind for kind in (Theta, Boasting, Heun, LinearOrderOnly)}
    with pytest.raises((AssertionError, TypeError)) as again:
        exec(code, classes)
    assert finding.endswith(str(again.value))


def test_counter_examples_are_small_and_repeat():
    assert "matrix=[[-1.0]], lyapunov=[[1.0]]" in report(Theta(0.4))[1]
    finding, code = report(Heun("time"))
    assert (finding, code) == report(Heun("time"))
    scope = {}
    exec(code.rsplit("\n", 1)[0], scope)
    (rate,) = scope["system"].rates
    assert rate.has(scope["t"])
    assert not rate.is_Add


def test_it_writes_no_files_and_only_it_needs_hypothesis(tmp_path):
    script = """
import sys, optcontrol as oc
oc.stability("rk4").max_step(-1)
assert not {"hypothesis", "matplotlib", "torch"} & sys.modules.keys()
from optcontrol.testing import check_stepper
class Idle(oc.Stepper):
    traits = oc.Traits(order=1)
    def step(self, f, t, y, dt): return y
check_stepper(Idle())
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HYPOTHESIS")}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert b"testing.assert_order(Idle(), system)" in result.stderr
    assert not list(tmp_path.iterdir())


@seeded
@given(testing.stable_linear_systems(max_size=4))
def test_stable_systems_satisfy_lyapunovs_inequality(system):
    A, P = system.matrix, system.lyapunov
    assert np.linalg.eigvalsh(P).min() > 0 > np.linalg.eigvalsh(A.T @ P + P @ A).max()


@seeded
@given(testing.hamiltonians(separable=True, autonomous=True))
def test_hamiltonians_are_of_the_kind_asked_for(system):
    assert system.separable
    assert not system.H.has(system.time)


@seeded
@given(testing.tableaus())
def test_the_traced_function_of_a_tableau_is_its_determinant_formula(tableau):
    found, z = oc.stability(oc.RungeKutta(tableau.a, tableau.b)), -0.6 + 0.9j
    shifted = np.eye(len(tableau.b)) - z * np.array(tableau.a)
    expected = np.linalg.det(shifted + z * np.array(tableau.b)) / np.linalg.det(shifted)
    assert found(z) == pytest.approx(expected, rel=1e-10)
    assert (found.a_stable, found.l_stable) == (tableau.traits.a_stable, tableau.traits.l_stable)


@settings(seeded, max_examples=3)
@given(testing.tableaus(max_stages=2))
def test_the_check_runs_inside_a_property_test(tableau):
    assert check_stepper(oc.RungeKutta(tableau.a, tableau.b), examples=3) is None
