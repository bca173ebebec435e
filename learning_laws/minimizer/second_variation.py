"""Whether a stationary path is a minimum, and not a saddle as in mechanics.

With δq = u/√h, the second variation of ∫ h L dt is

    ∫ Σⱼₖ (Dʲu)ᵀ ∂²L/∂q⁽ʲ⁾∂q⁽ᵏ⁾ (Dᵏu) dt,    D = d/dt − ḣ/(2h),

which no longer holds the kernel h. On B-splines it is a banded matrix, and if that is not positive
then some variation lowers the action (Rayleigh–Ritz).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import sympy as sp
from scipy.interpolate import BSpline
from scipy.linalg import cholesky_banded

import optcontrol as oc
from learning_laws.laws.exponentials import without_overflow
from learning_laws.minimizer.guesses import Guess
from learning_laws.minimizer.problem import Problem
from optcontrol.calculus import derivative

_FEWEST_INTERVALS = 24
_ROUNDING = 1e-11


@dataclass(frozen=True, eq=False)
class SecondVariation:
    """For variations that keep the start. Both matrices are in LAPACK's lower band form."""

    matrix: np.ndarray
    gram: np.ndarray
    """That of ∫ ‖u‖² dt."""
    curvature: float
    """The largest norm of ∂²L/∂q² along the path."""

    @classmethod
    def along(cls, problem: Problem, path: Guess) -> SecondVariation:
        """On splines whose knots are the path's mesh, or finer."""
        motion, mesh = problem.own_motion, path.mesh
        order, weights, time = int(problem.orders.max()), len(problem.orders), problem.action.time
        lengths, degree = np.diff(mesh), order + 1
        pieces = np.ceil(_FEWEST_INTERVALS * lengths / lengths.sum()).astype(int)
        finer = map(partial(np.linspace, endpoint=False), mesh[:-1], mesh[1:], pieces)
        mesh = np.concatenate([*finer, mesh[-1:]])
        nodes, shares = np.polynomial.legendre.leggauss(degree + 1)
        halves = np.diff(mesh)[:, None] / 2
        times, shares = mesh[:-1, None] + halves * (nodes + 1), halves * shares
        mixing = _conjugated(problem.growth, time, order)(times)
        states = motion.state(path.derivatives(times.ravel()))
        hessians = motion.hessians(problem.action.lagrangian, order, times.ravel(), states)

        knots, width = np.pad(mesh, degree, mode="edge"), (degree + 1) * weights
        bands = np.zeros((2, width, (len(mesh) - 1 + degree) * weights))
        (rows, columns), curvature = np.tril_indices(width), 0.0
        for i in range(len(mesh) - 1):
            splines = BSpline(knots[i : i + 2 * degree + 2], np.eye(degree + 1), degree)
            plain = np.stack([splines(times[i], k) for k in range(order + 1)], 1)
            bases = mixing[i].reshape(-1, order + 1, order + 1) @ plain
            local = np.stack([next(hessians) for _ in nodes])
            curvature = max(curvature, abs(local[:, 0, :, 0]).sum(-1).max())
            pairs = np.einsum("p,pju,pkv->pjkuv", shares[i], bases, bases)
            matrix = np.tensordot(pairs, local, ([0, 1, 2], [0, 1, 3])).transpose(0, 2, 1, 3)
            blocks = [matrix.reshape(width, -1), np.kron(pairs[:, 0, 0].sum(0), np.eye(weights))]
            for band, block in zip(bands, blocks, strict=True):
                band[rows - columns, i * weights + columns] += block[rows, columns]
        free = slice(order * weights, None)  # the first splines would move the start
        return cls(bands[0][:, free], bands[1][:, free], curvature)

    def is_positive(self, shift: float = 0.0) -> bool:
        """Whether it is, once shift · ‖q‖²/2 is added to the Lagrangian."""
        band = self.matrix + shift * self.gram
        band[0] += _ROUNDING * abs(band[0])
        try:
            cholesky_banded(band, lower=True)
        except (np.linalg.LinAlgError, ValueError):  # not positive, or not finite
            return False
        return True


@lru_cache(maxsize=16)
def _conjugated(growth: sp.Expr, time: sp.Symbol, order: int) -> oc.Function:
    """The cₖⱼ of Dᵏu = Σⱼ cₖⱼ u⁽ʲ⁾, row by row."""
    rows = [[sp.S.One, *[sp.S.Zero] * order]]
    for _ in range(order):
        pairs = zip(rows[-1], [0, *rows[-1][:-1]], strict=True)
        rows.append([derivative(c, time) - growth * c / 2 + lower for c, lower in pairs])
    return oc.Function([without_overflow(c, time) for row in rows for c in row], [time])
