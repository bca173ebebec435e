"""The times at which a path meets a switch or a narrow feature of the field, from its graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import sympy as sp

from optcontrol._core.meshes import times_within
from optcontrol._core.types import Floats
from optcontrol.bvp.polynomials import Spline
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import Node, constant, inputs
from optcontrol.graph.rolling import unrolled
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import dependents, inputs_read, ordered, substituted
from optcontrol.integrate.posing.inputs import Inputs
from optcontrol.nonsmooth.times import Known, pulse_times, switching_times
from optcontrol.systems.equations import TIME
from optcontrol.systems.ode import as_written
from optcontrol.systems.symbolic import SymbolicEquations

_POINTS = np.polynomial.chebyshev.chebpts1(7)  # through which a path's pieces are exact
_POWERS = np.linalg.inv(np.vander(_POINTS))

Finder = Callable[[Sequence[Node], Container[int], Known, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class RoughTerms:
    """Scalars of the time, the parameters and the states, which switch or may be steep."""

    terms: Sequence[tuple[sp.Expr | str, Sequence[Node]]] = ()
    """By name."""
    parameters: Callable[[np.ndarray], list[Floats]] = lambda t: []

    @classmethod
    def of_formula(cls, equations: SymbolicEquations, given: Inputs) -> RoughTerms:
        """Those that a state enters. The others are found before there is a path."""
        states = equations.graph.states
        if not _rough(equations.graph.rates, states):
            return cls()
        summands = [*dict.fromkeys(x for rate in equations.rates for x in sp.Add.make_args(rate))]
        pairs = zip(summands, from_sympy(summands, equations.inputs), strict=True)
        terms = [(as_written(x), found) for x, y in pairs if (found := _rough([y], states))]
        return cls(terms, lambda t: given.at(t, equations.parameters))

    @classmethod
    def of_function(cls, rates: Sequence[Node], data: np.ndarray) -> RoughTerms:
        """From its trace. What depends on a table's entries is left out."""
        size = sum(x.size for x in rates)
        if not _rough(rates, range(1 + size)):
            return cls()
        scalars = unrolled(rates, np.inf)
        order, (unknown,) = ordered(scalars), inputs(1, 1 + size)
        known = {x: constant(data[x.start]) for x in order if x.op == "data"}
        known |= {x: unknown for x in order if x.op in ("read", "search")}
        found = _rough(substituted(scalars, known), range(1 + size))
        tabulated = dependents(found, [unknown.start])
        return cls([("the field", [x for x in found if x not in tabulated])])

    def times(self, path: Spline) -> np.ndarray:
        """In order: of each switch, and on and about each narrow pulse."""
        return self._times(self._nodes, path, switching_times, pulse_times)

    def switches(self, path: Spline) -> np.ndarray:
        """The times of those between the nodes, for a path that may have diverged."""
        return self._new_times(self._nodes, path, switching_times)

    def first_met(self, path: Spline) -> str:
        """A sentence that names it, if there is any."""
        for name, nodes in self.terms:
            if len(times := self._new_times(nodes, path, switching_times, pulse_times)):
                return (
                    f" Near t = {times[0]:.4g} the path meets a jump, a kink or a narrow feature "
                    f"of {name}. Round it off, and sharpen it by stages with guess=."
                )
        return ""

    @property
    def _nodes(self) -> list[Node]:
        return [x for _, nodes in self.terms for x in nodes]

    def _new_times(self, nodes: Sequence[Node], path: Spline, *finders: Finder) -> np.ndarray:
        try:
            return np.setdiff1d(self._times(nodes, path, *finders), path.mesh)
        except ValueError:  # there are too many to count
            return np.empty(0)

    def _times(self, nodes: Sequence[Node], path: Spline, *finders: Finder) -> np.ndarray:
        """Each input that varies becomes a polynomial in the time, on each interval."""
        if not nodes:
            return np.empty(0)
        mesh, fractions = path.mesh, (_POINTS + 1) / 2
        states = np.moveaxis(path.within(fractions), -1, 0)
        samples = [*self.parameters(times_within(mesh, fractions)), *states]
        columns, pieces = [(mesh[:-1] + mesh[1:]) / 2, 2 / np.diff(mesh)], {}
        t, middle, scale = inputs(3)
        for k in sorted(inputs_read(nodes) - {TIME}):
            own = samples[k - 1]
            own = (
                _POWERS @ own.T if isinstance(own, np.ndarray) else np.full((1, len(mesh) - 1), own)
            )
            first, *rest = inputs(len(own), 1 + len(columns))
            pieces[inputs(1, k)[0]] = reduce(
                lambda y, c: y * ((t - middle) * scale) + c, rest, first
            )
            columns += list(own)
        along, table = substituted(nodes, pieces), np.array(columns)

        def known(times: np.ndarray) -> list[np.ndarray]:
            return list(table[:, mesh[1:-1].searchsorted(times)])

        return np.unique(np.concatenate([find(along, (), known, mesh) for find in finders]))


def _rough(outputs: Iterable[Node], moving: range) -> list[Node]:
    order = ordered(outputs)
    varying = dependents(order, moving)

    def is_rough(node: Node) -> bool:
        row = OPERATIONS[node.op]
        divides = node.op == "fmod" or (node.op == "div" and node.args[1] in varying)
        return divides or bool(row.branch or row.cell or row.steep)

    return [x for x in order if x in varying and x.op in OPERATIONS and is_rough(x)]
