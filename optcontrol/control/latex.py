"""A problem and its necessary conditions, set in LaTeX for a notebook."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import sympy as sp

from optcontrol._core.spans import Free
from optcontrol.control.problem import ControlProblem, as_written

if TYPE_CHECKING:
    from optcontrol.control.pontryagin import Pontryagin


def _tex(expression: sp.Basic) -> str:
    return sp.latex(as_written(expression))


def _aligned(rows: Iterable[str]) -> str:
    return r"$\begin{aligned}" + r" \\ ".join(rows) + r"\end{aligned}$"


def _rates(states: Iterable[sp.Expr], rates: Iterable[sp.Expr], time: sp.Symbol) -> list[str]:
    return [
        rf"\frac{{d}}{{d{_tex(time)}}} {_tex(state)} &= {_tex(rate)}"
        for state, rate in zip(states, rates, strict=True)
    ]


def _at(time: str, rows: Iterable[str]) -> list[str]:
    return [rf"{row} && \text{{at }} {time}" for row in rows]


def _final_conditions(problem: ControlProblem) -> list[str]:
    rows = [f"0 &= {_tex(x)}" for x in problem.final_equalities]
    return _at("T", rows + [rf"0 &\ge {_tex(x)}" for x in problem.final_inequalities])


def problem_latex(problem: ControlProblem) -> str:
    start, end = problem.t_span
    integral = (
        rf"\int_{{{start:g}}}^T \left({_tex(problem.running_cost)}\right) d{_tex(problem.time)}"
    )
    terms = [rf"\left. {_tex(problem.terminal_cost)} \right|_T"] * (problem.terminal_cost != 0)
    terms += [integral] * (problem.running_cost != 0)
    given = {x: value for x, value in problem.initial.items() if not isinstance(value, Free)}
    return _aligned(
        [
            rf"\min \quad & {' + '.join(terms) or 0}",
            *_rates(problem.states, problem.rates, problem.time),
            *(
                rf"{_tex(x)} &\in \left[{_tex(lower)}, {_tex(upper)}\right]"
                for x, (lower, upper) in problem.bounds.items()
                if (lower, upper) != (-sp.oo, sp.oo)
            ),
            *(f"0 &= {_tex(x)}" for x in problem.path_equalities),
            *(rf"0 &\ge {_tex(x)}" for x in problem.path_inequalities),
            *_at(f"{start:g}", (f"{_tex(x)} &= {_tex(value)}" for x, value in given.items())),
            *_final_conditions(problem),
            rf"T &\in [{end.lower:g}, {end.upper:g}]" if isinstance(end, Free) else f"T &= {end:g}",
        ]
    )


def pontryagin_latex(conditions: Pontryagin) -> str:
    problem = conditions.problem
    search = r"\operatorname{arg\,min} \mathcal{H}"
    laws = {u: _tex(law) for u, law in conditions.minimizer.items()}
    return _aligned(
        [
            rf"\mathcal{{H}} &= {_tex(conditions.control_hamiltonian)}",
            *(f"{_tex(u)} &= {laws.get(u, search)}" for u in problem.controls),
            *(f"0 &< {_tex(x)}" for x in conditions.convexity),
            f"H &= {_tex(conditions.hamiltonian)}",
            *_rates(problem.states, problem.rates, problem.time),
            *_rates(conditions.costates, conditions.costate_rates, problem.time),
            *_at("T", (f"0 &= {_tex(x)}" for x in conditions.transversality)),
            *_final_conditions(problem),
            f"0 &= {sp.latex(conditions.hjb.lhs)}",
        ]
    )
