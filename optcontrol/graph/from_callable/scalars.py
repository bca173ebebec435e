"""Stand-ins for Python's built-in functions, and for those of `math` and `cmath`."""

from __future__ import annotations

import builtins
import cmath
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.recording import current
from optcontrol.graph.from_callable.selections import Selection
from optcontrol.graph.from_callable.terms import recorded
from optcontrol.graph.from_callable.ufuncs import standing_for
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    as_array,
    elementwise,
    is_traced,
    operand,
)
from optcontrol.graph.nodes import Node, apply, number, truth
from optcontrol.graph.table import OPERATIONS

# They only hand on what they are given, or use its own operators.
_HARMLESS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "frozenset", "iter"),
    *("len", "list", "map", "next", "pow", "range", "reversed", "round", "set", "slice", "sorted"),
    *("str", "tuple", "zip"),
)
_ITERATORS = ("accumulate", "chain", "combinations", "pairwise", "permutations", "product")
_OPERATORS = ("add", "sub", "mul", "truediv", "neg", "matmul", "itemgetter")
_TRUTHS = (bool, np.bool_)
_UFUNC_NAMES = {"pow": "power", "lgamma": "gammaln", "fabs": "absolute"}
_WITH_A_RULE = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign"),
    *("cos", "cosh", "degrees", "erf", "erfc", "exp", "exp2", "expm1", "fabs", "floor", "fmod"),
    *("gamma", "isfinite", "isinf", "isnan", "lgamma", "log10", "log1p", "log2", "pow", "radians"),
    *("sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)
_ONLY_PLAIN = ("comb", "factorial", "gcd", "isclose", "isqrt", "perm")
# They never raise on a finite number, and a state that is not finite fails anyway.
_TOTAL = frozenset({"sin", "cos", "tanh", "atan", "atan2", "erf", "erfc", "absolute", "copysign"})


def _as_float(x: Held) -> Node:
    """As Python converts it: an array of one or more dimensions will not do."""
    if type(x) is Scalar:
        return number(x.node)
    value, shape = recorded(operand(x))
    if shape or not isinstance(value, Node):
        raise TracingError("it needs a real number, and has an array or a complex one")
    return number(value)


def _python(name: str, *arguments: Held) -> Scalar:
    """A function of `math`, which raises where numpy's gives NaN or ∞."""
    if name in OPERATIONS:
        node = apply(name, *map(_as_float, arguments))
    else:
        node = _as_float(result := elementwise(name, float, *arguments))
        if result.node.boolean:
            return Scalar(result.node, python=True)
    if name in ("floor", "ceil", "trunc"):
        node += current.get().number(0.0)  # an int is never −0
    if name not in _TOTAL:
        current.get().require_finite(node)
    return Scalar(node, python=True)


def _extreme(function: Callable[..., Held], op: str) -> Held:
    """Python keeps the earlier of two numbers unless the later beats it, as these operations do."""

    def pick(a: Held, b: Held) -> Held:
        if not any(type(x) is Scalar for x in (a, b)) or any(
            isinstance(x, Array | tuple | list) for x in (a, b)
        ):
            return function(a, b)
        python = any(
            x.python if type(x) is Scalar else not isinstance(x, np.generic) for x in (a, b)
        )
        node = apply(op, _as_float(a), _as_float(b))
        truths = all(x.node.boolean if type(x) is Scalar else type(x) in _TRUTHS for x in (a, b))
        return Scalar(truth(node) if truths else node, python)

    def stand_in(*arguments: Held, **options: Held) -> Held:
        if options:
            return function(*arguments, **options)
        return reduce(pick, arguments[0] if len(arguments) == 1 else arguments)

    return stand_in


def _sum(items: Iterable[Held], start: Held = 0) -> Held:
    if type(items) is Selection:
        return start + items.sum()
    if type(items) is Array and items.ndim and is_traced(items):
        return start + items.sum(0)
    return sum(items, start)


def _log(x: Held, base: Held = None) -> Held:
    return _python("log", x) if base is None else _python("log", x) / STAND_INS[math.log](base)


def _hypot(*coordinates: Held) -> Held:
    first, *rest = coordinates
    return reduce(partial(_python, "hypot"), rest or [0.0], first)


def _distance(p: Held, q: Held) -> Held:
    return _hypot(*(a - b for a, b in zip(p, q, strict=True)))


def _of_complex(name: str, z: Held) -> Held:
    result = elementwise(name, complex, z if as_array(z).dtype.kind == "c" else z + 0j)
    current.get().require_finite(_as_float(abs(result)))
    return result


def _complex(real: Held, imag: Held = 0.0) -> Held:
    return real + 1j * imag


STAND_INS: dict[object, Held] = {
    **{getattr(builtins, name): getattr(builtins, name) for name in _HARMLESS},
    **{getattr(math, name): standing_for(getattr(math, name)) for name in _ONLY_PLAIN},
    **{
        getattr(math, name): standing_for(
            getattr(math, name), partial(_python, _UFUNC_NAMES.get(name, name))
        )
        for name in _WITH_A_RULE
    },
    math.log: standing_for(math.log, _log),
    math.hypot: standing_for(math.hypot, _hypot),
    math.fsum: lambda items: standing_for(math.fsum, sum)(list(items)),
    math.dist: standing_for(math.dist, _distance),
    **{function: function for function in (math.prod, reduce, partial)},
    **{getattr(itertools, name): getattr(itertools, name) for name in _ITERATORS},
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS},
    **{
        getattr(cmath, name): standing_for(getattr(cmath, name), partial(_of_complex, name))
        for name in ("exp", "sqrt", "sin", "cos")
    },
    cmath.phase: standing_for(cmath.phase, partial(_python, "angle")),
    float: standing_for(float, lambda x: Scalar(_as_float(x), python=True)),
    int: standing_for(int, partial(_python, "trunc")),
    complex: standing_for(complex, _complex),
    max: _extreme(max, "maximum"),
    min: _extreme(min, "minimum"),
    sum: _sum,
}
