"""Refusing dynamics that jump with a state or a control, which no derivative tells of."""

from __future__ import annotations

import numpy as np

from optcontrol.control.argmin import spread
from optcontrol.control.mpc.transcription.horizon import parameters_at
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Values
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze, natural_modes
from optcontrol.systems.ode import as_written

_PAIRS, _BISECTIONS = 128, 50
_JUMP = 1e-3  # of the rate. Less, as between two rounded fits, is only an error of the model
_OFTEN = 0.1  # of the places. At a few the rate is near zero, and any difference is large


class Jumps:
    """The switches of a problem's rates that a state or a control throws, other than kinks."""

    def __init__(self, problem: ControlProblem, horizon: float) -> None:
        self._problem, self._variables = problem, (*problem.states, *problem.controls)
        self._times = problem.t_span[0] + np.linspace(0, horizon, _PAIRS)
        symbols = (problem.time, *self._variables, *problem.parameters)
        rates = from_sympy(problem.rates, symbols)
        self._varying = range(1, 1 + len(self._variables))
        switches = freeze(rates, self._varying, len(symbols)).switches
        natural = natural_modes(switches)
        modes = (Program([natural[x.mode]]) for x in switches if not x.kink)
        self._modes = [x for x in modes if not x.reads.isdisjoint(self._varying)]
        self._rates = Program(rates)

    def refuse(self, values: Values) -> None:
        for mode in self._modes:
            with np.errstate(all="ignore"):
                jumps = self._across(mode, values)
            if len(jumps) and (shares := jumps.mean(0)).max() > _OFTEN:
                causes = (x for k, x in enumerate(self._variables, 1) if k in mode.reads)
                raise ValueError(
                    "MPC needs continuous dynamics, but the rate of "
                    f"{as_written(self._variables[shares.argmax()])} jumps with "
                    f"{' and '.join(str(as_written(x)) for x in causes)}. Smooth it, as "
                    "sp.tanh(v / 0.01) does sp.sign(v), or set bounds that keep clear of the jump. "
                    "The plant in simulate may keep it."
                )

    def _across(self, mode: Program, values: Values) -> np.ndarray:
        """Whether each rate jumps, at each place within the bounds where the switch is found.

        One does if it differs as much across a narrow bracket as across a far wider one.
        """
        parameters = parameters_at(values.values(), self._times)

        def at(program: Program, points: np.ndarray) -> np.ndarray:
            return evaluate(program, [self._times, *points.T, *parameters])

        left = spread(*self._problem.box(values), _PAIRS)
        right = np.random.default_rng(0).permuted(left, axis=0)
        first, reach = at(mode, left), (right - left) * 2.0 ** (10 - _BISECTIONS)
        crosses = abs(first - at(mode, right))[:, 0] > 0
        for _ in range(_BISECTIONS):
            same = at(mode, middle := (left + right) / 2) == first
            left, right = np.where(same, middle, left), np.where(same, right, middle)
        before, after = at(self._rates, left), at(self._rates, right)
        wider = abs(at(self._rates, right + reach) - at(self._rates, left - reach))
        return (abs(after - before) > np.maximum(_JUMP * abs(before), wider / 2))[crosses]
