"""Checks of the settings of policies and controls."""

import math
from numbers import Integral


def require_positive(settings: object, *names: str, or_zero: bool = False) -> None:
    for name in names:
        value = getattr(settings, name)
        if not (0 < value < math.inf or (or_zero and value == 0)):
            kind = "zero or positive," if or_zero else "positive"
            raise ValueError(f"{name} must be {kind} and finite, not {value}.")


def require_rule(name: str, rule: object, example: str) -> None:
    if isinstance(rule, type) or not (hasattr(rule, "init") and hasattr(rule, "update")):
        raise TypeError(
            f"{name} must be an object with init and update, such as {example}, not {rule!r}."
        )


def require_count(settings: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(settings, name)
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
