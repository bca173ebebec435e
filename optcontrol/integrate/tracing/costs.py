"""Estimates of when compiling a traced function would take longer than calling it.

They count operations and read no clock, so the same solve always takes the same back end.
"""

from __future__ import annotations

from functools import cached_property
from itertools import chain

from optcontrol._core.errors import TracingError
from optcontrol.graph.nodes import TooLargeError
from optcontrol.graph.traversal import ordered
from optcontrol.steppers.base import Stepper
from optcontrol.systems.equations import Equations

EAGER_STEPS = 256
"""Compiling an operation takes about as long as Python does to run it for this many steps."""

_MOST_OPERATIONS = 12_000  # about two seconds of compiling
_LOOP, _SHORTEST_LOOP = 20, 17  # the operations that a loop counts for, and its least length


class Costs:
    def __init__(self, equations: Equations) -> None:
        self._equations = equations
        nodes = ordered([*equations.rates, *equations.events, *chain(*equations.resets)])
        sizes = [node.size for node in nodes if node.args]
        work = sum(_LOOP if size >= _SHORTEST_LOOP else 1 for size in sizes)
        self.compiles_slowly = work > _MOST_OPERATIONS

    def check(self, stepper: Stepper) -> None:
        """Refuse an implicit method whose Jacobian is too large to derive."""
        if stepper.traits.implicit and self._objection:
            raise TracingError(self._objection)

    @cached_property
    def _objection(self) -> str:
        try:
            self._equations.jacobian  # noqa: B018
        except TooLargeError as error:
            return str(error)
        return ""
