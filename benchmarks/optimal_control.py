"""`optimize` beside CasADi with IPOPT, at the same error in the cost.

    python benchmarks/optimal_control.py [PART ...]

A cold solve starts from the plain guess: states on a line between their end values, controls zero.
A warm one starts from the last solution, after the initial state has been disturbed. Both sides
take the loosest tolerance that meets the error, on average for the same initial states. CasADi also
gets the fastest of many meshes, which `optimize` has to find for itself, and computes no evidence.
"""

import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, product
from pathlib import Path
from unittest.mock import patch

import harness  # isort: skip
import casadi as ca
import numpy as np
import sympy as sp

import optcontrol as oc

ERROR = 1e-6
DISTURBANCES = np.cumsum(np.random.default_rng(0).normal(0, 0.01, (6, 4)), axis=0)
INTERVALS = (4, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200, 256)
MESHES = sorted(product(("radau", "legendre"), (3, 5, 8), INTERVALS), key=lambda x: x[1] * x[2])
FINALISTS = 3  # of the meshes that meet the error, those with the fewest nodes are timed


@dataclass(frozen=True)
class Case:
    name: str
    field: Callable
    """(library, state, control) -> (rates, running cost)"""
    initial: tuple[float, ...]
    final: tuple[float, ...] | None
    duration: float
    bounds: tuple[float, float]

    @property
    def starts(self) -> np.ndarray:
        """The initial state, and then its disturbed successors."""
        return np.vstack([self.initial, self.initial + DISTURBANCES[:, : len(self.initial)]])


def van_der_pol(_, y, u):
    return [(1 - y[1] ** 2) * y[0] - y[1] + u, y[0]], y[0] ** 2 + y[1] ** 2 + u**2


def cart_pole(library, y, u):
    cart, pole, length, gravity = 1.0, 0.3, 0.5, 9.81
    sin, cos, spin = library.sin(y[1]), library.cos(y[1]), y[3]
    push, mass = u + pole * length * sin * spin**2, cart + pole * sin**2
    forward = (push + pole * gravity * cos * sin) / mass
    angular = -(push * cos + (cart + pole) * gravity * sin) / (length * mass)
    return [y[2], spin, forward, angular], u**2


CASES = (
    Case("Van der Pol, bounded", van_der_pol, (0, 1), None, 10, (-0.3, 1)),
    Case("Cart-pole, free", cart_pole, (0, 0, 0, 0), (1, np.pi, 0, 0), 2, (-20, 20)),
    Case("Cart-pole, saturated", cart_pole, (0, 0, 0, 0), (1, np.pi, 0, 0), 2, (-10, 10)),
)


class Ours:
    def __init__(self, case: Case) -> None:
        y, u = sp.symbols(f"y:{len(case.initial)}"), sp.Symbol("u")
        rates, cost = case.field(sp, y, u)
        self.problem = oc.ControlProblem(
            dict(zip(y, rates, strict=True)),
            [u],
            cost,
            final=case.final and dict(zip(y, case.final, strict=True)),
            t_span=(0, case.duration),
            bounds={u: case.bounds},
        )
        self.tolerance = 1e-7

    def solve(self, start, last=None):
        best = oc.optimize(self.problem, initial=start, guess=last, rtol=self.tolerance)
        return best.cost, best


class Casadi:
    """Collocation with a control at each node, expanded to scalar operations."""

    def __init__(self, case: Case, mesh: tuple[str, int, int], tolerance: float) -> None:
        self.case, self.mesh, self.tolerance = case, mesh, tolerance
        (kind, degree, intervals), n = mesh, len(case.initial)
        nodes = ca.collocation_points(degree, kind)
        slopes, to_end, weights = ca.collocation_coeff(nodes)
        y, u = ca.SX.sym("y", n), ca.SX.sym("u")
        rates, cost = case.field(ca, y, u)
        field = ca.Function("field", [y, u], [ca.vertcat(*rates), cost]).map(degree)
        start, step = ca.SX.sym("start", n), case.duration / intervals
        left, cost, defects, states, controls, times = start, 0, [], [], [], []
        for k in range(intervals):
            states.append(ca.SX.sym("y", n, degree))
            controls.append(ca.SX.sym("u", 1, degree))
            times += [k + node for node in nodes]
            rates, running = field(states[-1], controls[-1])
            values = ca.horzcat(left, states[-1])
            defects.append(ca.vec(values @ slopes - step * rates))
            if kind == "legendre":  # the right edge is no node
                states.append(ca.SX.sym("y", n))
                times.append(k + 1)
                defects.append(values @ to_end - states[-1])
            cost, left = cost + step * running @ weights, states[-1][:, -1]
        unknowns = ca.veccat(*controls, *states)
        self.program = {"x": unknowns, "p": start, "f": cost, "g": ca.vertcat(*defects)}
        self.fractions, self.controls = np.array(times)[:, None] / intervals, degree * intervals
        box = np.full((unknowns.numel(), 2), [-np.inf, np.inf])
        box[: self.controls] = case.bounds
        if case.final:
            box[-n:].T[:] = case.final
        self.limits = {"lbx": ca.DM(box[:, 0]), "ubx": ca.DM(box[:, 1]), "lbg": 0, "ubg": 0}

    @cached_property
    def cold(self):
        return self._ipopt()

    @cached_property
    def warm(self):
        pushes = ("bound_push", "bound_frac", "mult_bound_push")
        return self._ipopt(
            warm_start_init_point="yes",
            mu_init=self.tolerance / 10,
            **{f"warm_start_{name}": 1e-3 * self.tolerance**0.5 for name in pushes},
        )

    def _ipopt(self, **options):
        loose = {"constr_viol_tol": 1.0, "compl_inf_tol": 1.0, "tol": self.tolerance}
        options = {"print_level": 0, "sb": "yes", "max_iter": 300} | loose | options
        settings = {"ipopt": options, "print_time": False, "calc_lam_p": False}
        return ca.nlpsol("solver", "ipopt", self.program, settings)

    def solve(self, start, last=None):
        if last is None:
            end = self.case.final or start
            line = start + self.fractions * (end - start)
            guess = np.append(np.zeros(self.controls), line)
            found = self.cold(x0=guess, p=start, **self.limits)
        else:
            duals = {"lam_x0": last["lam_x"], "lam_g0": last["lam_g"]}
            found = self.warm(x0=last["x"], p=start, **duals, **self.limits)
        return float(found["f"]), found


def cold_costs(solver, case: Case) -> list[float]:
    return [solver.solve(start)[0] for start in case.starts[1:]]


def warm_costs(solver, case: Case, last) -> list[float]:
    costs = []
    for start in case.starts[1:]:
        cost, last = solver.solve(start, last)
        costs.append(cost)
    return costs


def fastest(solvers: Iterator, case: Case, exact: np.ndarray) -> list[tuple[float, float, object]]:
    """(seconds for one solve, error, solver) of the first that is accurate cold, and warm."""
    found = {}
    for solver in solvers:
        first = solver.solve(case.starts[0])[1]
        runs = {
            "cold": partial(cold_costs, solver, case),
            "warm": partial(warm_costs, solver, case, first),
        }
        for kind in runs.keys() - found.keys():
            if (error := relative_error(runs[kind](), exact)) <= ERROR:
                found[kind] = harness.best_time(runs[kind]) / len(exact), error, copy(solver)
        if len(found) == 2:
            return [found["cold"], found["warm"]]
    return [(np.inf, np.inf, None)] * 2


def relative_error(costs: list[float], exact: np.ndarray) -> float:
    return float(abs(costs / exact - 1).mean())


def our_settings(ours: Ours) -> Iterator[Ours]:
    for ours.tolerance in harness.TOLERANCES[2:]:
        yield ours


def accurate_meshes(case: Case, exact: np.ndarray) -> Iterator[tuple[str, int, int]]:
    for mesh in MESHES:
        solver, errors = Casadi(case, mesh, 1e-9), 0.0
        for start, cost in zip(case.starts[1:], exact, strict=True):
            errors += abs(solver.solve(start)[0] / cost - 1) / len(exact)
            if errors > ERROR:
                break
        else:
            yield mesh


def casadi_settings(case: Case, mesh: tuple[str, int, int]) -> Iterator[Casadi]:
    return (Casadi(case, mesh, tolerance) for tolerance in harness.TOLERANCES[2:18:2])


def casadi() -> None:
    print(f"CasADi {ca.__version__}; cost to {ERROR:g}, one thread\n")
    tables = {"Cold": [], "Warm": [], "First": []}
    for case in CASES:
        started = time.process_time()
        ours = Ours(case)
        ours.solve(case.starts[0])
        first = time.process_time() - started
        ours.tolerance = 1e-10
        exact = np.array(cold_costs(ours, case))
        meshes = islice(accurate_meshes(case, exact), FINALISTS)
        peers = [fastest(casadi_settings(case, mesh), case, exact) for mesh in meshes]
        for k, own in enumerate(fastest(our_settings(ours), case, exact)):
            peer = min((results[k] for results in peers), key=lambda result: result[0])
            mesh = "{2} × {1} {0}".format(*peer[2].mesh)
            row = [1e3 * own[0], own[1], 1e3 * peer[0], peer[1], mesh, peer[0] / own[0]]
            tables[("Cold", "Warm")[k]].append([case.name, *row])
        started = time.process_time()
        Casadi(case, peer[2].mesh, peer[2].tolerance).solve(case.starts[0])
        tables["First"].append([case.name, first, time.process_time() - started])
    for kind in ("Cold", "Warm"):
        header = ["optcontrol, ms", "error", "CasADi, ms", "error", "its mesh", "speed-up"]
        harness.print_table([kind, *header], tables[kind])
    harness.print_table(["Build and first solve", "optcontrol, s", "CasADi, s"], tables["First"])


def goddard() -> None:
    """The manual's example, which needs collocation."""
    script = str(Path(__file__).parents[1] / "docs" / "examples" / "goddard.py")
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(sys, "argv", [script, f"{folder}/goddard.png"]),
    ):
        rocket = runpy.run_path(script)["rocket"]
    print(f"Goddard's rocket takes {1e3 * harness.best_time(lambda: oc.optimize(rocket)):.0f} ms.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (casadi, goddard)}
    chosen = harness.command_line(__doc__, parts).parts
    print(harness.machine(), end="\n\n")
    for name in chosen:
        parts[name]()
