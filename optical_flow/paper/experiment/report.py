"""The frozen errors of runs, as a table beside those of zero flow and Horn–Schunck."""

from collections.abc import Mapping

import numpy as np

from optical_flow.paper.experiment.results import Errors
from optical_flow.paper.frozen import DIAGONALS, baseline_errors
from optical_flow.paper.tile import DIRECTIONS, TileScene

HEADER = (*DIRECTIONS, "diagonals", "still")


def cells(errors: Errors) -> list[str]:
    """The angle and the end-point error under each of `HEADER`. The diagonals are their mean."""
    moving = [*(errors[x] for x in DIRECTIONS), np.mean([errors[x] for x in DIAGONALS], axis=0)]
    still = errors["still"].endpoint_error
    return [*(f"{angle:.1f}° {distance:.2f}" for angle, distance in moving), f"{still:.2f}"]


def frozen_table(runs: Mapping[str, Errors], scene: TileScene) -> str:
    rows = [["", *HEADER], *([k, *cells(x)] for k, x in {**runs, **baseline_errors(scene)}.items())]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in rows)
    title = "Frozen, on a tile of unseen texture: angle to the truth, and end-point error in pixels"
    return "\n".join([title, *lines])
