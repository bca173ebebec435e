"""Exponentials from which sympy takes out a constant that no float can hold."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

r, v, x = sp.symbols("r v x")
HEIGHT = (r - 6378145.0) / 7200.0
DENSITY, LOGISTIC = sp.exp(-HEIGHT), 1 / (1 + sp.exp(-HEIGHT))
FORMULAS = {
    "alone": DENSITY,
    "growing": sp.exp(HEIGHT),
    "in a product": -0.5 * 1.225 * DENSITY * v**2 * sp.sin(v) / r,
    "in a denominator": v / (DENSITY * r) + LOGISTIC,
    "root": sp.sqrt(DENSITY) + (v * DENSITY) ** 3,
    "two variables": DENSITY * sp.exp(400.0 * (v - 3.0)),
    "two centres": DENSITY / (DENSITY + sp.exp(-(r - 6390000.0) / 5000.0)),
    "inside a function": sp.tanh(DENSITY) + sp.Piecewise((DENSITY, v > 0), (0, True)),
    "slope": 1e4 * (DENSITY * sp.cos(r / 1e4)).diff(r) + 1e4 * LOGISTIC.diff(r),
    "third derivative": 1e12 * LOGISTIC.diff(r, 3),
    "one fraction": sp.exp(r / 7200.0) / (sp.exp(r / 7200.0) + sp.exp(6378145.0 / 7200.0)),
    "collected": sp.exp(885.0) * v * (sp.exp(-r / 7200.0) + v * sp.exp(-r / 7201.0)),
    "power of ten": sp.expand(10.0**-HEIGHT) * v,
    "power of two": v / sp.expand(2 ** (-2 * HEIGHT)),
    "exact": sp.expand(sp.exp(-(r - 6378145) / 7200)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_value_is_that_of_extended_precision(name, backend):
    expected = float(FORMULAS[name].evalf(30, subs={r: 6388145, v: 3}))
    system = oc.ODE({x: FORMULAS[name], r: 0, v: 0})
    found = oc.step(system, 0, [0, 6388145, 3], 1, method="euler", backend=backend)
    assert found[0] == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.parametrize("method", ["auto", "rodas4"])
def test_a_climb_through_an_exponential_atmosphere(method):
    end = oc.solve(oc.ODE({r: 7200 * DENSITY}), (0, 10), [6388145.0], method=method).y_final[0]
    assert end == pytest.approx(6378145 + 7200 * np.log(np.exp(1e4 / 7200) + 10), rel=1e-7)


def test_a_constant_beyond_float32_is_put_back_too():
    system, y0 = oc.ODE({x: sp.exp(100.0 - x)}), np.float32([100])
    end = oc.solve(system, (0, 1), y0, backend="numpy").y_final[0]
    assert end == pytest.approx(100 + np.log(2), rel=1e-5)
