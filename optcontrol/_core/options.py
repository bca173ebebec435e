"""Refusing a misspelt option as `solve` does, with the nearest name."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from optcontrol._core.naming import unknown

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def checks_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for name in options:
            if name not in names:
                raise TypeError(unknown("option", name, names))
        return function(*arguments, **options)

    return checked
