"""The parameters and signals of a symbolic problem that is solved once, not as a batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import sympy as sp

from optcontrol._core.arrays import to_host
from optcontrol._core.types import ArrayLike, Floats
from optcontrol.graph.program import Program
from optcontrol.integrate.events.event import Event
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import ODE
from optcontrol.systems.signals import Feedback, Params, Signal


@dataclass(frozen=True)
class Inputs:
    model: SymbolicModel

    @classmethod
    def of(cls, system: ODE, params: Params | None, others: Iterable[sp.Expr] = ()) -> Inputs:
        """Check `params` as `solve` does. `others` are expressions with more parameters."""
        events = [Event(x) for x in others if x.free_symbols - {*system.equations.states}]
        start = np.zeros(len(system.states))
        if system.algebraic:
            raise TypeError(
                "This solver takes no DAE. Solve the algebraic equations in sympy first."
            )
        model = SymbolicModel.of(system, start, params or {}, events, (0.0, 0.0))
        if model.layout.batch or any(isinstance(x, Feedback) for x in model.values.values()):
            raise ValueError("Each parameter must be one number, or a Signal of single numbers.")
        for symbol, value in model.values.items():
            if not isinstance(value, Signal) and not np.isfinite(to_host(value)):
                raise ValueError(f"The parameter {symbol} is {value}.")
        return cls(model)

    def at(self, t: Floats, symbols: Iterable[sp.Symbol]) -> list[Floats]:
        values = (self.model.values[symbol] for symbol in symbols)
        return [x(t) if isinstance(x, Signal) else float(to_host(x)) for x in values]

    def pulses(self, start: float, end: float) -> np.ndarray | None:
        """Times on and about each narrow pulse, which a mesh or a long step could pass over."""
        return self.model.pulses(start, end)


def breakpoints_within(
    start: float, end: float, signals: Iterable[Signal], *known: ArrayLike | None
) -> np.ndarray:
    """The ends, and between them the signals' knots and the `known` times, which may be None."""
    found = [np.ravel(to_host(x)) for x in known if x is not None]
    for signal in signals:
        signal.check_covers(np.array([start, end]))
        found.append(signal.times)
    times, hair = np.unique(np.concatenate([[], *found])), 64 * np.spacing(max(-start, end))
    times = times[(start + hair < times) & (times < end - hair)]
    return np.concatenate([[start], times[np.diff(times, prepend=start) > hair], [end]])


def evaluate(program: Program, inputs: Sequence[ArrayLike]) -> np.ndarray:
    """Run a program on inputs that broadcast together. Its outputs make the last axis."""
    with np.errstate(all="ignore"):
        outputs = program(FLOAT64, [np.asarray(x, float) for x in inputs])
    result = np.empty((len(outputs), *np.broadcast_shapes(*map(np.shape, inputs))))
    for k, output in enumerate(outputs):
        result[k] = output
    return np.moveaxis(result, 0, -1)
