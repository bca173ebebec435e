"""A path made of arcs of Hamilton's equations, and running many arcs at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.host import register_width
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.shooting.extremals import Extremals
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import Problem, pose
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import get_stepper
from optcontrol.systems.ode import ODE
from optcontrol.systems.signals import Signal

_KINK = 1e-2  # a step across a kink errs by about the square of its length


@lru_cache(maxsize=8)
def _posed(system: ODE, params: tuple[tuple[sp.Expr, float | Signal], ...], span: bytes) -> Problem:
    """A closed loop often comes back to the same parameters and the same window."""
    starts, ends = np.frombuffer(span).reshape(2, -1)
    options = Options(rtol=1e-6, atol=1e-6, params=dict(params), threads=1, lanes=register_width())
    return pose(system, (starts, ends), np.zeros((len(starts), len(system.states))), options)


class Batch:
    """`solve` with a row for each arc, posed once and then run from any starts.

    With `tangent`, a change in the system's states follows those, and obeys its linearisation.
    """

    def __init__(
        self,
        instance: Instance,
        system: ODE,
        span: tuple[np.ndarray, np.ndarray],
        method: str | Stepper,
        tangent: bool = False,
    ) -> None:
        params = tuple(instance.params_for(system).items())
        posed = _posed(system, params, np.concatenate(span).tobytes())
        assert isinstance(posed.model, SymbolicModel)
        compiled, size = posed.model.compiled(), len(system.states)
        equations = compiled.equations.with_tangent if tangent else compiled.equations
        self._compiled = compiled._replace(equations=equations)
        self._start = np.zeros((len(span[0]), equations.size))
        self._reported = np.flatnonzero(np.arange(equations.size) % size < size - 1)
        layout = replace(posed.model.layout, shapes=((equations.size,),))
        self._posed = posed._replace(
            model=replace(posed.model, layout=layout, y0=self._start),
            options=posed.options._replace(method=method),
        )
        self._length = (span[1] - span[0]).max()
        self._order = min(get_stepper(method).traits.order, 4)
        self._stops = posed.segments.table.shape[1] if posed.segments else 0

    def __call__(self, start: np.ndarray, rtol: float, atol: np.ndarray) -> np.ndarray:
        """The ends, or NaN for an arc that fails or takes far more steps than a tame one would.

        Components beyond those in `start` begin at zero. The sentinel is left out.
        """
        self._start[:, self._reported[: start.shape[1]]] = start
        atols = np.full(self._start.shape[1], _KINK * rtol**0.5 * self._length + 1e-300)
        atols[self._reported] = atol
        settings = self._posed.settings._replace(
            rtol=float(rtol),
            atol=atols,
            max_steps=float(500 + 4 * self._stops + 30 * rtol ** (-1 / (self._order + 1))),
        )
        run = run_compiled(self._posed._replace(settings=settings), self._compiled, None)
        if run.status.min() < 0:
            run.y[run.status < 0] = np.nan
        return run.y[:, self._reported]


@dataclass(frozen=True, eq=False)
class Arcs:
    """A path that follows Hamilton's equations from the node at the start of each arc."""

    instance: Instance
    edges: np.ndarray
    nodes: np.ndarray
    """(edges, 2n): y and p."""
    multipliers: np.ndarray
    sizes: np.ndarray
    """Of y and p."""
    rtol: float
    method: str

    def follow(self, arcs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Rows (y, p, the cost since the arc began), for an arc and a time in each column."""
        n, flow = len(self.sizes) // 2, self.instance.derived(Extremals).flow
        sizes = np.append(self.sizes, (self.sizes[:n] * self.sizes[n:]).max())
        batch = Batch(self.instance, flow, (self.edges[arcs], times), self.method)
        return batch(self.nodes[arcs], self.rtol, self.rtol * sizes).T

    def canonical(self, times: np.ndarray) -> np.ndarray:
        """Rows (y, p)."""
        arcs = self.edges[1:].searchsorted(times, side="right")
        if (self.edges[arcs] == times).all():
            return self.nodes[arcs].T
        return self.follow(arcs, times)[:-1]

    def with_controls(self, times: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From rows (y, p): rows (y, u, p), and those that are positive if u is a minimiser."""
        instance, n, m = self.instance, len(z) // 2, len(self.instance.problem.controls)
        laws = instance.derived(Extremals).controls(instance.columns(times, z))
        return np.concatenate([z[:n], laws[:m], z[n:]]), laws[m:]

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return self.with_controls(times, self.canonical(times))[0]
