"""The part of a back end that evaluates formulas."""

from typing import Any, Protocol


class Elementwise(Protocol):
    """Functions applied to each number on its own. `Operations` describes them."""

    def apply(self, name: str, *arguments: Any) -> Any: ...

    def where(self, mask: Any, a: Any, b: Any) -> Any: ...
