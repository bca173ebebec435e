"""What is read from the solution of an initial or a boundary value problem."""

from typing import Any, Protocol


class Trajectory(Protocol):
    """`y[k]` is the state at `t[k]`, and `self[x]` an expression at each of those times."""

    @property
    def t(self) -> Any: ...

    @property
    def y(self) -> Any: ...

    def __getitem__(self, expression: Any) -> Any: ...
