"""Every operation and sympy function: values against mpmath, and slopes against its differences."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose
from scipy import integrate, special

import optcontrol as oc
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.backends.torch_operations import TorchOperations
from optcontrol.graph import from_sympy
from optcontrol.graph.derivatives import derivative
from optcontrol.graph.nodes import inputs
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS, call
from optcontrol.graph.traversal import ordered
from optcontrol.systems.layout import FLOAT64

x, t = sp.symbols("x t")
REAL = (-7.3, -1.6, -0.4, 0.0, 1e-7, 0.04, 0.3, 2.2)
NONZERO = (-7.3, -1.6, -0.4, -0.04, 0.04, 0.3, 2.2, 11.7)
POSITIVE = (1e-3, 0.04, 0.3, 0.9, 1.4, 2.2, 11.7, 40.1)
UNIT = (-0.99, -0.6, -0.1, 0.0, 1e-7, 0.009, 0.5, 0.99)
OUTSIDE = (-40.1, -7.3, -1.6, -1.01, 1.01, 1.4, 2.2, 11.7)
GAMMA = (-40.6, -12.3, -11.7, -1.6, -0.4, 0.04, 2.2, 30.5)
THIRD = sp.Rational(1, 3)


def of(domain, names):
    return [(getattr(sp, name)(x), domain) for name in names.split()]


FORMULAS = [
    *of(REAL, "exp sin cos tan sec atan sinh cosh tanh sech asinh erf erfc erfi sinc Si"),
    *of(REAL, "fresnels fresnelc airyai airybi airyaiprime airybiprime re im conjugate"),
    *of(NONZERO, "cot csc acot coth csch acsch Ei Abs sign Heaviside floor ceiling frac"),
    *of(POSITIVE, "log sqrt cbrt loggamma Ci E1 LambertW"),
    *of(UNIT, "asin acos atanh erfinv elliptic_k elliptic_e"),
    *of(OUTSIDE, "asec acsc acoth"),
    *of(GAMMA, "gamma factorial digamma trigamma zeta"),
    (sp.zeta(x), (-3.0, -0.51, -0.49, 0.0, 0.5, 0.99, 1.01, 2.0)),
    (sp.digamma(x, evaluate=False), GAMMA),
    (sp.acosh(1 + x), POSITIVE),
    (sp.asech(x / 41), POSITIVE),
    (sp.erfcinv(x), (1e-12, 1e-3, 0.3, 0.9, 1.0, 1.2, 1.7, 1.99)),
    (sp.LambertW(x), (-0.367, -0.3, -0.26, -0.24, 0.0, 1e-7, 1e4, 1e100)),
    (sp.elliptic_k(-x) + sp.elliptic_e(-x), POSITIVE),
    *((sp.polygamma(n, x), GAMMA) for n in (0, 2, 3)),
    (sp.zeta(2.5, x), POSITIVE),
    (sp.zeta(x, 1.7), (-3.3, -1.6, -0.4, 0.0, 0.3, 1.4, 2.2, 11.7)),
    *((f(n, x), REAL) for f in (sp.besselj, sp.besseli, sp.jn) for n in (0, 1, 2)),
    *((f(n, x), POSITIVE) for f in (sp.bessely, sp.besselk) for n in (0, 1)),
    *((f(THIRD, x), POSITIVE) for f in (sp.besselj, sp.bessely, sp.besseli, sp.besselk)),
    *((sp.yn(n, x), NONZERO) for n in (0, 1)),
    *((f(2.5, x), POSITIVE) for f in (sp.lowergamma, sp.uppergamma)),
    *((f(THIRD, x), POSITIVE) for f in (sp.lowergamma, sp.uppergamma)),
    (sp.beta(x, 1.25), GAMMA),
    (sp.beta(1.25, x), GAMMA),
    (sp.binomial(x, 3), (-4.0, -1.0, -0.4, 0.0, 1.0, 2.0, 3.0, 7.3)),
    (sp.binomial(x, 1.25), GAMMA),
    (sp.binomial(4.25, x), NONZERO),
    *((x**n, NONZERO) for n in (-70, -3, 2, 7, 70)),
    *((x**n, POSITIVE) for n in (-1.5, 2.5, 0.7, x)),
    (2**x + sp.UnevaluatedExpr(x), REAL),
    (sp.real_root(x, 3), NONZERO),
    *((sp.atan2(*pair), NONZERO) for pair in [(x, -2), (-2, x)]),
    *((sp.Mod(*pair), NONZERO) for pair in [(x, 0.7), (x, -0.7), (2.03, x)]),
    *((f(x, x**2, 0.2), NONZERO) for f in (sp.Max, sp.Min)),
    (sp.Piecewise((sp.sqrt(x), x > 0), (sp.log(-x), x >= -1), (x**2, True)), NONZERO),
    (
        sp.Piecewise((x, (x < -1) ^ (x <= -5)), (x**2, ~((x < 0) | (x > 1) & (x < 3))), (1, True)),
        NONZERO,
    ),
    (sp.Piecewise((x, sp.Eq(sp.floor(x), 0)), (x**3, sp.Ne(sp.floor(x), 2)), (1, True)), NONZERO),
]
# The slopes by an order are themselves differences, and have fewer digits.
BY_ORDER = [
    *((f(x, 1.7), REAL) for f in (sp.besselj, sp.bessely, sp.besseli, sp.besselk)),
    *(
        (f(x, 1.7), (0.3, 0.5, 0.9, 1.0, 1.4, 2.2, 5.0, 11.7))
        for f in (sp.lowergamma, sp.uppergamma)
    ),
]


def spherical(bessel):
    def function(n, z):
        return mpmath.sqrt(mpmath.pi / 2) * bessel(n + 0.5, z) / mpmath.sqrt(z) if z else n == 0

    return function


def exact(formula):
    """The function in mpmath. Sympy's printer lacks a few, or gives them another meaning."""
    names = {
        "jn": spherical(mpmath.besselj),
        "yn": spherical(mpmath.bessely),
        "erfcinv": lambda z: mpmath.erfinv(1 - z),
        "airyaiprime": lambda z: mpmath.airyai(z, 1),
        "airybiprime": lambda z: mpmath.airybi(z, 1),
    }
    if formula.has(sp.Piecewise, sp.Mod, sp.UnevaluatedExpr, sp.frac):
        return lambda z: mpmath.mpmathify(formula.subs(x, sp.Float(z, 70)).doit().evalf(70))
    formula = sp.expand_func(formula) if isinstance(formula, sp.binomial) else formula
    return sp.lambdify(x, formula, [names, "mpmath"])


def rows():
    """The operations that no sympy function leads to."""
    (u,) = inputs(1)
    yield "expm1", call("expm1", u), mpmath.expm1, REAL
    yield "log1p", call("log1p", u), mpmath.log1p, UNIT
    yield "log2", call("log2", u), lambda z: mpmath.log(z, 2), POSITIVE
    yield "log10", call("log10", u), mpmath.log10, POSITIVE
    yield "hypot", call("hypot", u, u - 1), lambda z: mpmath.hypot(z, z - 1), REAL
    yield "trunc", call("trunc", u), int, NONZERO
    yield "rint", call("rint", u), mpmath.nint, REAL
    yield "copysign", call("copysign", u, u - 1), lambda z: abs(z) * mpmath.sign(z - 1), NONZERO
    yield (
        "fmod",
        call("fmod", 5 - u, u),
        lambda z: 5 - z - z * int((5 - z) / z),
        GAMMA[:5] + UNIT[:1] + POSITIVE[-2:],
    )
    yield "xlogy", call("xlogy", u - 1, u), lambda z: (z - 1) * mpmath.log(z), POSITIVE
    yield "erfcx", call("erfcx", u), lambda z: mpmath.exp(z * z) * mpmath.erfc(z), REAL
    yield "finite", call("finite_or_zero", u * u), lambda z: z * z, REAL


CASES = [
    *((str(f), from_sympy.from_sympy([f], [x])[0], exact(f), at) for f, at in FORMULAS + BY_ORDER),
    *rows(),
]
EACH = pytest.mark.parametrize("case", range(len(CASES)), ids=[name for name, *_ in CASES])


@cache
def truth(case):
    """(3, points): the value, and central differences in so many digits that they are exact."""
    *_, function, points = CASES[case]
    found = []
    with mpmath.workdps(60):
        for z in map(mpmath.mpf, points):
            step = 1e-16 * (abs(z) or 1)
            low, middle, high = (mpmath.re(function(z + k * step)) for k in (-1, 0, 1))
            found.append([middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2])
    return np.array(found, float).T


def with_slopes(case):
    (first,) = derivative([node := CASES[case][1]], 0)
    return [node, first, *derivative([first], 0)]


def check(case, found):
    rough = len(FORMULAS) <= case < len(FORMULAS) + len(BY_ORDER)
    tolerances = (1e-10, 1e-8, 1e-5) if rough else (1e-10, 1e-9, 1e-8)
    for values, expected, rtol in zip(found, truth(case), tolerances, strict=True):
        assert_allclose(values + 0 * expected, expected, rtol=rtol, atol=rtol / 10)


def test_every_row_and_function_has_a_case():
    used = {node.op for node in ordered(node for _, node, *_ in CASES)}
    for_passes = {"gate", "read", "search", "checked", "within", "nan_outside"}
    assert OPERATIONS.keys() - used <= for_passes
    kinds = {type(part) for formula, _ in FORMULAS for part in sp.preorder_traversal(formula)}
    assert {*from_sympy._FUNCTIONS, *from_sympy._OF_ONE_ARGUMENT} - kinds <= {sp.ITE}


@EACH
def test_on_numpy(case):
    with np.errstate(all="ignore"):
        program, points = Program(with_slopes(case)), CASES[case][3]
        check(case, program(FLOAT64, [np.array(points)]))


@EACH
def test_on_torch_with_autograd(case):
    points = torch.tensor(CASES[case][3], dtype=torch.float64, requires_grad=True)
    ops = TorchOperations(points.dtype, points.device)
    found = [Program([CASES[case][1]])(ops, [points])[0] + 0 * points**3]
    for _ in range(2):
        found += torch.autograd.grad(found[-1].sum(), points, create_graph=True)
    check(case, [values.detach().numpy() for values in found])


@pytest.mark.parametrize("lanes", [1, 2])
def test_on_llvm(lanes):
    """One function computes them all, each at its own points."""
    outputs = [node for case in range(len(CASES)) for node in with_slopes(case)]
    points = np.array([points for *_, points in CASES])
    found = NativeFunction(Program(outputs), 1, lanes)(points[None])
    for case in range(len(CASES)):
        check(case, found[3 * case : 3 * case + 3, case])


@pytest.mark.parametrize(
    "formula", [sp.elliptic_e(x, 0.5), sp.LambertW(x, -1), sp.hyper([1], [3], x)]
)
def test_other_functions_are_refused(formula):
    with pytest.raises(ValueError, match="is not supported"):
        oc.solve(oc.ODE({x: formula}), (0, 1), [-0.1])


def integral(rate, span, **options):
    return oc.solve(oc.ODE({x: rate}, time=t), span, [0], backend="numpy", **options).y_final[0]


@pytest.mark.parametrize(
    "rate",
    [
        sp.besselj(0, t) + sp.gamma(t) + sp.Si(t) + sp.airyai(-t) + sp.LambertW(t) + sp.jn(1, t),
        1 / sp.zeta(t + 1) + sp.lowergamma(t, 2) + sp.binomial(t, 2) + sp.elliptic_k(1 / (1 + t)),
        sp.exp(-sp.zeta(t + 1)) / sp.besseli(t, 2) + sp.polygamma(1, t) * sp.erfinv(t / 4),
    ],
)
def test_smooth_functions_of_the_time(rate):
    function = exact(rate.subs(t, x))
    expected, _ = integrate.quad(lambda s: float(mpmath.re(function(s))), 0.5, 3)
    assert integral(rate, (0.5, 3)) == pytest.approx(expected, rel=1e-7)


def test_jumps_that_special_functions_set():
    zeros = special.jn_zeros(0, 4)
    length = zeros[1] - zeros[0] + zeros[3] - zeros[2]
    assert integral(sp.Heaviside(-sp.besselj(0, t)), (0, 13)) == pytest.approx(length, rel=1e-12)
    for function in (sp.zeta(t), sp.besselj(t, 1), -sp.uppergamma(t + 2, 1)):
        step = sp.Heaviside(function - function.subs(t, 2.5).evalf(20))
        assert integral(step, (2, 4), method="euler", dt=2) == pytest.approx(0.5, rel=1e-9)


def test_a_narrow_pulse_of_a_special_function():
    pulse = 1e3 * sp.uppergamma(1.5, (1e3 * (t - 50)) ** 2)
    assert integral(pulse, (0, 100)) == pytest.approx(2 * math.gamma(2), rel=1e-6)


@pytest.mark.parametrize(
    ("rate", "pole"),
    [(sp.gamma(t), -1), (sp.digamma(t), -1), (sp.factorial(t), -1), (sp.zeta(t + 2), -1)],
)
def test_no_solution_passes_a_pole(rate, pole):
    with pytest.raises(oc.SolverError) as caught:
        integral(1e-9 * rate, (-1.7, -0.2), rtol=1e-3)
    assert caught.value.t == pytest.approx(pole, abs=1e-3)
