"""Both ways to the gradient of a recorded stream's risk, against differences of the risk."""

import pytest
import torch
from torch import nn

import learning_laws as ll
from learning_laws.hamiltonian.model.dynamics import Sample
from learning_laws.hamiltonian.offline.sequential import SequentialRisk
from learning_laws.hamiltonian.offline.time_parallel import fastest_risk


def cell(kind=nn.RNNCell, method="imex_euler", loss=lambda model: nn.MSELoss()):
    model, zero = ll.from_cell(kind(1, 3), nn.Linear(3, 1)).double(), torch.zeros(2, 3).double()
    state = (zero, zero) if kind is nn.LSTMCell else zero
    return ll.HamiltonianLearner(model, loss(model), state, method)


def module(*layers):
    return ll.HamiltonianLearner.from_module(nn.Sequential(*layers).double(), nn.MSELoss())


def by_attribute(model):
    return lambda y, target: (y - target).square().mean() + model.head.weight.square().sum()


def by_tensor(model):
    weight = model.head.weight
    return lambda y, target: (y - target).square().mean() + weight.square().sum()


def branching(model):
    return lambda y, target: (y - target).square().mean() * (2 if target.sum() > 0 else 1)


@pytest.mark.parametrize(
    ("build", "batched"),
    [
        (cell, True),
        (lambda: cell(nn.LSTMCell), True),
        (lambda: cell(nn.GRUCell, loss=by_attribute), True),
        (lambda: module(nn.LSTM(1, 3, 2), nn.Linear(3, 1)), True),
        (lambda: module(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)), True),
        (lambda: cell(method="heun"), None),
        (lambda: cell(loss=by_tensor), False),
        (lambda: cell(loss=branching), False),
    ],
)
def test_the_gradient_by_the_path_of_the_weights(build, batched):
    torch.manual_seed(0)
    learner, data = build(), torch.randn(20, 2, 2, 1, dtype=torch.float64)
    samples = [Sample(z, target if k % 3 else None, 0.5) for k, (z, target) in enumerate(data)]
    state, weights = learner.dynamics.as_parts(learner.state), learner.controlled.vector()
    first, second, way = 0.2 * torch.randn(3, 20, len(weights), dtype=torch.float64)
    first[0] = second[0] = way[0] = 0
    sequential = SequentialRisk(learner.dynamics, learner.controlled.parameters, state, samples)
    with torch.no_grad():
        risk, path = fastest_risk(sequential, weights + first), weights + second
        cost, gradient = risk(path)
        here, ahead, behind = (sequential(path + shift * way)[0] for shift in (0, 1e-5, -1e-5))
    assert batched in (None, risk is not sequential)
    assert cost == pytest.approx(here, rel=1e-12)
    assert (gradient * way).sum().item() == pytest.approx((ahead - behind) / 2e-5, rel=1e-6)
