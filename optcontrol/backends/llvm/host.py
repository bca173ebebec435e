"""The machine that we run on: its SIMD width, and native code for it."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from optcontrol._core.forks import renew_property_locks
from optcontrol._core.garbage import collector_paused
from optcontrol.backends.llvm import disk_cache, symbols
from optcontrol.backends.llvm.emitter import Emitter
from optcontrol.backends.llvm.linear import callbacks
from optcontrol.graph.nodes import NAMED_TABLES

Facts: TypeAlias = dict[str, list[int]]
"""What the caller of some code needs to know about it, such as the sizes of its buffers."""

COMPILING = threading.RLock()
"""LLVM's global context is not thread-safe. A fork waits for it, so that the child can compile."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILING.acquire,
        after_in_parent=COMPILING.release,
        after_in_child=COMPILING.release,
    )
    os.register_at_fork(after_in_child=renew_property_locks)

_UNUSED: list[llvm.ExecutionEngine] = []
"""Engines to close. That takes llvmlite's own lock, so it waits until `COMPILING` is held."""


def address_of(array: np.ndarray | None) -> int:
    """As `array.ctypes.data`, and for the usual array in a third of the time. None is null."""
    if array is None:
        return 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or empty
        return array.ctypes.data


@cache
def _features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def has_feature(name: str) -> bool:
    """Whether this CPU has an extension of its instruction set, by LLVM's name, such as "avx2"."""
    return bool(_features().get(name))


@cache
def register_width() -> int:
    """How many float64 numbers one SIMD register holds. NEON and SSE2 hold two."""
    features = _features()
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


@cache
def _machine() -> llvm.TargetMachine:
    """The one that generates all code, under `COMPILING`."""
    features = _features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )


def _linker() -> llvm.ExecutionEngine:
    """An engine that only loads object files. It takes a machine over, and so needs its own."""
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@cache
def _toolchain() -> str:
    """All that shapes the code beside its formula: the CPU, the libraries and this package."""
    sources = hashlib.sha256(repr(sorted(_stamps(Path(__file__).parents[2]))).encode())
    cpu = _features().flatten(), llvm.get_host_cpu_name(), llvm.get_process_triple()
    versions = llvmlite.__version__, llvm.llvm_version_info, np.__version__
    return repr((cpu, versions, sources.hexdigest()))


def _stamps(folder: Path | str) -> Iterator[tuple[str, int, int]]:
    """Of each source file. As for Python's own bytecode, its size and its time stand for it."""
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path)


class NativeCode:
    """A compiled module, from the disk cache if it is there. Its functions last as it does.

    `key` must tell it from any other code that `write` could give.
    """

    def __init__(self, key: str, write: Callable[[], tuple[Emitter | str, Facts]]) -> None:
        with COMPILING, collector_paused():
            while _UNUSED:
                _UNUSED.pop().close()
            key = _toolchain() + key
            entry = disk_cache.read(key)
            if entry is None:
                entry = _compile(*write())
                disk_cache.write(key, entry)
            header, _, code = entry.partition(b"\n")
            facts, names = json.loads(header)
            self.facts: Facts = facts
            self.calls_back = any(name.startswith(callbacks.PREFIX) for name in names)
            """Whether it may call a linear solver in Python."""
            self._tables = {x: NAMED_TABLES[x] for x in names if x.startswith("numbers.")}
            for symbol in names:
                table = self._tables.get(symbol)
                llvm.add_symbol(
                    symbol, address_of(table.values) if table else symbols.address(symbol)
                )
            self._engine = _linker()
            weakref.finalize(self, _UNUSED.append, self._engine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with COMPILING:  # llvmlite locks each call, and a fork must not find it locked
            return int(self._engine.get_function_address(name))


def _compile(source: Emitter | str, facts: Facts) -> bytes:
    """A line of JSON, and then an object file, from an emitter's module or from assembly."""
    emitter = None if isinstance(source, str) else source
    machine, parsed = _machine(), llvm.parse_assembly(str(emitter.module if emitter else source))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    _optimize(parsed, machine, emitter is not None and emitter.has_long_loops)
    declared = emitter.module.globals if emitter else ()
    names = [name for name in declared if name.startswith((*symbols.PREFIXES, "numbers."))]
    return json.dumps([facts, names]).encode() + b"\n" + machine.emit_object(parsed)


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, vectorize_loops: bool) -> None:
    """Straight-line code needs only its variables put in registers, which is quick to do."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization, tuning.slp_vectorization, tuning.loop_unrolling = True, False, False
    tuning.loop_interleaving = False  # it makes a third more code, which runs no faster
    builder = llvm.create_pass_builder(machine, tuning)
    if vectorize_loops:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
    passes.run(module, builder)
