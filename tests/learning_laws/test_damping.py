"""Training under Rayleigh and Hessian-driven damping, against scipy and Nesterov's method."""

import copy

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.integrate import solve_ivp
from torch.autograd.functional import hessian as hessian_of
from torch.autograd.functional import jacobian

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q = sp.Function("q")(t)
V, velocity = ll.V(t, q), q.diff(t)
HESSIAN = ll.damped_action(friction=1, hessian_damping=0.5).law()
START = np.array([1.0, -0.5])


def valley(w):
    return torch.cosh(w[0] + 2 * w[1]) + (w[0] * w[1] + w[0]) ** 2


def closure_of(weight):
    def closure():
        weight.grad = None
        valley(weight).backward()

    return closure


def trained(law, steps, **options):
    weight = torch.tensor(START, requires_grad=True)
    optimizer = ll.LawOptimizer([weight], law, **options)
    for _ in range(steps):
        optimizer.step(closure_of(weight))
    return weight, optimizer


@pytest.mark.parametrize(
    ("method", "order", "drag"), [("imex_euler", 1, 0), ("euler", 1, 2), ("rk4", 4, 2)]
)
def test_training_follows_the_law_with_the_whole_hessian(method, order, drag):
    dissipation = drag * velocity**4 / 4 + ll.hessian_dissipation(V, [q]) / (1 + t)
    law = ll.Action(velocity**2 / 2 - V, [q], t**3, dissipation).law()

    def field(t, y):
        w, v = torch.tensor(y[:2]), y[2:]
        slope, hessian = (f(valley, w).numpy() for f in (jacobian, hessian_of))
        return [*v, *(-3 / t * v - drag * v**3 - 0.7 * (hessian @ v / (1 + t) + slope))]

    exact = solve_ivp(field, (1, 2), [*START, 0, 0], method="DOP853", rtol=1e-10, atol=1e-12)
    coarse, fine = (
        abs(weight.detach().numpy() - exact.y[:2, -1]).max()
        for n in (20, 40)
        for weight, _ in [trained(law, n, lr=0.7, dt=1 / n, t0=1, method=method)]
    )
    assert np.log2(coarse / fine) > order - 0.25


def test_imex_euler_is_nesterovs_method():
    dt, momentum = 0.25, 1 / (1 + 0.25)
    ours, _ = trained(ll.damped_action(1, 1, hessian_damping=momentum * dt).law(), 30, dt=dt)
    theirs = torch.tensor(START, requires_grad=True)
    sgd = torch.optim.SGD([theirs], momentum * dt**2, momentum, nesterov=True)
    sgd.state[theirs]["momentum_buffer"] = -jacobian(valley, theirs) / momentum
    for _ in range(30):
        sgd.step(closure_of(theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)


def test_coulombs_friction_trains_but_its_steps_have_no_certificate():
    law = ll.Action(velocity**2 / 2 - V, [q], sp.exp(t), abs(velocity) / 100).law()
    assert law.stability(1).verdict == "stable"
    assert law.stability(1, "imex_euler", 0.1).verdict == "undetermined"
    assert valley(trained(law, 100)[0]) < 1.01


def test_the_rate_of_the_gradient_may_be_written_in_full():
    law = ll.Law([q.diff(t, 2) + velocity + V.diff(q).diff(t) / 2 + V.diff(q)], [q])
    assert torch.equal(trained(law, 5)[0], trained(HESSIAN, 5)[0])


def test_a_reset_and_a_checkpoint_know_whether_the_weights_are_at_rest():
    def copied(weight, optimizer=None):
        twin = weight.detach().clone().requires_grad_()
        other = ll.LawOptimizer([twin], HESSIAN)
        if optimizer is not None:
            other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return twin, other

    def agree(*runs):
        for weight, optimizer in runs * 3:
            optimizer.step(closure_of(weight))
        return torch.equal(runs[0][0], runs[1][0])

    weight, optimizer = trained(HESSIAN, 0)
    assert agree(copied(weight), copied(weight, optimizer), (weight, optimizer))
    assert not agree(copied(weight), copied(weight, optimizer))
    assert agree((weight, optimizer), copied(weight, optimizer))
    optimizer.reset_derivatives()
    assert agree((weight, optimizer), copied(weight))
    other = ll.damped_action(friction=1, hessian_damping=0.25).law()
    with pytest.raises(ValueError, match="belongs to the law"):
        ll.LawOptimizer([weight], other).load_state_dict(optimizer.state_dict())


def test_a_first_step_that_fails_leaves_the_weights_at_rest():
    weight, optimizer = trained(HESSIAN, 0, method="rk4")
    slopes = iter([1.0, *[np.nan] * 4])
    with pytest.raises(oc.SolverError):
        optimizer.step(lambda: setattr(weight, "grad", torch.full_like(weight, next(slopes))))
    optimizer.step(closure_of(weight))
    assert torch.equal(weight, trained(HESSIAN, 1, method="rk4")[0])


@pytest.mark.parametrize(
    "equation",
    [
        velocity + V.diff(q, 2) * velocity + V.diff(q),
        q.diff(t, 2) + V.diff(q, 2) * velocity**3 + V.diff(q),
        q.diff(t, 2) + V.diff(q, 2) * velocity - V.diff(q).diff(t) + V.diff(q),
    ],
)
def test_a_law_that_needs_the_hessian_itself_is_refused(equation):
    with pytest.raises(ValueError, match="nothing else of V"):
        trained(ll.Law([equation], [q]), 0)


@pytest.mark.parametrize(
    ("gain", "kernel", "options", "reason"),
    [
        # The gain is positive at times, and the friction always.
        (sp.cos(t) - 2 * sp.cos(t) ** 2, sp.exp(20 * t), {}, "Floquet multiplier above 1"),
        (
            1,
            sp.exp(30 * t + sp.sin(t)),
            {"method": "euler"},
            "steps of euler with dt = 0.1 amplify",
        ),
    ],
)
def test_a_periodic_law_is_refused_by_its_multipliers(gain, kernel, options, reason):
    with pytest.raises(ValueError, match=reason):
        trained(ll.Action(velocity**2 / 2 - gain * V, [q], kernel).law(), 0, **options)


def test_steps_that_amplify_for_part_of_each_period_are_accepted():
    law = ll.Action(velocity**2 / 2 - V, [q], sp.exp(15 * t + 30 * sp.sin(t / 4))).law()
    weight, _ = trained(law, 300, method="euler")
    assert valley(weight) < valley(torch.tensor(START)) - 0.05
