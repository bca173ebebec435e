"""A torch loss is evaluated on the whole mesh at once where it can be, or else by points."""

import math

import numpy as np
import pytest
import sympy as sp
import torch

import learning_laws as ll
import optcontrol as oc
from learning_laws.minimizer.loss import Loss
from learning_laws.minimizer.loss_motion import LossMotion

RAMP = oc.Signal([0, 2], [0, 2])
TIMES = np.linspace(0, 2, 7)
WEIGHTS = np.random.default_rng(0).normal(size=(7, 3))


def cubic(factor, weights):
    return factor * weights.sum() ** 3 / 6


@pytest.mark.parametrize(
    ("function", "factors"),
    [
        (cubic, TIMES),
        (lambda t, w: cubic(t.mul_(2), w), 2 * TIMES),
        (lambda t, w: cubic(math.sin(t), w), np.sin(TIMES)),
        (lambda t, w: cubic(RAMP(t).item(), w), TIMES),
        (lambda t, w: cubic([5, 6, 7][int(t)], w), 5 + TIMES // 1),
        (lambda t, w: cubic(1, w) if t < 1 else torch.zeros(()), TIMES < 1),
        (lambda t, w: cubic(2 if w[0] > 0 else 3, w), np.where(WEIGHTS[:, 0] > 0, 2, 3)),
        (lambda t, w: t, 0 * TIMES),
    ],
)
def test_derivatives_are_exact_however_the_loss_is_written(function, factors):
    loss, sums = Loss(function, np.zeros((3, 1)), 0.0), WEIGHTS.sum(1)
    gradients, hessians = loss.derivatives(TIMES, WEIGHTS)
    np.testing.assert_allclose(gradients, np.outer(factors * sums**2 / 2, np.ones(3)))
    np.testing.assert_allclose(hessians, np.multiply.outer(factors * sums, np.ones((3, 3))))
    np.testing.assert_array_equal(loss.gradients(TIMES, WEIGHTS), gradients)


@pytest.mark.parametrize(("samples", "calls"), [(10, 1), (400_000, len(TIMES))])
def test_a_batch_is_as_large_as_memory_allows(samples, calls):
    data, seen = torch.ones(samples, 3, dtype=torch.float64), []

    def function(t, weights):
        seen.append(t)
        return (data @ weights).square().mean()

    loss = Loss(function, np.zeros(3), 0.0)
    seen.clear()
    np.testing.assert_allclose(loss.derivatives(TIMES, WEIGHTS)[1], 2)
    assert len(seen) == calls


def test_the_jacobians_of_a_batch_match_differences():
    t = sp.Symbol("t")
    q, z = sp.Function("q")(t), sp.Function("z")(t)
    kinetic = q.diff(t, 2) ** 2 + q.diff(t) ** 4
    law = ll.Action(kinetic + z * q**2 + ll.V(t, q), [q], 1 + sp.exp(t)).law()
    motion = LossMotion(law, Loss(cubic, np.zeros(3), 0.0), {z: RAMP}, None)
    states, direction = np.random.default_rng(1).normal(size=(2, 7, 12))
    ends = motion.vanishing(law.boundary_conditions, 2.0)

    def slope(function, y, change):
        return (function(y + 1e-6 * change) - function(y - 1e-6 * change)) / 2e-6

    jacobians = motion.options["jacobian"](TIMES[:, None], states)
    expected = slope(lambda y: motion.system(TIMES[:, None], y), states, direction)
    np.testing.assert_allclose((jacobians @ direction[..., None])[..., 0], expected, atol=1e-6)
    expected = slope(ends.values, states[0], direction[0])
    np.testing.assert_allclose(ends.slopes(states[0]) @ direction[0], expected, atol=1e-6)


def test_a_missing_gradient_is_noticed_after_the_start():
    with pytest.raises(ValueError, match="has no gradient"):
        ll.decaying_action(0.1).minimize((0, 2), WEIGHTS[0], loss=lambda t, w: cubic(t, w.detach()))


def test_a_loss_that_fails_later_raises_its_own_error():
    with pytest.raises(IndexError):
        ll.decaying_action(0.1).minimize(
            (0, 2), WEIGHTS[0], loss=lambda t, w: cubic([1][int(t)], w), breakpoints=[]
        )
