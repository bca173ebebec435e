"""Caches of nodes and tables, which together hold a bounded amount of memory.

A function is traced again at each solve, and then mostly finds what it made the last time.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])

_MOST_BYTES = 2**28

_clearers: list[Callable[[], None]] = []
_made = 0


def remembered(count: int) -> Callable[[Function], Function]:
    """`lru_cache`, for results that may hold large tables."""

    def decorate(function: Function) -> Function:
        cached = lru_cache(count)(function)
        _clearers.append(cached.cache_clear)
        return cast("Function", cached)

    return decorate


def count_bytes(size: int) -> None:
    """Note a new table. Once they add up to the bound, every cache starts afresh."""
    global _made
    _made += size
    if _made > _MOST_BYTES:
        _made = 0
        for clear in _clearers:
            clear()
