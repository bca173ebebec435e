"""Starting a trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.branches import explore
from optcontrol.graph.from_callable.lifting import explained
from optcontrol.graph.from_callable.recording import Recording, current
from optcontrol.graph.from_callable.values import Held
from optcontrol.graph.nodes import ZERO, Node

Result = TypeVar("Result")


def tracing(body: Callable[[], Result]) -> tuple[Result, Recording]:
    """Run code that lifts functions and calls them on symbolic values.

    Raises:
        TracingError: Whatever went wrong, with the user's line.
    """
    recording = Recording()
    token = current.set(recording)
    try:
        with np.errstate(all="ignore"):
            return body(), recording
    except Exception as error:
        raise TracingError(explained(error)) from error
    finally:
        current.reset(token)


def followed(call: Callable[[], Held]) -> tuple[Held, Node]:
    """The value of a call over all its paths, and what is not zero where Python would raise."""
    recording = current.get()
    recording.fault = ZERO
    return explore(call), recording.fault
