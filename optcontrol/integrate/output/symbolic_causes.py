"""What the formulas of a symbolic system show about the point at which a row has failed."""

from __future__ import annotations

import numpy as np
import sympy as sp

from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.graph.ranges import MARGIN, first_outside, readings
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import as_written

_DIVISORS = {sp.tan: sp.cos, sp.sec: sp.cos, sp.cot: sp.sin, sp.csc: sp.sin}


def divisor(model: SymbolicModel, row: int, t: float, y: np.ndarray) -> str:
    """The name of what vanishes at a pole there, if it has one."""
    equations, rates = model.equations, sp.Tuple(*model.equations.rates)
    divisors = {x.base for x in rates.atoms(sp.Pow) if x.exp.is_negative}
    divisors |= {_DIVISORS[x.func](*x.args) for x in rates.atoms(*_DIVISORS)}
    named = [x for x in divisors if x.has(equations.time) and not x.has(*equations.signal_terms)]
    sizes = np.abs(to_program(named, equations.inputs)(FLOAT64, _inputs(model, row, t, y)))
    return str(as_written(named[np.nanargmin(sizes)])) if (sizes < 1e-6).any() else ""


def outside_table(model: SymbolicModel, row: int, t: float, y: np.ndarray) -> str | None:
    """A sentence, if a table is read outside its axes there."""
    if not (nodes := readings(model.equations.graph.rates)):
        return None
    with np.errstate(all="ignore"):
        return first_outside(Program(nodes)(FLOAT64, _inputs(model, row, t, y)), MARGIN / 2)


def overflow(model: SymbolicModel, t: float) -> str:
    """A sentence, if an action's kernel is too large or too small for its powers at that time."""
    kernel, time = getattr(model.system, "kernel", sp.S.One), model.system.time
    digits = sp.log(abs(kernel.subs(time, t)), 10).evalf()
    if not kernel.has(time) or (digits.is_number and not (digits.is_Float and abs(digits) > 50)):
        return ""
    return (
        f" The momenta carry the kernel {kernel} as a factor, so their powers overflow where "
        "it is huge or tiny. Scale it to 1 near this time, as action.hamiltonian(origin=) does."
    )


def _inputs(model: SymbolicModel, row: int, t: float, y: np.ndarray) -> list[float]:
    parameters = (np.broadcast_to(x, model.layout.rows)[row] for x in model.compiled().parameters)
    return [np.float64(t), *parameters, *[np.nan] * len(model.equations.signal_terms), *y]
