"""How a stepper is written in a legend, and in code."""

from __future__ import annotations

import dataclasses

from optcontrol.steppers.base import Stepper
from optcontrol.steppers.explicit import ExplicitRungeKutta
from optcontrol.steppers.implicit import ImplicitRungeKutta
from optcontrol.steppers.registry import STEPPERS
from optcontrol.steppers.traits import Traits

_LONGEST_LABEL = 40


def _built_in_name(stepper: Stepper) -> str | None:
    return next((name for name, known in STEPPERS.items() if known is stepper), None)


def label(stepper: Stepper) -> str:
    """A stepper's short name, for a legend: the built-in method's, or else the call that makes it.

    >>> from optcontrol.arguments import label
    >>> label(oc.get_stepper("rk4"))
    'rk4'
    """
    code = source(stepper).removeprefix("oc.")
    return _built_in_name(stepper) or (code if len(code) <= _LONGEST_LABEL else code.split("(")[0])


def source(value: object) -> str:
    """An expression that builds the value, where `oc` and the user's own classes are in scope."""
    if isinstance(value, Stepper) and (name := _built_in_name(value)):
        return f"oc.get_stepper({name!r})"
    if type(value) is ExplicitRungeKutta or type(value) is ImplicitRungeKutta:
        return f"oc.RungeKutta{dataclasses.astuple(value.tableau)}"
    if dataclasses.is_dataclass(value):
        given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    elif isinstance(value, Stepper):
        given = {name: x for name, x in vars(value).items() if not name.startswith("_")}
    else:
        return repr(value)
    kind = type(value).__name__
    prefix = "oc." if isinstance(value, Traits) else ""
    return f"{prefix}{kind}({', '.join(f'{name}={source(x)}' for name, x in given.items())})"
