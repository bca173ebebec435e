"""Training steps of neural ODEs beside torchdiffeq, forward and backward, at matched error.

python benchmarks/neural_odes.py [PART ...] [--seed N]

The error is that of the gradient by the weights, in float32, against a tight solve in float64.
Each method gets its cheapest tolerance that meets an error, and still meets it one notch tighter.
All are then timed in turns, and each library gets its faster method.
"""

from harness import command_line, machine, print_table, verdict  # isort: skip

import copy
import math
import statistics
import time
from itertools import pairwise

import torch
import torchdiffeq
from torch import nn

import optcontrol as oc

TARGETS = (1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
TOLERANCES = [10 ** (-k / 4) for k in range(4, 32)]
ROUNDS = 4


def perceptron(sizes, activation, gain):
    """Its weights are `gain` times their initial size, as after training, so the flow is lively."""
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
        layers[-2].weight.data *= gain
    return nn.Sequential(*layers[:-1])


class Model(nn.Module):
    """`forward` is the field, and `loss(solve)` solves it by `solve(self, y0, times)`."""

    calls = 0

    def forward(self, t, y):
        self.__dict__["calls"] = self.calls + 1
        return self.rate(t, y)


class NeuralODE(Model):
    """A batch of 256 points in the plane, and a field 64 wide."""

    def __init__(self):
        super().__init__()
        self.field = perceptron([2, 64, 64, 2], nn.Tanh, 3)
        self.register_buffer("start", torch.randn(256, 2))

    def rate(self, t, y):
        return self.field(y)

    def loss(self, solve):
        return solve(self, self.start, self.start.new_tensor([0, 1]))[-1].square().mean()


class LatentODE(Model):
    """Chen et al. (2018): 100 spirals with 4 latent states, decoded at 100 irregular times."""

    def __init__(self):
        super().__init__()
        self.field = perceptron([4, 20, 20, 4], nn.Tanh, 2)
        self.decoder = perceptron([4, 20, 2], nn.Tanh, 1)
        self.start = nn.Parameter(torch.randn(100, 4))
        self.register_buffer("times", (0.02 + 0.06 * torch.rand(100)).cumsum(0))
        angles = self.times[:, None] + 6 * torch.rand(100)
        self.register_buffer("spirals", torch.stack([angles.cos(), angles.sin()], -1) * 0.3)

    def rate(self, t, y):
        return self.field(y)

    def loss(self, solve):
        return (self.decoder(solve(self, self.start, self.times)) - self.spirals).square().mean()


class Flow(Model):
    """FFJORD (Grathwohl et al., 2019): 256 points in 6 dimensions, with Hutchinson's trace."""

    def __init__(self):
        super().__init__()
        self.field = perceptron([7, 64, 64, 6], nn.Softplus, 4)
        self.register_buffer("data", torch.randn(256, 6))
        self.register_buffer("noise", torch.randn(256, 6).sign())

    def rate(self, t, y):
        with torch.enable_grad():
            z = y[0] if y[0].requires_grad else y[0].detach().requires_grad_()
            velocity = self.field(torch.cat([z, t.to(z).expand(len(z), 1)], 1))
            (pulled,) = torch.autograd.grad(velocity, z, self.noise, create_graph=True)
        return velocity, -(pulled * self.noise).sum(1)

    def loss(self, solve):
        start = self.data, self.data.new_zeros(len(self.data))
        z, change = solve(self, start, self.data.new_tensor([0, 1]))
        return (z[-1].square().sum(1) / 2 + change[-1]).mean()


def ours(method, tol):
    def solve(field, y0, times):
        span = float(times[0]), float(times[-1])
        return oc.solve(field, span, y0, t_eval=times, method=method, rtol=tol, atol=tol).y

    return solve


def theirs(method, tol):
    return lambda *problem: torchdiffeq.odeint(*problem, method=method, rtol=tol, atol=tol)


def gradient(model, solve):
    slopes = torch.autograd.grad(model.loss(solve), [*model.parameters()])
    return torch.cat([slope.ravel() for slope in slopes])


def cheapest(model, library, method, reference):
    """For each target that it meets, the fewest calls of the field, and that solver."""
    runs, found = [], {}
    for tol in TOLERANCES:
        model.calls, solve = 0, library(method, tol)
        error = (gradient(model, solve) - reference).norm() / reference.norm()
        runs.append((error, model.calls, solve))
        if max(error for error, *_ in runs[-2:]) <= min(TARGETS):
            break
    for (error, calls, solve), (tighter, *_) in pairwise(runs):
        for target in (x for x in TARGETS if max(error, tighter) <= x):
            if target not in found or calls < found[target][0]:
                found[target] = calls, solve
    return found


def compare(kind, seed):
    torch.manual_seed(seed)
    model = kind()
    reference = gradient(copy.deepcopy(model).double(), theirs("dopri8", 1e-10))
    own = [cheapest(model, ours, method, reference) for method in ("tsit5", "dop853")]
    peer = [cheapest(model, theirs, method, reference) for method in ("dopri5", "dopri8")]
    seconds = {solve: math.inf for found in own + peer for _, solve in found.values()}
    for solve in [*seconds] * ROUNDS:
        started = time.process_time()
        gradient(model, solve)
        seconds[solve] = min(seconds[solve], time.process_time() - started)
    rows = []
    for target in TARGETS:
        mine, other = (
            min(((seconds[x[target][1]], x[target][0]) for x in side if target in x), default=None)
            for side in (own, peer)
        )
        if mine and other:
            rows.append([target, 1e3 * mine[0], mine[1], other[1], other[0] / mine[0]])
        else:
            print(f"{'They' if mine else 'We'} did not reach an error of {target}.")
    print(f"{kind.__doc__}\n")
    print_table(["Error", "optcontrol, ms", "Our calls", "Theirs", "Their time over ours"], rows)
    mean = statistics.geometric_mean(row[-1] for row in rows)
    verdict(mean >= 1.3, f"1.3 times torchdiffeq; the geometric mean is {mean:.2f}")


if __name__ == "__main__":
    parts = {"neural_ode": NeuralODE, "latent_ode": LatentODE, "flow": Flow}
    arguments = command_line(__doc__, parts, seed=(int, 0, "of the weights and the data"))
    print(f"{machine()}, torch {torch.__version__}\n")
    for name in arguments.parts:
        compare(parts[name], arguments.seed)
