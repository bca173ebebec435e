"""What a gradient costs by forward sensitivities and by the adjoint, in arithmetic operations.

With n states, a field of F operations and a Runge–Kutta stage that spends S on each state, one
evaluation of a plain solve costs F + S n. Forward sensitivities repeat that for each of their
columns. The adjoint repeats it once for the tape. On the way back it reads the path, takes the
field and its transpose, and carries P more states, in as many steps and in more for each output.
"""

from __future__ import annotations

from typing import NamedTuple

from optcontrol.graph.traversal import ordered
from optcontrol.systems.equations import Equations

_STAGE = 12.0  # S: a multiplication and an addition for each of about six earlier stages
_INTERPOLATION = 16.0  # for each state, by a polynomial of degree 8
_REVERSE = 3.0  # the field and its transpose, in units of the field
_EVALUATIONS = 10.0  # in a step
_TRANSIENT = 30.0  # steps in which a stiff adjoint settles after an impulse
_PYTHON = 1e6  # the operations that would fit in the time of setting up the backward pass


class Work(NamedTuple):
    """Of a plain solve, in all its rows together."""

    steps: float
    outputs: float
    stiff: bool = False


def adjoint_is_cheaper(equations: Equations, parameters: int, by_state: bool, work: Work) -> bool:
    size, field = equations.size, _operations(equations)
    plain = field + _STAGE * size
    forward = work.steps * plain * (1 + parameters + size * by_state)
    back = _REVERSE * field + _INTERPOLATION * size + _STAGE * (size + parameters)
    steps_back = work.steps + work.outputs * (_TRANSIENT if work.stiff else 1.0)
    return work.steps * plain + steps_back * back + _PYTHON / _EVALUATIONS < forward


def _operations(equations: Equations) -> int:
    if _operations not in equations.cache:
        nodes = (x for x in ordered(equations.rates) if x.args and x.op not in ("take", "concat"))
        equations.cache[_operations] = sum(max(x.size, x.args[0].size) for x in nodes)
    count: int = equations.cache[_operations]
    return count
