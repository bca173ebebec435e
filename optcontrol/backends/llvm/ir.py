"""LLVM assembly, written as text.

`llvmlite.ir` builds an object for each instruction, and with printing them that took a third of a
first solve. Nothing is checked here, since LLVM verifies the module when it has parsed it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count


class Type(str):
    """A type as LLVM spells it. Calling it with a literal gives a constant."""

    def __call__(self, literal: object) -> Value:
        return Value(self, str(literal))


VOID, BIT, BYTE, INT32, INTEGER = map(Type, ("void", "i1", "i8", "i32", "i64"))
FLOAT, DOUBLE, POINTER = map(Type, ("float", "double", "ptr"))


class Value:
    """A constant, an argument, a global or an instruction's result. It prints as an operand."""

    __slots__ = ("name", "type")

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Block:
    """Instructions can be added even once it has its `terminator`, and then come before that."""

    def __init__(self, label: str) -> None:
        self.label, self.terminator = label, ""
        self.instructions: list[str] = []

    def __str__(self) -> str:
        return "\n  ".join([f"{self.label}:", *self.instructions, self.terminator])


class Function:
    def __init__(
        self, name: str, result: Type, parameters: Sequence[Type], attributes: str, internal: bool
    ) -> None:
        self._head = f'define {"internal " * internal}{result} @"{name}"'
        self._attributes = attributes
        self.args = [Argument(kind, f"%a{k}") for k, kind in enumerate(parameters)]
        self.builder = Builder()

    def __str__(self) -> str:
        parameters = ", ".join(f"{x.type} {x.attributes}{x.name}" for x in self.args)
        body = "\n".join(map(str, self.builder.blocks))
        return f"{self._head}({parameters}) {self._attributes} {{\n{body}\n}}"


class Argument(Value):
    attributes = ""

    def add_attribute(self, name: str) -> None:
        self.attributes += f"{name} "


class Module:
    def __init__(self) -> None:
        self.globals: dict[str, Function | str] = {}
        """The definition or declaration of each function and constant, by its name."""
        self._metadata: list[str] = []

    def constant(self, name: str, value: Value | None = None) -> Value:
        """The address of a global constant. One without a value is linked in by its name."""
        body = "external constant i8" if value is None else f"internal constant {value}"
        self.globals[name] = f'@"{name}" = {body}, align 8'
        return POINTER(f'@"{name}"')

    def loop_note(self, *hints: str) -> str:
        """Metadata for the branch that closes a loop. LLVM wants it to begin with itself."""
        name = f"!{len(self._metadata)}"
        parts = ", ".join([name, *(f"!{{{hint}}}" for hint in hints)])
        self._metadata.append(f"{name} = distinct !{{{parts}}}")
        return f", !llvm.loop {name}"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.globals.values()), *self._metadata])


def _binary(instruction: str) -> Callable[..., Value]:
    def method(self: Builder, a: Value, b: Value, flags: str = "") -> Value:
        return self.emit(a.type, f"{instruction} {flags} {a.type} {a.name}, {b.name}")

    return method


def _conversion(instruction: str) -> Callable[[Builder, Value, Type], Value]:
    def method(self: Builder, x: Value, kind: Type) -> Value:
        return x if x.type == kind else self.emit(kind, f"{instruction} {x} to {kind}")

    return method


class Builder:
    """Appends instructions to the current `block` of a function. Its methods have their names."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._numbers = count()
        self.entry, self.block = self.new_block(), self.new_block()
        self.entry.terminator = f"br label %{self.block.label}"

    def new_block(self) -> Block:
        self.blocks.append(block := Block(f"b{len(self.blocks)}"))
        return block

    @contextmanager
    def at(self, block: Block) -> Iterator[None]:
        """Write in another block for a while."""
        current, self.block = self.block, block
        yield
        self.block = current

    def emit(self, kind: Type, instruction: str) -> Value:
        """Append any instruction that has a result."""
        name = f"%v{next(self._numbers)}"
        self.block.instructions.append(f"{name} = {instruction}")
        return Value(kind, name)

    add, sub, mul, udiv, shl, lshr = map(_binary, ("add", "sub", "mul", "udiv", "shl", "lshr"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_, xor = map(_binary, ("and", "or", "xor"))
    bitcast, inttoptr, sext, trunc = map(_conversion, ("bitcast", "inttoptr", "sext", "trunc"))
    sitofp, fptosi, fpext, fptrunc = map(_conversion, ("sitofp", "fptosi", "fpext", "fptrunc"))

    def not_(self, bit: Value) -> Value:
        return self.xor(bit, BIT(1))

    def compare(self, predicate: str, a: Value, b: Value, result: Type = BIT) -> Value:
        """The predicate begins with the instruction, as in "fcmp olt"."""
        return self.emit(result, f"{predicate} {a.type} {a.name}, {b.name}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def load(self, pointer: Value, kind: Type, align: int = 0) -> Value:
        """By default the address is aligned as the type is."""
        return self.emit(kind, f"load {kind}, ptr {pointer.name}{_alignment(align)}")

    def store(self, value: Value, pointer: Value, align: int = 0) -> None:
        self.block.instructions.append(f"store {value}, ptr {pointer.name}{_alignment(align)}")

    def call(self, result: Type, callee: str, arguments: Sequence[Value], flags: str = "") -> Value:
        instruction = f"call {flags} {result} {callee}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.block.instructions.append(instruction)
        return VOID("")

    def jump(self, target: Block, note: str = "") -> None:
        self.block.terminator = f"br label %{target.label}{note}"

    def branch(self, condition: Value, yes: Block, no: Block) -> None:
        self.block.terminator = f"br {condition}, label %{yes.label}, label %{no.label}"

    def ret(self, value: Value) -> None:
        self.block.terminator = f"ret {value}"

    def ret_void(self) -> None:
        self.block.terminator = "ret void"


def _alignment(size: int) -> str:
    return f", align {size}" if size else ""
