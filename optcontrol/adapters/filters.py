"""Catching the warnings by which other libraries report failure."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

_FILTERING = threading.RLock()


@contextmanager
def filtered(action: Literal["error", "ignore"], message: str) -> Iterator[None]:
    """Python's filters are shared by all threads, so only one at a time may change them."""
    with _FILTERING, warnings.catch_warnings():
        warnings.filterwarnings(action, message)
        yield
