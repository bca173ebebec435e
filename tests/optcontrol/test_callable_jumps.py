"""A torch callable's switches are located as it runs, and its gradients pass them."""

import functools
import math

import pytest
import sympy as sp
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import optcontrol as oc

ONE = torch.ones((), dtype=torch.float64)
solve = functools.partial(oc.solve, max_steps=24)  # or uniform motion would take 50 steps


def leaf(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def slope(output, x):
    return torch.autograd.grad(output.sum(), x, retain_graph=True)[0].tolist()


def in_a_buffer(x):
    buffer = torch.zeros(2, dtype=x.dtype)
    buffer[:1].add_(x)
    return buffer[0].sign_()


def by_a_mask(x):
    result = torch.ones_like(x)
    result[x < 0] = -1
    return result


SIGNS = {
    "sign": torch.sign,
    "where": lambda x: torch.where(x > 0, 1.0, -1.0),
    "if": lambda x: 1.0 if x > 0 else -1.0,
    "both sides": lambda x: 5 * (x > 0) + 3 * (x <= 0) - 4,
    "mask": by_a_mask,
    "buffer": in_a_buffer,
    "heaviside": lambda x: 2 * torch.heaviside(x, ONE) - 1,
    "copysign": lambda x: ONE.copysign(x),
    "floor": lambda x: 2 * torch.floor(x / 4) + 1,
    "round": lambda x: 2 * torch.round(x / 4 + 0.5) - 1,
    "remainder": lambda x: (x - x % 4) / 2 + 1,
    "cast": lambda x: 2 * (x / 4 + 1).long() - 1,
    "index": lambda x: [-1, 1][int(x / 4 + 1)],
    "bucketize": lambda x: 2 * torch.bucketize(x, torch.tensor([0.0, 9.0])) - 1,
    "threshold": lambda x: functional.threshold(x + 1, 1.0, -1.0).clamp(max=1),
    "atan2": lambda x: (torch.atan2(x, -ONE) + torch.atan(x)) / math.pi,
    "x/|x|": lambda x: x / x.abs(),
    "|x|/x": lambda x: abs(x) / x,
    "scaled": lambda x: -3 * x / (x.abs() * -3),
    "root": lambda x: x / (x**2).sqrt(),
    "norm": lambda x: x / x.norm(),
    "clamped": lambda x: 1 - 2 * (3 * (-x).relu() > 0),
    "relu": lambda x: 2 * x.relu() / x - 1,
}


FIXED = {"method": "rk4", "dt": 0.25}
UNDEFINED_AT_ZERO = "x/|x|", "root", "relu"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, FIXED) for name in SIGNS),
        *((name, {}) for name in ("if", "floor", *UNDEFINED_AT_ZERO)),
    ],
    ids=str,
)
def test_the_gradient_passes_a_jump_however_it_is_written(name, options):
    x0, sign = leaf(-0.5), SIGNS[name]
    end = solve(lambda t, x: 2 * ONE + sign(x), (0, 1), x0, **options).y_final
    assert (end.item(), slope(end, x0)) == pytest.approx((1.5, 3), abs=1e-7)


def test_a_quotient_that_does_not_cancel():
    x0 = leaf(-0.5)
    end = solve(lambda t, x: 2 + (0.3 * x) / (-x).abs() / 0.3, (0, 1), x0).y_final
    assert (end.item(), slope(end, x0)) == pytest.approx((1.5, 3), abs=1e-5)


def test_a_steep_quotient_is_no_jump():
    x0 = leaf(-0.5)
    end = oc.solve(lambda t, x: 2 + x / (x.abs() + 1e-3), (0, 1), x0, rtol=1e-6).y_final
    assert slope(end, x0) == pytest.approx(3, rel=0.01)


def test_a_small_jump_has_its_small_term():
    x0 = leaf(-0.5)
    end = solve(lambda t, x: 1 + 1e-3 * (x > 0).double(), (0, 1), x0).y_final
    assert slope(end, x0) == pytest.approx(1.001, abs=1e-9)


def test_pulses_are_not_stepped_over():
    with torch.inference_mode():
        dosed = oc.solve(lambda t, y: (100 if t % 24 < 0.5 else 0) - 0.1 * y, (0, 240), 0 * ONE)
    pulse = oc.solve(lambda t, y: -0.01 * y + (50 < t < 51), (0, 100), ONE)
    dose = 1000 * math.expm1(0.05) * sum(math.exp(-2.4 * k) for k in range(1, 11))
    assert dosed.y_final.item() == pytest.approx(dose, rel=1e-6)
    exact = math.exp(-1) + 100 * (math.exp(-0.49) - math.exp(-0.5))
    assert pulse.y_final.item() == pytest.approx(exact, rel=1e-6)


def test_a_surface_that_is_crossed_twice_within_a_step():
    end = oc.solve(lambda t, y: 1.0 * (t.sin() > 0.999), (0, 20), 0 * ONE).y_final
    assert end.item() == pytest.approx(6 * math.acos(0.999), rel=1e-6)


def fall(y, a):
    """From y(0) = 1, y(1) = 1/4 − (a − 1/2)(1 − 3/(4a + 2)): for a = 1, 0 with slope −2/3."""
    return torch.where(y > 0.25, -a - 0.5, 0.5 - a)


@pytest.mark.parametrize(
    ("odeint", "dtype", "method"),
    [(oc.odeint, torch.float32, "dopri5"), (oc.odeint_adjoint, torch.float64, "rk4")],
)
def test_odeint_passes_a_jump_in_the_state_or_at_a_learned_time(odeint, dtype, method):
    a, t, y0 = leaf(1.0, dtype), torch.linspace(0, 2, 8), ONE.to(dtype)
    end = odeint(lambda t, y: fall(y, a), y0, t / 2, method=method)[-1]
    assert slope(end, a) == pytest.approx(-2 / 3, rel=1e-4)
    end = odeint(lambda t, y: 1 * (t < a) - y, y0, t, method=method)[-1]
    assert slope(end, a) == pytest.approx(math.exp(-1), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "radau5"},
        {"method": "heun", "rtol": 1e-4, "gradient": "checkpoint"},
        {"method": "torchdiffeq:bosh3"},
    ],
)
def test_any_method_crosses_backward_in_time(options):
    y0 = leaf([1.0, 0.0])
    end = oc.solve(lambda t, y: torch.stack([y[1], -y[0].sign()]), (0, -2), y0, **options).y_final
    assert end[1].item() == pytest.approx(2 * math.sqrt(2) - 2)  # 2 √(2x₀) − 2
    assert slope(end[1], y0)[0] == pytest.approx(math.sqrt(2))


def test_many_switches_that_come_late_at_levels_that_are_learned():
    levels = torch.linspace(1.1, 1.9, 10, dtype=torch.float64).requires_grad_()

    def field(t, y):
        return torch.stack([ONE, 0 * ONE if t < 1 else (y[0] > levels).sum().double()])

    end = oc.solve(field, (0, 2), torch.zeros(2).double(), dt=0.5, method="heun").y_final[1]
    assert [end.item(), *slope(end, levels)] == pytest.approx([5] + [-1] * 10)


def test_a_branch_need_not_exist_past_its_switch():
    for root in (torch.sqrt, lambda x: math.sqrt(x)):
        end = oc.solve(lambda t, y: root(1 - t) * ONE if t < 1 else ONE, (0, 2), ONE)  # noqa: B023
        assert end.y_final.item() == pytest.approx(8 / 3, rel=1e-6)


@pytest.mark.parametrize(
    "field",
    [fall, lambda y, a: fall(y.T, a).T, lambda y, a: fall(y.ravel(), a).reshape(2, 2)],
    ids=["leading", "transposed", "flattened"],
)
def test_each_row_and_element_crosses_at_its_own_time(field):
    y0 = leaf([[1.0, 1.0], [5.0, 0.5]])
    end = solve(lambda t, y: field(y, ONE), (0, 1), y0, batch_dims=1).y_final
    assert end.ravel().tolist() == pytest.approx([0, 0, 3.5, -1 / 6], abs=1e-9)
    assert slope(end, y0) == [pytest.approx(x) for x in ([1 / 3, 1 / 3], [1, 1 / 3])]


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (lambda t, y: fall(y.sum(), ONE) + 0 * y, "mixes the rows"),
        (lambda t, y: y * y.argmax(-1, keepdim=True), "argmax"),
        (lambda t, y: torch.vmap(torch.sign)(y) + y, "sign inside a transform"),
    ],
)
def test_what_cannot_be_followed_has_values_but_no_gradient(field, reason):
    end = solve(field, (0, 0.1), leaf([[1.0, 2.0]] * 3), batch_dims=1).y_final
    with pytest.raises(ValueError, match=reason):
        end.sum().backward()


def test_dry_friction_brings_a_block_to_rest():
    def field(t, y):
        x, v = y.unbind(-1)
        return torch.stack([v, -x - friction * SIGNS["both sides"](v)], -1)

    friction, y0 = leaf(0.3), torch.tensor([[1.4, 0.0], [0.7, 0.0]], dtype=torch.float64)
    end = oc.solve(field, (0, 7), y0, batch_dims=1, method="dop853", dt=1).y_final
    assert end.ravel().tolist() == pytest.approx([0.2, 0, -0.1, 0], abs=1e-4)
    assert slope(end[:, 0], friction) == pytest.approx(-4 + 2, abs=1e-3)


def test_a_relay_slides_along_a_moving_surface_and_leaves_it():
    gain = leaf(1.0)  # y = t²/2 until t = gain, and then it rises at that rate

    def relay(t, y):
        return gain if y < t**2 / 2 else -gain

    end = solve(relay, (0, 2), 0.1 * ONE, method="rk4", dt=0.3, gradient="checkpoint").y_final
    assert (end.item(), slope(end, gain)) == pytest.approx((1.5, 1), abs=1e-6)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_time_moves_a_sliding_row_along_its_surface(symbolic):
    x, s = sp.symbols("x s")  # x = s²/2 from s = 0.1 on
    relay = oc.ODE({x: -2 * sp.sign(x - s**2 / 2), s: 1})

    def in_torch(t, y):
        return torch.stack([-2 * (y[0] - y[1] ** 2 / 2).sign(), ONE])

    system, y0 = relay if symbolic else in_torch, leaf([0.205, 0.0])
    t1, t_eval, level = leaf(1.0), leaf([0.05, 0.5]), leaf(0.32)
    solution = solve(system, (0, t1), y0, t_eval=t_eval)
    assert slope(solution.y_final[0], t1) == pytest.approx(1)
    assert slope(solution.y[:, 0], t_eval) == pytest.approx([-2, 0.5])
    reached = oc.Event(lambda t, y: y[0] - level, terminal=True)
    assert slope(solve(system, (0, 1), y0, events=reached).t_final, level) == pytest.approx(1.25)


def test_a_surface_that_leaves_torch_moves_all_the_same():
    y0 = leaf(0.5)  # it meets sin t at π/6, and then falls at the rate 2
    end = solve(lambda t, y: -2.0 * (y < math.sin(t)), (0, 1), y0).y_final
    assert slope(end, y0) == pytest.approx(1 + 2 / math.cos(math.pi / 6))


def test_a_row_slides_along_a_signal_to_the_end_of_its_record():
    level = {"u": oc.Signal([0, 1], [0.2, 0.7], kind="linear")}
    end = solve(lambda t, y, u: 1.0 * (y < u), (0, 1), 0 * ONE, params=level, dt=0.3).y_final
    assert end.item() == pytest.approx(0.7)


def test_feedback_in_torch_switches_a_symbolic_system():
    x, u = sp.symbols("x u")
    for system, law in (
        (oc.ODE({x: 2 + u}), lambda t, y: y[..., 0].sign()),
        (oc.ODE({x: 2 + sp.sign(u)}), lambda t, y: y[..., 0].tanh()),
        (oc.ODE({x: u + sp.sign(x)}), lambda t, y: 2 + 0 * y[..., 0]),
    ):
        x0 = leaf([-0.5])
        end = solve(system, (0, 1), x0, params={u: oc.Feedback(law)}).y_final
        assert [end.item(), *slope(end, x0)] == pytest.approx([1.5, 3])


@pytest.mark.parametrize("options", [{}, {"method": "verlet", "dt": 0.3}])
def test_a_kink_in_a_potential_is_a_jump_in_the_force(options):
    q0, well = leaf(1.0), oc.Hamiltonian(lambda q, p: p**2 / 2 + q.abs())
    _, p = solve(well, (0, 2), (q0, 0 * ONE), **options).y_final
    assert (p.item(), slope(p, q0)) == pytest.approx((2 - 2 * math.sqrt(2), -math.sqrt(2)))


def test_a_reset_and_an_event_beside_a_jump():
    a = leaf(1.0)  # each fall from 1 to 0 takes 0.75 / (a + 1/2) + 0.25 / (a − 1/2)
    lift = oc.Event(lambda t, y: y, reset=lambda t, y: y + 1, terminal=2)
    end = oc.solve(lambda t, y: fall(y, a), (0, 5), ONE, events=lift).t_final
    assert (end.item(), slope(end, a)) == pytest.approx((2, -8 / 3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_every_way_of_differentiating_once_passes_a_jump():
    def end(a):
        return solve(lambda t, y: fall(y, a), (0, 1), ONE, method="heun", dt=0.3).y_final

    with forward_ad.dual_level():
        forward = forward_ad.unpack_dual(end(forward_ad.make_dual(ONE, ONE))).tangent
    jacobian = torch.autograd.functional.jacobian(end, ONE, vectorize=True)
    assert [forward.item(), jacobian.item()] == pytest.approx([-2 / 3] * 2)
    with pytest.raises(RuntimeError, match="Only first derivatives"):
        torch.autograd.functional.hessian(end, ONE)


@pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:The .grad attribute")
def test_a_compiled_field_is_followed():
    a, compiled = leaf(1.0), torch.compile(fall, backend="eager", fullgraph=True)
    end = solve(lambda t, y: compiled(y, a), (0, 1), ONE).y_final
    assert slope(end, a) == pytest.approx(-2 / 3)


def test_a_step_is_differentiated_as_written_and_reads_no_values():
    a = leaf(1.0)
    assert slope(oc.step(lambda t, y: fall(y, a), 0, ONE, 1, method="euler"), a) == -1
    y = torch.ones(3, device="meta")
    assert oc.step(lambda t, y: fall(y, 1), 0, y, 0.1, check=False).is_meta


def test_a_detached_time_is_a_constant():
    a = leaf(1.0)
    end = solve(lambda t, y: (t < a.detach()) * a, (0, 2), ONE).y_final
    assert slope(end, a) == pytest.approx(1)


KINKS = [lambda h: torch.where(h > 0, h, 0.0), lambda h: h * (h > 0), lambda h: h - h * (h < 0)]


def network_run(activation, dropout=0.0, **options):
    """The end, its gradient, the next random number and the count of calls."""
    torch.manual_seed(0)
    first, last, calls = nn.Linear(2, 16), nn.Linear(16, 2), []

    def field(t, y):
        calls.append(t)
        return last(functional.dropout(activation(first(y)), dropout))

    end = oc.solve(field, (0, 1), torch.randn(32, 2), **options).y_final
    draw, count = torch.rand(1), len(calls)
    return end.tolist(), end.requires_grad and slope(end, first.bias), draw, count


@pytest.mark.parametrize("batch_dims", [0, 1])
@pytest.mark.parametrize("kink", KINKS)
def test_a_large_kink_written_by_hand_is_not_landed_on(kink, batch_dims):
    *results, calls = network_run(kink, batch_dims=batch_dims)
    *plain_results, plain_calls = network_run(torch.relu, batch_dims=batch_dims)
    assert results == plain_results
    assert calls < 2 * plain_calls


def test_a_relu_network_costs_one_call_more():
    calls = []
    solution = solve(lambda t, y: calls.append(t) or -y.relu(), (0, 1), ONE, dt=0.1)
    assert len(calls) == solution.stats.evaluations == 10 * 6 + 1


def test_a_large_switch_whose_jump_starts_at_nothing_is_landed_on():
    y0 = torch.full((65,), 9.0, dtype=torch.float64).index_fill(0, torch.tensor(0), 0.5)
    y0.requires_grad_()  # the first reaches 0 at τ = √(2 y₀) = 1, and ends at τ² − 4
    end = solve(lambda t, y: -t * (1 + (y < 0)), (0, 2), y0).y_final[0]
    assert (end.item(), slope(end, y0)[0]) == pytest.approx((-3, 2))


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
@pytest.mark.parametrize(
    "activation",
    [
        torch.relu,
        KINKS[0],
        lambda h: h + 0.1 * (h[0, 0] > 0),
        lambda h: KINKS[1](functional.dropout(h)),
    ],
)
def test_a_network_with_dropout_draws_what_it_does_without_a_gradient(activation, gradient):
    run = functools.partial(network_run, activation, 0.1, dt=0.25, gradient=gradient)
    end, _, draw, _ = run()
    with torch.no_grad():
        assert run()[::2] == (end, draw)


def test_noise_that_a_field_draws_once_and_keeps_is_new_in_each_solve():
    def noise():
        kept = functools.cache(lambda: torch.randn(()))
        return solve(lambda t, y: kept(), (0, 1), leaf(0.0), rtol=0.1).y_final.item()

    torch.manual_seed(0)
    drawn = [noise(), noise()]
    torch.manual_seed(0)
    assert drawn == pytest.approx([torch.randn(()).item() for _ in range(2)])


class Flow(nn.Module):
    """A continuous normalising flow in one dimension. Its divergence jumps at each ReLU."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(1, width), nn.ReLU(inplace=True), nn.Linear(width, 1)
        ).double()

    def forward(self, t, state):
        with torch.enable_grad():
            x = state[0] if state[0].requires_grad else state[0].requires_grad_()
            velocity = self.net(x)
            return velocity, torch.autograd.grad(velocity.sum(), x, create_graph=True)[0]

    def loss(self, data, odeint=oc.odeint, **options):
        z, volume = odeint(self, (data, 0 * data), torch.tensor([0.0, 1.0]), **options)
        return (z[-1] ** 2 / 2 - volume[-1]).mean()

    def exact_loss(self, data):
        """In one dimension the flow stretches lengths by the ratio of the velocities."""
        with torch.no_grad():
            # Only the error control sees to the kinks, so it gets digits to spare.
            z = oc.solve(lambda t, x: self.net(x), (0, 1), data, rtol=1e-13).y_final
            return (z**2 / 2 - (self.net(z) / self.net(data)).log()).mean().item()


@pytest.mark.parametrize(
    ("samples", "options", "error"),
    [
        (4, {}, 1e-4),
        (24, {"rtol": 1e-4, "atol": 1e-4}, 0.03),
        (24, {"method": "rk4", "options": {"step_size": 0.05}, "odeint": oc.odeint_adjoint}, 0.03),
    ],
)
def test_the_gradient_of_a_normalising_flow_with_relu(samples, options, error):
    flow, data = Flow(8), torch.linspace(-2, 2, samples, dtype=torch.float64)[:, None]
    bias, losses = flow.net[0].bias, []
    gradient = torch.tensor(slope(flow.loss(data, **options), bias))
    way = (gradient / gradient.norm()).double()
    for shift in (1e-4, -2e-4):
        bias.data += shift * way
        losses.append(flow.exact_loss(data))
    assert gradient.norm().item() == pytest.approx((losses[0] - losses[1]) / 2e-4, rel=error)


def test_a_normalising_flow_with_relu_trains():
    flow = Flow(16)
    data = 2 + 0.3 * torch.randn(64, 1, dtype=torch.float64)
    optimizer = torch.optim.Adam(flow.parameters(), 0.1)
    for _ in range(25):
        optimizer.zero_grad()
        (loss := flow.loss(data, method="midpoint", options={"step_size": 0.125})).backward()
        optimizer.step()
    assert loss.item() < 0.5 + data.std().log().item() + 0.1  # that of the best Gaussian
