"""A Runge–Kutta method and its derivatives over all intervals, with one in each SIMD lane."""

from __future__ import annotations

import ctypes
from ctypes import c_int64, c_void_p
from functools import partial

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Counter, Emitter
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of
from optcontrol.backends.llvm.ir import INTEGER, POINTER, VOID
from optcontrol.backends.llvm.values import Index
from optcontrol.control.mpc.transcription.integrand import (
    IntegrandCalls,
    NativeIntegrand,
    workspace,
)
from optcontrol.control.mpc.transcription.stages import Mixture, Stages, combined, zeros
from optcontrol.steppers.tableau import Tableau

_KERNELS = {"integrate": 3, "adjoints": 5, "derivatives": 4}  # with how many arrays each takes
_HEAD = c_void_p, c_void_p, c_int64, c_int64  # the workspace, the frame, the steps, the intervals


class Shooting:
    """`points` are the integrand's inputs, by input, stage, step and interval."""

    def __init__(self, integrand: NativeIntegrand, tableau: Tableau) -> None:
        self._integrand, form = integrand, (integrand.size, integrand.width, integrand.lanes)
        self._code = NativeCode(
            repr(("shooting", form, tableau)), lambda: _Writer(*form, tableau).module()
        )
        self._workspace = workspace(self._code.facts["workspace"][0])
        self._addresses = address_of(self._workspace), address_of(integrand.frame)
        self._kernels = {
            name: ctypes.CFUNCTYPE(None, *_HEAD, *[c_void_p] * count)(self._code.address(name))
            for name, count in _KERNELS.items()
        }

    def _run(self, name: str, points: np.ndarray, *arrays: np.ndarray) -> None:
        self._kernels[name](*self._addresses, *points.shape[2:], *map(address_of, arrays))

    def integrate(self, points: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Fill in the points' controls and states, and return the changes of states and cost."""
        changes = np.empty((self._integrand.size, starts.shape[1]))
        given = np.empty((len(starts) + len(sizes), starts.shape[1]))
        given[: len(starts)], given[len(starts) :] = starts, sizes[:, None]
        self._run("integrate", points, points, given, changes)
        return changes

    def expansion(self, points: np.ndarray, costates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By each interval's (u, y): the changes' Jacobian, and cost + costates · y's Hessian."""
        size, width, entries = self._integrand.size, self._integrand.width, self._integrand.entries
        adjoints, slopes, curvatures = (np.empty((x, *points.shape[1:])) for x in (size, *entries))
        self._run("adjoints", points, points, costates.T.copy(), adjoints, slopes, curvatures)
        jacobians, hessians = (np.empty((rows, width, len(costates))) for rows in (size, width))
        self._run("derivatives", points, slopes, curvatures, jacobians, hessians)
        return jacobians.transpose(2, 0, 1), hessians.T


class _Writer:
    """Each kernel's body is written for one group of lanes. Matrices are stored by row."""

    def __init__(self, size: int, width: int, lanes: int, tableau: Tableau) -> None:
        self._a, self._b, self._emitter = np.array(tableau.a), tableau.b, Emitter(lanes)
        self._size, self._width, self._controls = size, width, width - (size - 1)
        self._each, self._zeros = partial(self._emitter.loop, 0), partial(zeros, self._emitter)

    def module(self) -> tuple[Emitter, Facts]:
        """The last group of lanes steps back to end with the intervals, and repeats a few."""
        emitter = self._emitter
        for name, count in _KERNELS.items():
            kinds = [POINTER, POINTER, INTEGER, INTEGER, *[POINTER] * count]
            with emitter.function(name, VOID, kinds) as function:
                emitter.workspace, frame, steps, intervals, *pointers = function.args
                self._steps, self._intervals = Index(emitter, steps), Index(emitter, intervals)
                self._integrand = IntegrandCalls(emitter, frame)
                self._forward, self._backward = (
                    Stages(emitter, self._integrand, self._size - 1, self._a, backward)
                    for backward in (False, True)
                )
                done, last = Counter(emitter, 0), self._intervals - emitter.lanes
                with emitter.repeat(lambda: done.get() < self._intervals):  # noqa: B023
                    first = last + emitter.lesser(done.get() - last, 0)
                    arrays = (
                        Array(emitter, emitter.offset(x, first), self._intervals) for x in pointers
                    )
                    getattr(self, name)(*arrays)
                    done.set(done.get() + emitter.lanes)
                emitter.builder.ret_void()
        emitter.has_long_loops = False  # the lanes fill the registers already
        return emitter, {"workspace": [emitter.workspace_size]}

    def _at(self, array: Array, step: Index) -> list[Array]:
        """Each stage's part of an array that is laid out as the points are."""
        starts = [array.after(self._steps * i + step).pointer for i in range(len(self._b))]
        return [
            Array(self._emitter, x, self._steps * self._intervals * len(starts)) for x in starts
        ]

    def _product(self, matrix: str, values: Array, dense: Array, rows: int) -> Array:
        product, width = self._zeros(rows * self._width), self._width
        for row, column, value in self._integrand.entries(matrix, values):
            for k in self._each(width):
                product[row * width + k] += value * dense[column * width + k]
        return product

    def integrate(self, points: Array, starts: Array, changes: Array) -> None:
        """`starts` has the controls, the states and then the states' sizes."""
        total, room = self._zeros(self._size), self._size * self._width
        jacobians = [Array.allocate(self._emitter, room, on_stack=False) for _ in self._b]

        def stage(step: Index, i: int, mixture: Mixture) -> Array:
            own, slope = self._at(points, step)[i], self._zeros(self._size)
            for k in self._each(self._width):
                own[k] = starts[k]
            for k in self._each(self._size - 1):
                own[self._controls + k] += total[k] + mixture(k)
            given = self._integrand.gathered(own)
            self._integrand("values", given, slope)
            if self._forward.implicit:
                self._integrand("jacobian", given, jacobians[i])
            return slope

        for step in self._each(self._steps):
            slopes = self._forward(partial(stage, step), jacobians, sizes=starts.after(self._width))
            for k in self._each(self._size):
                total[k] += combined(self._b, slopes, k)
        for k in self._each(self._size):
            changes[k] = total[k]

    def adjoints(
        self, points: Array, costates: Array, adjoints: Array, slopes: Array, curvatures: Array
    ) -> None:
        """How cost + costates · y depends on each stage's integrand, from the last step back.

        It fills in the integrand's Jacobians, and its Hessians with those weights.
        """
        n, total = self._size - 1, self._zeros(self._size - 1)
        for k in self._each(n):
            total[k] = costates[k]

        def stage(step: Index, i: int, mixture: Mixture) -> Array:
            own, pull = self._at(adjoints, step)[i], self._zeros(self._width)
            own[n] = self._b[i]
            for k in self._each(n):
                own[k] = self._b[i] * total[k] + mixture(k)
            entries = self._integrand.entries("jacobian", self._at(slopes, step)[i])
            for row, column, value in entries:
                pull[column] += value * own[row]
            return pull.after(self._controls)

        for back in self._each(self._steps):
            step = self._steps - 1 - back
            given, weights, first, second = (
                self._at(x, step) for x in (points, adjoints, slopes, curvatures)
            )
            for i, own in enumerate(given):
                self._integrand("jacobian", own, first[i])
            pulls = self._backward(partial(stage, step), first)
            for i, own in enumerate(given):
                self._integrand("hessian", own, second[i], weights[i])
            for k in self._each(n):
                total[k] += combined([1.0] * len(pulls), pulls, k)

    def derivatives(
        self, slopes: Array, curvatures: Array, jacobian: Array, hessian: Array
    ) -> None:
        """With S the derivative of a stage's (u, y) by the start's, the Hessian is Σ Sᵀ H S."""
        size, width = self._size, self._width
        total, summed = self._zeros(size * width), self._zeros(width * width)
        moves: dict[int, Array] = {}

        def stage(step: Index, i: int, mixture: Mixture) -> Array:
            moves[i] = own = self._zeros(width * width)
            for k in self._each((size - 1) * width):
                own[self._controls * width + k] = total[k] + mixture(k)
            for k in self._each(width):
                own[k * (width + 1)] += 1.0
            return self._product("jacobian", self._at(slopes, step)[i], own, size)

        for step in self._each(self._steps):
            changes = self._forward(partial(stage, step), self._at(slopes, step), width)
            for own, curvature in zip(moves.values(), self._at(curvatures, step), strict=True):
                bent = self._product("hessian", curvature, own, width)
                self._add_upper(summed, own, bent)
            for k in self._each(size * width):
                total[k] += combined(self._b, changes, k)
        for k in self._each(size * width):
            jacobian[k] = total[k]
        for i in self._each(width):
            for j in self._emitter.loop(i, width):
                hessian[i * width + j] = hessian[j * width + i] = summed[i * width + j]

    def _add_upper(self, total: Array, left: Array, right: Array) -> None:
        """The upper triangle of leftᵀ right."""
        emitter, width = self._emitter, self._width
        for k in self._each(width):
            for i in self._each(width):
                factor = left[k * width + i]
                with emitter.branch(factor != 0):
                    for j in emitter.loop(i, width):
                        total[i * width + j] += factor * right[k * width + j]
