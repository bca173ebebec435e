"""The costate policies and the full filter, beside what they approximate.

    python benchmarks/costates.py [PART ...] [--seeds N]

Delayed recall. The network h ← h + (tanh(W[h, u, 1]) − h)/2, with a linear readout, predicts white
noise from 3 and then 2 steps earlier, over 4,000 samples. The online error is the mean square over
the whole stream, and the frozen one is that of the final weights on new noise. The peers are tuned
as in streams.py, and the filter has its defaults.

Policies. On the same task, the peer is real-time recurrent learning (RTRL), the exact gradient. All
take the steps of the default weight control, from the same weights.

Tracking. ẏ = u at the cost ∫ (y − z)² + u², as a multiple of the exact offline optimum. The
forecast starts from nothing, and what it costs to learn it counts.
"""

import harness  # isort: skip

import math
import sys
import time
from functools import cache, partial

import numpy as np
import stream_training as training
import torch
from scipy.linalg import solveh_banded
from stream_training import Data, network
from torch import nn

import learning_laws as ll

SAMPLES, UNSEEN = 4000, 500
POLICIES = {
    "RecedingHorizon(8)": ll.RecedingHorizon(8),
    "RecedingHorizon(8, every=3)": ll.RecedingHorizon(8, every=3),
    "Flipped()": ll.Flipped(),
}
STEP, STEPS = 0.1, 10_000
FLIPPED = [ll.Flipped(damping, share * damping) for damping in (1, 10) for share in (0.3, 1, 3)]


def recalled(delays, key):
    noise = torch.tensor(np.random.default_rng(key).normal(size=len(delays) + 3)).float()
    return Data(noise[3:, None], noise[3 + np.arange(len(delays)) - delays])


RECALL = training.Stream(
    "Delayed recall, mean square",
    cache(partial(recalled, np.repeat([3, 2], SAMPLES // 2))),
    cache(lambda seed: [recalled(np.full(UNSEEN, 2), (seed, 1))]),
    nn.functional.mse_loss,
    lambda predictions, targets: np.mean((predictions - targets) ** 2, 0),
    units=8,
    warm_up=0,
)


def delayed_recall(seeds):
    methods = training.ADAMS | training.CONTINUAL | training.FILTER
    return all(training.verdicts(training.compare(RECALL, methods, seeds), {"online error": 0.6}))


def hamiltonian(policy, model):
    state = torch.zeros(model.cell.hidden_size)
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), state, costate=policy)
    return lambda u, target: learner.step(u, target).loss


class RTRL:
    """Williams and Zipser (1989), by hand: one matrix product a step, in place, and fused Adam."""

    def __init__(self, model):
        cell, n = model.cell, model.cell.hidden_size
        blocks = cell.weight_hh, cell.weight_ih, (cell.bias_ih + cell.bias_hh)[:, None]
        parts = torch.cat(blocks, 1).flatten(), model.head.weight[0], model.head.bias
        weights = torch.cat(parts).detach()
        weights.grad = torch.zeros_like(weights)
        inner, self.head, self.bias = weights.split([n * (n + 2), n, 1])
        self.inner, self.slopes = inner.view(n, n + 2), weights.grad.split([n * (n + 2), n, 1])
        self.optimizer = torch.optim.Adam([weights], 0.01, (math.exp(-0.1), 0.999), fused=True)
        self.h, self.one, self.half = torch.zeros(n), torch.ones(1), torch.eye(n) / 2
        self.influence, self.spare = torch.zeros(2, n, n * (n + 2))

    def __call__(self, u, target):
        n, x = len(self.h), torch.cat([self.h, u, self.one])
        activity = torch.tanh(self.inner @ x)
        slope = (1 - activity * activity) / 2
        jacobian = torch.addcmul(self.half, slope[:, None], self.inner[:, :n])
        torch.mm(jacobian, self.influence, out=self.spare)
        self.influence, self.spare = self.spare, self.influence
        self.influence.view(n, n, n + 2).diagonal().addr_(x, slope)
        self.h = torch.lerp(self.h, activity, 0.5)
        error = self.head @ self.h + self.bias - target
        torch.mv(self.influence.T, 2 * error * self.head, out=self.slopes[0])
        torch.mul(self.h, 2 * error, out=self.slopes[1])
        torch.mul(error, 2, out=self.slopes[2])
        self.optimizer.step()
        return error * error


def recall(make, seed):
    step, (inputs, targets) = make(network(1, RECALL.units, seed)), RECALL.data(seed)
    return np.mean([float(loss) for loss in map(step, inputs, targets[:, None])])


def step_times(methods, units, rounds=10):
    """The least CPU time of a step, taken in turns so that a busy machine slows all alike."""
    steps = {name: make(network(1, units, 0)) for name, make in methods.items()}
    best = dict.fromkeys(steps, math.inf)
    for noise in torch.randn(rounds, 16, 2, 1):
        for name, step in steps.items():
            started = time.process_time()
            for u, target in noise:
                step(u, target)
            best[name] = min(best[name], (time.process_time() - started) / len(noise))
    return best


def policies(seeds):
    methods = {"RTRL": RTRL} | {name: partial(hamiltonian, p) for name, p in POLICIES.items()}
    times = [step_times(methods, units) for units in (64, 128)]
    errors = {
        k: np.mean([recall(make, seed) for seed in range(seeds)]) for k, make in methods.items()
    }
    harness.print_table(
        ["Policy", "Online error", "÷ RTRL", "ms, 64 units", "÷ RTRL", "ms, 128 units", "÷ RTRL"],
        (
            [name, error, error / errors["RTRL"]]
            + [x for took in times for x in (1e3 * took[name], took[name] / took["RTRL"])]
            for name, error in errors.items()
        ),
    )


class Integrator(nn.Module):
    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, y, z):
        return self.u.clone()


def tracking_ratios(targets, policy):
    """The cost over the offline optimum, for the first quarter of the stream and for all of it."""

    def loss(y, target, rate):
        return (y - target).square() + rate.square()

    exact = ll.InnerMinimization(0.5, "gradient", max_steps=1)  # H = u² + pu
    start = torch.zeros(1, dtype=torch.float64)
    learner = ll.HamiltonianLearner(Integrator(), loss, start, costate=policy, weights=exact)
    losses = [float(learner.step(None, target, STEP).loss) for target in targets.tolist()]
    return [np.mean(losses[:n]) / offline_cost(targets[:n]) for n in (len(losses) // 4, None)]


def offline_cost(targets):
    """The least mean of (yₖ − zₖ)² + ((yₖ − yₖ₋₁)/dt)², from its tridiagonal normal equations."""
    bands = np.outer([-1 / STEP**2, 1 + 2 / STEP**2], np.ones(len(targets)))
    bands[1, -1] -= 1 / STEP**2
    y = solveh_banded(bands, targets)
    return np.mean((y - targets) ** 2 + (np.diff(y, prepend=0) / STEP) ** 2)


def sines(count, seed):
    low, high = [0.5, 0.2, 0], [1.5, 2, 2 * np.pi]
    sizes, speeds, phases = np.random.default_rng(seed).uniform(low, high, (count, 3)).T
    return np.sin(STEP * np.arange(1, STEPS + 1)[:, None] * speeds + phases) @ sizes


def ornstein_uhlenbeck(rate):
    decay, path = math.exp(-rate * STEP), [0.0]
    for noise in np.random.default_rng(0).normal(0, math.sqrt(1 - decay**2), STEPS):
        path.append(decay * path[-1] + noise)
    return np.array(path[1:])


def tracking(seeds):
    """Its streams are fixed, and nothing else is random."""
    streams = {f"{count} sines": sines(count, count) for count in (2, 3, 5)}
    streams["Ornstein–Uhlenbeck, rate 0.5"] = ornstein_uhlenbeck(0.5)
    rows = []
    for name, targets in streams.items():
        flipped = min(FLIPPED, key=lambda policy: tracking_ratios(targets[:300], policy)[1])
        quarter = targets[: STEPS // 4]
        ratios = *tracking_ratios(targets, ll.Riccati()), tracking_ratios(quarter, flipped)[1]
        rows.append([name, *(f"{ratio:.3f}" for ratio in ratios)])
    end = round(STEP * STEPS)
    header = f"Riccati(), to t = {end // 4}", f"To t = {end}", f"Flipped, tuned, to t = {end // 4}"
    harness.print_table(["Tracking cost ÷ offline optimum", *header], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (delayed_recall, policies, tracking)}
    arguments = harness.command_line(__doc__, parts, seeds=training.SEEDS)
    print(harness.machine(), end="\n\n")
    outcomes = [parts[name](arguments.seeds) for name in arguments.parts]
    print(f"CPU time: {time.process_time():.0f} s")
    sys.exit(1 if False in outcomes else 0)
