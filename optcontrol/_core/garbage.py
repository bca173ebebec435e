"""Pausing Python's cycle collector, which would rescan a large graph many times as it grows."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Whoever found it running starts it again, so pauses may nest, and overlap in threads."""
    global _paused
    if not gc.isenabled():
        yield
        return
    _paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that paused it does not go on in a child
    os.register_at_fork(after_in_child=_resume)
