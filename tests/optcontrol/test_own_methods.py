"""Tableaus that were typed by hand, and steppers that draw random numbers."""

import random

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.steppers.implicit import collocation

x = sp.Symbol("x")
TABLEAUS = {
    name: oc.get_stepper(name).tableau for name in ("rk4", "bosh3", "dopri5", "tsit5", "dop853")
} | {
    "gauss6": collocation([0.5 - 0.15**0.5, 0.5, 0.5 + 0.15**0.5]),
    "radau5": collocation([0.4 - 0.06**0.5, 0.4 + 0.06**0.5, 1]),
}
ROUNDINGS = {
    "decimals": lambda c: round(c, 8),
    "figures": lambda c: float(f"{c:.8g}"),
    "cut off": lambda c: int(c * 1e8) / 1e8,
    "eleven": lambda c: round(c, 11),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", TABLEAUS)
def test_a_rounded_tableau_has_the_traits_of_the_exact_one(name, rounding):
    exact, typed = TABLEAUS[name], np.vectorize(ROUNDINGS[rounding], otypes=[float])
    error = exact.b_error and typed(exact.b_error)
    method = oc.RungeKutta(typed(exact.a), typed(exact.b), error)
    assert method.traits == exact.traits
    assert np.array(method.tableau.a) == pytest.approx(np.array(exact.a), rel=2e-7, abs=2e-7)


def test_a_rounded_tableau_solves_to_more_digits_than_it_has():
    b = [0.16666667, 0.33333333, 0.33333333, 0.16666666]
    method = oc.RungeKutta([[], [0.5], [0, 0.5], [0, 0, 1]], b)
    end = oc.solve(lambda t, y: -y, (0, 1), 1.0, method=method, dt=1e-3).y_final
    assert end == pytest.approx(np.exp(-1), rel=1e-12)


@pytest.mark.parametrize("name", ["bosh3", "dopri5", "tsit5", "dop853"])
def test_an_exact_tableau_is_left_as_it_is(name):
    exact = TABLEAUS[name]
    assert oc.RungeKutta(exact.a, exact.b, exact.b_error).tableau == exact


def test_a_wrong_digit_is_not_taken_for_rounding():
    b = [0.16666667, 0.33333333, 0.33333333, 0.16666667]
    assert oc.RungeKutta([[], [0.5], [0, 0.50001234], [0, 0, 1]], b).traits.order == 1
    with pytest.raises(ValueError, match="sum to 1"):
        oc.RungeKutta([[], [1]], [0.49999123, 0.5])


class Noisy(oc.Stepper):
    traits = oc.Traits(order=1)

    def __init__(self, draw):
        self.draw = draw

    def step(self, f, t, y, dt):
        return y + dt * f(t, y) + self.draw()


RNG, OWN = np.random.default_rng(0), random.Random(0)
DRAWS = {
    "generator": RNG.normal,
    "array": lambda: RNG.normal(size=1),
    "rare": lambda: float(RNG.random() < 0.02),
    "rare, from random.Random": lambda: float(OWN.random() < 0.02),
    "global": lambda: random.gauss(0, 1),
    "torch": lambda: torch.randn(()).item(),
    "coin of the system": lambda: random.SystemRandom().choice([-1.0, 1.0]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_step_has_fresh_noise(name):
    options = {"method": Noisy(DRAWS[name]), "dt": 1 / 512}
    solution = oc.solve(oc.ODE({x: 0}), (0, 1), [0.0], **options)
    assert np.diff(solution.y[:, 0]).std() > 0.03
    assert solution.stats.backend == "numpy"
    assert "random" in solution.stats.eager_reason
    for system in oc.ODE({x: 0}), lambda t, y: 0 * y:
        with pytest.raises(ValueError, match="random"):
            oc.solve(system, (0, 1), [0.0], backend="llvm", **options)


def test_noise_is_fresh_under_autograd():
    y0 = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    solution = oc.solve(oc.ODE({x: 0}), (0, 1), y0, method=Noisy(RNG.normal), dt=1 / 64)
    assert solution.y.diff(dim=0).std() > 0.5
    assert torch.autograd.grad(solution.y_final.sum(), y0)[0] == 1


def test_a_generator_that_the_step_leaves_alone_does_not_keep_it_from_compiling():
    method = Noisy(lambda: 0.0)
    method.rng = RNG
    assert oc.solve(oc.ODE({x: 1}), (0, 1), [0.0], method=method, dt=0.5).stats.backend == "llvm"


@pytest.mark.parametrize("name", ["rk4", "dopri5", "gauss6", "radau5"])
def test_six_decimals_are_enough(name):
    exact = TABLEAUS[name]
    assert (
        oc.RungeKutta(np.round(exact.a, 6), np.round(exact.b, 6)).traits.order == exact.traits.order
    )
