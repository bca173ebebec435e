"""A graph with its outputs, and its evaluation on any back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from optcontrol.graph.nodes import TRUE, Node, apply
from optcontrol.graph.rolling import unrolled
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import (
    Listing,
    allocate_registers,
    digest,
    from_listing,
    inputs_read,
    listed,
    ordered,
    with_arguments,
)

Value = TypeVar("Value")
"""Whatever a back end computes with: a number, an array, a tensor or an instruction's result."""


class Arithmetic(Protocol):
    """A back end, which also has the methods that the table of operations names."""

    @property
    def recording(self) -> bool: ...

    def apply(self, name: str, *arguments: Any) -> Any: ...


def function_of(ops: Arithmetic, op: str) -> Callable[..., Any]:
    """The elementwise operation that the table calls `op`, on a back end."""
    value = OPERATIONS[op].value
    if value is None:
        return partial(ops.apply, op)
    return getattr(ops, value) if isinstance(value, str) else value


class Program:
    """Computes its outputs, end to end, from a flat list of inputs, and each shared node once."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = tuple(outputs)
        self.size = sum(node.size for node in outputs)

    @cached_property
    def digest(self) -> str:
        return digest(self.outputs)

    def __repr__(self) -> str:
        return f"Program({self.digest})"

    def __reduce__(self) -> tuple[Callable[[Listing], Program], tuple[Listing]]:
        return _from_listing, (listed(self.outputs),)

    @cached_property
    def reads(self) -> set[int]:
        """The indices of the inputs that it depends on."""
        return inputs_read(self.outputs)

    @cached_property
    def constants(self) -> list[float | None]:
        """For each number of the output, its value if that is fixed."""
        return [node.value for node in self.outputs for _ in range(node.size)]

    def __call__(self, ops: Arithmetic, inputs: Sequence[Value]) -> list[Value | float]:
        """Run it a scalar at a time. The inputs may be arrays, which broadcast."""
        return (self._gated if ops.recording else self._plain).run(ops, inputs)

    @cached_property
    def _scalars(self) -> list[Node]:
        return unrolled(self.outputs, math.inf)

    @cached_property
    def _plain(self) -> _Instructions:
        return _Instructions(self._scalars)

    @cached_property
    def _gated(self) -> _Instructions:
        return _Instructions(_gated(self._scalars, TRUE))


def _from_listing(listing: Listing) -> Program:
    return Program(from_listing(listing))


class _Instructions:
    """Registers are reused, so that only the arrays that are still needed are kept."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        place = allocate_registers(outputs)
        self._constants: list[float | None] = [None] * (1 + max(place.values(), default=0))
        for node, k in place.items():
            self._constants[k] = node.value
        self._inputs = [(k, node.start) for node, k in place.items() if node.op == "input"]
        self._steps = [(k, x.op, [place[a] for a in x.args]) for x, k in place.items() if x.args]
        self._operations = {op for _, op, _ in self._steps}
        self._outputs = [place[node] for node in outputs]

    def run(self, ops: Arithmetic, inputs: Sequence[Value]) -> list[Value | float]:
        functions = {op: function_of(ops, op) for op in self._operations}
        values: list[Any] = self._constants.copy()
        read = values.__getitem__
        for k, index in self._inputs:
            values[k] = inputs[index]
        for k, op, arguments in self._steps:
            values[k] = functions[op](*map(read, arguments))
        return list(map(read, self._outputs))


def _gated(outputs: Sequence[Node], taken: Node) -> list[Node]:
    """Give each branch its own gated inputs, so that autograd gets no NaN from an unused one."""
    new: dict[Node, Node] = {}
    for node in ordered(outputs, lambda node: node.op == "where"):
        if node.op == "where":
            mask, yes, no = node.args
            branches = *_gated([yes], taken & mask), *_gated([no], taken & ~mask)
            new[node] = apply("where", mask, *branches)
        elif node.op == "input" and taken is not TRUE:
            new[node] = apply("gate", taken, node)
        else:
            new[node] = with_arguments(node, [new[x] for x in node.args])
    return [new[node] for node in outputs]
