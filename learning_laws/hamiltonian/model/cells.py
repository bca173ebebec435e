"""Torch's recurrent cells as state equations."""

from collections.abc import Callable

from torch import Tensor, nn

from learning_laws.hamiltonian.checks import require_positive
from learning_laws.hamiltonian.model.parts import State


class CellModel(nn.Module):
    """ẏ = (cell(z, y) − y) / τ."""

    def __init__(
        self, cell: nn.Module, head: Callable[[Tensor], object], time_constant: float
    ) -> None:
        super().__init__()
        self.cell, self.head, self.time_constant = cell, head, time_constant
        require_positive(self, "time_constant")
        self.linear = -1 / time_constant

    def forward(self, y: State, z: object) -> State:
        if isinstance(y, Tensor):
            if isinstance(self.cell, nn.LSTMCell):
                raise TypeError("The state of an LSTMCell is a pair of tensors, (h, c).")
            return self._toward(y, self.cell(z, y))
        return tuple(map(self._toward, y, self.cell(z, y)))

    def _toward(self, y: Tensor, goal: Tensor) -> Tensor:
        return goal - y if self.time_constant == 1 else (goal - y) / self.time_constant

    def readout(self, y: State) -> object:
        return self.head(y if isinstance(y, Tensor) else y[0])


def from_cell(
    cell: nn.Module,
    readout: Callable[[Tensor], object] | None = None,
    *,
    time_constant: float = 1.0,
) -> CellModel:
    """The model ẏ = (cell(z, y) − y) / τ, for an `RNNCell`, `GRUCell`, `LSTMCell` or the like.

    With `method="euler"`, a step of dt = τ is the cell's own update. The learner's default method
    goes the fraction dt / (τ + dt) of the way there, which is stable for any dt.

    The prediction is `readout(h)`, or h, which is the first part of a state such as (h, c).

    Args:
        time_constant: The τ above.

    >>> model = ll.from_cell(nn.GRUCell(1, 4), readout=nn.Linear(4, 2))
    >>> ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(4)).predict(torch.ones(1)).shape
    torch.Size([2])
    """
    if isinstance(cell, nn.RNNBase):
        name = type(cell).__name__
        raise TypeError(f"nn.{name} takes whole sequences. Give an nn.{name}Cell.")
    return CellModel(cell, nn.Identity() if readout is None else readout, time_constant)
