"""The time of a step of the default `HamiltonianLearner`, over that of a plain Adam loop.

    python benchmarks/learner_step.py

The loop calls the same module, the loss, `backward` and `torch.optim.Adam(...).step` for each
sample. For a model with a state it takes the learner's gradient, through the last 8 steps, and
hands a recurrent layer those steps in one call. It makes no separate prediction, and checks
nothing. The cheaper loop, with the gradient through 1 step, is timed too: beside the default
learner, and beside one that shares a sweep among 4 samples.
"""

import harness  # isort: skip

import math
import sys
import time
from collections import deque
from functools import partial

import torch
from torch import nn
from torch.nn.functional import mse_loss

import learning_laws as ll

ROUNDS, WINDOW, LIMIT = 8, 8, 2.0


class Forecaster(nn.Module):
    def __init__(self, kind, features, units):
        super().__init__()
        self.layer, self.head = kind(features, units, batch_first=True), nn.Linear(units, 1)

    def forward(self, x, state=None):
        output, state = self.layer(x, state)
        return self.head(output[:, -1]), state


class Follower(nn.Module):
    linear = -20.0

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, y, z):
        return 20.0 * (self.network(z) - y)


def perceptron(features, *widths):
    sizes = zip((features, *widths), (*widths, 1), strict=True)
    return nn.Sequential(*[x for size in sizes for x in (nn.Linear(*size), nn.Tanh())][:-1])


def stacked(kind, features, units):
    return nn.Sequential(kind(features, units), nn.Linear(units, 1))


def cell_model(kind, features, units):
    return ll.from_cell(kind(features, units), nn.Linear(units, 1))


def prediction(model, xs, state):
    """The last prediction and state, as one would write it for each kind of model."""
    if isinstance(model, Forecaster):
        return model(torch.cat(xs, 1), state)
    if hasattr(model, "linear"):
        for x in xs:
            state = torch.add(state, model(state, x), alpha=1 / (1 - model.linear))
        return getattr(model, "readout", lambda y: y)(state), state
    if isinstance(model[0], nn.RNNBase):
        output, state = model[0](torch.stack(xs), state)
        return model[1](output[-1]), state
    if isinstance(model[0], nn.RNNCellBase):
        for x in xs:
            state = model[0](x, state)
        return model[1](state), state
    return model(xs[-1]), None


def adam_loop(model, state, window):
    optimizer = torch.optim.Adam(model.parameters())
    inputs, states = deque(maxlen=window), deque([state], maxlen=window)

    def step(x, target):
        inputs.append(x)
        output, end = prediction(model, list(inputs), states[0])
        optimizer.zero_grad()
        mse_loss(output, target).backward()
        optimizer.step()
        states.append(tuple(map(torch.detach, end)) if type(end) is tuple else _detached(end))

    return step


def _detached(state):
    return None if state is None else state.detach()


def learner(model, state, **options):
    if state is None:
        return ll.HamiltonianLearner.from_module(model, mse_loss, **options).step
    return ll.HamiltonianLearner(model, mse_loss, state, **options).step


# The model, the shape of x, and the state if the plain constructor is used.
STATELESS = {
    "Perceptron 4–16, one sample": (partial(perceptron, 4, 16), (1, 4), None),
    "Perceptron 784–100–100, batch 10": (partial(perceptron, 784, 100, 100), (10, 784), None),
    "Perceptron 784–1024–1024, batch 32": (partial(perceptron, 784, 1024, 1024), (32, 784), None),
}
RECURRENT = {
    "`GRUCell` of 16, one sample": (partial(stacked, nn.GRUCell, 4, 16), (1, 4), None),
    "`RNN` of 16, one sample": (partial(stacked, nn.RNN, 4, 16), (1, 4), None),
    "`LSTM` of 16, one sample": (partial(stacked, nn.LSTM, 4, 16), (1, 4), None),
    "`LSTM` of 128, batch 32": (partial(stacked, nn.LSTM, 32, 128), (32, 32), None),
    "A module with a `GRU` of 32, batch 8": (partial(Forecaster, nn.GRU, 4, 32), (8, 1, 4), None),
    "A module with an `LSTM` of 32, batch 8": (
        partial(Forecaster, nn.LSTM, 4, 32),
        (8, 1, 4),
        None,
    ),
    "Constructor, `from_cell` of 16": (partial(cell_model, nn.RNNCell, 4, 16), (1, 4), (1, 16)),
    "Constructor, `Follower`": (lambda: Follower(perceptron(4, 16)), (1, 4), (1, 1)),
}


def step_times(methods, make, shape, state):
    """The least CPU time of a step, taken in turns so that a busy machine slows all alike."""
    steps = [method(make(), state and torch.zeros(state)) for method in methods]
    best = [math.inf] * len(steps)
    for _ in range(ROUNDS):
        samples = [(torch.randn(shape), torch.randn(shape[0], 1)) for _ in range(WINDOW)]
        for k, step in enumerate(steps):
            for sample in samples * (best[k] == math.inf):  # fill the window
                step(*sample)
            started = time.process_time()
            for sample in samples:
                step(*sample)
            best[k] = min(best[k], (time.process_time() - started) / len(samples))
    return best


def main():
    harness.command_line(__doc__)
    torch.manual_seed(0)
    print(f"{harness.machine()}, torch {torch.__version__}\n")
    one_step, whole = partial(adam_loop, window=1), partial(adam_loop, window=WINDOW)
    sharing, rows = partial(learner, costate=ll.RecedingHorizon(every=4)), []
    for name, case in STATELESS.items():
        ours, loop = step_times([learner, one_step], *case)
        rows.append([name, 1e3 * ours, ours / loop, "", ""])
    for name, case in RECURRENT.items():
        ours, loop, short, shared = step_times([learner, whole, one_step, sharing], *case)
        rows.append([name, 1e3 * ours, ours / loop, ours / short, shared / short])
    header = "Model", "ms", "÷ the loop", "÷ the 1-step loop", "`every=4` ÷ the 1-step loop"
    harness.print_table(header, rows)
    worst = max(row[2] for row in rows)
    return harness.verdict(worst < LIMIT, f"under {LIMIT:g} times the loop (at most {worst:.2f})")


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
