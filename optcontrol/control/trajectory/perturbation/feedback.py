"""The neighbouring optimal feedback (Bryson and Ho, Applied Optimal Control, chapter 6)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np
from scipy.interpolate import PchipInterpolator

from optcontrol._core.spans import within_span
from optcontrol._core.types import ArrayLike, StateLike
from optcontrol.control.policies import times_and_states
from optcontrol.control.trajectory.collocation import mesh
from optcontrol.control.trajectory.collocation.single_mesh import transcribed
from optcontrol.control.trajectory.leg import Leg
from optcontrol.control.trajectory.nlp.iterate import Iterate
from optcontrol.control.trajectory.perturbation.neighbours import restarts
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.phase import Start
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.systems.ode import as_written

_GRADING = np.append(0, 3.0 ** np.arange(-13, 1))  # resolves however fast a disturbance decays
_BARRIER, _GIVE = 1e-13, 1e-14
_FIRST_SAMPLES, _HALVINGS, _ACCURACY = 17, 9, 1e-3
_LAST = 1e-3  # of the span, for which the gain is held: it has a pole at a final constraint


@dataclass(frozen=True, eq=False)
class NeighbouringFeedback:
    """The linear feedback that keeps a path optimal after a small disturbance.

    It is `u = u*(s) − K(s) (y − y*(s))`, which to first order is optimal near the path.

    Get one from `Optimum.feedback()`. Constraints that are active on the path stay active, so a
    saturated control has no gain. K is interpolated to 0.1%. It has a pole at a final condition, so
    it is held for the last thousandth of the span. With a free final time, the law keeps the path's
    own clock. There is none for a control that enters linearly, for a periodic problem, or for a
    path that meets a convex kink of the cost in the state.

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: u}, [u], x**2 + u**2, initial=[1], t_span=(0, 1))
    >>> oc.optimize(problem).feedback().gain(0).round(3)  # tanh 1
    array([[0.762]])
    """

    _leg: Leg = field(repr=False)
    _gains: PchipInterpolator = field(repr=False)

    @classmethod
    def of(cls, legs: Sequence[Leg], k: int) -> NeighbouringFeedback:
        """For phase k. The later ones count in what is optimal."""
        starts = []
        for start in restarts(legs)[k:]:
            _check(start, k)
            links = tuple(x._replace(phase=x.phase - k) for x in start.instance.links)
            starts.append(start._replace(instance=replace(start.instance, links=links)))
        first, last = starts[0].edges[[0, -1]]
        times, gains = _sampled(partial(_gain, starts), first, last - _LAST * (last - first))
        leg, n = legs[k], len(legs[k].stated.states)
        sizes, count = cast(Scales, starts[0].scales).variables, gains.shape[2]
        gains = (gains * sizes[count:, None] / sizes[:count])[..., :n]
        return cls(leg, PchipInterpolator(times + leg.delay, gains))

    @property
    def t_span(self) -> tuple[float, float]:
        return float(self._leg.edges[0]), float(self._leg.edges[-1])

    def gain(self, s: ArrayLike) -> np.ndarray:
        """K (…, m, n)."""
        return self._gains(np.minimum(within_span(s, *self.t_span), self._gains.x[-1]))

    def policy(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The controls (…, m) for states (…, n) or a dict of them, clipped to their bounds."""
        stated, instance = self._leg.stated, self._leg.instance
        s, y = times_and_states(s, y, self.t_span, len(stated.states), stated)
        rows, n = self._leg.points(s.ravel())[1], len(instance.problem.states)
        states, controls = (x.T.reshape(*s.shape, -1) for x in (rows[: y.shape[-1]], rows[n:-n]))
        controls = controls - np.einsum("...ij,...j", self.gain(s), y - states)
        return np.clip(controls, instance.lower[n:], instance.upper[n:])

    def __repr__(self) -> str:
        return "<NeighbouringFeedback from t = {:g} to {:g}>".format(*self.t_span)


def _check(start: Start, first: int) -> None:
    instance, switches = start.instance, start.instance.derived(Switches)
    if back := [x.name for x in instance.links if x.phase <= first]:
        raise ValueError(f"There is no feedback law, since {back[0]} ties the end to the past.")
    crossings = (
        switches.modes_along(instance, start.guess).crossings if switches.of_state.any() else ()
    )
    if len(crossings) > len(start.modes.crossings if start.modes else ()):
        raise ValueError(
            "The path meets a kink of the cost in the state, whose curvature this law cannot take "
            "in. Round the kink off, or use oc.lqr(oc.linearize(problem, ...)), which can."
        )


def _gain(starts: list[Start], now: float) -> np.ndarray:
    """−∂u/∂y in the scaled variables, by the optimality conditions of the problem that remains."""
    instance, edges, guess, _, switching, _ = first = starts[0]
    n, end = len(instance.problem.states), edges[-1]
    state = guess(np.array([now]))[:n].T.repeat(2, axis=0)
    edges = mesh.with_breakpoints(
        now + _GRADING * (end - now), edges[edges > now + 1e-4 * (end - now)]
    )
    rest = first._replace(
        instance=replace(instance, start=now, initial=state),
        edges=edges,
        guess=replace(cast(Moved, guess), start=now),
        switching=switching[switching > now + 1e-4 * (end - now)],
    )
    program = transcribed([rest, *starts[1:]], _BARRIER)[0]
    if any(linear := program.phases[0].terms.linear):
        raise ValueError(
            f"{as_written(instance.problem.controls[linear.index(True)])} enters linearly, so it "
            "answers a disturbance by switching at another time, and has no finite gain. Add a "
            "small cost on its square, or use oc.MPC."
        )
    with np.errstate(all="ignore"):
        at = Iterate(program, _BARRIER)
        at.linearize()
        at.pose()
        at.equations.factor(_GIVE)
    controls = program.phases[0].nodes.unknowns[n : len(instance.lower), 0]
    return -np.array([at.equations.response(k)[controls] for k in range(n)]).T


def _sampled(
    gain: Callable[[float], np.ndarray], start: float, end: float
) -> tuple[np.ndarray, np.ndarray]:
    """Halve each interval until the samples around it foretell the one in its middle."""
    times = np.linspace(start, end, _FIRST_SAMPLES)
    gains = np.array(list(map(gain, times)))
    middles, width = (times[1:] + times[:-1]) / 2, times[1] - times[0]
    for _ in range(_HALVINGS):
        new = np.array(list(map(gain, middles)))
        errors = abs(new - PchipInterpolator(times, gains)(middles)).max((1, 2))
        sizes = abs(new).max((1, 2)) + 0.1 * np.median(abs(gains).max((1, 2))) + _ACCURACY
        order = np.argsort(times := np.append(times, middles))
        times, gains, width = times[order], np.concatenate([gains, new])[order], width / 2
        middles = np.add.outer(middles[errors > _ACCURACY * sizes], [-width / 2, width / 2]).ravel()
        if not len(middles):
            break
    return times, gains
