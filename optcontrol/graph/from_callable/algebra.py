"""Matrix products, dense and sparse, and small linear systems."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import lru_cache, reduce
from string import ascii_letters
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import terms
from optcontrol.graph.from_callable.recording import check_size, current
from optcontrol.graph.from_callable.rules import by_parts, parts
from optcontrol.graph.from_callable.terms import Shape, Term, recorded
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    as_array,
    elementwise,
    from_term,
    held,
    is_traced,
    moved,
    operand,
    plain,
)
from optcontrol.graph.nodes import Table, number, segment_sums

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LARGEST_DENSE = 64  # entries of a matrix whose zeros are not looked for
_LARGEST_SYSTEM = 12
_BLOCK, _MOST_PRODUCTS = 8, 2**15  # from this side and this work on, BLAS wins by using its cache
_LARGEST_PROBED, _WIDEST_PROBED = 2048, 128  # columns of a linear map, and entries in a row


class _Rows(NamedTuple):
    """A matrix in compressed rows."""

    entries: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> _Rows:
        rows, columns = matrix.nonzero()
        return cls(matrix[rows, columns], columns, rows.searchsorted(np.arange(len(matrix) + 1)))

    def times(self, x: Term, width: int = 1) -> Term:
        """The product with a matrix of this width, flattened."""
        entries, columns, offsets = self
        if not len(entries):
            return recorded(np.zeros((len(offsets) - 1) * width, entries.dtype))
        if width > 1:
            counts = np.repeat(np.diff(offsets), width)
            starts, offsets = np.repeat(offsets[:-1], width), np.append(0, counts.cumsum())
            places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
            across = np.repeat(np.arange(len(counts)) % width, counts)
            entries, columns = entries[places], columns[places] * width + across
        factors = recorded(entries), terms.rearranged(x, Table(columns), entries.shape)
        products, ends = terms.elementwise("multiply", *factors), Table(offsets)
        return Term(by_parts(lambda p: segment_sums(p, ends), products.value), (len(ends) - 1,))


def matmul(a: Held, b: Held) -> Held:
    left, right = as_array(a).read(), as_array(b).read()
    if not (left.shape and right.shape) or left.shape[-1] != right.shape[-2:][0]:
        raise ValueError(f"matmul: the shapes {left.shape} and {right.shape} do not fit")
    if as_array(a).dtype == as_array(b).dtype == bool:
        return matmul(as_array(a) * 1.0, b) != 0
    if isinstance(left, np.ndarray) and len(right.shape) <= 2 and _is_mostly_zero(left):
        return _sparse_product(_Rows.of(left), recorded(right))
    if len(left.shape) > 1 < len(right.shape):
        sides = (*left.shape[-2:], right.shape[-1])
        if min(sides) >= _BLOCK and math.prod(sides) >= _MOST_PRODUCTS * current.get().rows:
            raise TracingError("numpy multiplies matrices of this size sooner")
    x, y = recorded(left), recorded(right)
    if len(y.shape) == 1:
        products = terms.elementwise("multiply", x, y)
        return from_term(terms.summed(products, (len(products.shape) - 1,)))
    wide = y.shape if len(x.shape) == 1 else (*y.shape[:-2], 1, *y.shape[-2:])
    products = terms.elementwise("multiply", Term(x.value, (*x.shape, 1)), Term(y.value, wide))
    return from_term(terms.summed(products, (len(products.shape) - 2,)))


def _is_mostly_zero(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.size > _LARGEST_DENSE and 4 * int(np.count_nonzero(x)) < x.size


def _sparse_product(matrix: _Rows, x: Term) -> Held:
    product = matrix.times(x, math.prod(x.shape[1:]))
    return Array(Term(product.value, (len(matrix.offsets) - 1, *x.shape[1:])))


def dot(a: Held, b: Held) -> Held:
    a, b = as_array(a), as_array(b)
    if b.ndim > 2:
        raise TracingError("it takes dot with an array of more than two dimensions")
    return matmul(a, b) if a.ndim and b.ndim else a * b


def matrix_power(a: Held, n: int) -> Held:
    if n < 1:
        raise TracingError(f"it takes a matrix to the power {n}")
    return reduce(matmul, [as_array(a)] * n)


def segment_totals(x: Array, offsets: np.ndarray) -> Held:
    """Element k is the sum of x[offsets[k] : offsets[k + 1]]."""
    sums = by_parts(
        lambda part: segment_sums(number(part), Table(offsets)), recorded(x.read()).value
    )
    return Array(Term(sums, (len(offsets) - 1,)))


def _spelled_out(subscripts: str, ranks: list[int]) -> tuple[str, str]:
    """The operands' letters and the result's, with letters of their own for an ellipsis."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    owns = given.split(",")
    counts = [rank - len(own.replace("...", "")) for own, rank in zip(owns, ranks, strict=True)]
    spare = "".join(x for x in ascii_letters if x not in subscripts)[: max(counts)]
    owns = [
        own.replace("...", spare[len(spare) - n :]) for own, n in zip(owns, counts, strict=True)
    ]
    return ",".join(owns), result.replace("...", spare)


def einsum(subscripts: str, *operands: Held, optimize: object = False) -> Held:
    given, result = _spelled_out(subscripts, [as_array(x).ndim for x in operands])
    letters = sorted(set(given) - {","})
    order = [*result, *(x for x in letters if x not in result)]
    if len(operands) == 1 and len(order) == len(result):  # a view
        return moved(np.einsum, subscripts, *operands)
    if all(as_array(x).dtype == bool for x in operands):
        return einsum(subscripts, *(as_array(x) * 1.0 for x in operands)) != 0
    factors = []
    for own, x in zip(given.split(","), operands, strict=True):
        view = moved(np.einsum, f"{own}->{''.join(k for k in order if k in own)}", x)
        factors.append(view[tuple(slice(None) if k in own else None for k in order)])
    products = recorded(operand(reduce(lambda a, b: a * b, factors)))
    return from_term(terms.summed(products, tuple(range(len(result), len(order)))))


class Sparse:
    """Stands for a scipy sparse matrix, which may have been multiplied by a traced `factor`."""

    __array_ufunc__ = None

    def __init__(self, matrix: csr_array, factor: Scalar | None = None) -> None:
        self.matrix, self.factor, self.shape = matrix, factor, matrix.shape

    def __matmul__(self, other: Held) -> Held:
        if isinstance(other, Sparse):
            return Sparse(self._plain() @ other._plain())
        x = as_array(other).read()
        if isinstance(x, np.ndarray):
            product = held(self.matrix @ x)
        elif len(self.shape) == 2 and x.shape[:1] == self.shape[1:] and len(x.shape) <= 2:
            rows = self.matrix.tocsr()
            product = _sparse_product(_Rows(rows.data, rows.indices, rows.indptr), x)
        else:
            raise ValueError(f"matmul: the shapes {self.shape} and {x.shape} do not fit")
        return product if self.factor is None else self.factor * product

    dot = __matmul__

    def __rmatmul__(self, other: Held) -> Held:
        return (self.T @ as_array(other).T).T

    @property
    def T(self) -> Sparse:
        return Sparse(self.matrix.T, self.factor)

    def transpose(self) -> Sparse:
        return self.T

    def tocsr(self) -> Sparse:
        return self

    tocsc = tocsr

    def toarray(self) -> Held:
        check_size(math.prod(self.shape))
        return held(self._plain().toarray())

    def diagonal(self, k: int = 0) -> Held:
        return held(self._plain().diagonal(k).copy())

    def __mul__(self, other: Held) -> Held:
        from scipy.sparse import isspmatrix

        if isinstance(other, Array | Sparse) and isspmatrix(self.matrix) and other.shape:
            return self @ other
        return self.__rmul__(other)

    def __rmul__(self, factor: Held) -> Sparse:
        if type(factor) is Scalar:
            return Sparse(self.matrix, factor if self.factor is None else factor * self.factor)
        if not np.isscalar(factor):
            raise TracingError("it multiplies a sparse matrix elementwise")
        return Sparse(factor * self.matrix, self.factor)

    def __truediv__(self, divisor: Held) -> Sparse:
        return self.__rmul__(1 / divisor)

    def __pow__(self, exponent: int) -> Sparse:
        return Sparse(self._plain() ** plain(exponent))

    def __neg__(self) -> Sparse:
        return Sparse(-self.matrix, self.factor)

    def __add__(self, other: Sparse) -> Sparse:
        if not isinstance(other, Sparse):
            raise TracingError("it adds a sparse matrix to something else")
        return Sparse(self._plain() + other._plain())

    def __sub__(self, other: Sparse) -> Sparse:
        return self + -other

    def _plain(self) -> csr_array:
        if self.factor is not None:
            raise TracingError("it builds a sparse matrix from the time or the state")
        return self.matrix


def linear_map(
    function: Callable[..., np.ndarray], x: Held, *others: Held, **options: Held
) -> Held:
    """A function that is linear in its first argument, as the matrix that it gives on a basis."""
    if function is np.convolve and not is_traced(x):
        x, others = others[0], (x, *others[1:])
    term = recorded(as_array(x).read())
    if math.prod(term.shape) > _LARGEST_PROBED:
        raise TracingError(f"it calls {function.__name__} on more than {_LARGEST_PROBED} numbers")
    pieces = parts(term.value)
    fixed = [(None, value) for value in others] + list(options.items())
    key = tuple((name, _frozen(plain(value))) for name, value in fixed)
    matrices, shape = _probed(function, term.shape, len(pieces), key)
    products = [m.times(Term(x, term.shape)) for m, x in zip(matrices, pieces, strict=True)]
    total = reduce(lambda a, b: terms.elementwise("add", a, b), products)
    return from_term(Term(total.value, shape))


class _Content(NamedTuple):
    content: bytes
    dtype: np.dtype
    shape: Shape


def _frozen(value: Held) -> Hashable:
    if not isinstance(value, list | np.ndarray):
        return value
    array = np.asarray(value)
    return _Content(array.tobytes(), array.dtype, array.shape)


@lru_cache(maxsize=32)
def _probed(
    function: Callable[..., np.ndarray],
    shape: Shape,
    count: int,
    fixed: tuple[tuple[str | None, Hashable], ...],
) -> tuple[list[_Rows], Shape]:
    """The matrix for each of `count` real and imaginary parts, and the result's shape."""
    values = [
        (name, np.frombuffer(x.content, x.dtype).reshape(x.shape) if isinstance(x, _Content) else x)
        for name, x in fixed
    ]
    others, options = [x for name, x in values if not name], {name: x for name, x in values if name}
    matrices, size = [], math.prod(shape)
    if np.any(function(np.zeros(shape), *others, **options)):
        raise TracingError(f"it calls {function.__name__} with arguments that add a constant")
    for unit in (1.0,) if count == 1 else (1 + 0j, 1j):
        columns = [function(x.reshape(shape), *others, **options) for x in unit * np.eye(size)]
        if not isinstance(columns[0], np.ndarray | np.generic):
            raise TracingError(f"it takes several results from {function.__name__}")
        matrices.append(_Rows.of(np.reshape(columns, (size, -1)).T))
        if len(matrices[-1].entries) > _WIDEST_PROBED * size:
            raise TracingError(f"numpy's {function.__name__} is quicker at this size")
    return matrices, columns[0].shape


def _eliminated(a: Held, b: Held) -> tuple[list[list[Held]], Held]:
    """The rows of (a b) in upper triangular form, by partial pivoting, and a's determinant."""
    a = as_array(a)
    if a.ndim != 2 or not len(a) == a.shape[1] == len(b) <= _LARGEST_SYSTEM:
        raise TracingError(
            f"it solves a system that is not square, or is larger than {_LARGEST_SYSTEM}"
        )
    rows, determinant = [[*row, end] for row, end in zip(a * 1.0, b, strict=True)], 1.0

    def where(mask: Held, yes: Held, no: Held) -> Held:
        return elementwise("where", lambda *x: np.where(*x)[()], mask, yes, no)

    for k, pivot in enumerate(rows):
        for row in rows[k + 1 :]:
            larger = abs(row[k]) > abs(pivot[k])
            determinant = where(larger, -determinant, determinant)
            for j in range(k, len(row)):
                pivot[j], row[j] = where(larger, row[j], pivot[j]), where(larger, pivot[j], row[j])
        determinant = determinant * pivot[k]
        for row in rows[k + 1 :]:
            factor = row[k] / where(pivot[k] == 0, 1.0, pivot[k])
            row[k + 1 :] = [
                x - factor * p for x, p in zip(row[k + 1 :], pivot[k + 1 :], strict=True)
            ]
    return rows, determinant


def det(a: Held) -> Held:
    return _eliminated(a, [0.0] * len(a))[1]


def solve(a: Held, b: Held) -> Held:
    if isinstance(matrix := as_array(a).read(), np.ndarray):
        return matmul(np.linalg.inv(matrix), b)
    rows, _ = _eliminated(a, as_array(b))
    solution: list[Held] = []
    for k, row in reversed(list(enumerate(rows))):
        known = zip(row[k + 1 : -1], solution, strict=True)
        solution.insert(0, reduce(lambda rest, x: rest - x[0] * x[1], known, row[-1]) / row[k])
        if type(inverse := 1 / abs(row[k])) is Scalar:  # numpy raises if the matrix is singular
            current.get().require_finite(inverse.node)
    return as_array(solution)
