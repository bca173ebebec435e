"""Whether a function's code can only compute, judged by its instructions before it runs."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# Those of Python 3.11 to 3.14, by how their names begin. A callee is checked when reached.
_ALLOWED = (
    *("BINARY_", "BUILD_", "CALL", "CLEANUP_THROW", "COMPARE_OP", "CONTAINS_OP", "CONVERT_VALUE"),
    *("COPY", "DELETE_FAST", "DELETE_SUBSCR", "DICT_", "END_FOR", "END_SEND", "EXTENDED_ARG"),
    *("FORMAT_", "FOR_ITER", "GET_ITER", "GET_YIELD_FROM_ITER", "IMPORT_FROM", "IMPORT_NAME"),
    *("IS_OP", "JUMP_", "KW_NAMES", "LIST_", "LOAD_ASSERTION_ERROR", "LOAD_ATTR", "LOAD_CLOSURE"),
    *("LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"),
    *("LOAD_METHOD", "LOAD_SMALL_INT", "MAKE_", "MAP_ADD", "NOP", "NOT_TAKEN", "POP_ITER"),
    *("POP_JUMP_", "POP_TOP", "PRECALL", "PUSH_NULL", "RAISE_VARARGS", "RERAISE", "RESUME"),
    *("RETURN_", "SEND", "SET_ADD", "SET_FUNCTION_ATTRIBUTE", "SET_UPDATE", "STORE_DEREF"),
    *("STORE_FAST", "STORE_SLICE", "STORE_SUBSCR", "SWAP", "TO_BOOL", "UNARY_", "UNPACK_"),
    *("LOAD_SUPER_ATTR", "YIELD_VALUE"),
)
_REASONS = {
    "STORE_GLOBAL": "it assigns to a global variable",
    "STORE_ATTR": "it assigns to an attribute",
    "PUSH_EXC_INFO": "it has a try statement",
    "BEFORE_WITH": "it has a with statement",
    "LOAD_SPECIAL": "it has a with statement",
}


class Scan(NamedTuple):
    names: tuple[str, ...]
    """The global names that it reads, or that functions inside it do."""
    branches: bool
    objection: tuple[int, str] | None
    """The line and the reason, if it cannot be traced."""


@lru_cache(maxsize=1024)
def scan(code: CodeType, outside: frozenset[str] | None = None) -> Scan:
    """`outside` names the variables of closures that are not the traced function's own."""
    outside = frozenset(code.co_freevars).intersection(
        code.co_freevars if outside is None else outside
    )
    names: dict[str, None] = {}
    branches, previous = False, None
    instructions = list(dis.get_instructions(code))
    for k, instruction in enumerate(instructions):
        name, argument, reason = instruction.opname, instruction.argval, None
        if not name.startswith(_ALLOWED):
            reason = _REASONS.get(name, f"it has the instruction {name}")
        elif name == "STORE_DEREF" and argument in outside:
            reason = "it assigns to a nonlocal variable"
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if argument.startswith("__") and argument != "__call__":
                reason = f"it reads {argument}"
        elif name == "IS_OP" and isinstance(previous, bool):
            reason = "it compares with True or False by identity"
        elif name == "LOAD_GLOBAL":
            names[argument] = None
        elif isinstance(argument, CodeType):
            inner = scan(argument, outside)
            if inner.objection:
                return inner
            names |= dict.fromkeys(inner.names)
            branches |= inner.branches
        if reason:
            lines = (x.positions.lineno for x in instructions[k:] if x.positions)
            return Scan((), False, (next(filter(None, lines), code.co_firstlineno), reason))
        branches |= "_IF_" in name
        previous = argument
    return Scan(tuple(names), branches, None)
