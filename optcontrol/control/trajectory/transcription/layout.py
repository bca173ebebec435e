"""Where the unknowns and the constraints of one phase lie in its nonlinear program."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.transcription.polynomials import DEGREE
from optcontrol.control.trajectory.transcription.terms import Differentiated, Terms


class Places(NamedTuple):
    """The unknowns and the rows that some terms involve, with a column for each of their points.

    Row 0 is the objective, and row k + 1 is constraint k.
    """

    terms: Differentiated
    unknowns: np.ndarray
    rows: np.ndarray

    @property
    def jacobian(self) -> np.ndarray:
        rows, variables = self.terms.jacobian
        return np.stack([self.rows[rows], self.unknowns[variables]]).reshape(2, -1)

    @property
    def hessian(self) -> np.ndarray:
        return self.unknowns[self.terms.hessian].reshape(2, -1)


class Layout:
    """It depends on no time or value, so a mesh of the same size can use it again.

    The unknowns are the intervals' windows, which overlap in the states at the edges, then the
    slacks at the end, the final time if that is `free`, and the switching times.
    """

    def __init__(
        self,
        problem: ControlProblem,
        terms: Terms,
        free: bool,
        switching: int,
        owners: tuple[int, ...],
        turns: tuple[int, ...],
    ) -> None:
        """`owners` are those of `FreeTimes`, end to end, and `turns` the indices of the angles."""
        n, count = len(problem.states), len(owners) // 2
        self._n, self._count, self._width = n, count, terms.width
        self._stride = stride = terms.width - n
        in_windows, per_node = n + count * stride, terms.node.count - 1
        untimed = in_windows + len(terms.end_slacks.inputs)
        self.size = untimed + free + switching
        self.times = slice(untimed, None)
        self.windows = np.arange(terms.width + terms.timed)[:, None] + stride * np.arange(count)
        self.windows[terms.width :] = (
            untimed + np.reshape(owners, (2, -1))[: terms.timed] - 1 + free
        )

        by_interval = np.arange(count * DEGREE * per_node).reshape(count, DEGREE, per_node)
        rows = by_interval.T.reshape(per_node, -1)
        final = rows.size + np.arange(terms.end.count - 1)
        at_nodes = self.windows[terms.places].reshape(len(terms.places), -1)
        at_end = np.arange(in_windows - n, untimed + free)[:, None]
        self.nodes = Places(terms.node, at_nodes, np.vstack([np.zeros_like(rows[0]), rows + 1]))
        self.end = Places(terms.end, at_end, np.append(0, final + 1)[:, None])
        self.rows = np.append(self.nodes.rows, self.end.rows)
        self.defects = rows[:n]
        self.states = self.windows[np.column_stack([np.arange(n), terms.places[:n]])]
        """(states, the left edge and the nodes, intervals)."""

        before_times = len(terms.places) - terms.timed
        self.slacks = (
            (terms.slacks, at_nodes[before_times - len(terms.slacks.inputs) : before_times]),
            (terms.end_slacks, at_end[n : len(at_end) - free]),
        )
        self.positive = np.concatenate([x[own.of_norms].ravel() for own, x in self.slacks])
        """The unknowns that must stay strictly above zero."""
        self.strict = bool(self.positive.size or terms.end_slacks.inputs)
        """Whether no bound may be relaxed, since a slack would then divide by zero or cheat."""
        curved = [
            k + sum(terms.linear[: k - n])
            for k, linear in enumerate(terms.linear, n)
            if not (linear or k in turns)
        ]
        self.curved = at_nodes[curved].reshape(-1, DEGREE, count).mT
        """The unknowns (controls, intervals, nodes) of those that are no lines or angles."""

        along, last = rows[n + terms.equalities :], final[len(problem.final_equalities) :]
        self.inequalities, self.stated = np.zeros((2, rows.size + len(final)), bool)
        """Which constraints are inequalities, and which of those are the problem's own."""
        self.inequalities[along] = self.inequalities[last] = True
        self.stated[along[: len(problem.path_inequalities)]] = True
        self.stated[last[: len(problem.final_inequalities)]] = True

        self.nonlinear = np.hstack([self.nodes.jacobian, self.end.jacobian])
        """The rows and columns of the terms' slopes. Those of the differences follow them."""
        defects = self.defects.reshape(n, DEGREE, 1, count)
        linear = np.reshape(np.broadcast_arrays(defects + 1, self.states[:, None]), (2, -1))
        self.jacobian = np.hstack([self.nonlinear, linear])
        self.hessian = np.hstack([self.nodes.hessian, self.end.hessian])

    def order(self, unknowns: int, rows: int) -> np.ndarray:
        """That of elimination, if the unknowns and the constraints are numbered from these on.

        It runs back from the end, as Riccati's equation does. Each state goes with its defect.
        """
        n, count, timed = self._n, self._count, self.windows[self._width :]
        pairs = self.states[:, 1:] + unknowns, self.defects.reshape(n, DEGREE, -1) + rows
        stages = np.vstack(
            [
                self.nodes.rows[1 + n :].reshape(-1, count) + (rows - 1),
                np.stack(pairs, axis=2).reshape(-1, count),
                self.windows[n : self._width - DEGREE * n] + unknowns,
            ]
        )
        first = np.zeros(self.size, int)  # the first interval that an unknown enters
        first[timed] = count
        for times in timed:
            np.minimum.at(first, times, np.arange(count))
        first[self.end.unknowns] = 0
        others = np.append(np.arange(n + count * self._stride, self.size), np.arange(n))
        chain = np.insert(stages.T[::-1], (count - first[others]) * len(stages), others + unknowns)
        return np.append(self.end.rows[1:, 0] + (rows - 1), chain)


def recent_layouts(problem: ControlProblem) -> Callable[..., Layout]:
    """Makes a problem's layouts, and keeps the last few."""
    return lru_cache(maxsize=4)(partial(Layout, problem))
