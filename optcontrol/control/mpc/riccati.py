"""Riccati's recursion for a quadratic program in stages, as native code."""

from __future__ import annotations

import ctypes
from functools import partial

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of
from optcontrol.backends.llvm.ir import INTEGER, POINTER
from optcontrol.backends.llvm.linear.blocks import fortran
from optcontrol.backends.llvm.values import Index

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 3)


class Riccati:
    """Minimises Σ ½ zₖᵀ Hₖ zₖ over zₖ = (vₖ, xₖ, 1), with (xₖ₊₁, 1) = Fₖ zₖ and x₀ = 0.

    The final 1 makes gradients a part of H, and offsets a part of F. `solve()` overwrites the
    `hessians`, and fills `steps` with z and `costates` with the cost-to-go's gradient by (x, 1).
    It returns 0 if the program is not strictly convex in v, and else 1.
    """

    def __init__(self, nodes: int, decisions: int, states: int) -> None:
        width = decisions + states + 1
        self.hessians = np.zeros((nodes, width, width))
        self.transitions = np.zeros((nodes - 1, states + 1, width))
        self.steps, self.costates = np.zeros((nodes, width)), np.zeros((nodes, states + 1))
        self.transitions[:, -1, -1] = self.steps[0, -1] = 1
        self._product, self._code = np.zeros((states + 1, width)), NativeCode("riccati", _write)
        arrays = self.hessians, self.transitions, self.steps, self.costates, self._product
        run = _SIGNATURE(self._code.address("riccati"))
        self.solve = partial(run, *map(address_of, arrays), nodes, decisions, width)


def _write() -> tuple[Emitter, Facts]:
    emitter = Emitter(1)
    emitter.has_long_loops = True
    with emitter.function("riccati", INTEGER, [*[POINTER] * 5, *[INTEGER] * 3]) as function:
        hessians, transitions, steps, costates, product = (
            Array(emitter, x) for x in function.args[:5]
        )
        nodes, decisions, width = (Index(emitter, x) for x in function.args[5:])
        height, corner = width - decisions, decisions * (width + 1)

        for back in emitter.loop(1, nodes + 1):
            k = nodes - back
            own = hessians.after(k * width * width)
            with emitter.branch(k < nodes - 1):  # H += Fᵀ P F. BLAS sees each matrix transposed
                to_go = own.after(width * width + corner).pointer, width
                f = transitions.after(k * height * width).pointer, width
                pf = product.pointer, width
                gemm = partial(fortran, emitter, "blas.dgemm", "N")
                gemm("N", width, height, height, 1.0, *f, *to_go, 0.0, *pf)
                gemm("T", width, width, height, 1.0, *pf, *f, 1.0, own.pointer, width)
            _eliminate(own, decisions, width)

        for k in emitter.loop(0, nodes):
            own, z = hessians.after(k * width * width), steps.after(k * width)
            for back in emitter.loop(1, decisions + 1):
                i = decisions - back
                row = own.after(i * (width + 1))
                _multiply(z.after(i), row.after(1), z.after(i + 1), 1, width - i - 1, width)
                z[i] = -z[i] / row[0]
            x = z.after(decisions)
            _multiply(costates.after(k * height), own.after(corner), x, height, height, width)
            with emitter.branch(k < nodes - 1):
                _multiply(
                    x.after(width), transitions.after(k * height * width), z, height, width, width
                )
        emitter.builder.ret(INTEGER(1))
    return emitter, {}


def _eliminate(matrix: Array, pivots: Index, width: Index) -> None:
    """Symmetric Gaussian elimination, which leaves the cost-to-go P in the trailing block.

    P is mirrored from one triangle, since an unstable plant would amplify any asymmetry.
    """
    emitter = matrix.emitter
    for p in emitter.loop(0, pivots):
        pivot = matrix[p * width + p]
        with emitter.branch(~(pivot > 0)):
            emitter.builder.ret(INTEGER(0))
        for i in emitter.loop(p + 1, width):
            factor = matrix[p * width + i] / pivot
            with emitter.branch(factor != 0):
                for j in emitter.loop(i, width):
                    matrix[i * width + j] -= factor * matrix[p * width + j]
    for i in emitter.loop(pivots, width):
        for j in emitter.loop(pivots, i):
            matrix[i * width + j] = matrix[j * width + i]


def _multiply(
    out: Array, matrix: Array, x: Array, rows: Index | int, columns: Index, stride: Index
) -> None:
    emitter = out.emitter
    total = Array.allocate(emitter, 1)
    for i in emitter.loop(0, rows):
        total[0] = 0.0
        for j in emitter.loop(0, columns):
            total[0] += matrix[i * stride + j] * x[j]
        out[i] = total[0]
