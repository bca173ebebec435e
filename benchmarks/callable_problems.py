"""Plain right-hand sides, each written as a different person would write it for `solve_ivp`.

These are the ones to look at while tuning. `callable_problems_held_out.py` has the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class CallableProblem:
    name: str
    fun: Callable
    span: tuple[float, float]
    y0: object
    args: tuple = ()
    stiff: bool = False
    held_out: bool = False


def lorenz(t, state, sigma, rho, beta):
    x, y, z = state
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


def driven_pendulum(t, y):
    theta, omega = y[0], y[1]
    torque = 0.6 * math.cos(2 * t / 3)
    return (omega, torque - 0.5 * omega - math.sin(theta))


def seir(t, y, p):
    S, E, I, R = y  # noqa: E741
    N = S + E + I + R
    if 30 <= t < 90:  # noqa: SIM108
        beta = p["beta"] * (1 - p["lockdown"])
    else:
        beta = p["beta"]
    dS = -beta * S * I / N
    dE = beta * S * I / N - p["sigma"] * E
    dI = p["sigma"] * E - p["gamma"] * I
    dR = p["gamma"] * I
    return np.array([dS, dE, dI, dR])


def hires(t, y):
    dydt = np.zeros(8)
    dydt[0] = -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007
    dydt[1] = 1.71 * y[0] - 8.75 * y[1]
    dydt[2] = -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4]
    dydt[3] = 8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3]
    dydt[4] = -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6]
    dydt[5] = -280 * y[5] * y[7] + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6]
    dydt[6] = 280 * y[5] * y[7] - 1.81 * y[6]
    dydt[7] = -dydt[6]
    return dydt


def lorenz96(t, x, forcing):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing


def kuramoto(t, theta, omega, coupling):
    differences = theta[None, :] - theta[:, None]
    return omega + coupling / len(theta) * np.sin(differences).sum(axis=1)


CELLS = 100
GRID = np.linspace(0, 1, CELLS + 2)[1:-1]
LAPLACIAN = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (CELLS, CELLS), "csr") * (CELLS + 1) ** 2


def fisher(t, u, diffusivity, growth):
    return diffusivity * (LAPLACIAN @ u) + growth * u * (1 - u)


def planets(t, state, masses):
    n = len(masses)
    positions = state[: 3 * n].reshape(n, 3)
    accelerations = np.zeros((n, 3))
    for i in range(n):
        for j in range(n):
            if i != j:
                r = positions[j] - positions[i]
                accelerations[i] += masses[j] * r / np.linalg.norm(r) ** 3
    return np.concatenate([state[3 * n :], accelerations.ravel()])


@dataclass
class Car:
    mass: float = 1400.0
    drag: float = 0.42
    kp: float = 600.0
    ki: float = 90.0
    most_force: float = 2500.0
    times: tuple = (0.0, 20.0, 45.0, 60.0, 100.0)
    speeds: tuple = (10.0, 25.0, 25.0, 15.0, 20.0)

    def slope(self, position):
        return 0.04 * np.sin(position / 150)

    def rhs(self, t, y):
        position, speed, integral = y
        error = np.interp(t, self.times, self.speeds) - speed
        force = np.clip(self.kp * error + self.ki * integral, -self.most_force, self.most_force)
        resistance = self.drag * speed**2 + self.mass * 9.81 * self.slope(position)
        return [speed, (force - resistance) / self.mass, error]


def schrodinger(t, psi, *, drift, drive):
    envelope = np.exp(-(((t - 10) / 4) ** 2))
    hamiltonian = drift + 0.4 * envelope * np.cos(t) * drive
    return -1j * hamiltonian @ psi


_random = np.random.default_rng(1)
_levels = np.arange(5)
_lowering = np.diag(np.sqrt(_levels[1:]), 1)
_orbits = (
    [0, 0, 0, 1, 0, 0, 0, 1.9, 0.1, -3.2, 0, 0.2],
    [0, 0, 0, 0, 1, 0, -0.72, 0, 0, 0, -0.56, 0],
)

PROBLEMS = [
    CallableProblem("Lorenz", lorenz, (0, 10), [1.0, 1.0, 1.0], (10, 28, 8 / 3)),
    CallableProblem("Driven pendulum", driven_pendulum, (0, 60), [0.2, 0]),
    CallableProblem(
        "Epidemic with a lockdown",
        seir,
        (0, 250),
        [99_990, 0, 10, 0],
        ({"beta": 0.45, "sigma": 0.2, "gamma": 0.125, "lockdown": 0.6},),
    ),
    CallableProblem("HIRES", hires, (0, 321.8122), [1, 0, 0, 0, 0, 0, 0, 0.0057], stiff=True),
    CallableProblem("Lorenz-96", lorenz96, (0, 3), 8 + _random.normal(0, 1, 40), (8.0,)),
    CallableProblem(
        "Kuramoto",
        kuramoto,
        (0, 30),
        _random.uniform(0, 2 * np.pi, 20),
        (_random.normal(0, 0.5, 20), 1.2),
    ),
    CallableProblem(
        "Fisher's equation",
        fisher,
        (0, 4),
        0.5 * np.exp(-200 * (GRID - 0.3) ** 2),
        (0.05, 3.0),
        stiff=True,
    ),
    CallableProblem(
        "Three planets", planets, (0, 30), np.concatenate(_orbits), ([1.0, 1e-3, 3e-4, 5e-5],)
    ),
    CallableProblem("Cruise control", Car().rhs, (0, 100), [0, 10, 0]),
    CallableProblem(
        "Driven transmon",
        partial(
            schrodinger,
            drift=np.diag(_levels - 0.1 * _levels * (_levels - 1)),
            drive=_lowering + _lowering.T,
        ),
        (0, 20),
        np.eye(5, dtype=complex)[0],
    ),
]
