"""The derivatives of a solution by its parameters and initial values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optcontrol._core.types import State
from optcontrol.integrate.posing.models import Model, Variable
from optcontrol.integrate.posing.variables import Variables


@dataclass(frozen=True)
class Sensitivities:
    variables: Variables
    values: np.ndarray
    """(times, rows, variables, n)"""

    def read(self, model: Model, t: np.ndarray, y: np.ndarray, of: object, by: object) -> State:
        """The axes of `by` come last."""
        wanted = self.variables.named(model, by)
        if missing := set(filter(None, wanted.flat)).difference(self.variables.items):
            name = missing.pop().parameter
            subject = f"The initial value {by}" if name is None else name
            raise ValueError(f"{subject} was not among the sensitivities= of this solve.")
        columns = [self._column(model, t, y, of, variable) for variable in wanted.flat]

        def joined(parts: tuple[np.ndarray, ...]) -> np.ndarray:
            return np.stack(parts, -1).reshape(parts[0].shape + wanted.shape)

        if isinstance(columns[0], tuple):
            return tuple(map(joined, zip(*columns, strict=True)))
        return joined(tuple(columns))  # type: ignore[arg-type]

    def _column(
        self, model: Model, t: np.ndarray, y: np.ndarray, of: object, variable: Variable | None
    ) -> State:
        layout, items = model.layout, self.variables.items
        flat = self.values[:, :, items.index(variable)] if variable else 0 * self.values[:, :, 0]
        change: State = layout.unpack(flat, (len(t), *layout.batch))
        if of is ...:
            return change
        return model.variation(of, t, y, change, variable and variable.parameter)
