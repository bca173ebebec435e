"""Gradients through `oc.solve` beside torchdiffeq and CVODES, at matched error in the gradient.

python benchmarks/gradients.py [PART ...]
"""

from harness import (  # isort: skip
    TOLERANCES,
    best_time,
    command_line,
    fastest,
    machine,
    matched,
    print_table,
    verdict,
)

import contextlib
import shutil
import tempfile
from functools import partial
from itertools import product

import casadi as ca
import numpy as np
import sympy as sp
import torch
import torchdiffeq
from problems import lotka_volterra

import optcontrol as oc


def compare(title, gradients, reference, targets):
    """`gradients` has, for each library, a function of the tolerance for each of its methods."""

    def error(gradient):
        return float((gradient - reference).norm() / reference.norm())

    def row(target):
        ours, *others = (
            fastest(matched(name, run, error, target) for name, run in methods.items()).seconds
            for methods in gradients.values()
        )
        return [target, 1e3 * ours, *(seconds / ours for seconds in others)]

    print(f"{title}: our time, and the others' over it\n")
    print_table(["Relative error", "optcontrol, ms", *list(gradients)[1:]], map(row, targets))


class Network(torch.nn.Module):
    """Its weights are three times their initial size, as after training, so the flow is lively."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 2)]
        self.layers = torch.nn.Sequential(
            layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2]
        )
        for layer in layers:
            layer.weight.data *= 3

    def forward(self, t, y):
        return self.layers(y)


def neural_ode():
    network, y0 = Network(), torch.randn(256, 2)

    def gradient(end, network=network):
        return torch.cat(
            [x.ravel() for x in torch.autograd.grad(end.square().mean(), [*network.parameters()])]
        )

    def ours(method, **options):
        options |= {"method": method, "t_eval": [1]}
        return lambda tol: gradient(
            oc.solve(network, (0, 1), y0, rtol=tol, atol=tol, **options).y_final
        )

    def theirs(solve, method):
        times = torch.tensor([0.0, 1])
        return lambda tol: gradient(
            solve(network, y0, times, rtol=tol, atol=tol, method=method)[-1]
        )

    double, times = Network().double(), torch.tensor([0.0, 1]).double()
    reference = gradient(
        torchdiffeq.odeint(double, y0.double(), times, rtol=1e-10, atol=1e-10)[-1], double
    )
    gradients = {
        "optcontrol": {m: ours(m) for m in ("tsit5", "dop853")},
        "optcontrol, checkpoints": {"tsit5": ours("tsit5", gradient="checkpoint")},
        "torchdiffeq": {m: theirs(torchdiffeq.odeint, m) for m in ("dopri5", "dopri8")},
        "torchdiffeq, adjoint": {"dopri5": theirs(torchdiffeq.odeint_adjoint, "dopri5")},
    }
    targets = (1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
    compare("Neural ODE (batch 256, 64 wide, float32)", gradients, reference, targets)


def parameter_fit():
    states, symbols = sp.symbols("prey predators"), sp.symbols("a b c d")
    system = oc.ODE(dict(zip(states, lotka_volterra(0, states, symbols, sp), strict=True)))
    times, y0 = torch.linspace(0, 10, 50, dtype=torch.float64), torch.ones(2, dtype=torch.float64)
    data = oc.solve(
        system, (0, 10), y0, params=dict(zip(symbols, (1.5, 1, 3, 1), strict=True)), t_eval=times
    ).y
    rates = torch.tensor([1.4, 1.1, 2.8, 0.9], dtype=torch.float64, requires_grad=True)

    def gradient(path):
        return torch.autograd.grad((path - data).square().mean(), rates)[0]

    def ours(method):
        def run(tol):
            options = {"params": dict(zip(symbols, rates, strict=True)), "method": method}
            return gradient(
                oc.solve(system, (0, 10), y0, t_eval=times, rtol=tol, atol=tol, **options).y
            )

        return run

    def theirs(method):
        def run(tol):
            values = rates.unbind()

            def field(t, y):
                return torch.stack(lotka_volterra(t, y, values, torch))

            return gradient(torchdiffeq.odeint(field, y0, times, rtol=tol, atol=tol, method=method))

        return run

    gradients = {
        "optcontrol": {m: ours(m) for m in ("tsit5", "dop853")},
        "torchdiffeq": {m: theirs(m) for m in ("dopri5", "dopri8")},
    }
    compare("Lotka–Volterra fit, four parameters", gradients, theirs("dopri5")(1e-12), (1e-4, 1e-6))


class Community:
    """y′ = y (r + A y) for n species, and the gradient of Σ y² at some times by r and A.

    A stiff community's species live on time scales from 1 to 10⁻⁵. The other oscillates.
    """

    def __init__(self, n, stiff, outputs, end=20.0):
        rng = np.random.default_rng(0)
        mixing = rng.normal(size=(n, n))
        mixing, self.stiff, self.n = mixing - mixing.T, stiff, n
        a = 0.4 * mixing - 0.1 * np.eye(n)
        if stiff:
            a = (0.15 * mixing - np.eye(n)) * np.logspace(0, 5, n)[:, None] / 3
        self.y0, self.times = rng.uniform(0.5, 1.5, n), np.linspace(0, end, outputs + 1)[1:]
        y, r, A = sp.symbols(f"y:{n}"), sp.IndexedBase("r", n), sp.IndexedBase("A", (n, n))
        rates = (y[i] * (r[i] + sum(A[i, j] * y[j] for j in range(n))) for i in range(n))
        self.system, self.values = oc.ODE(dict(zip(y, rates, strict=True))), {r: -a.sum(1), A: a}
        self.tensors = {x: torch.tensor(v, requires_grad=True) for x, v in self.values.items()}
        self.flat = np.concatenate([x.ravel() for x in self.values.values()])

    def solve(self, tol, params=None, **options):
        options |= {"params": params or self.values, "t_eval": self.times, "rtol": tol, "atol": tol}
        return oc.solve(self.system, (0, self.times[-1]), self.y0, **options).y

    def gradient(self, tol, **options):
        path = self.solve(tol, self.tensors, **options)
        return torch.autograd.grad(path, [*self.tensors.values()], 2 * path.detach())

    def cvodes(self, tol, **options):
        """Its adjoint, as a function that takes no arguments."""
        n, y, p = self.n, ca.SX.sym("y", self.n), ca.SX.sym("p", len(self.flat))
        field = {"x": y, "p": p, "ode": y * (p[:n] + ca.reshape(p[n:], n, n).T @ y)}
        options |= {"reltol": tol, "abstol": tol, "max_num_steps": 10**5}
        # Fewer checkpoints gain 5%, but CasADi allows only 500 steps back between two.
        options |= {"steps_per_checkpoint": 100, "disable_internal_warnings": True}
        if not self.stiff:
            options |= {"linear_multistep_method": "adams"}
            options |= {"nonlinear_solver_iteration": "functional"}
        integrator = ca.integrator("path", "cvodes", field, 0, self.times, options)
        given = ca.MX.sym("given", len(self.flat))
        loss = ca.sumsqr(integrator(x0=self.y0, p=given)["xf"])
        function = ca.Function("gradient", [given], [ca.gradient(loss, given)])
        return partial(function, ca.DM(self.flat))

    def error(self, gradient, reference):
        """In the gradient by the logarithms, since the parameters differ so much in size."""
        found, exact = (
            self.flat * (x.full().ravel() if isinstance(x, ca.DM) else np.concatenate(x, None))
            for x in (gradient, reference)
        )
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def cvodes_seconds(problem, error, target):
    """At the loosest tolerance that meets the target, and compiled if there is a C compiler."""
    for tol in TOLERANCES:
        with contextlib.suppress(RuntimeError):
            if error(problem.cvodes(tol)()) <= target:
                break
    else:
        raise RuntimeError("CVODES does not converge to our gradient.")
    if not shutil.which("gcc"):
        return best_time(problem.cvodes(tol))
    options = {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2", "-march=native"]}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return best_time(problem.cvodes(tol, **options))


def many_parameters(stiff):
    def row(outputs, target):
        problem = Community(13, stiff, outputs)
        error = partial(problem.error, reference=problem.gradient(1e-12))
        methods = ("auto", "radau5", "bdf") if stiff else ("auto", "dop853")
        ours = fastest(
            matched(m, partial(problem.gradient, method=m), error, target) for m in methods
        )
        plain = best_time(partial(problem.solve, ours.tolerance, method=ours.name))
        peer = cvodes_seconds(problem, error, target)
        return [
            outputs,
            target,
            ours.name,
            1e3 * ours.seconds,
            peer / ours.seconds,
            ours.seconds / plain,
        ]

    rows = [row(*case) for case in product((1, 20), (1e-4, 1e-6))]
    print(f"182 parameters of 13 species, {'stiff' if stiff else 'not stiff'}\n")
    header = "Outputs", "Error", "Method", "optcontrol, ms", "CVODES over ours", "Ours over a solve"
    print_table(header, rows)
    verdict(min(x[-2] for x in rows) >= 2, "2 times as fast as CVODES")
    verdict(max(x[-1] for x in rows) < 5, "under 5 times the cost of a solve")


def nonstiff():
    many_parameters(stiff=False)


def stiff():
    many_parameters(stiff=True)


def choice():
    def row(n, stiff, outputs, end):
        problem = Community(n, stiff, outputs, end)
        seconds = [
            1e3 * best_time(partial(problem.gradient, 1e-8, gradient=route), 0.1)
            for route in ("forward", "adjoint", "auto")
        ]
        return [n * (n + 1), stiff, outputs, end, *seconds, seconds[2] / min(seconds[:2])]

    print("The routes, in ms, and how far `auto` is from the better\n")
    header = "Parameters", "Stiff", "Outputs", "End", "Forward", "Adjoint", "Auto", "Auto over best"
    cases = product((2, 4, 7), (False, True), (1, 100), (20.0, 400.0))
    print_table(header, (row(*case) for case in cases))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (neural_ode, parameter_fit, nonstiff, stiff, choice)}
    chosen = command_line(__doc__, parts).parts
    print(machine(), end="\n\n")
    for name in chosen:
        parts[name]()
