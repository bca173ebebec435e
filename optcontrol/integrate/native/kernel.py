"""The loop traced into one native function."""

from __future__ import annotations

import ctypes
from itertools import compress
from typing import Any, cast

from optcontrol.backends.llvm import buffers
from optcontrol.backends.llvm.emitter import Array, Counter, Emitter
from optcontrol.backends.llvm.host import COMPILING, Facts, NativeCode
from optcontrol.backends.llvm.ir import INTEGER, POINTER, Value
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.values import Index, Mask
from optcontrol.backends.llvm.variables import Variable
from optcontrol.backends.llvm.vectors import UNROLL_LIMIT, Vector
from optcontrol.graph.nodes import TooLargeError
from optcontrol.integrate.loop import Loop
from optcontrol.integrate.method_choice import Stage
from optcontrol.integrate.native.identity import identity
from optcontrol.integrate.state import (
    RUNNING,
    SCALARS,
    Carry,
    LoopSettings,
    Ports,
    Progress,
    Settings,
)
from optcontrol.integrate.tape import Tape
from optcontrol.linalg.zeros import MOST_ZEROS
from optcontrol.nonsmooth.functions import GraphFunction, GraphScalar
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.equations import Equations
from optcontrol.systems.quadratures import QuadratureDynamics
from optcontrol.systems.tangents import TangentDynamics

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)
_LOG_CHUNK = 4096  # numbers in a log before the kernel pauses to have it grown
_FIRST_WORK = 2**18  # steps times the numbers in the workspace
_WORKSPACE_LIMIT = 4 * 2**30  # bytes

# The state of a run is an array (slots, rows). Its slots are: whether the row is yet to start,
# the scalars of Progress, those of Settings, the parameters, y, atol, rtols and the sizes
# if the plan has them, and the stepper's memory.
FRESH = 0
PROGRESS: Any = Progress(*range(1, 1 + SCALARS))
FIRST_PARAMETER = 1 + SCALARS + Settings._fields.index("atol")
LOGS = ("steps", "events", "pieces")
TAPE = "tape"
"""One more log, which follows the `Ports` in the directory."""


def kernel_for(equations: Equations, stage: Stage, lanes: int) -> Kernel:
    """Kernels are kept with their equations. Everything else is data when they run."""
    key = identity(stage, equations), stage.plan, lanes
    if (kernel := equations.cache.get(key)) is None:
        with COMPILING:
            if key not in equations.cache:
                equations.cache[key] = Kernel(equations, stage, lanes, repr(key))
            kernel = equations.cache[key]
    return kernel


class Kernel:
    """`kernel.run(state, directory, workspace, data, stride, first, last, budget)`.

    Without the GIL, it takes the rows from `first` to `last`, `lanes` at a time, and returns the
    first that is not done: it pauses after `budget` steps, or when a log is full. `stride` is the
    length of a slot. The directory describes the arrays of the `Ports`, and all rows share `data`.
    """

    def __init__(self, equations: Equations, stage: Stage, lanes: int, key: str) -> None:
        self.size = equations.size
        first = FIRST_PARAMETER + equations.parameters
        self.states = slice(first, first + self.size)
        self._code = NativeCode(
            equations.digest + key, lambda: _Writer(equations, stage, lanes).write()
        )
        facts = self._code.facts
        self.first_memory, self.slots, self.workspace_size = facts["sizes"]
        self.logs = {name: facts[name] for name in (*LOGS, TAPE) if name in facts}
        """For each log in use: the scalars and the vectors of a record, and the room it needs."""
        self.calls_back = self._code.calls_back
        self.run = _SIGNATURE(self._code.address("kernel"))
        self.budget = max(1, min(1000, _FIRST_WORK // (self.workspace_size + 1)))
        """The steps in a first call, which should be over in about a millisecond."""


class _Nowhere:
    def write(self, mask: object, scalars: object, vectors: object) -> None:
        """Keep nothing."""


class _Writer:
    """Runs the loop once on the LLVM back end."""

    _tape: Any = None

    def __init__(self, equations: Equations, stage: Stage, lanes: int) -> None:
        self.lanes, self.size = lanes, equations.size
        self.first_state = FIRST_PARAMETER + equations.parameters
        self.first_size = self.first_state + (2 + stage.plan.has_rtols) * self.size
        self.slots = self.first_memory = self.first_size + stage.plan.sizes * self.size
        self.logs: Facts = {}
        self._equations, self._plan = equations, stage.plan
        self._stepper = stage.equipped()

    def write(self) -> tuple[Emitter, Facts]:
        emitter = Emitter(self.lanes)
        with emitter.function("kernel", INTEGER, [POINTER] * 4 + [INTEGER] * 4) as function:
            for pointer in function.args[:4]:
                pointer.add_attribute("noalias")
            state, directory, emitter.workspace, self._data, *sizes = function.args
            self._trace(emitter, state, directory, *sizes)
        if 8 * emitter.workspace_size > _WORKSPACE_LIMIT:
            raise TooLargeError(
                f"This method would store {8 * emitter.workspace_size / 2**30:.0f} GiB of "
                "matrices. Use linear_solver='krylov', or fewer lanes."
            )
        return emitter, {
            "sizes": [self.first_memory, self.slots, emitter.workspace_size],
            **self.logs,
        }

    def _trace(self, emitter: Emitter, state: Value, directory: Value, *sizes: Value) -> None:
        stride, first, last, steps = (Index(emitter, size) for size in sizes)
        row, budget = Counter(emitter, first), Counter(emitter, steps)
        with emitter.repeat(lambda: row.get() < last):
            slots = Array(emitter, emitter.offset(state, row.get()), stride)
            if self._plan.taped:
                self._tape = buffers.PaddedLog(emitter, directory, len(Ports._fields), row.get())
            status = self._trace_rows(
                emitter, slots, self._ports(emitter, directory, row.get()), budget
            )
            with emitter.branch(status == RUNNING):
                emitter.builder.ret(row.get().ir)
            row.set(row.get() + self.lanes)
        emitter.builder.ret(last.ir)

    def _ports(self, emitter: Emitter, directory: Value, row: Index) -> Ports:
        kinds = (buffers.Table, buffers.Table, buffers.Grid, *(buffers.Log for _ in LOGS))
        ports: list[Any] = [kind(emitter, directory, k, row) for k, kind in enumerate(kinds)]
        ports[0].columns = (
            2 + self._equations.signal_terms + sum(x.timed for x in self._plan.events)
        )
        every = Ports(*ports)
        return every._replace(events=_Nowhere()) if self._plan.adjoint else every

    def _trace_rows(self, emitter: Emitter, slots: Array, ports: Ports, budget: Counter) -> Any:
        """Start or resume the rows in the lanes, and return their status."""
        equations, size = self._equations, self.size
        scalars = [slots[k] for k in range(FIRST_PARAMETER)]
        y, *tolerances = (
            Vector.read(slots, size, k) for k in range(self.first_state, self.first_size, size)
        )
        size_slots = range(self.first_size, self.first_memory, size)
        sizes = tuple(Vector.read(slots, size, k) for k in size_slots)
        progress = Progress._make([*scalars[1 : 1 + SCALARS], y, sizes])
        settings: LoopSettings = Settings(
            *scalars[1 + SCALARS : FIRST_PARAMETER], *(x.copy() for x in tolerances)
        )
        parameters: list[Any] = (
            [slots[k] for k in range(FIRST_PARAMETER, self.first_state)]
            if equations.parameters <= UNROLL_LIMIT
            else [Vector.read(slots, equations.parameters, FIRST_PARAMETER)]
        )
        if equations.parameters > UNROLL_LIMIT:
            has_long_loops = emitter.has_long_loops  # this one copy does not repay the optimiser
            parameters[0].in_memory()  # here, once, and not at each call of the field
            emitter.has_long_loops = has_long_loops
        kind = QuadratureDynamics if equations.quadratures else GraphDynamics
        ops = LLVMOperations(emitter, self._data, self._plan.linear_solver)
        dynamics = (TangentDynamics if equations.columns else kind)(ops, equations, parameters)
        events = [GraphScalar(dynamics, (node,)) for node in equations.events]
        resets = [GraphFunction(dynamics, nodes) if nodes else None for nodes in equations.resets]
        tape = self._tape and Tape(dynamics, self._tape)
        loop = Loop(
            dynamics, events, self._stepper, self._plan, settings, ports, y, resets, tape=tape
        )

        places = [*PROGRESS[:SCALARS], self.first_state, *size_slots]

        def place(length: int) -> tuple[Array, int]:
            if places:
                return slots, places.pop(0)
            self.slots += length
            return slots, self.slots - length

        with emitter.branch(slots[FRESH] != 0):
            started: Carry = loop.start(progress)
            saved = Variable(emitter, started, place).store(started)
            slots[FRESH] = 0.0
        chunk = max(1, _LOG_CHUNK // (size + 2))
        logs: dict[str, buffers.Log] = {name: getattr(ports, name) for name in self._logs_in_use()}
        logs |= {TAPE: self._tape} if tape else {}

        def may_go_on() -> Mask:
            budget.set(budget.get() - 1)
            room = (0 - budget.get()) < 1
            for log in logs.values():
                room = emitter.builder.and_(room, log.count < chunk)
            return Mask(emitter, emitter.splat(room))

        carry = loop.advance(saved.load(), may_go_on)
        saved.store(carry)
        zeros = sum(2 if kind.timed else MOST_ZEROS for kind in self._plan.events)
        jumps = 2 * cast(GraphDynamics, loop.f.dynamics).equations.modes
        jumps += zeros * any(equations.resets)
        most = {"events": zeros, "steps": 2 + len(events), TAPE: 2 + jumps}
        for name, log in logs.items():
            self.logs[name] = [*log.shape, chunk + self.lanes * most.get(name, 1)]
        return carry.progress.status

    def _logs_in_use(self) -> list[str]:
        plan = self._plan
        used = plan.keep_steps or plan.keep_start, plan.events and not plan.adjoint, plan.dense
        return list(compress(LOGS, used))
