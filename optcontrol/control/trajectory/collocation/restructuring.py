"""The search among switching structures, where the control jumps or the switches are frozen."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

import numpy as np

from optcontrol.control.trajectory.collocation.single_mesh import WARM, MeshSolver, Part, Solved
from optcontrol.control.trajectory.collocation.structure import Structure
from optcontrol.control.trajectory.path import replaced
from optcontrol.control.trajectory.transcription.phase import Start

_MOVES = 24  # meshes on which the switching times may move, before the errors are looked at again


def structure_of(part: Part, fine: bool = False) -> Structure:
    return Structure.of(part.program, part.path, part.minima, fine)


def follow(
    solver: MeshSolver, last: Solved, k: int, structure: Structure, gain: float = 0.0
) -> Solved | None:
    """Solve with another structure in phase k, which may save about `gain`. None if that fails."""
    times, scales = structure.switching_times(), last.parts[k].scales
    scales = scales._replace(cost=max(scales.cost, gain))
    start = Start(structure.instance, structure.edges, structure, scales, times, structure.modes)
    solved = solver(replaced(last.as_starts(), k, start), WARM)
    return solved if solved and solved.converged else None


def at_rest(solver: MeshSolver, solved: Solved) -> Solved:
    """Give each switching time an edge of its own, and free it to move until it rests."""
    for _ in range(_MOVES):
        changes = ((k, _changed(part)) for k, part in enumerate(solved.parts) if solved.converged)
        k, structure = next((x for x in changes if x[1]), (0, None))
        if not structure:
            return solved
        if not (solver.budget.left and (moved := follow(solver, solved, k, structure))):
            break
        solved = moved
    return solved.failed() if any(part.contacts for part in solved.parts) else solved


def _changed(part: Part) -> Structure | None:
    """The structure that a solution shows, unless it is that with which it was solved."""
    if not (part.minima or part.contacts):
        return None
    squeezed = part.squeezed
    structure = structure_of(part).without(squeezed, part.path.switching)
    same = not len(squeezed) and np.array_equal(structure.switching_times(), part.path.switching)
    return None if same else structure


def with_best_modes(solver: MeshSolver, solved: Solved) -> Solved:
    """Go on beyond each surface that the path rests on, for as long as that costs less."""
    for _ in range(_MOVES):
        if not solved.converged:
            return solved
        for k, part, (modes, certain) in chain.from_iterable(
            ((k, part, other) for other in part.contacts.alternatives())
            for k, part in enumerate(solved.parts)
            if part.contacts
        ):
            noise = solver.tolerance * solved.cost_size * (0.01 if certain else 1)
            other = follow(solver, solved, k, replace(structure_of(part), modes=modes))
            if other and (other := at_rest(solver, other)).cost < solved.cost - noise:
                solved = other
                break
            if not solver.budget.left or (certain and not other):
                return solved.failed()
        else:
            return solved
    return solved.failed()
