"""What `solve` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optcontrol._core.arrays import is_tensor, to_host
from optcontrol._core.errors import Status
from optcontrol._core.summary import summary
from optcontrol.integrate.output.dense import DenseOutput
from optcontrol.integrate.output.sensitivities import Sensitivities
from optcontrol.integrate.posing.models import Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Records, Run

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

    from optcontrol._core.types import Array, ArrayLike, Key, Span, State

# The values of the arguments decide these types: a tensor among the parameters makes tensors, and
# an array there makes a batch. A union would have every script narrow each result before use.
Values: TypeAlias = Any
"""A numpy array, or a tensor if any input was one."""
States: TypeAlias = Any
"""`Values` shaped like y0, after any leading axes. A tuple of them if y0 was a tuple."""
PerRow: TypeAlias = Any
"""One number for a single trajectory, and an array with the batch's shape for a batch."""

_COUNTS = attrgetter("status", "steps", "rejected", "evaluations", "jacobians", "factorizations")
_ITEM = methodcaller("item")
_STATUSES = {int(status): status for status in Status}


@dataclass(frozen=True)
class Stats:
    """The work that a solve did. Counts are per row: integers, or arrays with the batch's shape.

    >>> stats = oc.solve(lambda t, y: -y, (0, 1), 1.0, method="rk4", dt=0.25).stats
    >>> int(stats.steps), stats.methods
    (4, ('rk4',))
    """

    steps: PerRow
    """The accepted steps."""
    rejected: PerRow
    """The attempts that were thrown away."""
    evaluations: PerRow
    """Every call of the field, also those for a Jacobian by differences or by autograd."""
    methods: tuple[str, ...]
    """The steppers used, in order. A batch names each once."""
    backend: str
    """What ran the steps, such as "llvm", "numpy" or "torch"."""
    jacobians: PerRow = 0
    """The Jacobians that were formed."""
    factorizations: PerRow = 0
    """The linear systems prepared by an implicit method: for `radau5`, two at a time."""
    eager_reason: str | None = None
    """Why a function of numpy arrays was not compiled, with its line."""
    jacobian_evaluations: PerRow = 0
    """Those of `evaluations` that made Jacobians. Compiled code has exact ones, and needs none."""
    gradient: str | None = None
    """How autograd's derivatives come: "forward", "adjoint", "backpropagation" or "checkpoint"."""


@dataclass(frozen=True, eq=False)
class Solution:
    """The times, states and events that `solve` found.

    `y[k]` is the state at `t[k]`, and NaN in a row that ended before then.

    `sol[x]` is any sympy expression along the way, and `sol[x, v]` a tuple of them. With
    `dense=True`, `sol(s)` is the state at any times s. `t_final`, `y_final` and `status` are per
    row. To sympy, `x.diff(t)` is 0 unless x is a function of t. `sol[X]` has a matrix's axes last,
    and a column comes as a vector.

    `t` repeats a value at a reset, and during a transient shorter than the rounding of the time.

    >>> x = sp.Symbol("x")
    >>> sol = oc.solve(oc.ODE({x: -x}), (0, 1), [1], t_eval=[0, 1])
    >>> sol[x**2].round(4), sol.success
    (array([1.    , 0.1353]), True)
    """

    t: Values
    """The output times (k,), or (k, *batch) for the ends of a span that differs by row."""
    y: States
    """The states at those times, (k, *y0.shape)."""
    t_final: PerRow
    """The time at which each row stopped."""
    y_final: States
    """The state in which each row stopped."""
    status: PerRow
    """Why each row stopped: a `Status`, or for a batch an array of their integer values."""
    stats: Stats
    """The work that it took."""
    t_events: list[Values]
    """For each event, the times at which it happened."""
    y_events: list[States]
    """For each event, the states at those times."""
    event_rows: list[np.ndarray]
    """For each event, the rows of the flattened batch in which it happened."""
    _model: Model = field(repr=False)
    _dense: DenseOutput | None = field(repr=False)
    _sensitivities: Sensitivities | None = field(default=None, repr=False)

    @property
    def success(self) -> bool:
        """Whether every row reached its end or a terminal event."""
        return bool(np.all(self.status >= 0))

    def __getitem__(self, expression: Key | Sequence[Key]) -> Values:
        if isinstance(expression, tuple | list):
            return tuple(self[item] for item in expression)
        return self._model.evaluate(expression, self.t, self.y)

    def __call__(self, times: ArrayLike) -> States:
        if self._dense is None:
            raise ValueError("Solve with dense=True to evaluate the solution at any time.")
        return self._dense(times)

    def sensitivity(self, of: object, by: Key | int | tuple[int, ...]) -> Values:
        """The derivative of `of` at the times `t`, by one of the solve's `sensitivities`.

        `of` is a sympy expression, an index into a callable's state, or `...` for the whole state.
        For an `ODE`, `by` is a symbol, an array of them or a name.
        The result is shaped as its values are, and then as `by` if that is an array.
        """
        if self._sensitivities is None:
            raise ValueError(f"Solve with sensitivities=[{by!r}] to differentiate by it.")
        return self._sensitivities.read(self._model, self.t, self.y, of, by)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": self._model.for_reading()}

    def __repr__(self) -> str:
        parts = self.y if isinstance(self.y, tuple) else (self.y,)
        shapes = " and ".join(str(tuple(part.shape)) for part in parts)
        codes, counts = np.unique(self.status, return_counts=True)
        endings = {Status(code).name: count for code, count in zip(codes, counts, strict=True)}
        single = np.ndim(self.status) == 0
        steps = f"{'' if single else 'up to '}{np.max(self.stats.steps, initial=0)}"
        return summary(
            f"Solution with y of shape {shapes}",
            status=", ".join(endings) if single else endings,
            final_time=self.t_final if single else None,
            final_state=self.y_final if single else None,
            events=", ".join(str(len(rows)) for rows in self.event_rows) or None,
            steps=f"{steps} of {' then '.join(self.stats.methods)} on {self.stats.backend}",
            not_compiled=self.stats.eager_reason,
        )

    def plot(self, *expressions: Key, ax: Axes | None = None) -> Axes:
        """Draw the states, or the given expressions, against time."""
        from optcontrol.integrate.output.plotting import plot_solution

        return plot_solution(self, self._model, expressions, ax)


def assemble(problem: Problem, run: Run, t_span: Span) -> Solution:
    """Give a run the user's shapes. Its states are already arrays of the user's kind."""
    model = problem.model
    layout, ops, batch = model.layout, model.layout.ops, model.layout.batch
    t, y = outputs(problem, run)
    if ops.recording:
        t = _with_gradient(problem, t, t_span)
    status, steps, rejected, evaluations, jacobians, factorizations = (
        [x.astype(int, copy=False).reshape(batch) for x in _COUNTS(run)]
        if batch
        else map(int, map(_ITEM, _COUNTS(run)))
    )
    dense, calls = None, run.jacobian_evaluations
    if problem.plan.dense:
        y0 = model.y0.reshape(run.y.shape)
        jumps = any(kind.resets for kind in problem.plan.events)
        ends = problem.settings.t0, to_host(run.t)
        dense = DenseOutput.of(layout, run.pieces, y0, *ends, jumps, run.derivatives)
    return Solution(
        t,
        layout.unpack(y, (len(t), *batch)),
        run.t.item() if ops.xp is np and not batch else ops.precise(run.t).reshape(batch),
        layout.unpack(run.y),
        status if batch else _STATUSES[status],
        Stats(
            steps,
            rejected,
            evaluations,
            run.methods,
            run.backend,
            jacobians,
            factorizations,
            run.eager_reason,
            0 if calls is None else calls.astype(int).reshape(batch) if batch else int(calls[0]),
            run.gradient,
        ),
        *_events(model, run),
        model,
        dense,
        problem.variables and Sensitivities(problem.variables, run.sensitivities),  # type: ignore[arg-type]
    )


def outputs(problem: Problem, run: Run) -> tuple[Array, Array]:
    """The output times, and the states (times, rows, n)."""
    layout, y0, (t0, t1) = problem.model.layout, problem.model.y0, problem.settings[:2]
    ops, join = layout.ops, layout.ops.xp.concatenate
    if problem.plan.keep_start and run.path is not None:
        y0 = run.path.vectors[np.argsort(run.path.rows), 0]
    elif run.path is not None:
        t, y = ops.precise(run.path.scalars[:, 0]), run.path.vectors
        if not ops.recording:
            return t, y
        y0 = y[0] if problem.model.mass_matrix else y0
        # The two ends carry the derivatives by the span.
        before_the_end = join([y0.reshape(1, *run.y.shape), y[1:]])[:-1]
        return join([t[:-1], ops.precise(run.t)]), join([before_the_end, run.y[None]])
    if problem.times is not None and run.grid is not None:
        return ops.precise(problem.times), run.grid
    end = run.y
    if run.status.any() if layout.batch else run.status.item():
        early = to_host(run.t) != t1
        end = ops.where(ops.array(early[:, None], bool), np.nan, end)
    if problem.times is not None:
        return ops.precise(problem.times), end[None] if len(problem.times) else end[None][:0]
    ends = np.stack(np.broadcast_arrays(t0, t1))
    return ops.precise(ends.reshape(2, *layout.batch) if ends.ndim > 1 else ends), join(
        [y0.reshape(1, *end.shape), end[None]]
    )


def _with_gradient(problem: Problem, t: Array, t_span: Span) -> Array:
    """Tie the output times to the tensors that they came from."""
    ops = problem.model.layout.ops

    def shift(given: Any) -> Any:
        moves = is_tensor(given) and given.requires_grad
        return ops.precise(given - given.detach()) if moves else 0.0

    if problem.times is not None:
        return t + shift(problem.options.t_eval)
    start, end = map(shift, t_span)
    if not (is_tensor(start) or is_tensor(end)):
        return t
    if problem.plan.keep_steps:  # the end is the run's, which an event may have moved
        return ops.xp.concatenate([t[:1] + start, t[1:]]) if len(t) > 1 else t
    return ops.xp.stack([t[0] + start, t[1] + end])


def _events(model: Model, run: Run) -> tuple[list[Array], list[State], list[np.ndarray]]:
    if not (model.events and model.reported_events):
        return [], [], []
    layout = model.layout
    records = run.events or Records(np.empty(0, int), np.empty((0, 2)), run.y[:0, None])
    times = layout.ops.precise(
        records.scalars[:, 1] if run.event_times is None else run.event_times
    )
    by_row = np.argsort(records.rows, kind="stable")
    chosen = [by_row[records.scalars[by_row, 0] == k] for k in range(model.reported_events)]
    return (
        [times[index] for index in chosen],
        [layout.unpack(records.vectors[index, 0], (len(index),)) for index in chosen],
        [records.rows[index] for index in chosen],
    )
