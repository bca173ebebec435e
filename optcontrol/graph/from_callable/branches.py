"""Following a function down every path, and joining the results into selects.

A path that raises, or cannot be traced, becomes a fault: the compiled code reports if it is ever
taken, and the solve is then repeated in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.recording import TooManyPathsError, current
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    elementwise,
    read_only,
)
from optcontrol.graph.nodes import ONE, ZERO, Node, where

_MOST_PATHS, _MOST_IN_ALL = 128, 10_000  # through one call, and beyond the first in all calls
_NUMERIC = (Scalar, Array, int, float, complex, np.generic)
_SAMPLE = 16  # paths from which their number is foreseen
_TOO_MANY = (
    f"its branches on the time or the state make more than {_MOST_PATHS} paths; "
    "np.where, or a helper function for each branch, makes none"
)


class UnlikeResultsError(TracingError):
    """No select can join what two paths return."""


class _Outcome(NamedTuple):
    value: Held
    fault: Node
    error: Exception | None = None
    """Set if every path raised."""


def explore(call: Callable[[], Held]) -> Held:
    """Call a function once for each path. It must change nothing that outlives it."""
    recording = current.get()
    outer = recording.script, recording.trail, recording.decided, recording.fault
    occurrences, nodes, ranges, paths = recording.occurrences, recording.nodes, recording.ranges, 0
    recording.nodes = recording.nodes_of_next_call()

    def follow(script: list[bool]) -> _Outcome:
        nonlocal paths
        paths += 1
        recording.paths += bool(script)
        if paths > _MOST_PATHS or recording.paths > _MOST_IN_ALL:
            recording.exhausted = _TOO_MANY
        trail: list[Node] = []
        recording.script, recording.trail, recording.fault = script, trail, ZERO
        recording.decided, recording.occurrences = outer[2].copy(), {}
        recording.ranges = ranges.copy()
        try:
            outcome = _Outcome(call(), recording.fault)
        except TooManyPathsError:
            raise
        except Exception as error:
            recording.first_error = recording.first_error or error
            outcome = _Outcome(None, ONE, error)
        choices = script + [True] * (len(trail) - len(script))
        for k in reversed(range(len(script), len(trail))):
            # If each of the last branches has doubled the paths, so will the others.
            if (
                not script
                and _SAMPLE <= paths == 2 ** (len(trail) - 1 - k)
                and 2 ** len(trail) > _MOST_PATHS
            ):
                recording.exhausted = _TOO_MANY
            outcome = _joined(trail[k], outcome, follow([*choices[:k], False]))
        return outcome

    try:
        value, fault, error = follow([])
    finally:
        recording.script, recording.trail, recording.decided, recording.fault = outer
        recording.occurrences, recording.nodes, recording.ranges = occurrences, nodes, ranges
    if error:
        raise error
    if fault is not ZERO:
        recording.fault += fault
    return value


def _joined(mask: Node, yes: _Outcome, no: _Outcome) -> _Outcome:
    fault = yes.fault if yes.fault is no.fault else where(mask, yes.fault, no.fault)
    if yes.error or no.error:
        return _Outcome(no.value if yes.error else yes.value, fault, no.error and yes.error)
    return _Outcome(_selected(Scalar(mask), yes.value, no.value), fault)


def _overlap(items: Sequence[Held]) -> bool:
    """Whether a write to one of the arrays among them could change another."""
    cells = [x.cells for x in items if type(x) is Array] if len(items) > 1 else []
    return len({id(x if x.base is None else x.base) for x in cells}) < len(cells)


def _selected(mask: Scalar, a: Held, b: Held) -> Held:
    if a is b and not isinstance(a, float):
        return a
    if type(a) is type(b) and type(a) in (tuple, list) and len(a) == len(b):
        items = [_selected(mask, *pair) for pair in zip(a, b, strict=True)]
        return type(a)(map(read_only, items) if _overlap(a) or _overlap(b) else items)
    numeric = isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC)
    if not numeric or getattr(a, "shape", ()) != getattr(b, "shape", ()):
        raise UnlikeResultsError(
            "its branches on the time or the state return different kinds of value"
        )
    result = elementwise("where", np.where, mask, a, b)
    if type(result) is Scalar:
        result.python = any(
            x.python if type(x) is Scalar else not isinstance(x, np.generic) for x in (a, b)
        )
    elif any(type(x) is Array and x.is_read_only() for x in (a, b)):
        read_only(result)
    return result
