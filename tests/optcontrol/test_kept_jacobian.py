"""A stepper's Jacobian and factors last across steps, row by row, on every back end."""

from dataclasses import dataclass

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

PAIR = ((1.0, 0.5), (-0.5, 1.0))


@dataclass(frozen=True)
class Stale(oc.Stepper):
    """Linearly implicit Euler that renews a row's Jacobian only while the row is large."""

    traits = oc.Traits(order=1, implicit=True)

    def step(self, f, t, y, dt):
        f.jacobian.update(f.ops.largest(y) > 1, t, y)
        real, pair = f.jacobian.factors(), f.jacobian.factors(PAIR)
        real.setup(False, dt)
        pair.setup(False, dt)
        (change,) = real.solve([dt * f(t, y)])
        a, b = pair.solve([change, 0.25 * change])
        return y + a + b


def field(t, y):
    return -(y**3) + 0.1 * np.roll(y, 1)


def by_hand(y, dt, steps):
    size, matrix, count = len(y), None, 0
    for _ in range(steps):
        if matrix is None or abs(y).max() > 1:
            matrix, count = np.diag(-3 * y**2) + 0.1 * np.roll(np.eye(size), 1, 0), count + 1
        change = np.linalg.solve(np.eye(size) - dt * matrix, dt * field(0, y))
        pair = np.eye(2 * size) - dt * np.kron(PAIR, matrix)
        y = y + np.linalg.solve(pair, np.r_[change, 0.25 * change]).reshape(2, -1).sum(0)
    return y, count


@pytest.mark.parametrize(
    ("size", "backend", "steps"),
    [(3, "llvm", 2100), (30, "llvm", 2100), (3, "numpy", 40), (3, "torch", 40)],
)
def test_each_row_keeps_its_own(size, backend, steps):
    x, dt = sp.symbols(f"x:{size}"), 2.0**-6
    system = oc.ODE({x[i]: -(x[i] ** 3) + 0.1 * x[i - 1] for i in range(size)})
    y0 = np.random.default_rng(0).uniform(0.8, 1, (11, size)) * np.linspace(0.5, 3, 11)[:, None]
    given = torch.tensor(y0) if backend == "torch" else y0
    options = {"lanes": 4, "threads": 1} if backend == "llvm" else {}
    sol = oc.solve(
        system, (0, dt * steps), given, method=Stale(), dt=dt, backend=backend, **options
    )
    for row in (0, 5, 10):
        y, count = by_hand(y0[row], dt, steps)
        assert np.asarray(sol.y_final[row]) == pytest.approx(y, rel=1e-10)
        assert sol.stats.jacobians[row] == count
        assert sol.stats.factorizations[row] == 2 * count


def test_it_must_be_declared():
    class Undeclared(Stale):
        traits = oc.Traits(order=1)

    with pytest.raises(ValueError, match="implicit=True"):
        oc.solve(field, (0, 1), [1.0, 2.0], method=Undeclared(), dt=0.5)
