"""`Table`: measured data on a grid, as a function in formulas."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_array, is_sympy, is_tensor, to_host
from optcontrol._core.naming import unknown
from optcontrol._core.types import ArrayLike
from optcontrol.graph import nodes
from optcontrol.graph.from_callable import lookups
from optcontrol.graph.from_callable.lifting import BY_TYPE
from optcontrol.graph.program import Program
from optcontrol.graph.ranges import first_outside, widened
from optcontrol.graph.splines import Basis, Spline
from optcontrol.graph.table import call
from optcontrol.systems.layout import FLOAT64, operations_for
from optcontrol.systems.to_sympy import GraphCall

KINDS = ("cubic", "linear", "pchip")


class Table:
    """The function that passes through `values[i, j, …]` at `(axes[0][i], axes[1][j], …)`.

    Called with sympy expressions it gives an expression, which has derivatives of any order. Called
    with numbers, arrays or tensors that broadcast together, it gives those.

    Past an edge it goes on along its tangent, so that a solver's trials may stray there. But a
    call with numbers, or a solver's answer, that is outside by more than 1% of an axis is an error.
    Inside `Function`, `steady_state`, `fit` and `solve_bvp` the value there is NaN, so a guess must
    be inside. `solve_hjb` needs its grid to be inside, with the margins that it adds.

    A table cannot be changed, and equals any other with the same data and options. An applied one
    has it as `.table`. On a GPU it is evaluated on the host.

    Args:
        axes: The distinct coordinates along each axis, in any order. One axis may be given bare. Or
            a pandas Series or DataFrame without `values`, whose labels are the axes.
        values: An array with a dimension for each axis. None may be missing.
        kind: "cubic" is the not-a-knot spline, with two continuous derivatives. "pchip" has one,
            and never overshoots the data. "linear" has a kink at each coordinate.
        extrapolate: Accept answers from outside the axes.
        name: How it is printed.

    >>> drag = oc.Table([0, 1, 2, 3], [0, 1, 4, 9], name="drag")
    >>> x = sp.Symbol("x")
    >>> round(float(drag(1.5)), 12), drag(2 * x).diff(x)
    (2.25, 2*drag_1(2*x))
    """

    def __init__(
        self,
        axes: Sequence[ArrayLike] | ArrayLike,
        values: ArrayLike | None = None,
        kind: str = "cubic",
        *,
        extrapolate: bool = False,
        name: str = "table",
    ) -> None:
        if kind not in KINDS:
            raise ValueError(unknown("kind of table", kind, KINDS))
        self._axes, self._values = _checked(*_labelled(axes) if values is None else (axes, values))
        self._kind, self._extrapolate, self._name = kind, bool(extrapolate), str(name)
        bases, coefficients = [], self._values
        for k, points in enumerate(self._axes):
            knots, lines, degree = _b_spline(points, np.moveaxis(coefficients, k, 0), kind)
            bases.append(Basis.of(knots, degree))
            coefficients = np.moveaxis(lines, 0, k)
        self._spline = Spline(bases, nodes.Table(coefficients, np.float64))
        self._program = Program([self._spline.at(*nodes.inputs(len(bases)))])
        content = repr((self._spline, kind, self._extrapolate, name)).encode()
        self._digest = hashlib.sha256(content).hexdigest()[:32]

    @property
    def axes(self) -> tuple[np.ndarray, ...]:
        """The coordinates, rising. Like `values`, they cannot be changed."""
        return self._axes

    @property
    def values(self) -> np.ndarray:
        return self._values

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def name(self) -> str:
        return self._name

    @cached_property
    def _ends(self) -> list[tuple[float, float]]:
        """Those of each axis, if answers must keep within them."""
        return [] if self._extrapolate else [(x.item(0), x.item(-1)) for x in self._axes]

    def _on_nodes(self, spline: Spline, *coordinates: nodes.Node) -> nodes.Node:
        marked = [
            call("within", x, *ends) for x, ends in zip(coordinates, self._ends, strict=False)
        ]
        return spline.at(*marked or coordinates)

    def __call__(self, *coordinates: Any) -> Any:
        if len(coordinates) != len(self._axes):
            raise TypeError(f"{self} takes {len(self._axes)} arguments, not {len(coordinates)}.")
        if any(map(is_sympy, coordinates)):
            return _applied(self, (0,) * len(self._axes), coordinates)
        arrays = [as_array(x, "A coordinate") for x in coordinates]
        numbers = [to_host(x, "A coordinate") for x in arrays]
        for x, ends in zip(numbers, self._ends, strict=False):
            low, high = widened(*ends)
            if np.count_nonzero((x < low) | (x > high)):
                raise ValueError(f"In {self}: {first_outside([1, x, *ends], 0)}")
        if not any(map(is_tensor, arrays)):
            return np.asarray(self._program(FLOAT64, numbers)[0])[()]
        ops = operations_for(arrays)
        return self._program(ops, list(map(ops.array, arrays)))[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Callable[..., Table], tuple[object, ...]]:
        make = partial(Table, extrapolate=self._extrapolate, name=self._name)
        return make, (self._axes, self._values, self._kind)

    def __repr__(self) -> str:
        size = " × ".join(map(str, self._values.shape))
        return f"<Table {self._name!r}: {size} values, {self._kind}>"


BY_TYPE[Table] = lambda table: lookups.multivariate(
    table, partial(table._on_nodes, table._spline), [widened(*ends) for ends in table._ends]
)


class TableCall(GraphCall):
    """A `table` applied to expressions, and differentiated `orders` times by each of them."""

    table: ClassVar[Table]
    orders: ClassVar[tuple[int, ...]]
    spline: ClassVar[Spline]

    @classmethod
    def on_nodes(cls, *arguments: nodes.Node) -> nodes.Node:
        return cls.table._on_nodes(cls.spline, *arguments)

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        orders = tuple(n + (k == argindex) for k, n in enumerate(self.orders, 1))
        return _applied(self.table, orders, self.args)

    def __reduce_ex__(self, _: object) -> tuple[Callable[..., sp.Expr], tuple[object, ...]]:
        return _applied, (self.table, self.orders, self.args)

    def _printed_name(self) -> str:
        """Subscripts count from 1, and name the arguments differentiated by."""
        subscript = "".join(str(k) * n for k, n in enumerate(self.orders, 1))
        return f"{self.table.name}_{subscript}" if subscript else self.table.name


_CALLS: WeakValueDictionary[str, type[TableCall]] = WeakValueDictionary()


def _applied(table: Table, orders: tuple[int, ...], arguments: Sequence[object]) -> sp.Expr:
    """Sympy tells functions apart by their classes, and sorts them by the names of those."""
    name = "_".join(map(str, ("table", table._digest, *orders)))
    if (kind := _CALLS.get(name)) is None:
        bases = [x._replace(order=n) for x, n in zip(table._spline.bases, orders, strict=True)]
        if not all(basis.factors for basis in bases):
            return sp.S.Zero
        own = {
            "table": table,
            "orders": orders,
            "spline": Spline(bases, table._spline.coefficients),
        }
        kind = _CALLS.setdefault(name, type(name, (TableCall,), own | {"nargs": len(orders)}))
    return kind(*(sp.sympify(x, strict=True) for x in arguments))


def _labelled(data: Any) -> tuple[list[ArrayLike], ArrayLike]:
    """The axes and values of a pandas Series, with any levels of labels, or of a DataFrame."""
    if not hasattr(data, "axes"):
        raise TypeError("A Table needs axes and values, or else a pandas Series or DataFrame.")
    if data.ndim > 1 or data.index.nlevels == 1:
        return data.axes, data
    if not data.index.is_unique:
        raise ValueError(f"The Table has two values at {data.index[data.index.duplicated()][0]}.")
    index = data.index.remove_unused_levels()
    return index.levels, np.reshape(data.reindex(index.from_product(index.levels)), index.levshape)


def _checked(given: Any, data: ArrayLike) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Sorted copies that cannot be changed."""
    if any(getattr(x, "requires_grad", False) for x in (given, data)):
        raise ValueError("A Table carries no gradient by its data: detach it.")
    several = isinstance(given, list | tuple) and any(map(np.ndim, given[:1]))
    several |= getattr(given, "ndim", 1) > 1
    axes = [to_host(x, "A Table's axis") for x in (given if several else [given])]
    values = to_host(data, "A Table's array of values")
    if any(x.ndim != 1 for x in axes) or values.shape != tuple(map(len, axes)):
        raise ValueError(
            "A Table needs a list of coordinates for each dimension of its values, and as long as "
            f"that. The axes have shapes {[x.shape for x in axes]}, and the values {values.shape}."
        )
    for k, points in enumerate(axes):
        if len(points) < 2 or not np.isfinite(points).all():
            raise ValueError(f"Axis {k} of the Table needs two or more coordinates, all finite.")
        order = np.argsort(points)
        axes[k], values = points[order], values.take(order, k)
        if (repeated := axes[k][1:][np.diff(axes[k]) == 0]).size:
            raise ValueError(f"Axis {k} of the Table has the coordinate {repeated[0]:g} twice.")
    for place in np.argwhere(~np.isfinite(values))[:1]:
        point = ", ".join(f"{x[i]:g}" for x, i in zip(axes, place, strict=True))
        raise ValueError(f"The Table's value at ({point}) is missing or not finite. Fill it in.")
    for array in (*axes, values):
        array.flags.writeable = False
    return tuple(axes), values


def _b_spline(x: np.ndarray, y: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The knots, coefficients and degree of the interpolant along the first axis."""
    from scipy.interpolate import PchipInterpolator, make_interp_spline

    if kind != "pchip":
        tck: tuple[np.ndarray, np.ndarray, int]
        tck = make_interp_spline(x, y, 1 if kind == "linear" else min(3, len(x) - 1)).tck
        return tck
    # With each knot doubled, the coefficients are the inner Bézier points of the pieces.
    slopes, thirds = PchipInterpolator(x, y)(x, 1).T, np.diff(x) / 3
    inner = np.stack(
        [y[:-1] + (slopes[..., :-1] * thirds).T, y[1:] - (slopes[..., 1:] * thirds).T], 1
    )
    coefficients = np.concatenate([y[:1], inner.reshape(-1, *y.shape[1:]), y[-1:]])
    return np.pad(x.repeat(2), 2, "edge"), coefficients, 3
