"""Refusing an answer that rests on a table's continuation past its data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol._core.types import Floats
from optcontrol.control.statement import ProblemStatement, Values, values_at
from optcontrol.graph.from_sympy import KnownFunction, from_sympy
from optcontrol.graph.program import Program
from optcontrol.graph.ranges import first_outside, readings
from optcontrol.systems.expressions import instances, subexpressions
from optcontrol.systems.layout import FLOAT64


def outside_tables(
    problem: ProblemStatement,
    values: Values,
    t: Floats,
    variables: Sequence[Floats],
    at_end: bool = False,
) -> str | None:
    """A sentence, if a term along the path or at its end reads a table outside its axes.

    The `variables` are the states and the controls at the times t, with NaN for any not known.
    """
    if not has_tables(problem):
        return None
    return outside_at(problem, [*variables, t, *values_at(values, t)], at_end)


def outside_at(
    problem: ProblemStatement, inputs: Sequence[Floats], at_end: bool = False
) -> str | None:
    """The same, from the states, the controls, the time and the parameters."""
    with np.errstate(all="ignore"):
        return first_outside(problem.derived(_readings, at_end)(FLOAT64, inputs))


def has_tables(problem: ProblemStatement) -> bool:
    return sum(problem.derived(_readings, at_end).size for at_end in (False, True)) > 0


def _readings(problem: ProblemStatement, at_end: bool) -> Program:
    terms = [*problem.along_path, *(x.function for x in problem.integrals)]
    if at_end:
        terms = [x.xreplace(dict.fromkeys(problem.integrals, sp.S.One)) for x in problem.at_end]
    if not instances(subexpressions(terms), KnownFunction):
        return Program([])
    symbols = *problem.states, *problem.controls, problem.time, *problem.parameters
    return Program(readings(from_sympy(terms, symbols)))
