"""Stand-ins for what is in modules that are loaded only if the user's code loads them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from optcontrol.graph.from_callable import algebra, arrays
from optcontrol.graph.from_callable.ufuncs import Axes, is_elementwise, standing_for, ufunc
from optcontrol.graph.from_callable.values import Held, as_array, elementwise

_NUMPY = arrays.STAND_INS


def _results(name: str, count: int) -> Callable[[Held], Held]:
    return lambda x: tuple(elementwise(f"{name}:{k}", float, x) for k in range(count))


def _softmax(x: Held, axis: Axes = None) -> Held:
    powers = ufunc(np.exp)(x - as_array(x).max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_sum_exp(a: Held, axis: Axes = None) -> Held:
    largest = _NUMPY[np.nan_to_num](as_array(a).max(axis, keepdims=True), posinf=0, neginf=0)
    total = ufunc(np.exp)(as_array(a) - largest).sum(axis)
    return ufunc(np.log)(total) + largest.sum(axis)


def _splev(x: Held, tck: Held, der: int = 0, ext: int = 0) -> Held:
    from optcontrol.graph.from_callable import splines

    return splines.splev(x, tck, der, ext)


_LINEAR = "linear"
_TRANSFORMS: dict[str, Any] = {
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft", "fftshift", "ifftshift"), _LINEAR),
    **dict.fromkeys(("fftfreq", "rfftfreq")),
}
# By module and name, the rule for traced arguments, or None if they must be plain.
_RULES: dict[str, dict[str, Any]] = {
    "numpy.fft": _TRANSFORMS,
    "scipy.fft": _TRANSFORMS,
    "scipy.integrate": dict.fromkeys(("trapezoid", "simpson"), _LINEAR),
    "scipy.interpolate": {"splev": _splev},
    "scipy.linalg": {
        **{name: _NUMPY[getattr(np.linalg, name)] for name in ("solve", "inv", "det", "norm")},
        **dict.fromkeys(("expm", "toeplitz", "circulant", "block_diag")),
    },
    "scipy.ndimage": dict.fromkeys(("laplace", "convolve", "convolve1d"), _LINEAR),
    "scipy.special": {
        **{name: _results(name, n) for name, n in (("airy", 4), ("sici", 2), ("fresnel", 2))},
        **dict.fromkeys(("comb", "factorial")),
        "softmax": _softmax,
        "logsumexp": _log_sum_exp,
    },
}


def stand_in(x: Any) -> Held:
    """None if it is not a function or an object of numpy's or scipy's that can be traced."""
    home, modules = type(x).__module__, sys.modules
    if home.partition(".")[0] not in ("builtins", "numpy", "scipy", "uarray"):
        return None
    if home.startswith("scipy.sparse") and modules["scipy.sparse"].issparse(x):
        return algebra.Sparse(x)
    if home.startswith("scipy.interpolate"):
        from optcontrol.graph.from_callable import splines

        return splines.stand_in(x)
    if type(x) is np.poly1d:
        return partial(_NUMPY[np.polyval], x.coeffs.tolist())
    if home.startswith("numpy.polynomial") and type(x) is np.polynomial.Polynomial:
        offset, scale = x.mapparms()
        return lambda at: _NUMPY[np.polyval](x.coef[::-1].tolist(), offset + scale * at)
    name = getattr(x, "__name__", "")
    if is_elementwise(x) and getattr(modules.get("scipy.special"), name, None) is x:
        return ufunc(x)
    for module, rules in _RULES.items():
        if name in rules and id(getattr(modules.get(module), name, None)) == id(x):
            rule = rules[name]
            return standing_for(x, partial(algebra.linear_map, x) if rule is _LINEAR else rule)
    return None
