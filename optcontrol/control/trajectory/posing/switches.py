"""The switches that a path can throw, and the mode of each as a function of time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.path import Path, evenly, magnitudes
from optcontrol.control.trajectory.posing.graphs import Curve, Graphs, Sampler
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.graph.nodes import Node, apply, number, where
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import inputs_read, substituted
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.features import Features
from optcontrol.nonsmooth.switches import Switch, freeze

_CELLS = 512
_BAND = 1e-6  # of a variable's range. This near to a surface, a path is on it
_JUMP = 1e-4  # of a term's size. To ignore a smaller one costs its square


class Modes(NamedTuple):
    """`values` has a row for each switch, and a column for each cell between the `borders`."""

    borders: np.ndarray
    values: np.ndarray
    of_state: np.ndarray
    """Which surfaces no control enters. The others can change mode from one node to the next."""

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return self.values[:, np.searchsorted(self.borders[1:-1], times)]

    @property
    def crossings(self) -> np.ndarray:
        """The times at which the state passes through a surface."""
        return self.borders[1:-1][np.diff(self.values[self.of_state]).any(0)]


class Switches:
    """Those of some terms, by default all along the path. Their modes follow the other inputs."""

    def __init__(
        self, problem: ControlProblem, terms: Sequence[Node] = (), timed: bool = False
    ) -> None:
        """If `timed`, the time is a variable too, as a free final time is."""
        graphs = problem.derived(Graphs)
        variables = range(len(graphs.variables) + timed)
        self._count, self._terms = len(graphs.inputs), Program(graphs.along)
        self.frozen, switches = freeze(terms or graphs.along, variables, self._count)
        self._natural: dict[Node, Node] = {}
        self._arguments = []
        for switch in switches:
            self._arguments += substituted([switch.argument], self._natural)
            x = self._arguments[-1]
            self._natural[switch.mode] = switch.natural(x) if switch.op else number(x > 0)
        self.modes = [switch.mode for switch in switches]
        self.sides = list(map(_side, switches))
        """Negative while the path is on the side of each surface that its mode is for."""
        controls = graphs.variables[len(problem.states) :]
        self.of_state = np.array([inputs_read([x]).isdisjoint(controls) for x in self.sides], bool)
        """Which surfaces no control enters."""
        self.jumps = np.array([not switch.kink for switch in switches], bool)
        """Which may be more than a kink."""
        self._slacks = np.zeros(-min(inputs_read(self.frozen) | {0}))
        self._programs = (
            Program([*self._natural.values()]),
            Program(self.sides),
            Program(self.frozen[: 1 + len(problem.states)]),
        )

    def modes_at(self, columns: np.ndarray) -> np.ndarray:
        return np.nan_to_num(evaluate(self._programs[0], [*columns]).T)

    def sides_at(self, columns: np.ndarray, modes: np.ndarray) -> np.ndarray:
        return np.moveaxis(evaluate(self._programs[1], [*columns, *modes]), -1, 0)

    def jumps_between(self, columns: np.ndarray, modes: np.ndarray) -> np.ndarray:
        """Whether the cost or a rate jumps between neighbouring points, as their modes differ.

        It does not if the branches agree at one of the two, as they do on a kink.
        """
        own, after, before = (
            evaluate(self._programs[2], [*columns, *np.roll(modes, k, 1), *self._slacks])
            for k in (0, -1, 1)
        )
        steps = np.minimum(abs(after - own)[:-1], abs(before - own)[1:])
        return (steps > 10 * _JUMP * abs(own).max(0)).any(1)

    def modes_along(self, instance: Instance, path: Path) -> Modes:
        """Where the path is on a surface, it keeps the mode that it had, or will first have."""
        times, *beside = self._beside(instance, path)
        modes, others = map(self.modes_at, beside)
        clear = modes == others
        latest = np.where(clear, np.arange(len(times)), clear.argmax(1)[:, None])
        modes = np.take_along_axis(modes, np.maximum.accumulate(latest, axis=1), 1)
        return Modes(times, modes[:, :-1], self.of_state)

    def jump_met(self, instance: Instance, path: Path) -> float | None:
        """The first time at which the path is on a surface where a term jumps with the state.

        The costate jumps there too, so Hamilton's equations alone do not give a minimum.
        """
        if not (watched := self.jumps & self.of_state).any():
            return None
        times, here, there = self._beside(instance, path)
        controls = slice(len(instance.problem.states), len(instance.lower))
        there[controls] = here[controls]
        met = (self.modes_at(here) != self.modes_at(there))[watched].any(0)
        terms, others = (evaluate(self._terms, [*x]) for x in (here, there))
        met &= (abs(terms - others) > _JUMP * np.fmax.reduce(abs(terms))).any(1)
        return float(times[met.argmax()]) if met.any() else None

    def are_harmless(self, instance: Instance, path: Path) -> bool:
        """Whether the path meets no jump and rests on no kink, so that slopes can judge it."""
        times = evenly(path, _CELLS)
        here, there = (self.modes_at(x(times)) for x in self._shifted(instance, path))
        on = here != there
        return not (on[:, 1:] & on[:, :-1]).any() and self.jump_met(instance, path) is None

    def _beside(self, instance: Instance, path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Times that resolve each crossing, and the inputs just to either side of the path then."""
        edges, curves = np.union1d(evenly(path, _CELLS), path.edges), self._shifted(instance, path)
        times = np.union1d(*(self._sampler(curve, edges, np.empty(0)) for curve in curves))
        return times, curves[0](times), curves[1](times)

    def _shifted(self, instance: Instance, path: Path) -> list[Curve]:
        """Each variable is shifted by another amount, which parts crossings that coincide."""
        rows = path(evenly(path, _CELLS))[: len(instance.lower)]
        shift = _BAND * (np.ptp(rows, axis=1) + 1e-2 * magnitudes(rows))
        shift = (shift / np.sqrt(np.arange(len(rows)) + np.pi))[:, None]
        return [partial(instance.along, path, shift=x) for x in (shift, -shift)]

    @cached_property
    def _sampler(self) -> Sampler:
        def may_switch(features: Features, mode: Node, argument: Node) -> Node:
            first, last = features.ends(argument)
            dips = features.hidden(argument) > 0.1 * (abs(first) + abs(last))
            return (features(mode).width > 0) & (dips | apply("ne", *features.ends(mode)))

        pairs = list(zip(self._natural.values(), self._arguments, strict=True))
        return Sampler(self._count, 0, lambda features: [may_switch(features, *x) for x in pairs])


def _side(switch: Switch) -> Node:
    """Unlike the switch's margin, it is smooth."""
    x, mode = switch.argument, switch.mode
    if switch.op and (cell := OPERATIONS[switch.op].cell):
        low, high = cell(mode, *switch.others)
        return where(x - low < np.inf, x - low, 1) * where(high - x < np.inf, x - high, -1)
    return (1 - 2 * mode) * x
