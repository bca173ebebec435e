"""A callable's gradient is right, or refused, where its field jumps or only seems to."""

import functools
import math

import pytest
import sympy as sp
import torch
from torch import nn
from torch.autograd import forward_ad

import optcontrol as oc

ONE = torch.ones((), dtype=torch.float64)
STATE, TIME = "the field jumps at t = .*terminal event", "time of a jump.*t_span"


def leaf(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def in_python(y, a):
    if y > 0.25:
        return -a - 0.5
    return 0.5 - a


def in_a_buffer(y, a):
    buffer = torch.zeros(2, dtype=y.dtype)
    buffer[:1].add_(y)
    return -a - 0.5 * (buffer[0] - 0.25).sign()


# From y = 1 with a = 1, each falls at 1.5 until t = 0.5, and then at 0.5.
FALLS = {
    "where": lambda y, a: torch.where(y > 0.25, -a - 0.5, 0.5 - a),
    "sign": lambda y, a: -a - 0.5 * torch.sign(y - 0.25),
    "if": in_python,
    "floor": lambda y, a: -a - 0.5 - torch.floor((y - 0.25) / 3),
    "quotient": lambda y, a: -a - 0.5 * ((y - 0.25) / (y - 0.25).abs()).nan_to_num(0),
    "numpy": lambda y, a: 0.5 - a - float(y.detach().numpy() > 0.25),
    "buffer": in_a_buffer,
}


@pytest.mark.parametrize("fall", FALLS.values(), ids=FALLS)
def test_only_results_after_a_jump_refuse_their_gradient(fall):
    a = leaf(1.0)
    y = oc.solve(lambda t, y: fall(y, a), (0, 1), ONE, t_eval=[0.25, 1], rtol=1e-5).y
    assert y.tolist() == pytest.approx([0.625, 0], abs=1e-2)
    assert torch.autograd.grad(y[0], a, retain_graph=True)[0].item() == pytest.approx(-0.25)
    with pytest.raises(ValueError, match=r"jumps at t = 0\.5.*terminal event"):
        y[1].backward()


@pytest.mark.parametrize("odeint", [oc.odeint, oc.odeint_adjoint])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_odeint_refuses_a_jump_in_the_state_or_at_a_learned_time(odeint, dtype):
    a, t = leaf(1.0, dtype), torch.tensor([0.0, 2.0])
    with pytest.raises(ValueError, match=STATE):
        odeint(lambda t, y: FALLS["sign"](y, a), ONE.to(dtype), t)[-1].backward()
    for options in ({}, {"jump_t": a.detach()[None]}):
        with pytest.raises(ValueError, match=TIME):
            odeint(lambda t, y: 1 * (t < a) - y, ONE.to(dtype), t, options=options)[-1].backward()


@pytest.mark.parametrize(
    "options",
    [
        {"method": "radau5", "rtol": 1e-3},
        {"method": "dopri5", "rtol": 1e-2},
        {"method": "heun", "rtol": 1e-2, "gradient": "checkpoint"},
        {"method": "torchdiffeq:bosh3", "rtol": 1e-3},
    ],
)
def test_a_jump_is_found_by_any_method_and_backward_in_time(options):
    y0 = leaf([1.0, 0.0])
    solution = oc.solve(lambda t, y: torch.stack([y[1], -y[0].sign()]), (0, -2), y0, **options)
    with pytest.raises(ValueError, match=r"jumps at t = -1\.[34]"):
        solution.y[-1, 0].backward()


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
def test_a_surface_that_moves_and_a_branch_that_comes_late(gradient):
    level = leaf(1.5)

    def field(t, y):
        return -y if t < 1 else torch.where(y < 10 * (t - level), 1.0, -y)

    solution = oc.solve(field, (0, 2), leaf(1.0), rtol=1e-4, gradient=gradient, dense=True)
    with pytest.raises(ValueError, match=r"jumps at t = 1\.52"):
        solution(1.8).backward()


def test_rows_that_did_not_jump_keep_their_gradient():
    a, y0 = leaf(1.0), torch.tensor([1.0, 5.0, -1.0], dtype=torch.float64)
    y = oc.solve(lambda t, y: FALLS["where"](y, a), (0, 1), y0, batch_dims=1, rtol=1e-4).y_final
    assert torch.autograd.grad(y[1:].sum(), a, retain_graph=True)[0].item() == pytest.approx(-2)
    with pytest.raises(ValueError, match=STATE):
        y.sum().backward()


def test_feedback_a_kinked_potential_and_dropout_do_not_hide_a_jump():
    x, u = sp.symbols("x u")
    relay = {u: oc.Feedback(lambda t, y: -y[..., 0].sign())}
    well = oc.Hamiltonian(lambda q, p: p**2 / 2 + q.abs())
    torch.manual_seed(0)

    def noisy(t, y):
        return FALLS["sign"](y, 1) + 1e-3 * nn.functional.dropout(y)

    for system, y0, params in (
        (oc.ODE({x: u - 2}), [1.0], relay),
        (well, [1.0, 0.0], None),
        (noisy, [1.0, 1.2], None),
    ):
        with pytest.raises(ValueError, match=STATE):
            oc.solve(system, (0, 2), leaf(y0), params=params, rtol=1e-3).y_final[0].backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.(script|trace)")
def test_no_way_of_differentiating_gets_past_a_jump():
    def end(a):
        return oc.solve(lambda t, y: FALLS["where"](y, a), (0, 1), ONE, rtol=1e-2).y[-1]

    def forward(function):
        with forward_ad.dual_level():
            return function(forward_ad.make_dual(ONE, ONE))

    traced = torch.jit.trace(FALLS["sign"], (ONE, ONE))
    for differentiate in (
        lambda: forward(end),
        lambda: torch.autograd.functional.jvp(end, ONE, ONE),
        lambda: torch.autograd.functional.jacobian(end, ONE, vectorize=True),
        lambda: (
            oc.solve(lambda t, y: traced(y, ONE), (0, 1), leaf(1.0), rtol=1e-2).y[-1].backward()
        ),
    ):
        with pytest.raises(ValueError, match=STATE):
            differentiate()


@pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:The .grad attribute")
def test_a_compiled_field_is_seen_into_and_stays_compiled():
    graphs, a = [], leaf(1.0)
    fall = torch.compile(FALLS["sign"], backend=lambda x, _: graphs.append(x) or x, fullgraph=True)
    with pytest.raises(ValueError, match=STATE):
        oc.solve(lambda t, y: fall(y, a), (0, 1), ONE, rtol=1e-2).y_final.backward()
    assert graphs


def test_the_remedies_give_the_missing_terms():
    a = leaf(1.0)
    surface = oc.Event(lambda t, y: y - 0.25, terminal=True)
    first = oc.solve(lambda t, y: -a - 0.5, (0, 1), ONE, events=surface)
    end = oc.solve(lambda t, y: 0.5 - a, (first.t_final, 1), first.y_final).y_final
    assert torch.autograd.grad(end, a)[0].item() == pytest.approx(-2 / 3)
    first = oc.solve(lambda t, y: 1 - y, (0, a), ONE)
    end = oc.solve(lambda t, y: -y, (a, 2), first.y_final).y_final
    assert torch.autograd.grad(end, a)[0].item() == pytest.approx(math.exp(-1))


def test_fixed_steps_keep_the_gradient_of_their_map():
    a = leaf(1.0)
    oc.solve(lambda t, y: FALLS["where"](y, a), (0, 1), ONE, method="euler", dt=0.3).y[
        -1
    ].backward()
    assert a.grad.item() == pytest.approx(-1)


def kinked(x):
    """A ReLU that is not known to be one, so that the steps are searched."""
    return torch.where(x > 0, x, 0.0)


RECORD = [0.5, -1.0, 2.0]
CONTINUOUS = {
    "kink": (lambda t, y, a: -a - 3 * kinked(y), {}),
    "drag": (lambda t, y, a: -a - y.sign() * y**2, {}),
    "cusp": (lambda t, y, a: -a - 0.5 * y.sign() * (y.abs() + 1e-12) ** 0.75, {}),
    "steep": (lambda t, y, a: -a - 0.5 * y / (y**2 + 1e-8).sqrt(), {}),
    "stiff": (lambda t, y, a: 1e4 * (a - y) / (1 + y**2) + t, {"method": "rodas4"}),
    "record": (lambda t, y, a: a * RECORD[int(t * 1.4)] - kinked(y), {}),
    "breakpoints": (lambda t, y, a: a * RECORD[int(t)] - kinked(y), {"breakpoints": [1]}),
    "start on a surface": (lambda t, y, a: torch.where(y < 1, -a, -3.0), {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("field", "options"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_a_gradient_that_is_right_is_not_refused(field, options, dtype):
    def end(a, rtol):
        y0 = ONE.to(a.dtype)
        return oc.solve(field, (0, 2), y0, params={"a": a}, rtol=rtol, **options).y_final

    a = leaf(1.0, dtype)
    end(a, 1e-5).backward()
    with torch.no_grad():
        expected = (end(ONE + 0.01, 1e-6) - end(ONE - 0.01, 1e-6)).item() / 0.02
    assert a.grad.item() == pytest.approx(expected, rel=0.02)


def test_a_detached_time_is_a_constant():
    a = leaf(1.0)
    oc.solve(lambda t, y: (t < a.detach()) * a + kinked(-y), (0, 2), ONE).y_final.backward()
    assert a.grad.item() == pytest.approx(1, rel=1e-5)


def test_a_surface_that_only_the_chord_of_a_step_crosses_is_no_jump():
    def orbit(t, y):
        return torch.stack([-y[1], y[0]]) * (1 + 5 * (y.norm() < 0.98))

    y0 = leaf([1.0, 0.0])
    oc.solve(orbit, (0, 6), y0).y_final[0].backward()
    assert y0.grad.tolist() == pytest.approx([math.cos(6), -math.sin(6)], abs=1e-5)


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
@pytest.mark.parametrize(("activation", "searched"), [(torch.relu, False), (kinked, True)])
def test_a_network_with_dropout_draws_what_it_does_without_a_gradient(
    activation, searched, gradient
):
    def run():
        torch.manual_seed(0)
        first, last, calls = nn.Linear(2, 16), nn.Linear(16, 2), []

        def field(t, y):
            calls.append(t)
            return last(nn.functional.dropout(activation(first(y)), 0.1))

        y = oc.solve(field, (0, 1), torch.randn(8, 2), rtol=0.02, atol=0.02, gradient=gradient).y
        return y, torch.rand(1), len(calls)

    y, draw, calls = run()
    y.sum().backward()
    with torch.no_grad():
        plain, plain_draw, plain_calls = run()
    assert (y.tolist(), draw) == (plain.tolist(), plain_draw)
    assert (calls > plain_calls + 2) == searched


def test_noise_that_a_field_draws_once_and_keeps_is_new_in_each_solve():
    def noise():
        kept = functools.cache(lambda: torch.randn(()))
        return oc.solve(lambda t, y: kept(), (0, 1), leaf(0.0), rtol=0.1).y_final.item()

    torch.manual_seed(0)
    drawn = [noise(), noise()]
    torch.manual_seed(0)
    assert drawn == pytest.approx([torch.randn(()).item() for _ in range(2)])
