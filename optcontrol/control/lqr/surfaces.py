"""The surfaces on which a problem's terms switch, and what the terms do across them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import Node, constant, stretch
from optcontrol.graph.splines import Search
from optcontrol.graph.table import OPERATIONS, call
from optcontrol.graph.traversal import dependents, ordered, substituted
from optcontrol.nonsmooth.switches import factors
from optcontrol.systems.ode import as_written

_SMALL, _TINY = 1e-5, 1e-8  # nudges, of each variable's size
_BISECTIONS = 30
_DIRECTIONS = 16  # and their opposites


class Across(NamedTuple):
    """What the terms do at a point of a surface s = 0, where s is in units of the `sizes`."""

    slopes: np.ndarray
    """Those of s, by the time, the variables and the parameters."""
    bends: np.ndarray
    """Each term is this multiple of max(s, 0), plus a part whose slope does not jump here."""
    flaw: str = ""
    """What there is instead, if the terms have no such form."""


class Surfaces:
    """The zeros of the terms' switches, and of the `limits`, that a state or a control enters.

    A point is (t, y, u, parameters), and `sizes` are the scales of its variables (y, u).
    """

    def __init__(
        self, problem: ControlProblem, terms: Sequence[sp.Expr], limits: Sequence[sp.Expr] = ()
    ) -> None:
        variables = (*problem.states, *problem.controls)
        inputs = (problem.time, *variables, *problem.parameters)
        self.variables = slice(1, 1 + len(variables))
        self.states = slice(1, 1 + len(problem.states))
        self.controls = slice(self.states.stop, self.variables.stop)
        self._written, self._inputs = terms, inputs
        nodes, moving = with_unsplit_powers(terms, inputs), range(1, 1 + len(variables))
        levels = [*_levels(nodes), *from_sympy(limits, inputs)]
        moved = dependents(levels, moving)
        self._zeros = [*dict.fromkeys(x for x in levels if x in moved)]
        self._levels = ThreadedFunction(self._zeros, len(inputs))
        self._slopes = _with_slopes(self._zeros, range(len(inputs)), len(inputs))
        self._terms = _with_slopes(nodes if self._zeros else [], moving, len(inputs))

    def __len__(self) -> int:
        return len(self._zeros)

    def source(self, index: int) -> sp.Basic:
        """The innermost part of a term that switches on this surface."""
        parts = (x for term in self._written for x in sp.postorder_traversal(term) if x.args)
        for part in (x for x in parts if isinstance(x, sp.Expr)):
            if self._zeros[index] in _levels(with_unsplit_powers([part], self._inputs)):
                break
        return as_written(part)

    def terms(self, points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """(…, terms, 1 + variables): each value, and then its slopes times the sizes."""
        entries = np.moveaxis(self._terms(points), 0, -1)
        return entries.reshape(*entries.shape[:-1], -1, 1 + len(sizes)) * np.append(1, sizes)

    def distances(self, point: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """From each surface, with a sign, and levelling off at ±1. It is 1 where there is none."""
        return self._geometry(point, sizes)[0]

    def between(self, index: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Where the line between two points meets a surface."""

        def side(points: np.ndarray) -> np.ndarray:
            return self._levels(points)[index] > 0

        return bisected(side, before, after)[0]

    def nearest(self, index: int, point: np.ndarray, sizes: np.ndarray, reach: float) -> np.ndarray:
        """The point of a surface that is within `reach`, at the same time."""
        step = np.zeros(len(point))
        step[self.variables] = self._geometry(point, sizes)[1][index, self.variables] * sizes**2
        return self.between(index, point - reach * step, point + reach * step)

    def across(self, index: int, point: np.ndarray, sizes: np.ndarray) -> Across:
        """Fit the slopes all round the point by a jump along the normal of each surface there.

        So kinks that meet are told apart, and those on one surface share their jump.
        """
        nudged = nudges(point, sizes)
        slopes = self._geometry(nudged[:, 1, 0], sizes)[1]  # on the surface, x³ has no normal
        table = self.terms(nudged, sizes)
        bends = np.zeros(table.shape[2])
        if not np.isfinite(table).all():
            return Across(slopes[index], bends, "the edge of a term's domain")
        jumps = steps(table) > 1e-10 * abs(table).max((0, 1, 3))[:, None]
        if jumps[:, 0].any():
            return Across(slopes[index], bends, "a jump of a cost or a rate")
        sides = self._levels(nudged[:, 1]).T > 0
        kinked, met = jumps.any(1), np.ptp(sides * 1, axis=0) > 0
        if not (kinked.any() and met[index]):
            return Across(slopes[index], bends)
        normals = slopes[met, self.variables] * sizes
        design = ((sides - sides.mean(0))[:, None, met] * normals.T).reshape(-1, len(normals))
        seen = table[1, :, :, 1:][:, kinked]
        seen = (seen - seen.mean(0)).transpose(0, 2, 1).reshape(len(design), -1)
        shares = np.linalg.lstsq(design, seen, rcond=1e-6)[0]
        noise = 1e-2 * abs(seen).max(0)
        if (abs(design @ shares - seen) > noise).any():
            return Across(slopes[index], bends, "a corner that is no sum of kinks")
        if (abs(own := shares[met[:index].sum()]) > 1e-5 * noise).any():
            bends[kinked] = own
        return Across(slopes[index], bends)

    def _geometry(self, point: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = self._slopes(point).reshape(len(self), -1)
        levels, slopes = table[:, 0], table[:, 1:]
        with np.errstate(all="ignore"):
            lengths = np.sqrt(slopes[:, self.variables] ** 2 @ sizes**2)
            distances, slopes = levels / np.hypot(levels, lengths), slopes / lengths[:, None]
        distances = np.where(np.isnan(distances), levels != 0, distances)
        return distances, np.where(np.isfinite(slopes), slopes, 0)


def with_unsplit_powers(terms: Sequence[sp.Expr], symbols: Sequence[sp.Symbol]) -> list[Node]:
    """Their graphs, with x^2.5 as one operation: at 0, the slope of x² √x would be 0 · ∞."""

    def is_fractional(x: sp.Basic) -> bool:
        return isinstance(x, sp.Pow) and x.exp.is_Number and float(x.exp) % 1 > 0 and x.exp > 1

    exponents: dict[sp.Expr, sp.Dummy] = defaultdict(sp.Dummy)
    terms = [term.replace(is_fractional, lambda x: x.base ** exponents[x.exp]) for term in terms]
    fixed = {stretch("input", k): constant(x) for k, x in enumerate(exponents, len(symbols))}
    return substituted(from_sympy(terms, (*symbols, *exponents.values())), fixed)


def _with_slopes(values: Sequence[Node], variables: range, count: int) -> ThreadedFunction:
    """Each value, and then its slopes, which are not finite where they do not exist."""
    rows = zip(values, gradients(values, variables, limits=False), strict=True)
    return ThreadedFunction([x for value, slopes in rows for x in (value, *slopes)], count)


def bisected(
    side: Callable[[np.ndarray], np.ndarray], before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect the lines between points, which are columns, towards where their side changes."""
    first = side(before)
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        short = side(middle) == first
        before, after = np.where(short, middle, before), np.where(short, after, middle)
    return before, after


def nudges(point: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(inputs, 2, directions): the variables, which follow the time, moved a little and less."""
    moves = np.zeros((len(point), 1, 2 * _DIRECTIONS))
    moves[1 : 1 + len(sizes), 0] = sizes[:, None] * _directions(len(sizes))
    return point[:, None, None] + moves * np.array([[_SMALL], [_TINY]])


def steps(values: np.ndarray) -> np.ndarray:
    """From values at `nudges`, the spread of each that does not shrink with the nudge, or 0."""
    small, tiny = values.max(1) - values.min(1)
    return np.where(tiny > small / 2, tiny, 0)


@cache
def _directions(count: int) -> np.ndarray:
    half = np.random.default_rng(0).normal(size=(count, _DIRECTIONS))
    return np.hstack([half, -half])


def _levels(terms: Sequence[Node]) -> Iterator[Node]:
    """What changes sign at each switch, and at the tip of each norm."""
    for node in (x for x in ordered(terms) if x.op in OPERATIONS):
        operation = OPERATIONS[node.op]
        if operation.branch:
            level = operation.surface(*node.args)
            yield level.args[0] if level.op == "neg" else level
        elif isinstance(node.op, Search) and operation.cell:
            (x,), (low, high) = node.args, operation.cell(node)
            yield call("cos", np.pi * node) * call("minimum", x - low, high - x)
        elif operation.cell:
            yield call("sin", np.pi * node.args[0])
        elif node.op == "sqrt":
            summands = ordered(node.args, lambda x: x.op != "add")
            yield from (x for part in summands for x, n in factors(part).items() if n % 2 == 0)
