"""Large stiff systems, for numpy and sympy, and again in the vector form that suits CasADi."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Stiff:
    field: Callable
    """f(t, y) in numpy. It also takes an array of symbols."""
    y0: np.ndarray
    end: float
    on_casadi: Callable | None = None
    """f(casadi, y), for a column y."""


def brusselator(side: int, diffusion: float = 0.1) -> Stiff:
    """On the periodic unit square (Hairer and Wanner, Solving ODEs II, section IV.10)."""
    x, y = np.meshgrid(*[np.arange(side) / side] * 2, indexing="ij")
    source = 5.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 <= 0.01)

    def laplacian(w):
        around = np.roll(w, 1, 0) + np.roll(w, -1, 0) + np.roll(w, 1, 1) + np.roll(w, -1, 1)
        return diffusion * side**2 * (around - 4 * w)

    def field(t, state):
        u, v = state.reshape(2, side, side)
        du = 1 + u * u * v - 4.4 * u + laplacian(u) + source
        return np.concatenate([du.ravel(), (3.4 * u - u * u * v + laplacian(v)).ravel()])

    def on_casadi(ca, state):
        offsets, weights = [1 - side, -1, 0, 1, side - 1], [1.0, 1, -2, 1, 1]
        ring = sparse.diags(weights, offsets, (side, side))
        spread = ca.DM(sparse.csc_matrix(diffusion * side**2 * sparse.kronsum(ring, ring)))
        u, v = ca.vertsplit(state, side**2)
        made = u * u * v
        du = 1 + made - 4.4 * u + spread @ u + source.ravel()
        return ca.vertcat(du, 3.4 * u - made + spread @ v)

    start = 22 * (y * (1 - y)) ** 1.5, 27 * (x * (1 - x)) ** 1.5
    return Stiff(field, np.ravel(start), 11.5, on_casadi)


def mass_action(species: int, seed: int = 0) -> Stiff:
    """Twice as many random reactions A + B → C + D as species, with rates over six decades."""
    random = np.random.default_rng(seed)
    a, b, c, d = np.array([random.choice(species, 4, False) for _ in range(2 * species)]).T
    rates = 10 ** random.uniform(-2, 4, 2 * species)

    def field(t, y):
        flux, change = rates * y[a] * y[b], np.zeros_like(y)
        for takes_part, sign in ((a, -1), (b, -1), (c, 1), (d, 1)):
            np.add.at(change, takes_part, sign * flux)
        return change

    def on_casadi(ca, y):
        places = np.concatenate([a, b, c, d]), np.tile(np.arange(len(rates)), 4)
        changes = sparse.csc_matrix((np.repeat([-1.0, -1, 1, 1], len(rates)), places))
        changes.resize(species, len(rates))
        return ca.DM(changes) @ (ca.DM(rates) * y[a.tolist()] * y[b.tolist()])

    return Stiff(field, random.uniform(0.1, 1, species), 100.0, on_casadi)


def line(unknowns: int) -> Stiff:
    """The Brusselator on an interval (Hairer and Wanner, section IV.1)."""
    points = unknowns // 2
    x = np.arange(1, points + 1) / (points + 1)

    def laplacian(w, edge):
        padded = np.concatenate([[edge], w, [edge]])
        return 0.02 * (points + 1) ** 2 * (padded[2:] - 2 * w + padded[:-2])

    def field(t, state):
        u, v = state[:points], state[points:]
        du = 1 + u * u * v - 4 * u + laplacian(u, 1.0)
        return np.concatenate([du, 3 * u - u * u * v + laplacian(v, 3.0)])

    return Stiff(field, np.append(1 + np.sin(2 * np.pi * x), np.full(points, 3.0)), 10.0)
