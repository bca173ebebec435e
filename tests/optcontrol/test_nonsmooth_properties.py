"""Random fields that jump in the state and in time, in many spellings, against exact solutions.

Each is x′ = a(t, x) − x/10, where a is constant in each cell of a grid, beside an oscillator. Some
cells are narrow, and some push back so that the motion slides.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

END, DECAY = 6.0, 0.1

# Ways to write 1 where a > b and 0 where a < b, for |a − b| < 100.
IN_SYMPY = [
    lambda a, b: sp.Heaviside(a - b),
    lambda a, b: 1 - sp.Heaviside(3 * b - 3 * a),
    lambda a, b: (1 + sp.sign(a - b)) / 2,
    lambda a, b: sp.Piecewise((1, a > b), (0, True)),
    lambda a, b: sp.Piecewise((0, sp.exp(a) <= sp.exp(b)), (1, True)),
    lambda a, b: (1 + (a - b) / abs(a - b)) / 2,
    lambda a, b: sp.ceiling((a - b) / 100),
    lambda a, b: 1 + (a - b - sp.Mod(a - b, 100)) / 100,
    lambda a, b: sp.sign(sp.Max(a, b) - b),
]
IN_NUMPY = [
    lambda a, b: 1.0 if a > b else 0.0,
    lambda a, b: 1.0 * (a >= b),
    lambda a, b: np.where(b - a < 0, 1, 0),
    lambda a, b: np.heaviside(a - b, 0),
    lambda a, b: 0.5 + 0.5 * np.sign(np.tanh(a - b)),
    lambda a, b: 0.5 + math.copysign(0.5, a - b),
    lambda a, b: 0.5 + 0.5 * (a - b) / abs(a - b),
    lambda a, b: 1 + (a - b) // 100,
    lambda a, b: round((a - b) / 200 + 0.5),
    lambda a, b: float((a - b) % 200 < 100),
    lambda a, b: np.array([0.0, 1.0])[int((a - b) / 100 + 1)],
    lambda a, b: max(a - b, 0) > 0,
]
IN_TORCH = [
    lambda a, b: 1.0 if a > b else 0.0,
    lambda a, b: (a >= b).double(),
    lambda a, b: torch.where(b - a < 0, 1.0, 0.0).double(),
    lambda a, b: 0.5 + 0.5 * torch.sign(a - b),
    lambda a, b: torch.ceil((a - b) / 100),
]


class Case(NamedTuple):
    numbers: np.ndarray
    """The start, three levels of x, and two times."""
    heights: np.ndarray
    """The jump in a at each level and each time."""
    spellings: np.ndarray

    @classmethod
    def drawn(cls, seed, first_spelling):
        rng = np.random.default_rng(seed)
        level, time, width = rng.uniform(0.5, 2), rng.uniform(1, 4), 10 ** rng.uniform(-3, 0, 2)
        numbers = [rng.uniform(-1, 0), level, level + width[0], level + 1.5, time, time + width[1]]
        box, kick = rng.uniform(-0.7, 3), rng.uniform(-1, 1) / width[1]
        heights = np.array([box, -box, rng.uniform(-3, 1), kick, -kick])
        return cls(np.array(numbers), heights, first_spelling + np.arange(5))

    def rates(self, ways, t, state, places):
        x, u, v = state
        terms = zip(self.heights.tolist(), self.spellings, [x] * 3 + [t] * 2, places, strict=True)
        push = sum(height * ways[k % len(ways)](z, place) for height, k, z, place in terms)
        return [1 + push - DECAY * x, v, -u]

    def exact(self, numbers=None):
        """x at the end, from one cell to the next."""
        x, *places = self.numbers if numbers is None else numbers
        levels, now = np.array([-math.inf, *places[:3], math.inf]), 0.0
        for until, extra in zip([*places[3:], END], [0, self.heights[3], 0], strict=True):
            rests = (1 + extra + np.cumsum([0, *self.heights[:3]])) / DECAY
            while now < until:
                below, above = (np.searchsorted(levels, x, side) - 1 for side in ("left", "right"))
                if rests[above] <= x <= rests[below]:
                    break
                rest, wall = (
                    (rests[above], levels[above + 1])
                    if rests[above] > x
                    else (rests[below], levels[below])
                )
                reaches = 0 < (wall - rest) / (x - rest) < 1
                wait = -math.log((wall - rest) / (x - rest)) / DECAY if reaches else math.inf
                if now + wait >= until:
                    x = rest + (x - rest) * math.exp(-DECAY * (until - now))
                    break
                now, x = now + wait, wall
            now = until
        return x

    def gradient(self):
        steps = 1e-7 * np.eye(6)
        return [(self.exact(self.numbers + h) - self.exact(self.numbers - h)) / 2e-7 for h in steps]


def options(seed):
    return [{}, {"method": "radau5"}, {"method": "rk4", "dt": 0.05}, {"method": "dopri5"}][seed % 4]


@pytest.mark.parametrize(("seed", "spelling"), [(0, 0), (1, 3), (2, 6), (7, 9)])
def test_a_numpy_function(seed, spelling):
    case = Case.drawn(seed, spelling)
    start, *places = case.numbers.tolist()

    def field(t, y):
        return case.rates(IN_NUMPY, t, y, places)

    solution = oc.solve(field, (0, END), [start, 1, 0], backend="llvm", **options(seed))
    assert solution.y_final[0] == pytest.approx(case.exact(), abs=1e-6)


@pytest.mark.parametrize(
    ("seed", "spelling", "backend"), [(100, 0, "torch"), (106, 3, "llvm"), (107, 6, "llvm")]
)
def test_a_sympy_system_and_its_gradient(seed, spelling, backend):
    case, t = Case.drawn(seed, spelling), sp.Symbol("t")
    states, places = sp.symbols("x u v"), sp.symbols("p:5")
    system = oc.ODE(dict(zip(states, case.rates(IN_SYMPY, t, states, places), strict=True)), time=t)
    given = torch.tensor(case.numbers, requires_grad=True)
    start, params = (
        dict(zip(states, [given[0], 1, 0], strict=True)),
        dict(zip(places, given[1:], strict=True)),
    )
    end = oc.solve(
        system, (0, END), start, params=params, backend=backend, **options(seed)
    ).y_final[0]
    end.backward()
    assert end.item() == pytest.approx(case.exact(), abs=1e-6)
    assert given.grad.tolist() == pytest.approx(case.gradient(), rel=1e-4, abs=1e-4)


def test_a_torch_callable_and_its_gradient():
    case = Case.drawn(200, 0)
    given = torch.tensor(case.numbers, requires_grad=True)

    def field(t, y):
        return torch.stack(case.rates(IN_TORCH, t, y, given[1:]))

    start = torch.cat([given[:1], torch.tensor([1.0, 0])])
    end = oc.solve(field, (0, END), start).y_final[0]
    end.backward()
    assert end.item() == pytest.approx(case.exact(), abs=1e-6)
    assert given.grad.tolist() == pytest.approx(case.gradient(), rel=1e-4, abs=1e-4)
