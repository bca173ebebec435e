"""A function that cannot be traced gives the eager answer, with the eager side effects."""

import functools
import math
import random
import re
import time
import types

import numpy as np
import pytest
import scipy.ndimage
from scipy import interpolate

import optcontrol as oc

SPAN, Y0 = (0.0, 2.0), [1.0, 0.5]
HEAD = """
calls, log, seen, kinds, buffer, total = 0, [], {}, set(), np.zeros(2), np.array(0.0)
rng, holder, items = np.random.default_rng(0), types.SimpleNamespace(n=0), iter(range(10**6))
first, second, ordinary = np.ones(2), np.ones(2), random.Random(0)

def counter():
    n = 0
    def count():
        nonlocal n
        n += 1  # !counter
        return n
    return count

count = counter()

@functools.cache
def cached(t):
    log.append(t)
    return t

def chosen(t):
    return first if t < 1 else second

def twice(t):
    a = np.zeros(2) if t < 1 else np.ones(2)
    return a, a[::-1]

class Logged:
    @property
    def k(self):
        log.append(0)  # !property
        return 2.0

logged = Logged()
"""
# The body of f(t, y), which ends by returning -y. The line with a "!" is the one to be named.
BODIES = {
    "global": "global calls\ncalls += 1  # !",
    "counter": "count()",
    "property": "y = y * logged.k",
    "attribute": "holder.n += 1  # !",
    "list": "log.append(t)  # !",
    "list by an alias": "alias = log\nalias += [t]  # !",
    "dict": "seen[len(seen)] = t  # !",
    "set": "kinds.add(len(kinds))  # !",
    "set by an alias": "alias = kinds\nalias |= {len(kinds)}  # !",
    "iterator": "y = y * (1 + 1e-9 * next(items))  # !",
    "buffer": "buffer[:] = y  # !",
    "buffer by a view": "view = buffer[::-1]\nview += 1  # !",
    "buffer as out": "np.add(buffer, y, out=buffer)  # !",
    "buffer by a method": "buffer.fill(t)  # !",
    "buffer of no dimensions": "alias = total\nalias += 1  # !",
    "buffer that a branch chose": "alias = chosen(t)\nalias += 1  # !",
    "views that a branch made": "a, b = twice(t)\na += y  # !\ny = y + b",
    "view at a traced index": "m = np.eye(3, 2)\nrow = m[int(t)]\nm *= 2  # !\ny = y + row",
    "log in a branch": "if t > 1:\n    log.append(t)  # !",
    "cache": "y = y * cached(t)  # !",
    "numpy's draws": "y = y * (1 + 1e-9 * rng.normal())  # !",
    "python's draws": "y = y * (1 + 1e-9 * ordinary.random())  # !",
    "print": "print(t)  # !",
    "clock": "time.time()  # !",
    "text": "y = y * len(f'{t:.1f}')  # !",
    "try": "try:\n    y = y * math.sqrt(1 - t)\nexcept ValueError:  # !\n    pass",
    "with": "with np.errstate(all='ignore'):  # !\n    y = 2 * y",
    "isinstance": "y = y * isinstance(y, np.ndarray)  # !",
    "type": "y = y * (type(t) is float)  # !",
    "identity": "y = y * ((t > 1) is True)  # !",
    "while": "while t > 0:  # !\n    t, y = t - 0.7, y * 0.9",
    "range": "for _ in range(int(t)):  # !\n    y = y * 0.9",
    "many paths": "for k in range(9):\n    if math.sin(k * t) > 0:  # !\n        y = y * 0.9",
    "slice": "y[: int(t)] = 0  # !",
    "length of a selection": "y = y * len(y[y > 0.6])  # !",
    "two masks": "y[y > 0.7] = y[y < 0.7].sum() * y[y > 0.7] / y[y > 0.71].max(initial=1)  # !",
    "integer array": "whole = np.array([0, 0])\nwhole[0] = 3 * y[0]  # !\ny = y + whole",
    "float32": "y = y.astype(np.float32)  # !",
    "affine filter": "y = scipy.ndimage.laplace(y, mode='constant', cval=1.0)  # !",
    "eigenvalues": "y = y * np.linalg.eigvalsh(np.diag(y))  # !",
}


def solved(body, backend):
    """The solution, and all that the function could have changed."""
    lines = [*body.splitlines(), "return -y"]
    source = HEAD + "def f(t, y):\n" + "".join(f"    {line}\n" for line in lines)
    modules = functools, math, random, time, types, scipy
    scope = {"np": np, **{module.__name__: module for module in modules}}
    exec(source, scope)
    sol = oc.solve(scope["f"], SPAN, Y0, method="rk4", dt=0.25, backend=backend)
    names = "calls, log, seen, kinds, buffer, total, holder, first, second, count(), next(items)"
    return sol, repr(eval(f"{names}, rng.random(), ordinary.random()", scope)), source


@pytest.mark.parametrize("name", BODIES)
def test_it_does_what_the_eager_back_end_does_and_names_the_line(name, capsys):
    sol, effects, source = solved(BODIES[name], "auto")
    printed = capsys.readouterr().out
    eager, eager_effects, _ = solved(BODIES[name], "numpy")
    assert sol.stats.backend == "numpy"
    np.testing.assert_array_equal(sol.y, eager.y)
    assert (effects, printed) == (eager_effects, capsys.readouterr().out)
    line = int(re.search(r"line (\d+)", sol.stats.eager_reason)[1])
    assert source.splitlines()[line - 1].endswith(("# !", f"# !{name}"))


def test_the_reason_quotes_the_line_and_llvm_insists():
    log = []

    def field(t, y):
        log.append(t)
        return -y

    with pytest.raises(ValueError, match=r"`log.append\(t\)`: it changes a list"):
        oc.solve(field, SPAN, Y0, backend="llvm")
    assert not log


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y: y.mean(0) - y,
        lambda t, y: y[::-1],
        lambda t, y: y * t[0],
        lambda t, y: np.vstack([-y[:1], y[1:]]),
        lambda t, y: y if y[0, 0] > 2 else -y,
    ],
)
def test_rows_that_are_coupled_or_unlike_stay_eager(field):
    y0 = np.arange(6.0).reshape(3, 2)
    sol, eager = (
        oc.solve(field, SPAN, y0, batch_dims=1, method="rk4", dt=0.25, backend=backend)
        for backend in ("auto", "numpy")
    )
    assert "row" in sol.stats.eager_reason
    np.testing.assert_array_equal(sol.y, eager.y)


def asserts(t, y):
    assert t < 1.5
    return -y


def raises(t, y):
    if t > 1.5:
        raise KeyError("too late")
    return -y


LINE, TABLE = interpolate.interp1d([0, 1.5], [1, 2]), [1.0, 2.0, 3.0]
ERRORS = {
    "sqrt": (lambda t, y: y * math.sqrt(1.5 - t), ValueError),
    "log": (lambda t, y: y * math.log(abs(1.5 - t)), ValueError),
    "exp": (lambda t, y: y * min(1, math.exp(450 * t)), OverflowError),
    "division": (lambda t, y: y * min(1, 1 / (1.5 - t)), ZeroDivisionError),
    "remainder": (lambda t, y: y * (1 % (1.5 - t) > 0), ZeroDivisionError),
    "power": (lambda t, y: y * (1.5 - t) ** 0.5, TypeError),
    "assert": (asserts, AssertionError),
    "raise": (raises, KeyError),
    "interp1d": (lambda t, y: y * LINE(t), ValueError),
    "index": (lambda t, y: y * TABLE[int(2 * t)], IndexError),
    "singular": (
        lambda t, y: np.linalg.solve(np.diag([1, max(1.5 - t, 0)]), y),
        np.linalg.LinAlgError,
    ),
    "shape": (lambda t, y: y if t < 1.5 else y[:1], ValueError),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_raised_where_python_would_and_only_there(name):
    field, error = ERRORS[name]
    options = {"method": "rk4", "dt": 0.25}
    assert oc.solve(field, (0, 1), Y0, **options).stats.backend == "llvm"
    with pytest.raises(error):
        oc.solve(field, SPAN, Y0, **options)


def test_an_error_between_the_ends_is_raised_from_any_function():
    def hole(t):
        return math.sqrt(abs(t - 1) - 0.3)

    y0, rows = np.ones(1), np.ones((3, 1))
    for start, field, options in [
        (y0, lambda t, y: -y, {"events": lambda t, y: 1 + hole(t)}),
        (y0, lambda t, y: -y, {"jacobian": lambda t, y: [[min(-1, hole(t))]], "method": "rodas4"}),
        (rows, lambda t, y: -y * LINE(2 - abs(t - 1)), {"batch_dims": 1}),
    ]:
        with pytest.raises(ValueError, match=r"math domain|nonnegative|interpolation range"):
            oc.solve(field, SPAN, start, **{"method": "rk4", "dt": 0.25, **options})
