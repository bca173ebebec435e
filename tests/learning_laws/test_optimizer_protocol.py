"""LawOptimizer keeps the contract of torch.optim.Optimizer."""

import copy
import io
import pickle

import pytest
import sympy as sp
import torch

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q = sp.Function("q")(t)
DAMPED = ll.damped_action().law()
GROWING = ll.growing_action().law()
CUBIC = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], kernel=t**3).law()
ARC = ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), [q], kernel=sp.exp(2 * t)).law()
both_paths = pytest.mark.parametrize("method", ["imex_euler", "rk4"])


def ones(dtype=torch.float64, device="cpu"):
    return torch.ones(3, dtype=dtype, device=device, requires_grad=True)


def train(optimizer, weights, steps):
    def closure():
        optimizer.zero_grad()
        loss = sum(weight.abs().square().sum() / 2 for weight in weights)
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(steps)]


def alone(steps, law=DAMPED, dtype=torch.float64, **options):
    weight = ones(dtype)
    train(ll.LawOptimizer([weight], law, **options), [weight], steps)
    return weight


@both_paths
def test_each_group_has_its_own_gain(method):
    a, b = ones(), ones()
    groups = [{"params": [a]}, {"params": [b], "lr": 3.0}]
    train(ll.LawOptimizer(groups, DAMPED, lr=0.5, method=method), [a, b], 5)
    torch.testing.assert_close(a, alone(5, lr=0.5, method=method))
    torch.testing.assert_close(b, alone(5, ll.damped_action(1 / 3, 2 / 3).law(), method=method))


def test_groups_may_keep_their_own_time_unless_they_are_stepped_together():
    a, b = ones(), ones()
    groups = [{"params": [a], "dt": 0.3, "t0": 2}, {"params": [b]}]
    train(ll.LawOptimizer(groups, CUBIC), [a, b], 5)
    assert torch.equal(a, alone(5, CUBIC, dt=0.3, t0=2))
    assert torch.equal(b, alone(5, CUBIC))
    with pytest.raises(ValueError, match="must share dt and t0"):
        train(ll.LawOptimizer(groups, DAMPED, method="rk4"), [a, b], 1)


@both_paths
def test_a_group_added_later_joins_the_clock(method):
    a, b = ones(), ones()
    optimizer = ll.LawOptimizer([a], CUBIC, dt=0.25, t0=1, method=method)
    train(optimizer, [a], 4)
    optimizer.add_param_group({"params": [b]})
    train(optimizer, [a, b], 4)
    torch.testing.assert_close(b, alone(4, CUBIC, dt=0.25, t0=2, method=method))


@both_paths
def test_a_scheduler_changes_the_gain_and_not_the_time(method):
    weight = ones()
    optimizer = ll.LawOptimizer([weight], DAMPED, dt=0.25, method=method)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 2))
    for _ in range(4):
        train(optimizer, [weight], 1)
        scheduler.step()
    torch.testing.assert_close(weight, alone(2, dt=0.25, method=method))
    assert optimizer.param_groups[0]["time"] == 1


@both_paths
def test_a_parameter_without_a_gradient_stands_still(method):
    a, b, never = ones(), ones(), ones()
    optimizer = ll.LawOptimizer([a, b, never], DAMPED, method=method)
    for weights in ([a, b], [a], [a, b]):
        train(optimizer, weights, 2)
    torch.testing.assert_close(b, alone(4, method=method))
    assert torch.equal(never, ones())
    assert never not in optimizer.state


@pytest.mark.parametrize(("method", "calls"), [("imex_euler", 1), ("rk4", 4)])
def test_the_closure_runs_once_a_stage_and_its_first_loss_is_returned(method, calls):
    weight, losses = ones(), []
    optimizer = ll.LawOptimizer([weight], DAMPED, method=method)
    train(optimizer, [weight], 1)
    optimizer.zero_grad()

    def closure():
        losses.append(weight.square().sum() / 2)
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert loss is losses[0]
    assert len(losses) == calls
    assert torch.equal(weight.grad, alone(1, method=method))
    assert torch.equal(weight, alone(2, method=method))


@pytest.mark.parametrize(("law", "clock"), [(GROWING, False), (CUBIC, True)])
def test_a_reset_starts_again_from_rest(law, clock):
    weight = ones()
    optimizer = ll.LawOptimizer([weight], law)
    train(optimizer, [weight], 5)
    fresh = weight.detach().clone().requires_grad_()
    optimizer.reset_derivatives(clock=clock)
    train(optimizer, [weight], 5)
    train(ll.LawOptimizer([fresh], law), [fresh], 5)
    assert torch.equal(weight, fresh)
    assert optimizer.param_groups[0]["time"] == pytest.approx(0.5 if clock else 1)


def test_a_reset_can_choose_its_parameters():
    a, b = ones(), ones()
    optimizer = ll.LawOptimizer([a, b], DAMPED)
    train(optimizer, [a, b], 3)
    optimizer.reset_derivatives([a])
    assert not optimizer.state[a]["derivative_1"].any()
    assert optimizer.state[b]["derivative_1"].all()
    with pytest.raises(ValueError, match="Only parameters that this optimiser trains"):
        optimizer.reset_derivatives([ones()])


def test_a_method_with_stages_asks_for_a_closure():
    with pytest.raises(ValueError, match=r"needs step\(closure\)"):
        ll.LawOptimizer([ones()], DAMPED, method="backward_euler").step()


def test_a_failed_step_changes_nothing():
    weight = ones()
    optimizer = ll.LawOptimizer([weight], DAMPED, method="rk4")
    train(optimizer, [weight], 2)
    remaining = iter(range(3))

    def closure():
        if next(remaining) == 2:
            raise MemoryError
        weight.sum().backward()

    with pytest.raises(MemoryError):
        optimizer.step(closure)
    train(optimizer, [weight], 2)
    assert torch.equal(weight, alone(4, method="rk4"))


def test_a_gradient_that_is_not_finite_at_a_later_stage_changes_nothing():
    weight, factors = ones(), iter([1, 1, float("nan"), 1])
    optimizer = ll.LawOptimizer([weight], DAMPED, method="rk4")
    train(optimizer, [weight], 2)
    with pytest.raises(oc.SolverError, match="not finite at one of its stages"):
        optimizer.step(lambda: (next(factors) * weight.sum()).backward())
    train(optimizer, [weight], 2)
    assert torch.equal(weight, alone(4, method="rk4"))


def test_finite_gradients_pass_though_their_sum_overflows():
    weight = torch.zeros(4, dtype=torch.float16)
    weight.grad = torch.full_like(weight, 6e4)
    ll.LawOptimizer([weight], DAMPED).step()
    torch.testing.assert_close(weight, torch.full_like(weight, -6e4 * 0.01 / 1.2))


@pytest.mark.parametrize(
    ("law", "dtype"),
    [
        (GROWING, torch.float32),
        (CUBIC, torch.bfloat16),
        (ARC, torch.float32),
        (ARC, torch.bfloat16),
    ],
)
@both_paths
def test_resuming_from_a_file_is_exact(method, law, dtype):
    weight, file = ones(dtype), io.BytesIO()
    optimizer = ll.LawOptimizer([weight], law, lr=0.7, dt=0.13, t0=1, method=method)
    train(optimizer, [weight], 4)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = ll.LawOptimizer([weight], law, method=method)
    resumed.load_state_dict(torch.load(file))
    train(resumed, [weight], 4)
    assert torch.equal(weight, alone(8, law, dtype, lr=0.7, dt=0.13, t0=1, method=method))


def test_a_loaded_state_shares_nothing_with_its_source():
    a = ones()
    source = ll.LawOptimizer([a], GROWING)
    train(source, [a], 3)
    b = a.detach().clone().requires_grad_()
    twin = ll.LawOptimizer([b], GROWING)
    twin.load_state_dict(source.state_dict())
    train(twin, [b], 3)
    train(source, [a], 3)
    assert torch.equal(a, alone(6, GROWING))
    assert torch.equal(a, b)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("law", [CUBIC, ARC], ids=["cubic", "nonlinear"])
def test_a_copy_carries_on(duplicate, law):
    weight = ones()
    optimizer = ll.LawOptimizer([weight], law)
    train(optimizer, [weight], 3)
    weight, optimizer = duplicate((weight, optimizer))
    train(optimizer, [weight], 3)
    assert torch.equal(weight, alone(6, law))


def test_states_of_other_laws_are_refused():
    optimizer = ll.LawOptimizer([ones()], DAMPED)
    states = {
        "belongs to the law 1/16": ll.LawOptimizer([ones()], GROWING).state_dict(),
        r"belongs to the law q'' \+ 3/t": ll.LawOptimizer([ones()], CUBIC).state_dict(),
        r"belongs to the law .*q'\*\*2": ll.LawOptimizer([ones()], ARC).state_dict(),
    }
    for message, state in states.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)


@both_paths
def test_dtypes_mix(method):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
    weights = [ones(dtype) for dtype in dtypes]
    optimizer = ll.LawOptimizer(weights, DAMPED, dt=0.3, method=method)
    train(optimizer, weights, 5)
    expected = alone(5, dt=0.3, method=method)
    for weight, dtype in zip(weights, dtypes, strict=True):
        assert optimizer.state[weight]["derivative_1"].dtype == dtype
        torch.testing.assert_close(
            weight, expected.to(dtype), atol=4 * torch.finfo(dtype).eps, rtol=0
        )


@pytest.mark.parametrize(
    ("method", "law", "derivatives"),
    [
        *((method, GROWING, 3) for method in ("imex_euler", "exponential_euler", "rk4")),
        *((method, ARC, 1) for method in ("imex_euler", "euler", "rk4")),
    ],
)
def test_a_step_stays_on_the_device(method, law, derivatives):
    # The meta device raises on any value read by the host, and on any tensor from elsewhere.
    weight = ones(torch.float32, "meta")
    optimizer = ll.LawOptimizer([weight], law, method=method)
    train(optimizer, [weight], 2)
    assert [x.device.type for x in optimizer.state[weight].values()] == ["meta"] * derivatives


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must not be negative"),
        ({"lr": float("nan")}, "lr must be finite"),
        ({"weight_decay": -1}, "weight_decay must not be negative"),
        ({"dt": 0}, "dt must be positive"),
        ({"t0": float("inf")}, "t0 must be finite"),
        ({"method": "imex_eulr"}, "imex_euler|cannot set method"),
        ({"method": "verlet"}, "positions and momenta|cannot set method"),
    ],
)
def test_bad_options_are_refused_in_groups_too(options, message):
    with pytest.raises(ValueError, match=message):
        ll.LawOptimizer([ones()], DAMPED, **options)
    optimizer = ll.LawOptimizer([ones()], DAMPED)
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [ones()], **options})
    assert len(optimizer.param_groups) == 1


def test_laws_that_vary_in_time_and_always_diverge_are_refused():
    t = sp.Symbol("t")
    q = sp.Function("q")(t)
    for gain, kernel, reason in [
        (1, t**-3, "friction"),
        (1, sp.exp(-(t**2)), "friction"),
        (t, sp.exp(-t), "friction"),
        (-2 - sp.sin(t), sp.exp(t), "wrong sign"),
    ]:
        law = ll.Action(q.diff(t) ** 2 / 2 - gain * ll.V(t, q), [q], kernel).law()
        with pytest.raises(ValueError, match=reason):
            ll.LawOptimizer([torch.zeros(1, requires_grad=True)], law, t0=1.0)


def test_derivatives_of_another_shape_never_reach_the_native_loop():
    law, weight = ll.damped_action().law(), torch.ones(2, requires_grad=True)
    optimizer = ll.LawOptimizer([weight], law)
    weight.grad = torch.ones(2)
    optimizer.step()
    weight.data = torch.ones(2**20)
    weight.grad = torch.ones(2**20)
    with pytest.raises(ValueError, match="was saved with"):
        ll.LawOptimizer([weight], law).load_state_dict(optimizer.state_dict())
    with pytest.raises((RuntimeError, ValueError)):
        optimizer.step()
