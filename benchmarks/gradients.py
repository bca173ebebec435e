"""Gradients through `oc.solve` beside torchdiffeq, at matched error in the gradient.

python benchmarks/gradients.py [PART ...]
"""

from harness import command_line, fastest, machine, matched, print_table  # isort: skip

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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (neural_ode, parameter_fit)}
    chosen = command_line(__doc__, parts).parts
    print(machine(), end="\n\n")
    for name in chosen:
        parts[name]()
