"""What value functions, regulators and Pontryagin's minimiser share as feedback laws."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from optcontrol._core.arrays import by_label, to_host
from optcontrol._core.spans import within_span
from optcontrol._core.types import ArrayLike, StateLike
from optcontrol.control.statement import ProblemStatement, Values
from optcontrol.systems.ode import ODE, as_written
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    import sympy as sp

Policy = Callable[[ArrayLike, np.ndarray], np.ndarray]


def closed_loop(
    problem: ProblemStatement, system: ODE, values: Values, policy: Policy
) -> dict[sp.Expr, float | Signal | Feedback]:
    """The `params` with which `solve` runs `system` under a policy that gives all the controls."""
    laws = {u: Feedback(partial(_control, policy, k)) for k, u in enumerate(problem.controls)}
    given = {as_written(x): value for x, value in (values | laws).items()}
    return {x: given[x] for x in system.parameters}


def _control(policy: Policy, k: int, t: ArrayLike, y: np.ndarray) -> np.ndarray:
    return policy(np.reshape(t, y.shape[:-1]) if np.ndim(t) else t, y)[..., k]


def ordered_states(problem: ProblemStatement, y: StateLike) -> np.ndarray:
    """States that are given by label or by position, as an array (…, n)."""
    labelled = by_label(y)
    if not isinstance(labelled, Mapping):
        return to_host(cast(ArrayLike, labelled), "y")
    given = problem.by_state(labelled)
    if missing := [x for x in problem.states if x not in given]:
        raise ValueError(f"There is no value for the state {missing[0]}.")
    return np.stack(np.broadcast_arrays(*(to_host(given[x], "y") for x in problem.states)), -1)


def times_and_states(
    s: ArrayLike,
    y: StateLike,
    t_span: tuple[float, float],
    size: int,
    problem: ProblemStatement | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Check the arguments of a value function, and broadcast them to (…) and (…, n)."""
    y = to_host(cast(ArrayLike, y), "y") if problem is None else ordered_states(problem, y)
    s, y = within_span(s, *t_span), np.atleast_1d(y)
    if y.shape[-1] != size:
        raise ValueError(f"y has shape {y.shape}, but its last axis must hold the {size} states.")
    batch = np.broadcast_shapes(s.shape, y.shape[:-1])
    return np.broadcast_to(s, batch), np.broadcast_to(y, (*batch, size))
