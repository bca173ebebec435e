"""Other libraries' integrators, behind `method="library:NAME"`."""

from __future__ import annotations

from importlib import import_module

from optcontrol._core.naming import unknown
from optcontrol._core.types import Span
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show

_LIBRARIES = ("scipy", "torchdiffeq")


def run_external(problem: Problem, show: Show, t_span: Span) -> Run:
    """`t_span` is as the user gave it, with any gradient that it needs."""
    options, own = problem.options, problem.model.layout.ops.xp.__name__
    method = str(options.method)
    library, name = method.split(":", 1)
    if library not in _LIBRARIES:
        raise ValueError(unknown("library of methods", library, _LIBRARIES))
    adapter = import_module(f"{__name__}.{library}_methods")
    if name not in adapter.METHODS:
        raise ValueError(unknown(f"{library} method", name, adapter.METHODS))
    for option, allowed in (("backend", ("auto", own)), ("threads", (None, 1)), ("lanes", (None,))):
        if (value := getattr(options, option)) not in allowed:
            raise ValueError(
                f"{method} runs uncompiled on the arrays that it is given, so it cannot take "
                f"{option}={value!r}."
            )
    return adapter.run(name, problem, t_span, show)._replace(methods=(method,))
