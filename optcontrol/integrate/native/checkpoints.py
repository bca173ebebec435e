"""Keeping the tape of a long solve in bounded memory, by taking its steps again when needed.

The kernel can pause after any step, and a copy of its state is then a checkpoint. The first
stretches of tape are kept. Each later one is dropped, and its checkpoint kept instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from optcontrol.integrate.method_choice import Stage
from optcontrol.integrate.run import Stretch

KEPT_BYTES = 2**25
STRETCH_BYTES = 2**23
"""Or those of the checkpoints so far, if more. So N steps never need more than about √N states."""

Advance = Callable[..., tuple[Any, bool]]
"""Takes a state on in place until so many bytes of tape are written. Gives those, and whether the
state is at its end."""


class Checkpoints:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self._kept = 0

    def record(self, advance: Advance, state: np.ndarray, stage: Stage, supervise: object) -> None:
        """Take a block of rows as far as this stage's stepper goes."""
        done, saved = False, 0
        while not done:
            checkpoint, length = state.copy(), max(STRETCH_BYTES, saved)
            records, done = advance(state, supervise, length)
            if self._kept < KEPT_BYTES:
                self._kept += records.nbytes
                recall = records.view
            else:
                saved += checkpoint.nbytes
                recall = partial(_replay, advance, checkpoint, length)
            if len(records):
                implicit = stage.stepper.traits.implicit
                self.stretches.append(Stretch(recall, stage.name, implicit))


def _replay(advance: Advance, checkpoint: np.ndarray, length: int) -> np.ndarray:
    records: np.ndarray = advance(checkpoint.copy(), None, length, replays=True)[0]
    return records
