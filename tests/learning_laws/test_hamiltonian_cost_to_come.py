"""The full filter against the offline optimum, and on losses and scales that it was not told of."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import learning_laws as ll

from_module = ll.HamiltonianLearner.from_module
METRIC = torch.tensor([[2.0, 0.5], [0.5, 1.0]], dtype=torch.float64)


def offline_optimum(costs, start, variance, drift):
    """The last weights of the best path, for a quadratic cost at each step, by one linear solve."""
    size, steps = len(start), len(costs)

    def total(path):
        path = path.view(steps + 1, size)
        moves = (path[0] - start).square().sum() / variance + path.diff(
            dim=0
        ).square().sum() / drift
        return moves / 2 + sum(cost(w) for cost, w in zip(costs, path[1:], strict=True))

    zero = torch.zeros((steps + 1) * size, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(total, zero, vectorize=True)
    return torch.linalg.solve(hessian, -torch.func.grad(total)(zero))[-size:]


@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_on_a_linear_quadratic_stream_the_weights_are_the_offline_optimum_s(ridge):
    """With two coupled outputs, batches of any size, and a loss that reads the weights too."""
    torch.manual_seed(0)
    module = nn.Linear(3, 2, bias=False).double()

    def loss(y, target, weight=module.weight):
        misses = ((y - target) @ METRIC * (y - target)).sum()
        return misses + ridge * weight.square().sum() if ridge else misses

    samples = [torch.randn(1 + k % 3, 5, dtype=torch.float64).split(3, 1) for k in range(12)]
    costs = [lambda w, x=x, y=y: loss(x @ w.view(2, 3).T, y, w) / 1.5 for x, y in samples]
    best = offline_optimum(costs, module.weight.detach().flatten().clone(), 0.7, 0.02)
    learner = from_module(module, loss, ll.CostToCome(0.7, 0.02, dispersion=1.5))
    for sample in samples:
        learner.step(*sample)
    torch.testing.assert_close(module.weight.flatten(), best, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("every", [1, 3])
def test_through_a_linear_state_equation_it_is_recursive_least_squares(every):
    """y ← (y + w·z)/2 from zero, so y is w times a running mean of z. The loss also sees ẏ."""

    class Leaky(nn.Linear):
        linear = -1.0

        def forward(self, y, z):
            return super().forward(z) - y

    def loss(y, target, rate):
        return (y - target).square().sum() + rate.square().sum()

    torch.manual_seed(0)
    model, data = Leaky(2, 1, bias=False).double(), torch.randn(9, 3, dtype=torch.float64)
    matrix, vector, mean = torch.eye(2).double() / 0.5, model.weight[0].detach() / 0.5, 0
    policy, control = ll.RecedingHorizon(9, every), ll.CostToCome(drift=0, dispersion=1)
    learner = ll.HamiltonianLearner(model, loss, data[0, :1] * 0, costate=policy, weights=control)
    for z, target in zip(data[:, :2], data[:, 2], strict=True):
        learner.step(z, target)
        mean, change = (mean + z) / 2, (z - mean) / 2
        matrix, vector = (
            matrix + 2 * (mean.outer(mean) + change.outer(change)),
            vector + 2 * target * mean,
        )
    torch.testing.assert_close(model.weight[0], torch.linalg.solve(matrix, vector))


def network(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, outputs))


def frozen_error(loss, scale=1.0, offset=0.0, steps=40, batch=8, outputs=1, control=None):
    """On unseen inputs, in units of `scale`. Predicting the mean would give 0.63."""

    def truth(x):
        return offset + scale * torch.sin(2 * x[..., :1] + torch.arange(outputs)) * x[..., 1:]

    learner = from_module(network(outputs), loss, control or ll.CostToCome())
    for x in 3 * torch.rand(steps, batch, 2) - 1.5:
        learner.step(x, truth(x) + 0.05 * scale * torch.randn(batch, outputs))
    x = 3 * torch.rand(500, 2) - 1.5
    return float(((learner.predict(x) - truth(x)) / scale).square().mean().sqrt())


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (2, 350)])
def test_the_targets_scale_does_not_matter(scale, offset):
    assert frozen_error(functional.mse_loss, scale, offset, steps=60) < 0.12


def test_the_loss_s_scale_does_not_matter():
    summed = frozen_error(lambda y, target: 1024 * (y - target).square().sum())
    assert summed == pytest.approx(frozen_error(functional.mse_loss), rel=1e-3)


def cauchy(y, target):
    return (y - target).square().log1p().mean()


@pytest.mark.parametrize(
    ("loss", "scale"),
    [(functional.l1_loss, 1e3), (functional.huber_loss, 10), (cauchy, 1), (torch.dist, 1e-3)],
)
def test_a_loss_needs_neither_curvature_nor_convexity(loss, scale):
    assert frozen_error(loss, scale, steps=60) < 0.15


def test_many_outputs_are_sketched():
    control = ll.CostToCome(rank=24)
    assert frozen_error(functional.mse_loss, steps=30, batch=100, outputs=3, control=control) < 0.12


def test_a_sketch_of_a_large_batch_never_raises_the_loss():
    learner = from_module(network(10), functional.cross_entropy, ll.CostToCome(rank=16))
    x = torch.randn(500, 2)
    classes = (x @ torch.randn(2, 10)).argmax(1)
    losses = torch.stack([learner.step(x, classes).loss for _ in range(8)])
    assert (losses.diff() < 0).all()


@pytest.mark.parametrize("loss", [functional.cross_entropy, functional.multi_margin_loss])
def test_it_classifies(loss):
    def classes(x):
        return (x[..., 0] * x[..., 1] > 0).long() + (x.norm(dim=-1) > 1.5)

    learner = from_module(network(3), loss, ll.CostToCome())
    for x in torch.randn(60, 16, 2):
        learner.step(x, classes(x))
    x = torch.randn(1000, 2)
    assert (learner.predict(x).argmax(1) == classes(x)).float().mean() > 0.8


@pytest.mark.parametrize(
    ("last", "loss"),
    [(nn.Identity(), functional.cross_entropy), (nn.LogSoftmax(-1), functional.nll_loss)],
)
def test_a_trained_classifier_stays_confident_after_a_wrong_first_label(last, loss):
    module = nn.Sequential(nn.Linear(2, 2, bias=False), last)
    module[0].weight.data = 8 * torch.eye(2)
    learner = from_module(module, loss, ll.CostToCome())
    learner.step(torch.tensor([0.5, 0.0]), torch.tensor(1))
    assert module[0].weight[1, 1] == 8  # of which that sample says nothing


def test_a_loss_s_own_parameter_is_estimated():
    class Gaussian(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_spread = nn.Parameter(torch.zeros(()))

        def forward(self, y, target):
            return (y - target).square().mean() / 2 / (2 * self.log_spread).exp() + self.log_spread

    torch.manual_seed(0)
    learner = from_module(nn.Linear(1, 1), loss := Gaussian(), ll.CostToCome())
    for x in torch.randn(100, 8, 1):
        learner.step(x, 2 * x + 0.2 * torch.randn(8, 1))
    assert loss.log_spread.exp().item() == pytest.approx(0.2, rel=0.2)
    assert learner.model.weight.item() == pytest.approx(2, abs=0.05)


def test_a_stream_may_begin_with_zeros_and_be_fitted_exactly():
    torch.manual_seed(0)
    learner = from_module(nn.Linear(3, 2).double(), functional.mse_loss, ll.CostToCome())
    truth, inputs = torch.randn(3, 2).double(), torch.randn(150, 4, 3).double()
    for k, x in enumerate(inputs):
        learner.step(x * (k > 4), x @ truth * (k > 4))
    torch.testing.assert_close(learner.predict(inputs), inputs @ truth, rtol=0, atol=1e-6)


def test_what_it_knows_outlasts_a_change_of_the_trainable_layers():
    """Two tasks on two planes of inputs, which one linear map fits."""
    torch.manual_seed(0)
    module, truth, planes = nn.Linear(4, 1), torch.randn(4, 1), torch.randn(2, 2, 4)
    learner = from_module(module, functional.mse_loss, ll.CostToCome(drift=0, dispersion=1e-3))
    for plane in planes:
        for x in torch.randn(10, 2, 2) @ plane:
            learner.step(x, x @ truth)
        module.bias.requires_grad_(False)
    torch.testing.assert_close(module.weight.T, truth, rtol=0, atol=0.01)


def test_weight_decay_relaxes_a_weight_that_the_loss_ignores():
    module = nn.Linear(2, 1)
    first = module.weight[0, 1].item()
    learner = from_module(module, functional.mse_loss, ll.CostToCome(weight_decay=0.1))
    for x in np.linspace(1, 2, 10):
        learner.step(torch.tensor([x, 0.0]).float(), torch.tensor([10.0]))
    assert module.weight[0, 1].item() == pytest.approx(first / math.e, rel=1e-5)


def test_limits_are_named():
    with pytest.raises(ValueError, match=r"5,000 .* not 5,001.*CostToComeOptimizer"):
        from_module(nn.Linear(5000, 1), functional.mse_loss, ll.CostToCome())
    with pytest.raises(ValueError, match="drift"):
        ll.CostToCome(drift=-1)
    model, z = ll.from_cell(nn.RNNCell(1, 1)), torch.ones(1)
    learner = ll.HamiltonianLearner(model, torch.dist, z, "euler", ll.Flipped(), ll.CostToCome())
    with pytest.raises(ValueError, match="RecedingHorizon"):
        learner.step(z, z)
