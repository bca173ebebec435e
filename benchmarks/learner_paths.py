"""The time of `QuasiSteady` and of `regret`, over that of an Adam loop on the same stream.

python benchmarks/learner_paths.py [PART ...]
"""

from harness import command_line, machine, print_table  # isort: skip

import time

import torch
from torch import nn

import learning_laws as ll


def parts(kind, units, batch):
    torch.manual_seed(0)
    zero = torch.zeros(*batch, units)
    return kind(4, units), nn.Linear(units, 1), (zero, zero) if kind is nn.LSTMCell else zero


def learner(model, **options):
    cell, head, state = parts(*model)
    return ll.HamiltonianLearner(ll.from_cell(cell, head), nn.MSELoss(), state, **options)


def stream(batch, length):
    inputs = torch.randn(length, *batch, 4, generator=torch.Generator().manual_seed(1))
    return [(z, z[..., :1].sin() + z[..., 1:2]) for z in inputs]


def seconds(run):
    started = time.process_time()
    result = run()
    return time.process_time() - started, result


def adam(model, samples):
    """The seconds of a pass with one step of backpropagation for each sample."""
    cell, head, first = parts(*model)
    optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()])

    def run(state=first):
        for z, target in samples:
            state = cell(z, state)
            pair = isinstance(state, tuple)
            optimizer.zero_grad()
            nn.functional.mse_loss(head(state[0] if pair else state), target).backward()
            optimizer.step()
            state = tuple(x.detach() for x in state) if pair else state.detach()

    return min(seconds(run)[0] for _ in range(2))


def name(model):
    return f"{model[0].__name__}, {model[1]} units, batch {(*model[2], 1)[0]}"


def quasi_steady():
    def row(model):
        samples, step = stream(model[2], 30), learner(model, costate=ll.QuasiSteady()).step
        learner(model, costate=ll.QuasiSteady()).step(*samples[0])
        try:
            spent, _ = seconds(lambda: [step(*sample) for sample in samples])
        except ll.DivergenceError:
            return [name(model), "diverged", ""]
        return [name(model), 1e3 * spent / len(samples), spent / adam(model, samples)]

    models = [
        (nn.LSTMCell, *x) for x in [(32, ()), (256, ()), (32, (32,)), (64, (16,)), (128, (32,))]
    ]
    print_table(["`QuasiSteady()`", "ms a step", "Over Adam"], map(row, models))


def regret():
    def row(model):
        samples, online = (
            stream(model[2], 100),
            learner(model, weights=ll.WeightVelocity(adaptive=True)),
        )
        ll.regret(online, samples[:20], max_iterations=1)
        spent, result = seconds(lambda: ll.regret(online, samples, max_iterations=60))
        return [name(model), spent, spent / adam(model, samples), result.offline]

    models = [(nn.RNNCell, 8, ()), (nn.GRUCell, 8, (4,)), (nn.LSTMCell, 32, ())]
    header = ["`regret`, 100 samples, up to 60 iterations", "Seconds", "Over Adam", "Offline cost"]
    print_table(header, map(row, models))


if __name__ == "__main__":
    choices = {part.__name__: part for part in (quasi_steady, regret)}
    chosen = command_line(__doc__, choices).parts
    print(f"{machine()}, torch {torch.__version__}\n")
    for part in chosen:
        choices[part]()
