"""The parameters and initial values that a solve is differentiated by."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from optcontrol._core.arrays import by_label, is_sympy, to_host
from optcontrol._core.naming import unknown
from optcontrol._core.types import Floats
from optcontrol.integrate.posing.models import CallableModel, Model, Variable

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel

Shape = tuple[int, ...]
WHOLE_STATE = "y0"


class Keyword(NamedTuple):
    """How the rows of a batch read a callable's parameter."""

    shape: Shape
    """That of one row's part."""
    by_row: bool = False


@dataclass(frozen=True)
class Variables:
    items: tuple[Variable, ...]
    keywords: Mapping[str, Keyword]
    """The parameters of a callable that are among them."""
    by_velocities: bool = False
    """The initial momenta were computed from velocities, which are what stays fixed."""

    @classmethod
    def of(cls, model: Model, keys: object, y0: object) -> Variables:
        if model.layout.ops.xp is not np:
            raise TypeError(
                "sensitivities= is for numbers and numpy arrays. Tensors that require grad get "
                "their derivatives from autograd."
            )
        single = isinstance(keys, str) or is_sympy(keys) or not isinstance(keys, Iterable)
        listed = [keys] if single else list(cast(Iterable[object], keys))
        keywords: dict[str, Keyword] = {}
        by_velocities = False
        if isinstance(model, CallableModel):
            keywords = {x: _keyword(model, x) for x in map(str, listed) if x in model.params}
            _refuse_unknown(model, listed)
        elif isinstance(given := by_label(y0), Mapping):
            by_velocities = cast("SymbolicModel", model).starts_from_velocities(given)
        self = cls((), keywords, by_velocities)
        items = dict.fromkeys(x for key in listed for x in self.named(model, key).flat if x)
        if not items:
            raise ValueError("sensitivities= must list at least one parameter or initial value.")
        return replace(self, items=tuple(items))

    def named(self, model: Model, key: object) -> np.ndarray:
        """The variables that a key stands for, in its shape. An unused entry is None."""
        if not isinstance(model, CallableModel):
            return cast("SymbolicModel", model).variables(key)
        if isinstance(key, str) and key in self.keywords:
            return _entries(key, self.keywords[key].shape)
        layout = model.layout
        state = _entries(
            None, layout.shapes[0] if layout.plain_shape is not None else (model.y0.shape[-1],)
        )
        if isinstance(key, str) and key != WHOLE_STATE:
            raise ValueError(f"{key!r} was not among the sensitivities= of this solve.")
        index: Any = () if isinstance(key, str) else np.index_exp[key]
        try:
            return state[*index, ...]
        except IndexError:
            raise ValueError(f"{key!r} is no index of a state of shape {state.shape}.") from None

    def values(self, model: Model, variable: Variable) -> Floats:
        """One number, or one for each row."""
        name, entry = variable
        if name is None:
            return cast(Floats, model.y0[..., entry])
        if not isinstance(model, CallableModel):
            return cast("SymbolicModel", model).by_row(name)
        shape, by_row = self.keywords[str(name)]
        column = to_host(model.params[str(name)]).reshape(-1, math.prod(shape))[:, entry]  # type: ignore[arg-type]
        return column if by_row else float(column[0])

    def seeds(self, model: Model, t0: Floats) -> np.ndarray:
        """The derivatives of the initial state, (rows, variables, n)."""
        if self.by_velocities:
            symbolic = cast("SymbolicModel", model)
            return np.stack([symbolic.seed_from_velocities(x, t0) for x in self.items], 1)
        seeds = np.zeros((model.layout.rows, len(self.items), model.y0.shape[-1]))
        for k, (name, entry) in enumerate(self.items):
            if name is None:
                seeds[:, k, entry] = 1.0
        return seeds


def _entries(name: str | None, shape: Shape) -> np.ndarray:
    count = math.prod(shape)
    return np.fromiter((Variable(name, k) for k in range(count)), object, count).reshape(shape)


def _refuse_unknown(model: CallableModel, keys: Iterable[object]) -> None:
    known = [*map(str, model.params), WHOLE_STATE]
    for key in keys:
        if not isinstance(key, Integral | tuple) and key not in known:
            raise ValueError(unknown("parameter", key, known))


def _keyword(model: CallableModel, name: str) -> Keyword:
    """An array goes by row if it has the batch's leading axes, and no row reads another's part."""
    given, batch = model.params[name], model.layout.batch
    if not (isinstance(given, Real | np.ndarray) or type(given) in (list, tuple)):
        raise TypeError(
            f"A sensitivity is by a number or an array, but {name} is a {type(given).__name__}."
        )
    value = to_host(given, f"The parameter {name}")  # type: ignore[arg-type]
    if not batch or value.shape[: len(batch)] != batch:
        return Keyword(value.shape)

    def spoilt(array: np.ndarray) -> np.ndarray:
        field = replace(model, params={**model.params, name: array}).python_values()[0]
        return np.isnan(np.asarray(field(0.0, model.y0))).any(-1)

    for row in {0, model.layout.rows - 1}:
        marked = value.copy()
        marked[np.unravel_index(row, batch)] = np.nan
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
            if np.delete(spoilt(marked) & ~spoilt(value), row).any():
                return Keyword(value.shape)
    own = value.shape[len(batch) :]
    return Keyword(own if math.prod(own) > 1 else (), by_row=True)
