"""The learner under torch's modes, dtypes and kinds of loss."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import learning_laws as ll


def recurrent(loss=nn.functional.mse_loss, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = ll.from_cell(nn.GRUCell(1, 4), nn.Linear(4, 1)).to(dtype)
    return ll.HamiltonianLearner(model, loss, torch.zeros(4, dtype=dtype), **options)


def run(learner, steps=20, **options):
    for n in range(steps):
        z = torch.tensor([math.sin(n / 2)], dtype=learner.state.dtype)
        learner.step(z, -z, **options)
    return learner.risk


@pytest.mark.parametrize("costate", [ll.RecedingHorizon(), ll.Flipped()])
@pytest.mark.parametrize("learn", [True, False])
def test_inference_mode_changes_nothing(costate, learn):
    risks = []
    for mode in (torch.inference_mode, nullcontext):
        learner = recurrent(costate=costate)
        with mode():
            run(learner, 4, learn=learn)
        risks.append(run(learner, 4))
    assert risks[0] == risks[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_learns_as_single_does(dtype):
    assert run(recurrent(dtype=dtype)) == pytest.approx(run(recurrent()), rel=0.03)


def test_a_long_gap_does_not_throw_the_default_weights():
    learner = recurrent()
    run(learner)
    before = nn.utils.parameters_to_vector(learner.model.parameters())
    run(learner, 1, dt=3600)
    moves = nn.utils.parameters_to_vector(learner.model.parameters()) - before
    assert 0.01 < moves.abs().max() < 0.04


@pytest.mark.parametrize("loss", [torch.dist, lambda *both: torch.dist(*both)])
def test_a_loss_that_names_no_parameters_gets_the_target(loss):
    assert run(recurrent(loss)) == run(recurrent(lambda y, target: torch.dist(y, target)))


@pytest.mark.parametrize("costate", [ll.RecedingHorizon(), ll.Flipped()])
def test_a_loss_without_a_gradient_is_refused_unless_it_is_zero(costate):
    with pytest.raises(ValueError, match="has no gradient"):
        run(recurrent(lambda y, target: (y - target).detach() ** 2, costate=costate))
    assert run(recurrent(lambda y, target: torch.zeros(()), costate=costate), 2) == 0


def test_sparse_gradients_learn_as_dense_ones_do():
    class Lookup(nn.Embedding):
        def forward(self, y, z):
            return super().forward(z) - y

    tables = []
    for sparse in (True, False):
        torch.manual_seed(0)
        learner = ll.HamiltonianLearner(Lookup(3, 2, sparse=sparse), nn.MSELoss(), torch.zeros(2))
        for n in range(4):
            learner.step(torch.tensor(n % 3), torch.ones(2))
        tables.append(learner.model.weight)
    torch.testing.assert_close(*tables)


def test_freezing_everything_is_explained():
    learner = recurrent()
    learner.model.requires_grad_(False)
    run(learner, 1, learn=False)
    with pytest.raises(ValueError, match="is frozen"):
        run(learner)


@pytest.mark.parametrize("options", [{"costate": ll.Flipped}, {"weights": "adam"}])
def test_a_class_or_a_name_is_no_policy(options):
    with pytest.raises(TypeError, match="an object with init and update"):
        recurrent(**options)
