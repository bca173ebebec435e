"""What people write must compile, and give the values of a plain call."""

# ruff: noqa: E501

import cmath
import enum
import functools
import itertools
import math
import operator
import types
from collections import namedtuple
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import scipy
import sympy as sp
from scipy import interpolate, sparse

import optcontrol as oc

from .probing import assert_faithful

RNG = np.random.default_rng(0)
A, V, W = RNG.normal(size=(4, 4)), RNG.normal(size=4), RNG.normal(size=(4, 3))
XS, YS = np.array([-1.0, -0.5, 0.0, 0.5, 1.0, 1.25, 1.5]), RNG.normal(size=7)
CURVES = RNG.normal(size=(7, 4))
BANDED = sparse.diags([1.0, -2.0, 1.5], [-1, 0, 1], shape=(4, 4))
SCOPE = {
    **globals(),
    **{x.__name__: x for x in (cmath, itertools, operator, scipy)},
    "special": scipy.special,
    "L": BANDED.tocsr(),
    "TABLE": YS.tolist(),
    "POLY": np.poly1d([1.0, -2.0, 0.5]),
    "SERIES": np.polynomial.Polynomial.fit(XS, YS, 3),
    "TCK": interpolate.splrep(XS, YS),
    "SPLINE": interpolate.CubicSpline(XS, YS),
    "STEP": np.vectorize(lambda x: 1.0 if x > 0 else x, otypes=[float]),
}

# Each line is a list of expressions of t, the four states y, and the 2 × 2 matrix m of them.
EXPRESSIONS = """
t + y[0]; 2 - y; y * y[1]; y / (3 + y[::-1]); -y; +y; abs(y); y // 0.3; y % -0.7; divmod(t, 0.4)
y**2; y**-1; y**0; abs(y)**0.5; abs(y)**1.7; 2**y; y**np.arange(4); t**3; pow(t, 2); y**np.int64(3)
y > 0; y <= t; y == 0.5; y != y[0]; (y > 0) & (y < 1); ~(y > 0); (y > 0) ^ (y < 1); (y > 0) + (y < 1)
2.0 * (t > 1); (t > 1) * (t < 2) * y; 1 - (y > 0); (t > 1) - (t > 2); (y > 0).sum(); float(t > 1)
np.array([y[0] > 0, 2.0]); np.append(y > 0, 0.5); np.diff(y > 0); (y > 0) @ (y < 1); int(y[0] > 0)
np.array(y > 0, dtype=float); (y > 0).astype(int); y.astype(int); y.astype(bool); np.pad(y > 0, 1)
1 if y.dtype == float else 2; 1 if y.dtype == np.float64 else 2; isinstance(A[0], np.ndarray) * t
(t > 1) * (t < 2) + (t > 2.5); abs(y > 0) + (y < 1); max(y[0] > 0, y[1] > 0) + (y[2] > 0); y // 0
np.prod(y > -1) + np.all(y > -3); np.einsum("i,i", y > -1, y < 1); np.copysign(1, y % 1); y // -np.inf
np.argmax(y); m.argmin(axis=0); V[np.argmin(abs(V - t))]; np.argmax(np.log(y)); np.cumprod(y)
np.linspace(0, t, 3); np.linspace(y, V, 2, False); np.nansum(np.log(y)); special.logsumexp(m, axis=1)
y[y > -3].mean(); y[np.where(y > 0)].sum(); L**2 @ y; np.einsum("ii->i", m); math.atan2(int(y[0]), -1)
int(y[0]); round(y[0]); round(y[0], 1); float(y[1]); bool(y[0]) * t; complex(y[0], t); len(y) * t
min(y); max(y); min(t, 1); max(0, y[0], t); sum(y); sum(m); sum(x * x for x in y); sum(y > 0)
max(y, key=abs); sorted(y[:3])[1]
any(y > 1) * t; all(x < 1 for x in y) * t
y[0] if t < 1 else y[1]; t > 1 and y[0]; y[0] or 3.0; 1.0 if 0.5 < t <= 2 else -1.0; t in (1, 2)
[f(y[0]) for f in (math.sin, math.cos, math.tan, math.atan, math.exp, math.expm1, math.exp2)]
[f(y[0]) for f in (math.sinh, math.cosh, math.tanh, math.asinh, math.erf, math.erfc, math.cbrt)]
[f(y[0]) for f in (math.floor, math.ceil, math.trunc, math.fabs, math.degrees, math.radians)]
[f(t + 1) for f in (math.log, math.log2, math.log10, math.log1p, math.sqrt, math.acosh)]
[f(y[0] / 3) for f in (math.asin, math.acos, math.atanh, math.isnan, math.isinf, math.isfinite)]
math.gamma(t + 1); math.lgamma(t + 1); math.log(t + 1, 3); math.pow(t, 1.3); math.fmod(y[0], 0.3)
math.atan2(y[0], y[1]); math.hypot(*y); math.copysign(2, y[0]); math.dist(y[:2], y[2:])
math.fsum(x for x in y); math.prod(y); math.factorial(3) * t; math.comb(4, 2) * math.pi * t
cmath.exp(1j * t); cmath.sin(y[0] + 1j); cmath.cos(1j * t); cmath.sqrt(y[0] + 1j); cmath.phase(t + 1j)
functools.reduce(operator.mul, y); [a * b for a, b in itertools.combinations(y, 2)]
[f(y) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh)]
[f(y) for f in (np.arcsinh, np.arccosh, np.arctanh, np.exp, np.expm1, np.exp2, np.log, np.log2)]
[f(y) for f in (np.log10, np.log1p, np.sqrt, np.cbrt, np.square, np.reciprocal, np.abs, np.fabs)]
[f(y) for f in (np.floor, np.ceil, np.trunc, np.rint, np.sign, np.signbit, np.sinc, np.angle)]
[f(y) for f in (np.deg2rad, np.rad2deg, np.radians, np.degrees, np.negative, np.conj, np.round)]
[f(np.log(y)) for f in (np.isnan, np.isinf, np.isfinite, np.nan_to_num, np.sign, np.logical_not)]
[f(y, y[::-1]) for f in (np.arctan2, np.hypot, np.copysign, np.fmod, np.mod, np.logaddexp)]
[f(y, y[::-1]) for f in (np.heaviside, np.logical_and, np.logical_or, np.isclose, np.power)]
[f(np.log(y), np.log(y[::-1])) for f in (np.maximum, np.minimum, np.fmax, np.fmin, np.less)]
max(np.log(y[0]), 0.1); max(0.1, np.log(y[0])); min(np.log(y[0]), 0.1); np.max(np.log(y))
1 / (0.0 * y); 1 / (-0.0 * y); np.exp(-np.inf * y); np.minimum(y, np.inf); np.clip(np.log(y), 0, 1)
np.divide(1, y, out=np.zeros_like(y), where=y != 0); np.add(y, 1, np.empty(4)); np.subtract.outer(y, V)
np.add.reduce(m); np.maximum.reduce([y, V, -y]); np.multiply.reduce(y); np.logical_and.reduce(m > 0)
[f(y) for f in (special.expit, special.erf, special.erfc, special.erfcx, special.ndtr, special.exprel)]
[f(t + 0.5) for f in (special.gamma, special.gammaln, special.digamma, special.exp1, special.expi)]
[f(t + 0.5) for f in (special.j0, special.j1, special.y0, special.i0, special.k1, special.erfi)]
special.jv(2, y); special.gammainc(2, t); special.beta(t + 1, 2); special.logit(0.5 + y / 5)
special.airy(y); special.sici(t + 1); special.fresnel(y); special.softmax(y); special.comb(5, 2) * y
special.xlogy(y, t + 1); special.ellipk(y / 3); special.erfinv(y / 3); scipy.constants.g * y
y[1:]; y[::-2]; y[[3, 0, 0]]; y[V > 0]; y[None, :]; y[..., -1]; m[:, 1]; m[np.ix_([1], [0, 1])]; y[:0]
y[y > 0].sum(); np.sum(y[y > 0] ** 2); sum(np.sin(y[y < t])); np.sum(V[y > 0] * y[y > 0]); y[1:1].sum()
V[int(t)]; TABLE[int(2 * t) - 3]; A[int(t)]; A[int(t), 1]; A[:, math.floor(t)]; y[int(t)]
YS[np.floor(y).astype(int)]; np.searchsorted(XS, y); np.searchsorted(XS, np.log(y), side="right")
np.roll(y, 1); np.roll(m, (1, 1), axis=(0, 1)); np.flip(y); np.fliplr(m); np.flipud(m); m.T; m.mT
np.concatenate(([0], y, [t])); np.hstack((t, y)); np.vstack([y, V]); np.stack([y, V], axis=-1)
np.column_stack((y, V)); np.dstack([m, m]); np.block([[m, m], [m, m]]); np.r_[t, y, 0]; np.append(y, t)
np.insert(y, 1, t); np.delete(y, 2); np.repeat(y, 2); np.tile(y, (2, 1)); np.take(y, [1, 5], mode="wrap")
np.split(y, 2); np.array_split(y, 2); np.hsplit(m, 2); np.vsplit(m, 2); np.meshgrid(y, V, indexing="ij")
np.diag(y); np.diag(y, k=1); np.diagonal(m); np.tril(m); np.triu(m, 1); np.full(3, t); np.squeeze(m[:1])
np.reshape(y, (2, 2), order="F"); y.reshape(-1, 1); m.ravel("F"); m.flatten(); np.ravel(m); m.swapaxes(0, 1)
np.transpose(m); m.transpose(1, 0); np.moveaxis(m, 0, 1); np.expand_dims(y, 0); np.broadcast_to(t, 3)
np.atleast_1d(t); np.atleast_2d(y); np.ascontiguousarray(m.T); np.copy(y); np.matrix_transpose(m)
np.array(y, ndmin=2); np.asarray([t, 1]); np.asarray(y, dtype=float); np.asanyarray(y); np.float64(t)
np.fromiter((x * t for x in y), float); y.tolist(); y[:1].item(); np.array([t, 1], dtype=np.complex128)
np.zeros_like(y) + t; np.ones_like(m, dtype=int) * t; np.full_like(y, t); np.eye(2) * t; np.arange(3) * t
np.linspace(0, 1, 4) * y; np.shape(m)[0] * np.ndim(y) * np.size(m, 1) * y.size * t; np.isscalar(t) * t
[np.pad(y, (1, 2), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")]
np.pad(m, 1, constant_values=t); np.pad(y, 1, constant_values=(1, 2))
[f(m) for f in (np.sum, np.mean, np.prod, np.max, np.min, np.amax, np.var, np.std, np.average)]
[f(m, axis=1) for f in (np.sum, np.mean, np.prod, np.max, np.min, np.var, np.std, np.count_nonzero)]
[f(m, 0, keepdims=True) for f in (np.sum, np.mean, np.prod, np.max, np.any, np.all)]
[f([t, y[0], 2]) for f in (np.sum, np.mean, np.prod, np.max, np.var, np.std, np.linalg.norm)]
m.sum((0, 1)); m.mean(-1); y.std(ddof=1); y[:3].max(); y[:1].min(); y.clip(0, 1); y.round(1); m.trace()
np.cumsum(m); m.cumsum(axis=1); np.cumsum([t, 1]); np.cumsum(y[:1]); np.average(y, weights=abs(V))
np.diff(y); np.diff(y, 2); np.diff(m, axis=0); np.diff(y, prepend=0, append=[t]); np.around(y, 1)
np.gradient(y); np.gradient(y, 0.1, edge_order=2); np.gradient(m, axis=0); np.trapezoid(y, XS[:4])
np.convolve(y, [1, -2, 1], "same"); np.convolve([1, 2], y, mode="full"); np.correlate(y, [1, 2])
scipy.ndimage.laplace(m, mode="wrap"); scipy.ndimage.convolve1d(y, [1, 2, 3]); scipy.integrate.simpson(y)
np.fft.ifft(1j * np.fft.fftfreq(4) * np.fft.fft(y)); np.fft.irfft(np.fft.rfft(y) * t); scipy.fft.fft(y)
np.where(y > 0, y, 0); np.where(t > 1, 1, y); np.where(V > 0, y, t); np.where(y > 0, np.sqrt(y), 0.0)
np.select([y < 0, y < 1], [y, y**2], default=t); np.piecewise(y, [y < 0, y > 1], [-1, np.sin, lambda x: x**2])
np.piecewise(t, [t < 1, t >= 1], [0, 2]); STEP(y); np.nan_to_num(1 / y, posinf=3, neginf=-3)
np.clip(y, -1, 1); np.clip(t, 1, None); np.clip(y, a_min=None, a_max=V); np.clip(y, 1, -1)
np.polyval([1, 2, 3], y); np.polyval(y, t); POLY(y); SERIES(t); np.bincount([0, 2, 2, 0], y, 4)
A @ y; y @ A; y @ y; m @ m; W.T @ y; A.dot(y); np.dot(y, W); np.dot(t, y); np.matmul(m, [1, 2]); A.tolist() @ y
np.stack([m, m]) @ m; y[:2] @ np.stack([m, m]); np.inner(y, V); np.vdot(y * 1j, y); np.outer(y, V)
np.eye(12, 4) @ y; np.eye(20, 4) @ np.outer(y, y); np.zeros((20, 4)) @ y; np.kron(m, A[:2]); np.kron(V, y)
np.einsum("ij,j", A, y); np.einsum("ii", m); np.einsum("i,j->ji", y, V); np.einsum("i,ij,j->", y, A, y)
np.einsum("...j,ij", m, A[:, :2]); np.einsum("...i,...i->...", m, y[:2]); np.einsum("i...->...", m)
np.cross(y[:3], y[1:]); np.cross(W, y[:3]); np.linalg.multi_dot([A, A, y]); np.linalg.matrix_power(m, 3)
[np.linalg.norm(y, ord) for ord in (None, 1, 2, 3, np.inf)]; np.linalg.norm(m, axis=1, keepdims=True)
np.linalg.norm(m, "fro"); np.linalg.norm(y * 1j + t); scipy.linalg.norm(y); np.linalg.det(m)
np.linalg.solve(A, y); np.linalg.solve(m + [[0, 5], [5, 0]], y[:2]); np.linalg.inv(m + 5 * np.eye(2))
scipy.linalg.solve(A + np.diag(y / 9), [1, 2, 3, t]); scipy.linalg.expm(A) @ y; np.linalg.inv(A) @ y
L @ y; y @ L; L.dot(y); L * y; L.T @ y; (t * L) @ y; (L / 2 - L @ L) @ y; -L @ np.outer(y, V); L @ V * t
L.toarray() @ y; L.diagonal() * y; L.tocsc().transpose() @ y
np.interp(y, XS, YS); np.interp(t, [0, 1, 1, 2], [0, 1, 3, 2]); np.interp(y, XS, YS, left=t, right=0)
np.interp(y, XS, YS, period=2.7); np.interp(np.log(y), XS, TABLE)
interpolate.splev(y, TCK); interpolate.splev(t, TCK, der=1, ext=3); SPLINE(y, 1); SPLINE(0.3) * y
SPLINE.derivative()(t); SPLINE.antiderivative()(y); SPLINE(y, nu=2); SPLINE(m)
(y + 1j) * (t - 2j); 1 / (y + 1j); (y + 1j) ** 3; (y + 1j) ** -2; (y + 1j) ** 0.3; np.sqrt(y + 1j)
np.exp(1j * y); np.log(y + 1j); abs(y + 1j); np.angle(y + 1j); np.conj(y * 1j); (y * 1j).imag; np.real(y)
np.sin(y + 1j); np.cos(y + 1j); (y + 1j) == 1j; np.mean(np.exp(1j * y)); (1j * A) @ y; np.where(y > 0, 1j, y)
"""


def flat(x):
    return np.ravel(np.asarray(x) * 1.0)


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:24])
def test_an_expression_compiles(line):
    values = eval(f"lambda t, y, m: [{line.replace(';', ',')}]", SCOPE)

    def results(t, y):
        joined = np.concatenate([flat(x) for x in values(t, y[:4], y[:4].reshape(2, 2))])
        return np.concatenate([joined.real, joined.imag, np.zeros(4)])

    with np.errstate(all="ignore"):
        size = len(results(1.0, np.full(4, 0.5)))
    assert_faithful(results, np.zeros(size))


SPLINES = {
    "cubic": interpolate.CubicSpline(XS, YS, bc_type="natural"),
    "cubic, not extrapolated": interpolate.CubicSpline(XS, YS, extrapolate=False),
    "periodic": interpolate.CubicSpline(XS, [*YS[:-1], YS[0]], bc_type="periodic"),
    "of curves": interpolate.CubicSpline(XS, CURVES.T, axis=1),
    "pchip": interpolate.PchipInterpolator(XS, CURVES),
    "akima": interpolate.Akima1DInterpolator(XS, YS),
    "hermite": interpolate.CubicHermiteSpline(XS, YS, XS),
    "derivative": interpolate.CubicSpline(XS, YS).derivative(),
    "bernstein": interpolate.BPoly.from_derivatives(XS, CURVES[:, :2]),
    **{f"degree {k}": interpolate.make_interp_spline(XS, CURVES, k) for k in (0, 1, 2, 3, 5)},
    "b-spline, not extrapolated": interpolate.BSpline(*interpolate.splrep(XS, YS), False),
    "smoothing": interpolate.make_smoothing_spline(XS, YS),
    **{f"ext={ext}": interpolate.UnivariateSpline(XS, YS, s=0.1, ext=ext) for ext in (0, 1, 3)},
    "interpolating": interpolate.InterpolatedUnivariateSpline(XS, YS, k=2),
    **{
        f"{kind}, {fill}": interpolate.interp1d(XS, YS, kind, bounds_error=False, fill_value=fill)
        for kind in (
            "linear",
            "nearest",
            "nearest-up",
            "previous",
            "next",
            "zero",
            "quadratic",
            "cubic",
        )
        for fill in ("extrapolate", (1.0, np.nan))
    },
    "interp1d of curves": interpolate.interp1d(XS, CURVES.T, fill_value="extrapolate"),
}


@pytest.mark.parametrize("name", SPLINES)
def test_a_spline_compiles(name):
    spline = SPLINES[name]
    orders = [()] if isinstance(spline, interpolate.interp1d) or name == "degree 0" else [(), (1,)]

    def results(t, y):
        at = (t - 1.25, y[:3], y[:3] / 2)
        return np.concatenate([flat(spline(x, *nu)) for x in at for nu in orders])

    assert_faithful(results, results(0.0, np.zeros(3)), count=45)


@pytest.mark.parametrize("kind", ["previous", "linear", "cubic"])
def test_a_signal_can_be_called(kind):
    signal = oc.Signal([0, 0.5, 1, 2.5, 3], CURVES[:5], kind=kind)
    assert_faithful(lambda t, y: signal(t) + signal(abs(y)).sum(0), V, count=90)


@pytest.mark.parametrize("kind", ["matrix", "array"])
def test_a_sparse_matrix_compiles_in_every_format(kind):
    formats = ("csr", "csc", "coo", "dia", "lil", "dok", "bsr")
    matrices = [getattr(sparse, f"{name}_{kind}")(np.triu(A)) for name in formats]
    matrices += [getattr(sparse, f"csr_{kind}")(x) for x in (A > 0, 0 * A, np.int8(3 * A))]
    matrices.append(getattr(sparse, f"coo_{kind}")(([1.0, 2.0], ([3, 3], [1, 1])), (4, 4)))

    def results(t, y):
        x = y[:4]
        return np.concatenate([M @ x + x @ M + (M @ np.outer(x, V)).T @ V for M in matrices])

    assert_faithful(results, np.zeros(4 * len(matrices)))


def test_a_dense_matrix_compiles_in_every_order():
    matrices = [A, A.T, np.asfortranarray(A), A[::-1], np.int64(3 * A), A > 0, A.astype(np.float32)]
    assert_faithful(lambda t, y: sum(M @ y + 2 * y @ M for M in matrices), V)


@dataclass(frozen=True, slots=True)
class Constants:
    k: float = 2.0

    @property
    def half(self):
        return self.k / 2


class Pair(NamedTuple):
    a: float
    b: float = 3.0


class Index(enum.IntEnum):
    X = 0
    V = 1


class Mode(enum.Enum):
    ON = "on"
    OFF = "off"


class Spring:
    stiffness = 3.0

    def __init__(self):
        self.constants, self.mode = Constants(), Mode.ON

    def force(self, x):
        return -self.stiffness * x if self.mode is Mode.ON else 0.0

    @property
    def mass(self):
        return self.constants.half

    @staticmethod
    def drive(t):
        return math.cos(t)

    @classmethod
    def scale(cls):
        return cls.stiffness

    def __call__(self, t, y):
        return [y[1], (self.force(y[0]) + self.drive(t)) / self.mass * self.scale()]


class Duffing(Spring):
    def force(self, x):
        return super().force(x) - getattr(self, "cubic", 0.5) * x**3 * hasattr(self, "mode")

    @property
    def mass(self):
        return 2 * super(Duffing, self).mass  # noqa: UP008

    def __call__(self, t, y):
        return np.array(super().__call__(t, y)) * len(self.mode.value)


SETTINGS = types.ModuleType("settings")
SETTINGS.rate = 0.7
NESTED = {"rates": {"a": 1.5, "b": [1, 2.0]}, "space": types.SimpleNamespace(c=V)}
POINT = namedtuple("Point", "x y")(1.0, 2.0)
ZEROS, DOSES = np.zeros(2), [0.1 * k for k in range(1, 25)]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return 2 * np.asarray(function(*arguments, **options))

    return wrapper


def unpacked(t, y, rate=0.5, *, gain=2):
    x, *rest = y
    return x * gain, rate * rest[0]


def filled(t, y):
    dy = np.empty(len(y))
    for i in range(len(y)):
        dy[i] = y[i - 1] - 2 * y[i]
    dy[0] += t
    return dy


def appended(t, y):
    rates = []
    for i, (a, b) in enumerate(zip(y, reversed(y), strict=True)):
        rates.append(i * a - b)
    named = dict(zip("uv", rates, strict=True))
    return [named["v"], named.get("u")]


def aliased(t, y):
    a = y * 2
    b, before = a, a + 1
    b += t
    view = a[::-1]
    view[0] *= 3
    same = y.conj()
    same *= a
    return y + b * before


def masked(t, y):
    dy, positive = np.zeros_like(y), y > 0
    dy[positive] = np.sqrt(y[positive])
    dy[~positive] -= t * y[~positive]
    dy[y < -1] = y[y < -1] ** 2
    dy[np.where(dy > 1)] = 1
    dy[np.where(y > 1.5)[0]] *= 2
    m = np.outer(y, dy)
    m[positive], m[:, y > 1] = 3, t
    m[positive, 1] -= m[0, positive]
    m[1, y < 1] = 2
    return dy + m.sum(0)


def scattered(t, y):
    dy = np.zeros(2)
    np.add.at(dy, [0, 1, 0], np.append(y, t))
    np.subtract.at(dy, [1, 1], t)
    np.copyto(y, np.dot(A[:2, :2], dy, out=np.empty(2)))
    return y


def dosed(t, y):
    rate = 0.0
    for start in DOSES:
        if start <= t < start + 0.05:
            rate += start
    return [rate - y[0], y[0]]


def season(t):
    return "wet" if t % 2 < 1 else "dry"


def matched(t, y):
    return {"wet": y, "dry": -y}[season(t)]


def clipped_by_a_helper(t, y):
    return [sum(limit(x * k) for k in range(20)) for x in y]


def limit(x):
    if x > 1:
        return 1
    return -1 if x < -1 else x


def iterated(t, y):
    x = y[0]
    for _ in range(6):
        change = (x - 0.3 * math.sin(x) - t) / (1 - 0.3 * math.cos(x))
        x -= change
        if abs(change) < 1e-3:
            break
    return x, t


def inner_functions(t, y):
    from math import sin

    import numpy

    total = 0.0

    def add(x):
        nonlocal total
        total += x

    def terms():
        yield from numpy.cos(y)

    for term in terms():
        add(term)
    return [total, (z := sin(total)) * z]


def records(t, y):
    state = Pair(*y)
    return Pair(state.b * POINT.x, -Pair(state.a).b * sum(POINT))


X = sp.symbols("t x v")
FUNCTIONS = {
    **{f.__name__: f for f in (unpacked, filled, appended, aliased, masked, scattered, dosed)},
    **{f.__name__: f for f in (matched, clipped_by_a_helper, iterated, inner_functions, records)},
    "callable object": Spring(),
    "method": Spring().__call__,
    "inheritance": Duffing(),
    "partial": functools.partial(unpacked, rate=np.float64(3)),
    "wrapper": doubled(unpacked),
    "wrapper of a library's function": lambda t, y, f=doubled(np.sinc): f(y),  # noqa: B008
    "module": lambda t, y: SETTINGS.rate * y,
    "nested": lambda t, y: NESTED["rates"]["a"] * y * NESTED["rates"]["b"] + NESTED["space"].c[0],
    "keywords": lambda t, y: unpacked(t, y, **{"rate": NESTED["rates"]["a"]}),  # noqa: PIE804
    "enumeration": lambda t, y: [y[Index.V], -y[Index.X]],
    "a global result": lambda t, y: ZEROS if t < 1 else y,
    "a constant": lambda t, y: [0, 1],
    **{
        f"lambdify for {module}": sp.lambdify(
            (X[0], X[1:]),
            [
                sp.Piecewise((X[2], X[0] < 1), (sp.Abs(X[1]), True)) + sp.Max(X[1], 0, X[2]),
                sp.sign(X[1]) * sp.exp(X[2]) + sp.Heaviside(X[1]) + sp.sqrt(X[0]) / 3,
            ],
            module,
            cse=True,
        )
        for module in ("numpy", "scipy", "math")
    },
    "lambdify of a matrix": lambda t, y, f=sp.lambdify(X, sp.Matrix(X[1:]) * X[0]): f(t, *y)[:, 0],  # noqa: B008
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_compiles(name):
    assert_faithful(FUNCTIONS[name], np.zeros(2), count=60)


def updates_a_scalar_state(t, y):
    alias = y
    alias += t
    return y


def field_of_a_grid(t, u):
    du = np.zeros_like(u)
    du[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return du


LINE = interpolate.interp1d([0, 1, 3], [0, 2, 1])
STATES = {
    "scalar": (lambda t, y: math.sin(y) if y > 0 else y * t, 1.0, 0),
    "scalar in place": (updates_a_scalar_state, 1.0, 0),
    "one element": (lambda t, y: -y if y > 0 else t, [1.0], 0),
    "integers": (lambda t, y: y / 2, [1, 2], 0),
    "matrix": (lambda t, p: A @ p + p @ A.T - p @ p, A, 0),
    "grid": (field_of_a_grid, np.zeros((12, 9)), 0),
    "tuple": (lambda t, y: (y[1] @ y[0], -t * y[1]), (V, A), 0),
    "complex": (lambda t, z: -1j * (A @ z + abs(z) ** 2 * z), V + 0j, 0),
    "complex scalar": (lambda t, z: (1j - z * z.conjugate()) * z, 1j, 0),
    "complex elements": (lambda t, z: [z[1] * 1j, z[0].real - abs(z[1])], [1j, 0], 0),
    "density matrix": (lambda t, r: -1j * (A @ r - r @ A) + np.trace(r) * r.conj().T, A + 0j, 0),
    "tuple, partly complex": (lambda t, y: (abs(y[1]), 1j * y[0]), (V, V + 0j), 0),
    "batch": (lambda t, y: y @ W.T[:, :3] * V[:, None] + t, W, 1),
    "batch of scalars": (lambda t, y: V * np.sin(y + t), V, 1),
    "batch of one": (lambda t, y: y[:, ::-1] * t, W[:1], 1),
    "batch in two axes": (lambda t, y: y * W[..., None] + t, np.zeros((4, 3, 2)), 2),
    "batch that reads tables": (lambda t, y: LINE(t) * y + V[t.astype(int)], W, 1),
    "batch of tuples": (lambda t, y: (y[1] * t, -y[0]), (W, W), 1),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_of_any_form_compiles(name):
    assert_faithful(*STATES[name])
