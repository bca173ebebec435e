"""Walking sympy expressions, and writing out their matrices, indices and sums entry by entry."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import TypeAlias

import numpy as np
import sympy as sp
from sympy.matrices.expressions.dotproduct import DotProduct
from sympy.matrices.expressions.matexpr import MatrixElement

from optcontrol._core.arrays import as_float

Shape: TypeAlias = tuple[int, ...]
Base: TypeAlias = sp.IndexedBase | sp.MatrixSymbol

ENTRIES = (sp.Indexed, MatrixElement)
MATRICES = (sp.MatrixBase, sp.MatrixExpr, sp.NDimArray)
ARRAYS = (*MATRICES, sp.IndexedBase, tuple)
"""What stands for several variables, as a key of a dict."""

_OF_MATRICES = (sp.MatrixExpr, sp.Trace, sp.Determinant, DotProduct)
_FOLDS = {sp.Sum: sp.Add, sp.Product: sp.Mul}


def subexpressions(expressions: Iterable[sp.Basic]) -> Collection[sp.Basic]:
    """Inner ones first. Unlike sympy's own walks, this enters a shared one only once."""
    found: dict[int, sp.Basic] = {}

    def visit(nodes: Iterable[sp.Basic]) -> None:
        for node in nodes:
            if id(node) not in found:
                if arguments := node.args:
                    visit(arguments)
                found[id(node)] = node

    visit(expressions)
    return found.values()


def instances(nodes: Collection[sp.Basic], *kinds: type) -> list[sp.Basic]:
    """The nodes that are of these kinds."""
    wanted = {kind for kind in set(map(type, nodes)) if issubclass(kind, kinds)}
    return [node for node in nodes if type(node) in wanted] if wanted else []


def free_symbols(expressions: Sequence[sp.Basic]) -> set[sp.Symbol]:
    """Those of all the expressions together."""
    nodes = subexpressions(expressions)
    if any(hasattr(kind, "bound_symbols") for kind in set(map(type, nodes))):
        return set().union(*(expression.free_symbols for expression in expressions))
    return set(instances(nodes, sp.Symbol))


def as_expressions(values: Iterable[object]) -> list[sp.Expr]:
    """Scalars from numbers, sympy expressions and 1×1 matrices, with their sums written out."""
    expressions = list(map(_as_scalar, values))
    if instances(subexpressions(expressions), *ENTRIES, *_OF_MATRICES, *_FOLDS, sp.IndexedBase):
        writer = _Writer()
        return [writer(expression, {}) for expression in expressions]
    return expressions


def _as_scalar(value: object) -> sp.Basic:
    """Text is never evaluated."""
    if isinstance(value, MATRICES):
        if any(length != 1 for length in value.shape):
            raise TypeError(f"Expected a scalar, but {value} has shape {value.shape}.")
        value = as_entries(value).item()
    if isinstance(value, (np.ma.MaskedArray, np.timedelta64)):  # sympy would find a number in each
        value = as_float(value, "A value")
    refused = isinstance(value, (str, list, tuple))
    expression = None if refused else sp.sympify(value, strict=True)
    if not isinstance(expression, sp.Basic) or isinstance(expression, MATRICES):
        raise TypeError(f"Expected a number or a scalar sympy expression, not {value!r}.")
    return expression


class _Writer:
    """Writes out sums and matrix algebra, for given values of the indices."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Base, tuple[sp.Expr, ...]], sp.Expr] = {}

    def __call__(self, node: sp.Basic, indices: dict[sp.Basic, sp.Integer]) -> sp.Basic:
        kind = type(node)
        if kind is sp.Idx or not node.args:
            return indices.get(node, node)
        if kind is sp.Indexed or (kind is MatrixElement and node.parent.is_symbol):
            place = node.args[0], tuple(self(index, indices) for index in node.args[1:])
            if place not in self._entries:
                self._entries[place] = _entry(*place)
            return self._entries[place]
        if kind is sp.IndexedBase:
            raise TypeError(f"{node} is an IndexedBase, and needs an index here, as in {node}[0].")
        if kind is sp.MatrixSymbol:
            return sp.ImmutableMatrix(as_entries(node))
        if kind in _FOLDS:
            return self._fold(node, indices)
        if kind is sp.Piecewise:  # a branch that is not taken may have an index out of range
            holds = [self(branch.cond, indices) for branch in node.args]
            last = holds.index(sp.true) if sp.true in holds else len(holds)
            pairs = zip(node.args[: last + 1], holds, strict=False)
            return sp.Piecewise(*((self(x.expr, indices), c) for x, c in pairs if c != sp.false))
        arguments = [self(argument, indices) for argument in node.args]
        if any(new is not old for new, old in zip(arguments, node.args, strict=True)):
            node = node.func(*arguments)
        if isinstance(node, _OF_MATRICES) and not isinstance(node, sp.MatrixBase):
            node = node.doit(deep=False)
            return node.as_explicit() if isinstance(node, sp.MatrixExpr) else node
        return node

    def _fold(self, node: sp.Sum | sp.Product, indices: dict[sp.Basic, sp.Integer]) -> sp.Basic:
        if node.is_number:
            return node
        *inner, (index, *ends) = node.limits
        first, last = (self(end, indices) for end in ends)
        if not (first.is_Integer and last.is_Integer):
            raise ValueError(f"The limits of {node} must be integers, not {first} and {last}.")
        term = node.func(node.function, *inner) if inner else node.function
        places = map(sp.Integer, range(min(first, last + 1), max(first, last + 1)))
        total = _FOLDS[node.func](*(self(term, indices | {index: k}) for k in places))
        if last + 1 < first:  # sympy's convention for limits in reverse
            return -total if node.func is sp.Sum else 1 / total
        return total


def _entry(base: Base, indices: tuple[sp.Expr, ...]) -> sp.Expr:
    if _fits(base, indices):
        return base[indices]
    written = f"{base}[{', '.join(map(str, indices))}]"
    if all(index.is_Integer for index in indices):
        raise ValueError(f"{written} lies outside the shape {base.shape} of {base}.")
    raise ValueError(
        f"The indices of {written} must be integers. Sum over the others with sp.Sum, or make "
        "them indices of the state, as in {x[i]: …}."
    )


def _fits(base: Base, indices: Sequence[sp.Expr]) -> bool:
    if not all(index.is_Integer for index in indices):
        return False
    shape = declared_shape(base)
    return shape is None or (
        len(shape) == len(indices)
        and all(0 <= k.p < n for k, n in zip(indices, shape, strict=True))
    )


def declared_shape(base: Base) -> Shape | None:
    """None unless it has a shape of integers."""
    shape = base.shape
    return tuple(n.p for n in shape) if shape and all(n.is_Integer for n in shape) else None


def place_of(entry: sp.Indexed | MatrixElement) -> tuple[Base, Shape]:
    """The array that an entry belongs to, and its indices there."""
    return entry.args[0], tuple(map(int, entry.args[1:]))


def shape_of(base: Base, variables: Iterable[sp.Basic]) -> Shape:
    """As declared, or else the least that holds its entries among the variables."""
    if (shape := declared_shape(base)) is not None:
        return shape
    places = [place_of(x)[1] for x in variables if isinstance(x, ENTRIES) and x.args[0] == base]
    if len(set(map(len, places))) != 1 or min(map(min, places)) < 0:
        raise ValueError(
            f"The shape of {base} is not known. Give it in integers, as in "
            f"sp.{type(base).__name__}('{base}', {'3, 1' if base.is_Matrix else 'shape=(3,)'}), "
            "or list the entries."
        )
    return tuple(max(axis) + 1 for axis in zip(*places, strict=True))


def as_entries(value: object, variables: Iterable[sp.Basic] = ()) -> np.ndarray:
    """An array of the objects in a matrix, base or nested list. Anything else has no axes.

    A base with no shape of its own takes it from its entries among the `variables`.
    """
    if isinstance(value, Base):
        shape = shape_of(value, variables)
        return _array((value[place] for place in np.ndindex(shape)), shape)
    if isinstance(value, sp.MatrixExpr) and not isinstance(value, sp.MatrixBase):
        value = _Writer()(value, {})
    if isinstance(value, MATRICES):
        return _array(sp.flatten(value.tolist(), len(value.shape) - 1), value.shape)
    if isinstance(value, (list, tuple)) and value:
        parts = [as_entries(part, variables) for part in value]
        parts = [x.reshape(()) if x.shape == (1, 1) else x for x in parts]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"The items of {value} differ in shape.")
        return np.stack(parts)
    return value.astype(object) if isinstance(value, np.ndarray) else _array([value], ())


def _array(items: Iterable[object], shape: Shape) -> np.ndarray:
    return np.fromiter(items, object).reshape(shape)


def flattened(given: object, variables: Iterable[sp.Basic] = ()) -> tuple[sp.Expr, ...]:
    """The entries of a variable or an array, or of each in a list, end to end."""
    alone = isinstance(given, (*MATRICES, sp.Expr, str)) or not isinstance(given, Iterable)
    items = [given] if alone else given
    assert isinstance(items, Iterable)
    return tuple(entry for item in items for entry in as_entries(item, variables).flat)


def vector_shape(shape: Shape) -> Shape:
    """(n,) for a column or a row of a matrix. Other shapes stay as they are."""
    return (shape[0] * shape[1],) if len(shape) == 2 and 1 in shape else shape


def read_shape(entries: np.ndarray) -> Shape:
    """The shape in which a result gives them: a column is a vector, and a 1×1 matrix a scalar."""
    shape = entries.shape
    return () if shape == (1, 1) else shape[:1] if shape[1:] == (1,) else shape


def paired(key: object, keys: np.ndarray, value: object) -> Iterator[tuple[sp.Expr, object]]:
    """Each of the `keys` with its entry of the value, or with all of a value that is a scalar."""
    values = as_entries(value)
    if values.ndim and vector_shape(values.shape) != vector_shape(keys.shape or (1,)):
        raise ValueError(f"{key} has shape {keys.shape}, but is given one of {values.shape}.")
    return zip(keys.flat, values.flat if values.ndim else [values.item()] * keys.size, strict=True)


def by_state(key: object, value: object) -> Iterable[tuple[sp.Expr, object]]:
    """Each state that a key stands for, with its rate."""
    if isinstance(key, ENTRIES) and not all(index.is_Integer for index in key.args[1:]):
        return _over_indices(key, _as_scalar(value))
    if not isinstance(key, ARRAYS):
        return [(key, value)]
    if isinstance(key, sp.IndexedBase) and key.shape is None and (rates := as_entries(value)).ndim:
        shape = vector_shape(rates.shape)
        return paired(key, _array((key[place] for place in np.ndindex(shape)), shape), rates)
    return paired(key, as_entries(key), value)


def _over_indices(key: sp.Expr, rate: sp.Basic) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """x[i] stands for each i in the range of that `sp.Idx`, or else along that axis of x."""
    base, *indices = key.args
    ranges = {}
    for index, length in zip(indices, declared_shape(base) or [0] * len(indices), strict=True):
        if isinstance(index, sp.Idx) and index.args[1:] and not index.args[1].free_symbols:
            ranges[index] = range(index.lower, index.upper + 1)
        elif length and isinstance(index, (sp.Symbol, sp.Idx)):
            ranges[index] = range(length)
        elif not index.is_Integer:
            raise ValueError(
                f"The index {index} of the state {key} has no range. Make it as "
                f"sp.Idx('i', 3) does, or give {base} a shape of integers."
            )
    writer = _Writer()
    for place in product(*ranges.values()):
        values = dict(zip(ranges, map(sp.Integer, place), strict=True))
        yield writer(key, values), writer(rate, values)
