"""Estimates of when compiling a traced function would take longer than calling it.

They count operations and read no clock, so the same solve always takes the same back end.
"""

from __future__ import annotations

from functools import cached_property
from itertools import chain

from optcontrol._core.errors import TracingError
from optcontrol.backends.bands import band_of
from optcontrol.graph.nodes import TooLargeError
from optcontrol.graph.traversal import ordered
from optcontrol.steppers.base import Stepper
from optcontrol.systems.equations import Equations

EAGER_STEPS = 256
"""Compiling an operation takes about as long as Python does to run it for this many steps."""

_MOST_OPERATIONS = 12_000  # about two seconds of compiling
_LOOP, _SHORTEST_LOOP = 20, 17  # the operations that a loop counts for, and its least length
# Products that the kernel's LU gets through while Python takes an implicit step, and while it runs
# one operation for one column of a Jacobian.
_PER_STEP, _PER_OPERATION = 2**21, 2**11


class Costs:
    def __init__(self, equations: Equations) -> None:
        self._equations = equations
        nodes = ordered([*equations.rates, *equations.events, *chain(*equations.resets)])
        self._sizes = [node.size for node in nodes if node.args]
        work = sum(_LOOP if size >= _SHORTEST_LOOP else 1 for size in self._sizes)
        self.compiles_slowly = work > _MOST_OPERATIONS

    def check(self, stepper: Stepper) -> None:
        """Refuse an implicit method whose matrices LAPACK or GMRES would solve sooner."""
        if stepper.traits.implicit and self._objection:
            raise TracingError(self._objection)

    @cached_property
    def _objection(self) -> str:
        size = self._equations.size
        if size**3 <= _PER_STEP:
            return ""
        try:
            _, pattern = self._equations.jacobian
        except TooLargeError as error:
            return str(error)
        lower, upper, _ = band_of(size, pattern)
        if size * lower * upper <= _PER_STEP + _PER_OPERATION * size * len(self._sizes):
            return ""
        return f"its Jacobian has {lower + upper + 1:,} diagonals, which numpy solves sooner"
