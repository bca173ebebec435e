"""What the interval guard and a gradient's steps cost, and resets beside heyoka and scipy.

python benchmarks/nonsmooth.py [PART ...]
"""

import math
import sys
from functools import partial

from harness import best_time, command_line, fastest, machine, matched, print_table, verdict  # isort: skip

import callable_problems
import callable_problems_held_out
import numpy as np
import solvers
import sympy as sp
from problems import ARENSTORF, KEPLER

import optcontrol as oc
from optcontrol import _solve
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import pose

t, x, v, u, a = sp.symbols("t x v u a")


def guard():
    """No option turns the guard off, so each problem is posed once and run under both plans."""
    rng = np.random.default_rng(0)
    orbits = KEPLER.y0 * (1 + 0.05 * rng.standard_normal((1024, 4)))
    cases = {
        "Arenstorf": (solvers.symbolic(ARENSTORF)[0], (0, 10 * ARENSTORF.end), ARENSTORF.y0),
        "1,024 Kepler orbits": (solvers.symbolic(KEPLER)[0], (0, 20), orbits),
    }
    for problem in (*callable_problems.PROBLEMS, *callable_problems_held_out.PROBLEMS):
        if problem.name not in WITH_SWITCHES:
            cases[problem.name] = bound(problem.fun, problem.args), problem.span, problem.y0
    rows = []
    for name, (system, span, y0) in cases.items():
        ratios = []
        for rtol in (1e-5, 1e-9):
            problem = pose(system, span, y0, Options(rtol=rtol, t_eval=[span[1]], threads=1))
            plans = problem.plan, problem.plan._replace(locates=False)
            runs = [partial(_solve.dispatch, problem._replace(plan=x), span, None) for x in plans]
            timings = np.array([[best_time(run, 0.02) for run in runs] for _ in range(12)]).min(0)
            ratios.append(timings[0] / timings[1])
        rows.append((name, *ratios))
    ratios = np.array([row[1:] for row in rows])
    mean = np.exp(np.log(ratios).mean(0))
    header = ["Time with the guard over without", "rtol 1e-5", "rtol 1e-9"]
    print_table(header, [*rows, ("Geometric mean", *mean)])
    return verdict(mean.max() < 1.05, "under 5% more time in the geometric mean")


WITH_SWITCHES = {
    "Ring road",
    "Epidemic with a lockdown",
    "Cruise control",
    "Two-link arm",
    "Catchment",
}


def bound(function, args):
    return lambda t, y: function(t, y, *args)


def gradient_steps():
    import torch

    forces = {
        "A smooth oscillator": -a * sp.sin(x),
        "A negligible steep term": -a * x + 1e-12 * sp.tanh(50 * sp.sin(x)),
        "A steep term": -a * x + 0.1 * sp.tanh(50 * sp.sin(x)),
        "A switch in an inactive branch": sp.Piecewise((-a * x, x < 9), (sp.sign(v), True)),
        "A kink": -a * x - 5 * sp.Max(x - 0.5, 0),
        "A relay": -a * sp.sign(x),
        "Dry friction": -a * x - 0.1 * sp.sign(v),
        "A narrow barrier": -(a * sp.exp(-((100 * x) ** 2))).diff(x),
    }
    rows = []
    for name, force in forces.items():
        system, steps = oc.ODE({x: v, v: force}), []
        for backend, needs_gradient in (("llvm", False), ("llvm", True), ("torch", True)):
            given = torch.tensor(1.0, dtype=torch.float64, requires_grad=needs_gradient)
            stats = oc.solve(system, (0, 20), [2, -1], params={a: given}, backend=backend).stats
            steps.append(stats.steps + stats.rejected)
        rows.append((name, steps[0], steps[1] / steps[0], steps[2] / steps[0]))
    print_table(["Field", "Attempts", "With sensitivities", "With backpropagation"], rows)
    return verdict(max(max(row[2:]) for row in rows) < 2, "under twice the steps")


COUNT = 1000
# Each is written once for every library: the rates, the condition, its direction and the reset.
BALL = (
    lambda x, v: [v, 0 * v - 9.81],
    lambda x, v: x,
    -1,
    lambda x, v: [x, -0.999 * v],
)
NEURON = (
    lambda v, u: [0.04 * v * v + 5 * v + 150 - u, 0.02 * (0.2 * v - u)],
    lambda v, u: v - 30,
    1,
    lambda v, u: [-65, u + 8],
)


def ours(model, y0, method):
    rates, condition, direction, reset = model
    system = oc.ODE(dict(zip((x, v), rates(x, v), strict=True)))
    event = oc.Event(
        condition(x, v), direction, COUNT, reset=dict(zip((x, v), reset(x, v), strict=True))
    )
    options = {"events": event, "method": method, "t_eval": []}
    return lambda tol: oc.solve(system, (0, 1e6), y0, rtol=tol, atol=tol, **options).t_events[0]


def ours_on_functions(model, y0, method):
    rates, condition, direction, reset = (
        part if isinstance(part, int) else unpacking(part) for part in model
    )
    options = {
        "events": oc.Event(condition, direction, COUNT, reset=reset),
        "method": method,
        "t_eval": [],
    }
    return lambda tol: oc.solve(rates, (0, 1e6), y0, rtol=tol, atol=tol, **options).t_events[0]


def unpacking(function):
    return lambda t, y: function(y[0], y[1])


def heyoka(model, y0):
    import heyoka as hy

    (rates, condition, direction, reset), integrators, times = model, {}, []
    states = hy.make_vars("x", "v")

    def happen(integrator, sign):
        times.append(integrator.time)
        state = integrator.state
        state[0], state[1] = reset(*state.tolist())
        return len(times) < COUNT

    def run(tol):
        if tol not in integrators:
            sense = hy.event_direction.positive if direction > 0 else hy.event_direction.negative
            event = hy.t_event(condition(*states), callback=happen, direction=sense)
            system = list(zip(states, map(hy.expression, rates(*states)), strict=True))
            integrators[tol] = hy.taylor_adaptive(system, y0, tol=tol, t_events=[event])
        integrator = integrators[tol]
        times.clear()
        integrator.time, integrator.state[:] = 0.0, y0
        integrator.reset_cooldowns()
        integrator.propagate_until(1e6)
        return np.array(times)

    return run


def restart_loop(model, y0, method):
    from scipy.integrate import solve_ivp

    rates, condition, direction, reset = model

    def event(t, y):
        return condition(*y.tolist())

    event.terminal, event.direction = True, direction

    def run(tol):
        times, y = [0.0], np.array(y0)
        options = {"events": event, "rtol": tol, "atol": tol}
        while len(times) <= COUNT:
            flight = solve_ivp(
                lambda t, y: rates(*y.tolist()), (times[-1], 1e6), y, method, **options
            )
            assert flight.status == 1
            times.append(flight.t[-1])
            y = np.array(reset(*flight.y[:, -1].tolist()))
        return np.array(times[1:])

    return run


def resets():
    flights = 2 * 0.999 ** np.arange(1, COUNT)
    landings = math.sqrt(2 * 10 / 9.81) * np.cumsum([1, *flights])
    rest = [-65.0, -13.0]
    cases = {
        "1,000 bounces": (BALL, [10.0, 0.0], landings),
        "An Izhikevich neuron to 1,000 spikes": (NEURON, rest, heyoka(NEURON, rest)(1e-16)),
    }
    met = True
    for name, (model, y0, exact) in cases.items():

        def error(times, exact=exact):
            return float(abs(times / exact - 1).max()) if len(times) == COUNT else math.inf

        def best(runs):
            return fastest(matched(method, run, error, 1e-6) for method, run in runs.items())

        methods = "bosh3", "tsit5", "dop853"
        results = {
            "optcontrol": best({x: ours(model, y0, x) for x in methods}),
            "optcontrol, default method": best({"auto": ours(model, y0, "auto")}),
            "optcontrol, numpy functions": best(
                {x: ours_on_functions(model, y0, x) for x in methods}
            ),
            "heyoka": best({"Taylor": heyoka(model, y0)}),
            "solve_ivp": best({x: restart_loop(model, y0, x) for x in ("RK45", "DOP853", "LSODA")}),
        }
        over = {solver: x.seconds / results["optcontrol"].seconds for solver, x in results.items()}
        print(f"{name}, with a relative error of 1e-6 in every event's time\n")
        rows = [
            (k, x.name, x.tolerance, x.error, 1e3 * x.seconds, over[k]) for k, x in results.items()
        ]
        print_table(["Solver", "Best method", "Tolerance", "Error", "ms", "Over ours"], rows)
        met &= over["heyoka"] >= 2 and over["solve_ivp"] >= 100
    return verdict(met, "2 times heyoka, and 100 times a restart loop")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (guard, gradient_steps, resets)}
    chosen = command_line(__doc__, parts).parts
    print(machine(), end="\n\n")
    sys.exit(0 if all([parts[name]() for name in chosen]) else 1)  # noqa: C419
