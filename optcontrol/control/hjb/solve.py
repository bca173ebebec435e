"""`solve_hjb`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil

from optcontrol._core.arrays import as_float
from optcontrol._core.cores import available_cores
from optcontrol._core.errors import SolverError
from optcontrol._core.free import Free
from optcontrol._core.naming import unknown
from optcontrol._core.options import checks_options
from optcontrol._core.spans import checked_span
from optcontrol._core.types import Key
from optcontrol.control.argmin import spread
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.game import Game, Region
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.marching.history import CHECKPOINTS, History
from optcontrol.control.hjb.marching.marcher import Marcher
from optcontrol.control.hjb.marching.steady import SteadyState
from optcontrol.control.hjb.marching.stencil import SCHEMES
from optcontrol.control.hjb.sizing.padding import is_enclosed, may_be_enclosed, padding_cells
from optcontrol.control.hjb.sizing.resolution import resolved
from optcontrol.control.hjb.value import ValueFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Bounds
from optcontrol.control.terms.tables import has_tables, outside_tables
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.signals import Params

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MOST_CELLS_FROM_ZERO = 1e4  # so that float32 places a state to a thousandth of one
_POLICY_SAMPLES = 1024
_REMAINDER = 0.01  # of the value's range, that a slow mode may still have to add
_TEMPORARIES = 8  # float64 arrays, while numpy computes the terminal cost and the coefficients


@checks_options
def solve_hjb(
    problem: ControlProblem,
    grid: Mapping[Key, tuple[float, float, int]],
    *,
    target: Region = None,
    avoid: Region = None,
    disturbances: Bounds | None = None,
    discount: float = 0.0,
    periodic: Key | Iterable[Key] = (),
    params: Params | None = None,
    t_span: tuple[float, float] | None = None,
    method: str = "weno5",
    cfl: float = 0.9,
    dtype: DTypeLike | None = None,
    threads: int | None = None,
    max_steps: int = 1_000_000,
    widen: bool = True,
) -> ValueFunction:
    """The value function of a control problem, or its reachable or safe set, on a grid.

    The value is the viscosity solution of ∂V/∂t + H(y, ∇V, t) = discount · V with V(T, y) = g(y):
    equations 6, 7 and 9 of "Continual Learning through Hamilton Equations". With `target` or
    `avoid`, a level-set function W marks the states from which the control can reach the one in the
    span and keep out of the other. A problem with no cost gives W. One with a cost gives its least
    value, which is ∞ outside that set; a running cost of 1 gives the least time.

    Controls and disturbances that enter the dynamics affinely have closed forms if they are in a
    box or a ball (`constraints=[u**2 + w**2 <= 1]`) with no cost or a linear one, or if their cost
    is a convex quadratic: unbounded, uncoupled in a box, or of equal weights in a ball. So has a
    heading that enters by its cosine and sine. Up to three others, with finite bounds, are searched
    for on 17, 9² or 5³ points and then by bisection, which is slower and misses a narrower minimum.
    With sets, every control needs bounds or a ball.

    A set's boundary is good to about a cell, and a narrow gap between two of its parts may be
    closed. Away from its zero, only the sign of W has a meaning. The least time of a problem that
    does not depend on the time is nearly as accurate as the set. Other costs with sets are of first
    order, and rough within three cells of the boundary.

    The solve refines the grid for a feature that spans under three nodes (seven in the terminal
    cost), up to about 23,000, 800², 150³ or 55⁴ nodes. A term that varies in time is examined at
    nine times and between its jumps. It adds margins, of up to 16, 8, 2 and 2 widths for one to
    four axes, where they move the set, or the value by over 1% of its range. If a problem without
    sets has an initial state on the grid, its path must stay within them.

    On an infinite horizon nothing may depend on the time, and a terminal cost needs a target. The
    solve goes on until the value changes by under 10⁻⁴ of its range over the last fifth of the
    horizon, and W by under 2 · 10⁻⁵ of a cell in a step. So motion that is tens of thousands of
    times slower than the fastest on the grid counts as none.

    Args:
        problem: With one to four states, a final time that is fixed or ∞, and a free final state.
            It may have no controls, and must have no bounds or constraints on the state.
        grid: {state: (lower, upper, nodes)}.
        target: Inequalities joined by &, | and ~, or a numpy function of (t, y) that returns such.
            The path ends when it gets there, and pays the terminal cost. To be there at the final
            time only, write `target=(abs(x) <= 0.5) & (t >= T)`.
        avoid: Likewise, the states to keep out of until the path ends.
        disturbances: {parameter: (lower, upper)}. These see the control, and then do their worst.
            A bound may be None if the cost is concave and quadratic in it, as in H∞ control.
        discount: The rate ρ at which a later cost counts for less, by e^(−ρt).
        periodic: The states whose axes wrap round. `upper` is then `lower`, and is not a node.
        params: A number or a `Signal` for each parameter.
        t_span: In place of the problem's.
        method: "weno5", of fifth order in space and third in time, or "monotone", of first order.
        cfl: The greatest number of cells that information should cross in a step, at most 1.
        dtype: float32 takes half the time and memory, and leaves about five digits. It is the
            default for a set or a least time, unless the grid or the span lies far from zero.
        threads: By default, all cores that the grid is large enough to occupy.
        max_steps: Fail if the CFL condition asks for more.
        widen: False looks at nothing past the grid, and so trusts it to hold the optimal paths.
            Use it where a cost such as 1/x has a pole past the edge that no path crosses.

    Raises:
        ValueError: If the problem cannot be represented or resolved, or the grid will not fit in
            memory.
        SolverError: If the value is not finite or does not settle, or optimal paths go too far
            past the grid.

    >>> x, u = sp.symbols("x u")
    >>> walk = oc.ControlProblem({x: u}, [u], 1, bounds={u: (-1, 1)}, t_span=(0, np.inf))
    >>> least_time = oc.solve_hjb(walk, {x: (-2, 2, 41)}, target=x >= 1)
    >>> least_time(0, {x: [-0.5, 1.5]}).round(3)
    array([1.5, 0. ])
    """
    if not isinstance(problem, ControlProblem):
        raise TypeError(f"solve_hjb takes an oc.ControlProblem, not {type(problem).__name__}.")
    if method not in SCHEMES:
        raise ValueError(unknown("method", method, SCHEMES))
    if not 0 < cfl <= 1:
        raise ValueError(f"cfl must be above 0 and at most 1, not {cfl}.")
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be positive, not {threads}.")
    game = Game.of(problem, disturbances, {"target": target, "avoid": avoid}, params)
    start, end = checked_span(problem.t_span if t_span is None else t_span, infinite=True)
    if isinstance(end, Free):
        raise ValueError(
            "solve_hjb cannot represent a free final time. With target=, a path ends when it gets "
            "there: give the longest time, or np.inf."
        )
    given = Grid.of(problem, grid, periodic)
    equation = _posed(game, params, given, (start, end), as_float(discount, "discount"))
    dtype = np.dtype(_sufficient_type(equation) if dtype is None else dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}.")
    _require_memory(equation, dtype)
    equation.require_periodic()
    _require_within_tables(equation, "On the grid")
    threads, stencil = threads or available_cores(), 2 * SCHEMES[method].reach + 1
    equation = resolved(equation.with_sets(), stencil)
    if equation.grid is not given:
        equation = equation.with_sets()

    def march(equation: Equation, wanted: Grid = given) -> History | SteadyState:
        if equation.grid is not given:
            _require_memory(equation, dtype, ", with those that had to be added,")
        marcher = Marcher(equation, SCHEMES[method], dtype, threads)
        if equation.infinite:
            return SteadyState(equation, marcher, wanted, cfl, max_steps)
        return History(equation, marcher, equation.grid, cfl, max_steps)

    history = march(equation) if widen and may_be_enclosed(equation) else None
    enclosed = history and is_enclosed(equation, history.at(start)[0])
    if widen and not enclosed and any(cells := padding_cells(equation, dtype, threads, max_steps)):
        equation = resolved(replace(equation, grid=equation.grid.widened(cells)), stencil)
        _require_within_tables(equation, "In the margins that optimal paths need past the grid,")
        history = None
    history = history or march(equation)
    if isinstance(history, SteadyState) and not equation.discount:
        _require_settled(history, equation, march)
    value = ValueFunction(given, equation, history)
    if has_tables(game.problem):
        _require_policy_within_tables(value, equation)
    if not (game.sets or equation.infinite):
        _require_path_inside(value, equation)
    return value


def _posed(
    game: Game, params: Params | None, grid: Grid, t_span: tuple[float, float], discount: float
) -> Equation:
    problem, infinite = game.problem, t_span[1] == math.inf
    if not 0 <= discount < math.inf:
        raise ValueError(f"discount must be a finite rate, 0 or more, not {discount}.")
    if discount and not game.has_cost:
        raise ValueError("The problem has no cost to discount. For the time, give running_cost=1.")
    values = problem.values(params)
    problem.box(values)
    span = (t_span[0], t_span[0] + max(1, abs(t_span[0]))) if infinite else t_span
    equation = Equation(game, values, grid, span, infinite, discount)
    if infinite and not equation.autonomous:
        raise ValueError(
            "On an infinite horizon nothing may depend on the time. For a cost that fades as "
            "e^(−ρt), give discount=ρ."
        )
    if infinite and not (problem.terminal_cost.is_zero or "target" in game.sets):
        raise ValueError("On an infinite horizon, a terminal cost needs a target to be paid at.")
    return equation


def _sufficient_type(equation: Equation) -> type[np.floating]:
    """A level is measured in cells, so float32 holds it. A cost or a state may have any offset."""
    grid, (start, end) = equation.grid, equation.t_span
    offsets = np.append(abs(grid.ends) / grid.spacings, abs(start) / (end - start))
    return np.float64 if equation.has_value or offsets.max() > _MOST_CELLS_FROM_ZERO else np.float32


def _require_within_tables(equation: Equation, where: str) -> None:
    problem, (start, end) = equation.problem, equation.t_span
    nodes = [*equation.grid.open_mesh(), *np.full((len(problem.controls), 1), np.nan)]
    for t, at_end in ((start, False), (end, False), (end, True)):
        if cause := outside_tables(problem, equation.values, t, nodes, at_end):
            raise ValueError(f"{where} {cause}")


def _require_policy_within_tables(value: ValueFunction, equation: Equation) -> None:
    lower, upper = value.grid.ends
    states = spread(lower, upper, _POLICY_SAMPLES)
    for t in equation.t_span:
        variables = np.hstack([states, value.policy(t, states), value.disturbance(t, states)])
        if cause := outside_tables(equation.problem, equation.values, t, [*variables.T]):
            raise ValueError(f"Under the policy {cause}")


def _require_memory(equation: Equation, dtype: np.dtype, remark: str = "") -> None:
    grid, node = equation.grid, (equation.has_level + equation.has_value) * dtype.itemsize
    needed = 3 * math.prod(grid.padded_shape) * node
    needed += math.prod(grid.shape) * (2 * CHECKPOINTS * node + 8 * _TEMPORARIES)
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    memory = min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])
    if needed > memory:
        raise ValueError(
            f"A grid of {' × '.join(map(str, grid.shape))} nodes{remark} needs about "
            f"{needed / 1e9:,.1f} GB of memory, and there is {memory / 1e9:,.1f} GB. Use fewer "
            "nodes, or float32."
        )


def _require_settled(
    found: SteadyState, equation: Equation, march: Callable[[Equation, Grid], History | SteadyState]
) -> None:
    """The scheme's error can keep a finite value moving, but at another rate on a coarser grid."""
    slow = np.where(found.remainders > _REMAINDER, found.rates, 0)
    if not (found.drift or slow.any()):
        return
    coarse = equation.grid.resized(n // 2 + 1 for n in equation.grid.shape)
    try:
        other = march(replace(equation, grid=coarse), coarse)
    except SolverError:
        if found.drift:
            raise
        return
    assert isinstance(other, SteadyState)
    if abs(other.drift - found.drift) < abs(found.drift) / 2:
        raise SolverError(
            f"The value is infinite: the best control pays {found.drift:.3g} in each unit of time "
            "for ever. Give a discount, a target or a finite span."
        )
    fastest = slow > slow.max() / 2
    nodes, rates = equation.grid.points[fastest], slow[fastest]
    if rates.size and np.allclose(
        coarse.interpolate(other.rates, nodes, True)[:, 0], rates, 0.1, 0
    ):
        raise SolverError(
            f"The value does not settle: at {equation.grid.describe(slow.argmax())} it goes on "
            f"growing by {slow.max():.3g} in each unit of time. It is infinite there, or a mode is "
            "too slow to wait for. Give a discount or a finite span."
        )


def _require_path_inside(value: ValueFunction, equation: Equation) -> None:
    problem, start = equation.problem, equation.t_span[0]
    initial = [problem.initial.get(x, Free()) for x in problem.states]
    if any(isinstance(x, Free) for x in initial):
        return
    program = to_program(initial, (problem.time, *problem.parameters))
    state = evaluate(program, equation.known(start, []))
    if value.grid.holds(state) and not value.stays_inside(start, state, margin=-1):
        raise SolverError(
            f"The optimal path from the initial state {state.tolist()} leaves the grid, so the "
            "value there is not known. Widen the grid. If no grid is wide enough, the cost is "
            "unbounded below."
        )
