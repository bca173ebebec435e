"""The time of one `LawOptimizer` step on float32 weights, beside SGD with momentum.

python benchmarks/optimizer_step.py
"""

from harness import best_time, command_line, machine, print_table  # isort: skip

import time
from functools import partial

import sympy as sp
import torch

import learning_laws as ll

ROUNDS = 3
MODELS = {
    "1 tensor": [(10_000_000,)],
    "20 tensors": [(1000, 999), (1000,)] * 10,
    "200 tensors": [(250, 399), (250,)] * 100,
    "MNIST perceptron": [(100, 784), (100,), (100, 100), (100,), (10, 100), (10,)],
    "49 weights": [(16, 1), (16,), (1, 16), (1,)],
}
SECOND, FOURTH = ll.damped_action().law(), ll.growing_action().law()
t = sp.Symbol("t")
q = sp.Function("q")(t)
RELATIVISTIC = ll.Action(-sp.sqrt(1 - q.diff(t) ** 2) - ll.V(t, q), [q], sp.exp(2 * t)).law()
LAWS = {"Second order": SECOND, "Fourth order": FOURTH, "Relativistic": RELATIVISTIC}
OPTIMIZERS = {
    "SGD(momentum, foreach)": partial(torch.optim.SGD, lr=1e-2, momentum=0.9, foreach=True),
    "SGD(momentum, fused)": partial(torch.optim.SGD, lr=1e-2, momentum=0.9, fused=True),
    "Adam(foreach)": partial(torch.optim.Adam, foreach=True),
    **{
        f"{name}, `{method}`": partial(ll.LawOptimizer, law=law, method=method)
        for name, law in LAWS.items()
        for method in ("imex_euler", "euler")
    },
    "Second order, `check_finite=False`": partial(ll.LawOptimizer, law=SECOND, check_finite=False),
}


def step_times(shapes):
    """The optimisers take turns, so that a busy moment does not fall on one of them alone."""
    weights = [torch.randn(shape) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight) / 10
    steps = [build(weights).step for build in OPTIMIZERS.values()]
    rounds = [[best_time(step, seconds=0.02) for step in steps] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def first_step():
    """The seconds of a law's first step, which compiles its loop."""
    weight = torch.zeros(MODELS["1 tensor"][0])
    weight.grad = torch.ones_like(weight)
    optimizer, started = ll.LawOptimizer([weight], SECOND), time.process_time()
    optimizer.step()
    return time.process_time() - started


if __name__ == "__main__":
    command_line(__doc__)
    torch.manual_seed(0)
    print(f"{machine()}, torch {torch.__version__}. Time over the first row's, and ms.\n")
    print(f"A law's first step takes {first_step():.1f} s.\n")
    columns = [
        [f"{seconds / times[0]:.2f} ({1e3 * seconds:.3g})" for seconds in times]
        for times in map(step_times, MODELS.values())
    ]
    print_table(["Optimiser", *MODELS], zip(OPTIMIZERS, *columns, strict=True))
