"""The estimation problems of COPS 3.0 (Dolan, Moré and Munson, 2004), with their optima."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

# fmt: off
GAS_OIL = {
    "t": [0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25, 0.3, 0.35, 0.4, 0.45,
          0.5, 0.55, 0.65, 0.75, 0.85, 0.95],
    0: [1, 0.8105, 0.6208, 0.5258, 0.4345, 0.3903, 0.3342, 0.3034, 0.2735, 0.2405, 0.2283, 0.2071,
        0.1669, 0.153, 0.1339, 0.1265, 0.12, 0.099, 0.087, 0.077, 0.069],
    1: [0, 0.2, 0.2886, 0.301, 0.3215, 0.3123, 0.2716, 0.2551, 0.2258, 0.1959, 0.1789, 0.1457,
        0.1198, 0.0909, 0.0719, 0.0561, 0.046, 0.028, 0.019, 0.014, 0.01],
}
PINENE = {
    "t": [1230, 3060, 4920, 7800, 10680, 15030, 22620, 36420],
    "y1": [88.35, 76.4, 65.1, 50.4, 37.5, 25.9, 14, 4.5],
    "y2": [7.3, 15.6, 23.1, 32.9, 42.7, 49.1, 57.4, 63.1],
    "y3": [2.3, 4.5, 5.3, 6, 6, 5.9, 5.1, 3.8],
    "y4": [0.4, 0.7, 1.1, 1.5, 1.9, 2.2, 2.6, 2.9],
    "y5": [1.75, 2.8, 5.8, 9.3, 12, 17, 21, 25.7],
}
METHANOL = {
    "t": [0, 0.05, 0.065, 0.08, 0.123, 0.233, 0.273, 0.354, 0.397, 0.418, 0.502, 0.553, 0.681,
          0.75, 0.916, 0.937, 1.122],
    0: [1, 0.7085, 0.5971, 0.5537, 0.3684, 0.1712, 0.1198, 0.0747, 0.0529, 0.0415, 0.0261, 0.0208,
        0.0085, 0.0053, 0.0019, 0.0018, 0.0006],
    1: [0, 0.1621, 0.1855, 0.1989, 0.2845, 0.3491, 0.3098, 0.3576, 0.3347, 0.3388, 0.3557, 0.3483,
        0.3836, 0.3611, 0.3609, 0.3485, 0.3698],
    2: [0, 0.0811, 0.0965, 0.1198, 0.1535, 0.2097, 0.2628, 0.2467, 0.2884, 0.2757, 0.3167, 0.2954,
        0.295, 0.2937, 0.2831, 0.2846, 0.2899],
}
# fmt: on


def gas_oil(t, y, p):
    return [-(p[0] + p[2]) * y[0] ** 2, p[0] * y[0] ** 2 - p[1] * y[1]]


def methanol(t, y, p):
    a, b, _ = y
    share = p[0] * a / ((p[1] + p[4]) * a + b)
    return [
        share * b - (2 * p[1] + p[2] + p[3]) * a,
        share * (p[1] * a - b) + p[2] * a,
        share * (b + p[4] * a) + p[3] * a,
    ]


@pytest.mark.parametrize(("guess", "backend"), [(0, "auto"), (1, "numpy")])
def test_gas_oil(guess, backend):
    params = {"p": [oc.Free(0, guess=guess)] * 3}
    fit = oc.fit(gas_oil, GAS_OIL, [1, 0], params=params, backend=backend)
    assert fit.sum_of_squares == pytest.approx(5.2366e-3, rel=1e-5)
    assert fit.backend == ("llvm" if backend == "auto" else "numpy")
    assert sum(np.sum(x**2) for x in fit.residuals.values()) == pytest.approx(5.2366e-3, rel=1e-5)


@pytest.mark.parametrize("guess", [0, 1e-4, 1])
def test_alpha_pinene(guess):
    """The rates are near 10⁻⁵. From 1, everything has reacted before the first measurement."""
    y, p = sp.symbols("y1:6"), sp.symbols("p1:6")
    flows = p[0] * y[0], p[1] * y[0], p[2] * y[2], p[3] * y[2] - p[4] * y[4]
    rates = -flows[0] - flows[1], flows[0], flows[1] - flows[2] - flows[3], flows[2], flows[3]
    params = dict.fromkeys(p, oc.Free(0, guess=guess))
    fit = oc.fit(
        oc.ODE(dict(zip(y, rates, strict=True))),
        PINENE,
        [100, 0, 0, 0, 0],
        params=params,
        method="bdf",
    )
    assert fit.sum_of_squares == pytest.approx(19.8721, rel=1e-5)


def test_methanol():
    fit = oc.fit(methanol, METHANOL, [1, 0, 0], params={"p": [oc.Free(0, guess=1)] * 5})
    assert fit.sum_of_squares == pytest.approx(9.02229e-3, rel=1e-5)
    assert fit.at_bounds == ("p[4]",)
    assert fit.params["p"][4] == 0
