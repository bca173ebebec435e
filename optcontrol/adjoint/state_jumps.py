"""Noticing that a symbolic field jumped as the state crossed a surface.

The condition of a branch has no derivative, so a gradient would lack the term for the moving time
of the crossing. A field that only has a kink there needs no such term.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp
import torch

from optcontrol._core.arrays import to_host
from optcontrol.adjoint.refusals import jump_in_state
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.program import Program
from optcontrol.integrate.dispatch import run_on
from optcontrol.integrate.events import Event
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Records
from optcontrol.systems.jumps import Switch, switches_in
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.symbolic import SymbolicEquations

_FAR, _NEAR = 1e-6, 1e-9  # distances from the surface, relative to the state


def refuse_state_jumps(problem: Problem, backend: str) -> None:
    """Solve again with the surfaces as events, and compare the field on their two sides."""
    model = problem.model
    if not isinstance(model, SymbolicModel) or model.calls_python:
        return
    switches, watching = _surfaces(model.equations)
    if not switches:
        return
    events = [*model.events, *map(Event, watching.events[len(model.events) :])]
    kinds = tuple(map(Event.kind, events))
    plan = problem.plan._replace(keep_steps=False, has_times=False, dense=False, events=kinds)
    watched = replace(model, equations=watching, events=events)
    with torch.no_grad():
        found = run_on(backend, problem._replace(model=watched, plan=plan), None).events
    if found is None:
        return
    for index, switch in enumerate(switches, len(model.events)):
        chosen = found.scalars[:, 0] == index
        crossings = Records(found.rows[chosen], found.scalars[chosen], found.vectors[chosen])
        for t in crossings.scalars[_jumps(problem, model, switch, crossings), 1]:
            raise ValueError(jump_in_state(t, f"it switches on {switch.argument}"))


def _surfaces(equations: SymbolicEquations) -> tuple[list[Switch], SymbolicEquations]:
    """The switches that follow the state and may be jumps, and equations with them as events."""
    if _surfaces not in equations.cache:
        switches = [
            switch
            for switch in dict.fromkeys(s for rate in equations.rates for s in switches_in(rate))
            if not switch.continuous and switch.argument.has(*equations.states)
        ]
        zeros = [sp.sin(sp.pi * s.argument) if s.periodic else s.argument for s in switches]
        watching = replace(equations, events=(*equations.events, *zeros))
        equations.cache[_surfaces] = switches, watching
    return equations.cache[_surfaces]


def _jumps(
    problem: Problem, model: SymbolicModel, switch: Switch, crossings: Records
) -> np.ndarray:
    """Where the change in the field across the surface does not shrink with the distance."""
    equations, graph, rows = model.equations, model.equations.graph, crossings.rows
    t, y = crossings.scalars[:, 1], to_host(crossings.vectors[:, 0])
    inputs = [
        t,
        *(np.broadcast_to(model.by_row(x), model.layout.rows)[rows] for x in equations.parameters),
    ]
    if problem.segments:
        own = Segments(problem.segments.table[rows % len(problem.segments.table)])
        inputs += [*own.table[np.arange(len(rows)), np.int64(own.entered(t, False)), 2:].T]
    columns = [x[:, None] for x in inputs]
    size = abs(y) + abs(to_host(model.y0).reshape(-1, y.shape[1])[rows])
    size += 1e-3 * size.max(1, keepdims=True) + FLOAT64.tiny
    with np.errstate(all="ignore"):
        normal = Program(
            gradients(from_sympy([switch.argument], equations.inputs), graph.states)[0]
        )
        across = size * np.sign(FLOAT64.vector(normal, y, columns))
        rates = [
            FLOAT64.vector(graph.rate, y + distance * across, columns)
            for distance in (_FAR, -_FAR, _NEAR, -_NEAR)
        ]
        far, near = abs(rates[0] - rates[1]), abs(rates[2] - rates[3])
        return (near > 0.5 * far + _NEAR * abs(rates[2])).any(1)
