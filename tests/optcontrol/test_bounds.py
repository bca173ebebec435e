"""Interval bounds on a formula, against its values on a fine grid."""

import numpy as np
import pytest
import sympy as sp

from optcontrol.systems.bounds import Bounds, Interval

t, a = sp.symbols("t a")


@pytest.mark.parametrize(
    "formula",
    [
        "1 + a*sin(3*t)*cos(t)",
        "(t - 1)**2 - t**3",
        "1/t + 1/(t - a)**2",
        "t**a",
        "(2 + cos(t))**(a*t)",
        "exp(-a/(5 + t)) + log(Abs(t))",
        "cosh(t)*tanh(a*t) - sinh(t)*atan(t)*sign(t)",
        "Max(t, sin(t), a) - Min(pi, t**2)",
    ],
)
def test_every_value_lies_within_the_bounds(formula):
    formula, random = sp.sympify(formula), np.random.default_rng(0)
    low, high = np.sort(random.uniform(-4, 4, (2, 200)), axis=0)
    factor = random.integers(-3, 4, 200).astype(float)
    with np.errstate(all="ignore"):
        bounds = Bounds({t: Interval(low, high), a: Interval.around(factor)})(formula)
        values = sp.lambdify((t, a), formula, "numpy")(np.linspace(low, high, 300), factor)
    slack = 1e-12 * (1 + abs(values))
    assert not ((values < bounds.low - slack) | (values > bounds.high + slack)).any()
    assert np.isfinite(bounds.width).sum() > 40


def test_an_unknown_function_has_no_bounds():
    assert np.isnan(Bounds({t: Interval.around(0.0, 2.0)})(1 + sp.tan(t))).all()
