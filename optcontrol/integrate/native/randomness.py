"""Noticing that a user's stepper draws random numbers, of which a kernel would keep just one."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Hashable, Iterator
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from optcontrol.integrate.method_choice import stages
from optcontrol.integrate.native.identity import identity
from optcontrol.integrate.posing.problem import Problem
from optcontrol.steppers.registry import is_built_in
from optcontrol.systems.equations import Equations

_REPEATS = 32  # of a new transcript, so that a coin from an unseen generator cannot pass as steady
_MOST_OBJECTS = 2000
_LIBRARIES = sys.stdlib_module_names | {"optcontrol", "numpy", "scipy", "sympy", "torch"}


def why_not_repeatable(problem: Problem, equations: Equations) -> str | None:
    """A step is run on placeholders. It must move no generator, and do the same each time."""
    method = problem.options.method
    if isinstance(method, str) or is_built_in(method):
        return None
    stage, generators = next(stages(problem)), list(_generators(method))

    def transcript() -> Hashable:
        try:
            return identity(stage, equations)
        except (TypeError, ValueError, AttributeError):  # compiling it gives the error in full
            return None

    before = _states(generators)
    first = transcript()
    if _states(generators) != before:
        return f"{stage.name} draws random numbers, and compiled code would keep one draw"
    if first is None:
        return None
    steady = equations.cache.setdefault(why_not_repeatable, set())
    if first not in steady and any(transcript() != first for _ in range(_REPEATS)):
        return f"{stage.name} uses numbers that change from call to call, as random ones do"
    steady.add(first)
    return None


def _states(generators: list[Any]) -> bytes:
    """Of these and of the global ones."""
    torch = sys.modules.get("torch")
    shared = [torch.default_generator] if torch else []
    states = [
        bytes(x.get_state().numpy()) if torch and isinstance(x, torch.Generator) else x
        for x in (*generators, *shared)
    ]
    return pickle.dumps((states, random.getstate(), np.random.get_state()))


def _generators(stepper: object) -> Iterator[object]:
    """Those that its attributes and its code can reach, nearest first."""
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else []))
    queue, seen = [stepper], {id(stepper)}
    for value in queue:
        if isinstance(value, kinds) or type(value) is random.Random:
            yield value
        elif len(queue) < _MOST_OBJECTS:
            for other in _referents(value):
                if id(other) not in seen and not isinstance(other, int | float | str):
                    seen.add(id(other))
                    queue.append(other)


def _referents(value: Any) -> list[object]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)[:_MOST_OBJECTS]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | BuiltinMethodType | staticmethod):
        return [getattr(value, name, None) for name in ("__self__", "__func__")]
    if isinstance(value, ModuleType):
        return []
    if not isinstance(value, FunctionType | type):
        return [type(value), *getattr(value, "__dict__", {}).values()]
    if str(value.__module__).partition(".")[0] in _LIBRARIES:
        return []
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__]
    cells = gc.get_referents(*(value.__closure__ or ()))
    return [*cells, value.__defaults__, *map(value.__globals__.get, _names(value.__code__))]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
