"""The machine that we run on: its SIMD width, and native code for it."""

import threading
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

_LOCK = threading.Lock()  # LLVM's global context is not thread-safe


@cache
def _features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


@cache
def register_width() -> int:
    """How many float64 numbers one SIMD register holds. NEON and SSE2 hold two."""
    features = _features()
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


class NativeCode:
    """A compiled module. Its functions last as long as this object does."""

    def __init__(self, module: ir.Module, vectorize_loops: bool) -> None:
        text = str(module)
        with _LOCK:
            features = _features().flatten()
            machine = llvm.Target.from_default_triple().create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
            )
            parsed = llvm.parse_assembly(text)
            parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
            parsed.verify()
            _optimize(parsed, machine, vectorize_loops)
            self._engine = llvm.create_mcjit_compiler(parsed, machine)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, vectorize_loops: bool) -> None:
    """Straight-line code needs only its variables put in registers, which is quick to do."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization, tuning.slp_vectorization, tuning.loop_unrolling = True, False, False
    builder = llvm.create_pass_builder(machine, tuning)
    if vectorize_loops:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
    passes.run(module, builder)
