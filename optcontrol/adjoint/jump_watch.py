"""Noticing that a callable's field jumped at a time that the gradient would move.

Autograd gives the condition of a branch no derivative, so the gradient would lack the term for
that moving time. A kink needs no such term, and nor does a jump at a fixed time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optcontrol._core.autograd import differentiated
from optcontrol.adjoint.jump_search import Arc, Jump, Point, Rate, find_jump, moves, unevenly
from optcontrol.adjoint.probe import Probe
from optcontrol.adjoint.refusals import Refusal, jump_in_state, jump_in_time, refusing
from optcontrol.backends.continuity import detaches
from optcontrol.backends.interception import Replacing, uncompiled
from optcontrol.backends.operations import Scalar
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import Progress


class JumpWatch:
    """Searches each accepted step for a jump, while the field's functions do not rule one out."""

    def __init__(self, problem: Problem, probe: Probe) -> None:
        model = problem.model
        self._problem, self._layout = problem, model.layout
        self._probe, self._survey = probe, probe.survey
        self._t0, t1 = map(probe.column, problem.settings[:2])
        self._y0, self._span = self._rows(model.y0), (t1 - self._t0).abs().to(model.y0.dtype)
        self._largest = self._y0.abs()
        self._fastest = self._trend = torch.zeros_like(self._y0)
        self._last: Point | None = None
        self._refusals: dict[int, Refusal] = {}
        self._unjumped = torch.ones(len(self._y0), dtype=torch.bool, device=self._y0.device)

    @classmethod
    def if_needed(cls, problem: Problem, probe: Probe) -> JumpWatch | None:
        doubtful = probe.survey.may_jump or probe.survey.branches
        return cls(problem, probe) if doubtful and probe.repeatable else None

    def _rows(self, y: Tensor) -> Tensor:
        return y.detach().reshape(self._layout.rows, -1)

    def _field(self, segment: Scalar) -> Rate:
        rate = self._probe.field(segment)
        return lambda t, y: rate(t, y).detach()

    def __call__(self, before: Progress, after: Progress) -> None:
        """Take in one attempt at a step."""
        ops, probe, survey = self._layout.ops, self._probe, self._survey
        if not ops.any(after.steps > before.steps) or len(self._refusals) == self._layout.rows:
            return
        live = probe.differentiated or bool(survey.sources) or differentiated(before.y)
        # Checkpoints record no graph, so only a look can tell when a gradient first comes in.
        watched = live or differentiated(after.y) or not ops.recording
        if watched and survey.branches and not (survey.may_jump and live):
            with probe.aside():
                rate = probe.field(before.segment)
                survey.look(rate, probe.time(after.t, before.segment), after.y)
        if survey.may_jump and live:
            with probe.aside(), torch.no_grad():
                self._search(before, after)

    def _point(self, progress: Progress, segment: Scalar) -> Point:
        t, y = self._probe.time(progress.t, segment), self._rows(progress.y)
        return Point(t, y, self._field(segment)(t, y))

    def _search(self, before: Progress, after: Progress) -> None:
        rate, end = self._field(before.segment), self._point(after, before.segment)
        start = self._last or self._point(before, before.segment)
        least, epsilon = self._least(start, end), self._survey.epsilon
        # A chord may cut a corner that the path goes round, and a stiff step's cubic may stray.
        rows = self._unjumped & self._surprising(start, end, least)
        for curved in (False, True):
            jump = find_jump(rate, Arc(start, end, curved), rows, least, epsilon)
            if jump is None or not (reasons := self._reasons(rate, jump, least)):
                break
            rows = torch.zeros_like(rows)
            rows[list(reasons)] = True
        else:
            self._refuse(reasons, start)
        if self._layout.ops.any(after.segment != before.segment):
            arriving, end = end, self._point(after, after.segment)
            jump = Jump(self._unjumped, end.t, end.y, end.rate - arriving.rate)
            if (jump.size.abs() > least).any():
                self._refuse(self._reasons(self._field(after.segment), jump, least), arriving)
        self._last = end

    def _surprising(self, start: Point, end: Point, least: Tensor) -> Tensor:
        """The rows in which the field did not go on changing as in the step before."""
        h, change = (end.t - start.t).to(least.dtype), end.rate - start.rate
        expected, self._trend = self._trend * h, torch.where(h == 0, self._trend, change / h)
        return ~((change - expected).abs() <= least).all(-1)

    def _least(self, start: Point, end: Point) -> Tensor:
        """The smallest jump that counts: far more than rounding, even where terms cancel."""
        speed, epsilon = torch.fmax(start.rate.abs(), end.rate.abs()), self._survey.epsilon
        self._largest = torch.fmax(self._largest, end.y.abs())
        self._fastest = torch.fmax(self._fastest, speed)
        usual = torch.fmax(speed, torch.fmin(self._fastest, self._largest / self._span))
        noise = min(16 * epsilon, 1e-3) * speed.amax(-1, keepdim=True)
        return epsilon ** (1 / 3) * usual + noise + self._layout.ops.tiny

    def _reasons(self, rate: Rate, jump: Jump, least: Tensor) -> dict[int, str]:
        """Why there is no gradient, for each row whose jump moves with the state or a source."""
        survey, size = self._survey, _nonzero(self._largest)
        survey.look(rate, jump.t, jump.y)
        if not differentiated(self._problem.model.y0):  # setting off from a surface crosses nothing
            near = survey.epsilon**0.5
            gone = ((jump.y - self._y0).abs() > near * size).any(-1)
            later = (jump.t - self._t0).abs() > near * self._span
            jump = jump._replace(rows=jump.rows & (gone | later[:, 0]))
        sources = list(survey.sources.values())
        across, *ways = unevenly([size, *(_nonzero(x.detach().abs()) for x in sources)])

        def by_state(distance: float) -> Tensor:
            return rate(jump.t, jump.y + distance * across)

        def by_sources(distance: float) -> Tensor:
            with torch.enable_grad():
                moved = {id(x): x + distance * way for x, way in zip(sources, ways, strict=True)}
            return uncompiled(_Shifting(moved), rate, jump.t, jump.y)

        reasons = {}
        for shifted, reason in (by_sources, jump_in_time), (by_state, jump_in_state):
            for row in moves(jump, shifted, least, survey.epsilon).nonzero()[:, 0].tolist():
                reasons[row] = reason(float(jump.t[row]))
        return reasons

    def _refuse(self, reasons: dict[int, str], start: Point) -> None:
        self._refusals |= {row: Refusal(float(start.t[row]), text) for row, text in reasons.items()}
        self._unjumped = self._unjumped.clone()
        self._unjumped[list(reasons)] = False

    def guard(self, run: Run) -> Run:
        return refusing(run, self._problem, self._refusals, list(self._survey.sources.values()))


def _nonzero(size: Tensor) -> Tensor:
    """A zero shows no scale, so it takes that of its neighbours, or else 1."""
    most = size.amax(-1, keepdim=True) if size.numel() else size
    return torch.where(size > 0, size, torch.where(most > 0, most, 1.0))


class _Shifting(Replacing):
    """A source that the field detaches stays as it is."""

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if detaches(func):
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)
