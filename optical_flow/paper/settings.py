"""A `PaperConfig` from the NAME=VALUE pairs of a command line."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from optcontrol.arguments import unknown
from optical_flow.paper.config import PaperConfig

TYPES = {field.name: field.type for field in fields(PaperConfig)}


def configured(assignments: Iterable[str], recommended: bool, **options: str | None) -> PaperConfig:
    """`options` are the settings that have options of their own, or None if they are not given."""
    given = {name: value for name, value in options.items() if value is not None}
    changes = {name: _value(name, text) for name, text in _pairs(assignments).items()}
    for name in changes.keys() & given.keys():
        if given[name] != changes[name]:
            raise ValueError(f"--{name} and --set {name} disagree. Give one of them.")
    return (PaperConfig.recommended() if recommended else PaperConfig()).replace(**given | changes)


def varied(base: PaperConfig, assignments: Iterable[str]) -> dict[str, dict[str, PaperConfig]]:
    """For each NAME=A,B,…, and each value as it is written, the base with that one change."""
    return {
        name: {text: replace(base, **{name: _value(name, text)}) for text in values.split(",")}
        for name, values in _pairs(assignments).items()
    }


def _pairs(assignments: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"A setting is written NAME=VALUE, not '{assignment}'.")
        if name not in TYPES:
            raise ValueError(unknown("setting", name, TYPES))
        if name in pairs:
            raise ValueError(f"The setting {name} is given twice.")
        pairs[name] = text
    return pairs


def _value(name: str, text: str) -> Any:
    kind: Any = TYPES[name]
    try:
        return {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise ValueError(f"{name} takes {expected}, not '{text}'.") from None
