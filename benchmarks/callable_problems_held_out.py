"""Right-hand sides that are only timed. Do not read them while tuning the tracer."""

import math
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
from callable_problems import CallableProblem
from scipy.interpolate import CubicSpline


def _gate(alpha, beta, x):
    return alpha * (1.0 - x) - beta * x


class Neuron:
    C_m, g_Na, g_K, g_L = 1.0, 120.0, 36.0, 0.3
    E_Na, E_K, E_L = 50.0, -77.0, -54.387

    def __init__(self, current):
        self.current = current

    @staticmethod
    def ramp(x):
        return x / (1.0 - np.exp(-x / 10.0))

    def __call__(self, t, X):
        V, m, h, n = X
        sodium = self.g_Na * m**3 * h * (V - self.E_Na)
        potassium = self.g_K * n**4 * (V - self.E_K)
        leak = self.g_L * (V - self.E_L)
        injected = self.current * (t > 5) - self.current * (t > 45)
        return (
            (injected - sodium - potassium - leak) / self.C_m,
            _gate(0.1 * self.ramp(V + 40), 4.0 * np.exp(-(V + 65) / 18), m),
            _gate(0.07 * np.exp(-(V + 65) / 20), 1 / (1 + np.exp(-(V + 35) / 10)), h),
            _gate(0.01 * self.ramp(V + 55), 0.125 * np.exp(-(V + 65) / 80), n),
        )


Arm = namedtuple("Arm", "m1 m2 l1 l2 g")


def arm(t, z, p):
    q, dq = np.split(z, 2)
    c, s = np.cos(q[0] - q[1]), np.sin(q[0] - q[1])
    shared = p.m2 * p.l1 * p.l2
    M = np.array([[(p.m1 + p.m2) * p.l1**2, shared * c], [shared * c, p.m2 * p.l2**2]])
    coriolis = shared * s * np.array([dq[1] ** 2, -(dq[0] ** 2)])
    gravity = p.g * np.array([(p.m1 + p.m2) * p.l1, p.m2 * p.l2]) * np.sin(q)
    return np.hstack((dq, np.linalg.solve(M, -coriolis - gravity - 0.05 * dq)))


_days = np.arange(0, 61, 3.0)
_rain = CubicSpline(_days, 2 + 2.5 * np.sin(0.9 * _days) * np.cos(0.23 * _days))


def catchment(t, storage, capacity, k_fast, k_slow):
    soil, fast, slow = storage
    rain = max(float(_rain(t)), 0.0)
    wetness = min(soil / capacity, 1.0)
    runoff = rain * wetness**2
    evaporation = 1.2 * wetness * (1 + 0.3 * math.sin(2 * math.pi * t / 30))
    return [rain - runoff - evaporation, 0.7 * runoff - k_fast * fast, 0.3 * runoff - k_slow * slow]


def reactor(t, y, N, dz, velocity, dispersion):
    c, T = y[:N], y[N:]
    rate = 4.0 * c * np.exp(6 * (1 - 1 / T))
    dy = np.empty_like(y)
    for field, out, source in ((c, dy[:N], -rate), (T, dy[N:], 0.25 * rate - 2 * (T - 1))):
        padded = np.concatenate(([1.0], field, [field[-1]]))
        out[:] = dispersion * np.diff(padded, 2) / dz**2 - velocity * np.diff(padded[:-1]) / dz
        out += source
    return dy


def make_community(species, seed):
    random = np.random.default_rng(seed)
    growth = random.uniform(0.5, 1.5, species)
    interaction = -np.eye(species) + random.normal(0, 0.5 / math.sqrt(species), (species, species))

    def rates(t, x):
        season = 1 + 0.3 * np.sin(2 * np.pi * t / 10)
        return x * (season * growth + np.dot(interaction, x)) + 1e-3

    return rates


@dataclass(frozen=True)
class Chain:
    stiffness: float
    cubic: float
    masses: int


def chain(t, y, model):
    n = model.masses
    x = [0.0, *y[:n], 0.0]
    tension = [
        model.stiffness * (b - a) + model.cubic * (b - a) ** 3
        for a, b in zip(x, x[1:], strict=False)  # noqa: RUF007
    ]
    derivative = list(y[n:])
    for i in range(n):
        derivative.append(tension[i + 1] - tension[i])
    return derivative


def oregonator(s, w, q, t, y):
    return np.array(
        [
            s * (y[1] + y[0] * (1 - q * y[0] - y[1])),
            (y[2] - (1 + y[0]) * y[1]) / s,
            w * (y[0] - y[2]),
        ]
    )


def traffic(t, state, length, cars):
    x, v = state.reshape(2, -1)
    gap = np.append(x[1:], x[0] + length) - x
    wanted = np.tanh(gap - 2) + np.tanh(2)
    eagerness = np.where(wanted < v, 2.6, 2.0)
    return np.r_[v, eagerness * (wanted - v) + 0.1 * (np.mean(v) - v) / cars]


_held_out = partial(CallableProblem, held_out=True)
_cars = np.arange(25)

PROBLEMS = [
    _held_out("Hodgkin–Huxley", Neuron(10.0), (0, 50), [-65, 0.05, 0.6, 0.32]),
    _held_out("Two-link arm", arm, (0, 10), [0.9, -0.4, 0, 0], (Arm(1.0, 0.7, 1.0, 0.8, 9.81),)),
    _held_out("Catchment", catchment, (0, 60), [20, 0, 5], (40.0, 0.8, 0.05)),
    _held_out(
        "Tubular reactor",
        reactor,
        (0, 2),
        np.r_[np.zeros(40), np.ones(40)],
        (40, 1 / 40, 1.0, 0.2),
        stiff=True,
    ),
    _held_out("Food web", make_community(30, 2), (0, 50), np.full(30, 0.2)),
    _held_out(
        "Fermi–Pasta–Ulam",
        chain,
        (0, 60),
        [math.sin(math.pi * (i + 1) / 9) for i in range(8)] + [0.0] * 8,
        (Chain(1.0, 2.0, 8),),
    ),
    _held_out(
        "Oregonator", partial(oregonator, 77.27, 0.161, 8.375e-6), (0, 360), [1, 2, 3], stiff=True
    ),
    _held_out(
        "Ring road",
        traffic,
        (0, 40),
        np.r_[2.0 * _cars + 0.4 * np.sin(2 * np.pi * _cars / 25), np.ones(25)],
        (50.0, 25),
    ),
]
