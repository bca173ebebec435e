"""One run of a system, with what was measured in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from optcontrol._core.types import ArrayLike, Key
    from optcontrol.integrate.posing.options import EventLike, Parameters

Table: TypeAlias = object
"""Named columns of equal length: a dict, a DataFrame or a structured array."""
ByColumn: TypeAlias = "ArrayLike | Mapping[Key | int, ArrayLike]"
"""For all columns or for each: a number, one for each row, or the name of a column of those."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """Measurements with their own conditions, as one of several that `fit` takes together.

    The arguments are those of `fit`, whose own hold wherever these say nothing. The `events` of
    both happen. A `Free` here is an unknown of this experiment alone.
    """

    data: Table
    y0: object = None
    _: KW_ONLY
    params: Parameters | None = None
    events: EventLike | Sequence[EventLike] | None = None
    t0: float | None = None
    weights: ByColumn | None = None
    sigma: ByColumn | None = None
