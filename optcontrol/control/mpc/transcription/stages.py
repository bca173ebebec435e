"""Code that solves a Runge–Kutta step's stage equations, for an interval in each SIMD lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Counter, Emitter
from optcontrol.backends.llvm.values import Index, Mask, Number
from optcontrol.control.mpc.transcription.integrand import IntegrandCalls

Mixture = Callable[[Index], Number]
"""An entry of Σ aᵢⱼ Kⱼ."""
Stage = Callable[[int, Mixture], Array]
"""Gives Kᵢ. It begins with a row for each state, on which alone the stages depend."""

_ITERATIONS = 12
_TOLERANCE = 1e-5  # of Newton's last correction, whose square is about what is left
_GROWTH = 8.0  # the greatest multiplier that elimination accepts without exchanging the rows


class Stages:
    """Solves Kᵢ = stage(i, Σ aᵢⱼ Kⱼ): in turn if the method is explicit, else by Newton's method.

    A stage's derivative is the integrand's Jacobian by the states, or `backward` its transpose.
    """

    def __init__(
        self,
        emitter: Emitter,
        integrand: IntegrandCalls,
        states: int,
        a: np.ndarray,
        backward: bool,
    ) -> None:
        self._emitter, self._each = emitter, partial(emitter.loop, 0)
        self._integrand, self._states, self._backward = integrand, states, backward
        self._a = (a.T if backward else a).tolist()
        self._order = range(len(a))[:: -1 if backward else 1]
        self.implicit = bool(np.triu(a).any())

    def __call__(
        self, stage: Stage, jacobians: Sequence[Array], columns: int = 1, sizes: Array | None = None
    ) -> dict[int, Array]:
        """Nonlinear stages come with the states' `sizes`, and keep the `jacobians` up to date.

        Where Newton's iteration does not converge, K is NaN.
        """
        emitter, images, length = self._emitter, dict[int, Array](), self._states * columns
        found = {i: zeros(emitter, length) for i in self._order} if self.implicit else images

        def evaluate() -> None:
            for i in self._order:
                images[i] = stage(i, partial(combined, self._a[i], found))

        if not self.implicit:
            evaluate()
            return images
        iterations, pending = Counter(emitter, 0), Array.allocate(emitter, 1)

        def goes_on() -> Mask:
            evaluate()
            return pending[0] * (_ITERATIONS - emitter.scalar(iterations.get())) > 0

        pending[0] = 1.0
        with emitter.repeat(goes_on):
            iterations.set(iterations.get() + 1)
            pending[0] = 0.0
            corrections = self._corrections(found, images, jacobians, columns)
            for k in self._each(self._states):
                for i in self._order:
                    for c in self._each(columns):
                        found[i][k * columns + c] += corrections(i, k)[c]
                    if sizes is not None:
                        large = abs(corrections(i, k)[0]) > _TOLERANCE * sizes[k]
                        pending[0] = emitter.where(large, 1.0, pending[0])
        for k in self._each(length):  # stiffness would amplify the error of a further evaluation
            for i in self._order:
                images[i][k] = emitter.where(pending[0] > 0, math.nan, found[i][k])
        return images

    def _corrections(
        self,
        found: Mapping[int, Array],
        images: Mapping[int, Array],
        jacobians: Sequence[Array],
        columns: int,
    ) -> Callable[[int, Index], Array]:
        """Newton's, by stage and state. A state's stages are adjacent, which keeps J's bands."""
        count = len(self._a)
        size = count * self._states
        width = size + columns
        matrix = zeros(self._emitter, size * width)

        def right(i: int, k: Index) -> Array:
            return matrix.after((k * count + i) * width + size)

        for k in self._each(size):
            matrix[k * (width + 1)] = 1.0
        for i in self._order:
            for row, column, slope in self._integrand.entries("by_states", jacobians[i]):
                row, column = (column, row) if self._backward else (row, column)
                block = matrix.after((row * count + i) * width + column * count)
                for j, weight in enumerate(self._a[i]):
                    block[j] -= weight * slope
            for k in self._each(self._states):
                for c in self._each(columns):
                    right(i, k)[c] = images[i][k * columns + c] - found[i][k * columns + c]
        _solve(matrix, size, width)
        return right


def _solve(matrix: Array, size: int, width: int) -> None:
    """Gaussian elimination that skips zeros, for the columns that follow a square matrix.

    Rows are exchanged in pairs, which each lane can do for itself.
    """
    emitter = matrix.emitter
    for p in emitter.loop(0, size):
        top = matrix.after(p * width)
        for i in emitter.loop(p + 1, size):
            row = matrix.after(i * width)
            with emitter.branch(row[p] != 0):
                with emitter.branch(swap := abs(row[p]) > _GROWTH * abs(top[p])):
                    for j in emitter.loop(p, width):
                        a, b = top[j], row[j]
                        top[j], row[j] = emitter.where(swap, b, a), emitter.where(swap, a, b)
                factor = row[p] / top[p]
                for j in emitter.loop(p + 1, width):
                    row[j] -= factor * top[j]
    for back in emitter.loop(1, size + 1):
        p = size - back
        row = matrix.after(p * width)
        for i in emitter.loop(p + 1, size):
            with emitter.branch((factor := row[i]) != 0):
                for j in emitter.loop(size, width):
                    row[j] -= factor * matrix[i * width + j]
        reciprocal = 1 / row[p]
        for j in emitter.loop(size, width):
            row[j] *= reciprocal


def zeros(emitter: Emitter, size: int) -> Array:
    array = Array.allocate(emitter, size, on_stack=False)
    array.clear(size)
    return array


def combined(weights: Sequence[float], arrays: Mapping[int, Array], k: Index) -> Number:
    return sum((weight * arrays[j][k] for j, weight in enumerate(weights) if weight), 0.0)
