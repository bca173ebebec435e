"""The initial-value problems of the benchmarks, each written once for every library.

A field takes (t, y, parameter, xp), where y unpacks into components and xp supplies `sqrt`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Problem:
    name: str
    field: Callable[..., list[Any]]
    y0: np.ndarray
    end: float
    target: float
    """The error in the end state that every solver must meet."""
    parameter: Any = None
    relative: bool = False
    atol_ratio: float = 1.0
    """atol over rtol, the same for every solver."""
    jacobian: Callable[..., Any] | None = None
    """For scipy. The others derive theirs."""


def arenstorf(t, state, _, xp):
    x, y, u, v = state
    moon, earth = 0.012277471, 0.987722529
    near, far = (x + moon) ** 2 + y**2, (x - earth) ** 2 + y**2
    near, far = earth / (near * xp.sqrt(near)), moon / (far * xp.sqrt(far))
    return [u, v, x + 2 * v - near * (x + moon) - far * (x - earth), y - 2 * u - (near + far) * y]


def robertson(t, state, _, xp):
    a, b, c = state
    return [-0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b**2, 3e7 * b**2]


def robertson_jacobian(t, state):
    _, b, c = state
    return [[-0.04, 1e4 * c, 1e4 * b], [0.04, -1e4 * c - 6e7 * b, -1e4 * b], [0, 6e7 * b, 0]]


def van_der_pol(t, state, mu, xp):
    x, v = state
    return [v, mu * (1 - x**2) * v - x]


def van_der_pol_jacobian(t, state):
    x, v = state
    return [[0, 1], [-2000 * x * v - 1, 1000 * (1 - x**2)]]


def kepler(t, state, _, xp):
    x, y, u, v = state
    square = x**2 + y**2
    pull = -1 / (square * xp.sqrt(square))
    return [u, v, pull * x, pull * y]


def lotka_volterra(t, state, rates, xp):
    (prey, predators), (a, b, c, d) = state, rates
    return [a * prey - b * prey * predators, d * prey * predators - c * predators]


_random = np.random.default_rng(0)

ARENSTORF = Problem(
    "Arenstorf", arenstorf, np.array([0.994, 0, 0, -2.0015851063790824]), 17.065216560157964, 1e-6
)
ROBERTSON = Problem(
    "Robertson",
    robertson,
    np.array([1.0, 0, 0]),
    1e5,
    1e-6,
    relative=True,
    atol_ratio=1e-6,
    jacobian=robertson_jacobian,
)
VAN_DER_POL = Problem(
    "Van der Pol",
    van_der_pol,
    np.array([2.0, 0]),
    3000,
    1e-5,
    1000.0,
    jacobian=van_der_pol_jacobian,
)
ENSEMBLE = Problem(
    "Ensemble",
    van_der_pol,
    _random.uniform(-2, 2, (4096, 2)),
    20,
    1e-5,
    _random.uniform(0.5, 5, 4096),
)
KEPLER = Problem("Kepler", kepler, np.array([0.4, 0, 0, 2.0]), 1e4, 0.0)
