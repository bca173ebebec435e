"""What is read from the solution of an initial or a boundary value problem."""

from __future__ import annotations

from typing import Any, Protocol

from optcontrol._core.types import Array, Key


class Trajectory(Protocol):
    """`y[k]` is the state at `t[k]`, and `self[x]` an expression at each of those times."""

    @property
    def t(self) -> Array: ...

    @property
    def y(self) -> Any: ...

    def __getitem__(self, expression: Key) -> Any: ...
