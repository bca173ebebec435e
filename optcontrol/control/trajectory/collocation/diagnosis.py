"""The likely cause when no minimum is found, and what to try."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import sympy as sp

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.assessment import Assessment
from optcontrol.control.trajectory.collocation.descent import Descent
from optcontrol.control.trajectory.collocation.single_mesh import Part, Solved
from optcontrol.control.trajectory.path import Outcome, Path, evenly
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.residuals import end_names, path_names
from optcontrol.control.trajectory.transcription.slacks import is_kink
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import dependents
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze
from optcontrol.systems.ode import as_written

_SHARE = 1e-3  # a constraint's share of a miss may be this small, beside that of all the defects


def cause_of(outcome: Outcome, part: Part, cost: float, errors: Assessment, solved: bool) -> str:
    """`solved` says whether the last nonlinear program was, so that only the mesh is at fault."""
    problem = part.program.instance.problem
    if outcome is Outcome.INFEASIBLE:
        return (
            f"The problem seems infeasible: {worst_miss(part, errors, blame=True)}. Check that "
            "the controls can meet the constraints in the time allowed; if they can, give a guess."
            + _kinks(problem)
        )
    if outcome is Outcome.UNBOUNDED:
        return (
            f"The problem is unbounded below, or has its infimum at infinity: the cost fell to "
            f"{cost:.3g} as the path diverged. Check the signs of the costs, bound the controls or "
            "shorten the span."
        )
    if outcome is Outcome.NOT_A_MINIMUM:
        return (
            f"The extremal of cost {cost:.6g} is not a minimum: its second variation is negative. "
            "The problem may be unbounded below; if it is not, give a different guess."
        )
    if solved:
        return (
            "Refining the mesh did not bring the errors within the tolerance: the defect is "
            f"{errors.residuals.defect:.3g} and the gap {errors.residuals.gap:.3g}. The optimum "
            "may not exist, as when the control tends to an impulse or chatters without end. Bound "
            f"the controls, add a convex cost on them, or loosen rtol=.{_kinks(problem)}"
        )
    return (
        f"The nonlinear solver did not converge: {worst_miss(part, errors)}, at a cost of "
        f"{cost:.6g}. The problem may be infeasible or unbounded, or need a guess or "
        "bounds that keep the search where the model holds. A state that grows by orders of "
        f"magnitude is best stated by its logarithm.{_kinks(problem)}"
    )


def chattering(jumps: int, cost: float, gap: float) -> str:
    return (
        f"The control does not settle among the Hamiltonian's minima: with {jumps} jumps and a "
        f"cost of {cost:.6g}, the gap in the minimum condition is still {gap:.3g}. The optimum may "
        "not exist, as when the control chatters without end or the Hamiltonian has no minimum. "
        "Bound the control, make the cost convex in it, or make it a state with a cost on its rate."
    )


def unresolved_growth(solved: Solved, descent: Descent) -> str:
    growths = {
        x: abs(path.coefficients[k]).max() / part.scales.variables[k]
        for part, path in zip(solved.parts, descent.paths, strict=True)
        for k, x in enumerate(part.program.instance.problem.states)
    }
    state = as_written(max(growths, key=growths.__getitem__))
    return (
        f"The path of cost {solved.cost:.6g} holds the unstable state {state} down for no gain. To "
        f"let it go saves {descent.saving:.3g} or more, but it then grows by more than rtol can "
        "resolve. Give it a cost or a bound, state it by its logarithm, or shorten the span."
    )


def worst_miss(part: Part, errors: Assessment, blame: bool = False) -> str:
    """The nearest path to an infeasible problem shares its miss with the dynamics. To `blame` is
    to name a constraint that the dynamics cannot meet, and not their equations.
    """
    instance, n = part.program.instance, part.program.n
    if not np.isfinite(total := errors.violation):
        return "the state blows up, or leaves the domain of the rates, under the last control tried"
    names = [*end_names(instance), *path_names(instance.problem)]
    relative = _relative_violations(part, *errors.violations)
    for x, at_bound in zip(map(as_written, instance.problem.states), errors.at_bound, strict=True):
        names.append(
            f"the bounds of {x}" if blame and at_bound else f"the equation for the rate of {x}"
        )
    relative[-n:] *= np.where(errors.at_bound, _SHARE, _SHARE**2) if blame else 1
    worst = names[relative.argmax()]
    return f"the nearest path found leaves a residual of {total:.3g}, and violates {worst} most"


def _relative_violations(
    part: Part, misses: np.ndarray, worst: np.ndarray, defects: np.ndarray
) -> np.ndarray:
    """Each over its size, but for the path constraints only at the nodes."""
    program, n, sizes = part.program, part.program.n, part.scales.variables
    rows = program.nodes.rows[1 + n :][: len(worst) - len(sizes)]
    at_nodes = program.values(part.point.x)[rows]
    at_nodes[: program.terms.equalities] = abs(at_nodes[: program.terms.equalities])
    at_ends = np.append(1 / sizes[:n], program.weight[program.end.rows[1 : 1 + len(misses) - n, 0]])
    bounds = worst[: len(sizes)] / sizes
    return np.concatenate([misses * at_ends, bounds, at_nodes.max(1), defects / sizes[:n]])


def sliding(problem: ControlProblem, time: float) -> str:
    return (
        f"Near t = {time:.4g} the best path slides along a jump of the dynamics or the cost, as "
        f"when friction sticks, and optimize does not solve for sliding.{_kinks(problem)}"
    )


def _kinks(problem: ControlProblem) -> str:
    """Names the first and smallest term that is not smooth."""
    symbols = (*problem.states, *problem.controls, problem.time, *problem.parameters)
    variables = range(len(problem.states) + len(problem.controls) + problem.free_time)
    terms = (*problem.along_path, problem.terminal_cost, *problem.final_equalities)
    for term in sp.postorder_traversal((*terms, *problem.final_inequalities)):
        if isinstance(term, sp.Expr):
            nodes = from_sympy([term], symbols)
            kinked = any(map(is_kink, dependents(nodes, variables)))
            if kinked or freeze(nodes, variables, len(symbols)).switches:
                return f" {as_written(term)} is not smooth, which can be the cause: round it off."
    return ""


def not_finite(instances: Sequence[Instance], guesses: Sequence[Path]) -> ValueError:
    """Name the expression that cannot be evaluated where the search starts."""
    culprits = (x for pair in zip(instances, guesses, strict=True) for x in _culprits(*pair))
    culprit = next(culprits, "A cost or a constraint is not finite")
    return ValueError(f"{culprit} on the first guess. Give a guess= or bounds that avoid this.")


def _culprits(instance: Instance, guess: Path) -> Iterator[str]:
    problem, times = instance.problem, evenly(guess, 100)[1:]
    constraints = (*problem.path_equalities, *problem.path_inequalities)
    names = [
        "The running cost",
        *(f"The rate of {x}" for x in problem.states),
        *(f"The constraint on {as_written(c)}" for c in constraints),
    ]
    results = evaluate(Program(instance.derived(Graphs).along), [*instance.along(guess, times)]).T
    for name, values in zip(names, results, strict=True):
        if not (finite := np.isfinite(values)).all():
            yield f"{name} is not finite at t = {times[np.argmin(finite)]:.6g}"


def infeasible_start(problem: ControlProblem, errors: Assessment) -> str:
    name = path_names(problem)[errors.at_start.argmax()]
    return f"The problem is infeasible: the initial state already breaks {name}."
