"""The case study's equations and Algorithm 1, against independent statements of them."""

import copy
import math
from dataclasses import astuple, replace
from itertools import islice

import numpy as np
import pytest
import sympy as sp
import torch
from torch import nn

import learning_laws as ll
import optcontrol as oc
import optical_flow as of
from optical_flow.imaging import filters
from optical_flow.paper import loss

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SCENE = of.TileScene(size=20, tile=12, leg=6, grain=1.5)
EXACT = of.PaperConfig(precision="float32")


def images(count):
    return [frame.image for frame in islice(of.tile_stream(SCENE), count)]


def layer():
    torch.manual_seed(0)
    return nn.Conv2d(2, 2, 3, padding=1, bias=False)


def run(learner, count):
    return [learner.step(image) for image in images(count)][-1]


def as_tensor(image):
    return torch.from_numpy(image)[None, None] / 255


def hamiltonian(config, v, p, estimate, z):
    """Equations 16 and 17, typed from the paper, but for the second-order term's own test."""
    f = config.c * (estimate - v)
    dv = filters.gradient(v)
    first = z.b_t + (v * z.gradient).sum(dim=1, keepdim=True)
    second = loss.second_order(v, f, dv, z)
    running = first.abs().sum() + dv.abs().sum() + config.lambda_der * second.abs().sum()
    return running / 256**2 + (p * f).sum() / config.average


def test_the_defaults_are_the_papers():
    learner = of.PaperLearner(device="cpu")
    assert isinstance(learner, ll.HamiltonianLearner)
    config = learner.config
    assert (config.c, config.lambda_der, config.lambda_p, config.dt) == (1e3, 1e-2, 1e9, 0.05)
    assert learner.weights == ll.InnerMinimization(1e-5, "adam", 5, 60, 3e-5, 30)
    shapes = [tuple(w.shape) for w in learner.model.parameters()]
    maps = [(16, 2), (32, 16), (32, 32), (32, 32), (32, 32), (2, 32)]
    assert shapes == [(*pair, 5, 5) for pair in maps]
    (theta,) = learner.modification.network.parameters()
    assert theta.shape == (1, 1, 3, 3)
    assert not theta.any()


def test_the_tile_goes_round_its_square():
    frames = list(islice(of.tile_stream(), 0, None, 100))
    assert len(frames) == 12
    assert frames[1].image.shape == (256, 256)
    assert (frames[1].valid.sum(), frames[1].image.max(), frames[1].time) == (150**2, 255, 5.0)
    assert [tuple(f.flow[f.valid][0]) for f in frames[1:5]] == [(0, 1), (1, 0), (0, -1), (-1, 0)]
    np.testing.assert_array_equal(frames[0].image, frames[4].image)


def test_the_tiles_truth_carries_each_frame_to_the_next():
    first, *others = of.tile_stream(SCENE)
    for second in others:
        y, x = second.valid.nonzero()
        u, v = second.flow[y, x].astype(int).T
        np.testing.assert_array_equal(second.image[y + v, x + u], first.image[y, x])
        first = second


@pytest.mark.parametrize("dt", [1.0, 0.05])
def test_the_second_order_term_is_the_second_derivative_along_the_flow(dt):
    """The differences are exact for these polynomials, but for b_t's lag of half a frame."""
    x, y, t = sp.symbols("x y t")
    b = (x**2 + 3 * x * y - 2 * y**2 + 5 * x * t - 7 * y * t + 4 * t**2 + x - y) / 50
    v = sp.Matrix([x * y / 9 + t * y + 1, x**2 / 7 - 2 * y + 3 * t * x]) / 5

    def along(q):
        return q.diff(t) + v[0] * q.diff(x) + v[1] * q.diff(y)

    def sampled(*expressions, time=0):
        grid = np.meshgrid(np.arange(9.0), np.arange(7.0))
        values = [sp.lambdify((x, y, t), q)(*grid, time) + 0 * grid[0] for q in expressions]
        return torch.tensor(np.array(values))[None]

    history = torch.cat([sampled(b, time=-dt), sampled(b, time=-2 * dt)])
    z = loss.differentiate(sampled(b), history, dt)
    flow, inside = sampled(*v), np.s_[..., 1:-1, 1:-1]
    found = loss.second_order(flow, sampled(*v.diff(t)), filters.gradient(flow), z)
    torch.testing.assert_close(found[inside], sampled(along(along(b)))[inside])
    lagged = sampled(along(b) - dt * b.diff(t, 2) / 2)
    torch.testing.assert_close(loss.first_order(flow, z)[inside], lagged[inside])


def one_frame(config):
    """A learner's tensors before and after a frame, and that frame's signal, in float64."""
    learner = of.PaperLearner(layer(), config=config, device="cpu")
    run(learner, 4)
    saved = learner.state_dict()
    # Away from the kinks of the L1 norm, where zero flow lies.
    saved["state.0"] = torch.randn_like(saved["state.0"])
    learner.load_state_dict(saved)
    learner.step(images(5)[-1])
    before, after = ({k: x.double() for k, x in d.items()} for d in (saved, learner.state_dict()))
    z = loss.differentiate(after["history"][:1], before["history"], config.dt)
    inputs = torch.cat([z.b, z.b_t], dim=1)
    estimates = [
        nn.functional.conv2d(inputs, d["model.network.weight"], padding=1) for d in (before, after)
    ]
    return before, after, z, estimates


@pytest.mark.parametrize("method", ["imex_euler", "backward_euler"])
def test_update_20_is_backward_euler(method):
    before, after, _, (estimate, _) = one_frame(replace(EXACT, method=method))
    v = before["state.0"]
    stepped = oc.step(lambda t, v: 1e3 * (estimate - v), 0.0, v, 0.05, method="backward_euler")
    torch.testing.assert_close(stepped, (v + 50 * estimate) / 51)
    torch.testing.assert_close(after["state.0"], stepped, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("reading", ["averaged", "printed"])
def test_update_21_is_eulers_step_with_the_slope_from_finite_differences(reading):
    config = replace(EXACT, reading=reading, lambda_p=0)
    before, after, z, (_, estimate) = one_frame(config)
    v = after["state.0"]

    def slope(p):
        shifts = 1e-8 * torch.eye(v.numel(), dtype=v.dtype).view(-1, *v.shape)
        ahead, behind = (
            torch.vmap(lambda x: hamiltonian(config, x, p, estimate, z))(v + sign * shifts)
            for sign in (1, -1)
        )
        return ((ahead - behind) / 2e-8).view_as(v)

    p = before["costate.0"]
    stepped = oc.step(lambda t, p: -slope(p), 0.0, p, config.dt, method="euler")
    scale = float((stepped - p).abs().max())
    assert scale > 0
    torch.testing.assert_close(after["costate.0"], stepped, rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize("reading", ["averaged", "attached"])
def test_the_learner_follows_algorithm_1_written_out(reading):
    config = replace(EXACT, reading=reading, rate=1e-3, input_rate=0.3, max_steps=5)
    f, g = layer(), nn.Conv2d(1, 1, 3, padding=1, bias=False)
    learner = of.PaperLearner(copy.deepcopy(f), copy.deepcopy(g), config, "cpu")
    # Noise has no black background, on which the norms' kinks would amplify rounding.
    first, *frames = np.random.default_rng(0).integers(1, 256, (4, 9, 11), np.uint8)
    learner.step(first)
    history = g(as_tensor(first)).detach().repeat(2, 1, 1, 1)
    v, p = torch.zeros(2, 1, 2, 9, 11)
    for image in frames:
        b = as_tensor(image)
        z = loss.differentiate(g(b), history, config.dt)
        held = loss.Signal(*(x.detach() for x in z))
        inputs = torch.cat([held.b, held.b_t], dim=1)
        attached = (v.detach() + 50 * f(inputs)) / 51
        v = attached.detach().requires_grad_()
        adam = torch.optim.Adam(f.parameters(), lr=config.rate)
        for m in range(5):
            adam.zero_grad()
            state = attached if (m, reading) == (0, "attached") else v.detach()
            hamiltonian(config, state, p, f(inputs), held).backward()
            adam.step()
        value = hamiltonian(config, v, p, f(torch.cat([z.b, z.b_t], dim=1)), z)
        (slope,) = torch.autograd.grad(value, v, create_graph=True)
        index = ((b - z.b).square().sum() + 1e9 * slope.square().sum()) / (2 * b.numel())
        g.weight.data -= config.input_rate * torch.autograd.grad(index, g.weight)[0]
        p, history = p - slope.detach() / 20, torch.cat([held.b, history[:1]])

        flow = learner.step(image)
        np.testing.assert_allclose(flow, v.detach()[0].permute(1, 2, 0) / 20, atol=1e-5)
    saved = learner.state_dict()
    torch.testing.assert_close(saved["modifier.network.weight"], g.weight, rtol=0, atol=1e-5)
    torch.testing.assert_close(saved["costate.0"], p, rtol=0, atol=1e-9)


def test_the_printed_costate_grows_by_51_a_frame_until_it_is_diagnosed():
    config = replace(EXACT, reading="printed", max_steps=5, modify_input=False)
    learner, sizes = of.PaperLearner(layer(), config=config, device="cpu"), []

    def follow():
        for image in images(30):
            learner.step(image)
            sizes.append(learner.quantities.costate)

    with pytest.raises(of.CostateOverflow, match="factor of 51 a frame"):
        follow()
    np.testing.assert_allclose(np.divide(sizes[8:12], sizes[7:11]), 51, rtol=1e-3)
    assert all(x.isfinite().all() for x in learner.state_dict().values())


def test_a_frame_that_is_not_finite_is_discarded_and_not_blamed_on_the_costate():
    network = layer()
    learner = of.PaperLearner(network, config=EXACT, device="cpu")
    run(learner, 4)
    before = learner.state_dict()
    network.register_forward_hook(lambda module, inputs, result: result * math.nan)
    with pytest.raises(ll.DivergenceError, match="state"):
        learner.step(images(5)[-1])
    changed = [name for name, x in learner.state_dict().items() if not x.equal(before[name])]
    assert changed == ["totals.steps"]


def test_a_pixel_behaves_alike_in_frames_of_any_size():
    """Two copies of a scene, far enough apart not to see each other, are learned as one is."""
    alone, paired = (of.PaperLearner(layer(), config=EXACT, device="cpu") for _ in range(2))
    for image in images(6):
        image = np.pad(image, 4)
        one, two = alone.step(image), paired.step(np.hstack([image, image]))
    np.testing.assert_allclose(two, np.hstack([one, one]), atol=0.02 * np.abs(one).max())
    np.testing.assert_allclose(astuple(paired.quantities), astuple(alone.quantities), rtol=0.02)


def test_the_inner_loop_goes_on_while_the_gradient_is_large():
    learner = of.PaperLearner(layer(), config=replace(EXACT, tolerance=0, max_steps=9))
    run(learner, 3)
    assert learner.quantities.steps == 9


@pytest.mark.parametrize(
    ("method", "limit"), [("euler", "0.002 s"), ("rk4", "0.002785 s"), ("heun", "0.002 s")]
)
def test_an_unstable_integrator_is_refused_with_its_largest_step(method, limit):
    with pytest.raises(ValueError, match=f"largest stable step is {limit}"):
        of.PaperLearner(config=of.PaperConfig(method=method))
    slower = of.PaperLearner(layer(), config=of.PaperConfig(method=method, c=30))
    assert np.abs(run(slower, 4)).max() > 0


@pytest.mark.parametrize(
    ("costate", "weights"),
    [
        ("flipped", "velocity"),
        ("quasi_steady", "velocity"),
        ("receding_horizon", "velocity"),
        ("receding_horizon", "inner"),
    ],
)
def test_a_stable_costate_learns_the_direction(costate, weights):
    config = replace(EXACT, costate=costate, weights=weights, modify_input=False)
    config = replace(config, rate=0.03 if weights == "velocity" else 0.005, smoothness=0.02)
    learner = of.PaperLearner(layer(), config=replace(config, lambda_der=0))
    for frame in islice(of.tile_stream(of.TileScene(size=40, tile=24, leg=14)), 15):
        flow = learner.step(frame.image)
    assert of.direction_error(flow, frame.flow, frame.valid) < 20


def test_a_saved_learner_goes_on_exactly():
    config = replace(EXACT, costate="receding_horizon", weights="velocity")
    first, second = (of.PaperLearner(layer(), config=config, device="cpu") for _ in range(2))
    run(first, 4)
    second.load_state_dict(first.state_dict())
    for image in images(7)[4:]:
        np.testing.assert_array_equal(first.step(image), second.step(image))


def test_a_state_without_its_units_goes_on_in_mixed_ones():
    first = of.PaperLearner(layer(), config=EXACT.replace(units="mixed"), device="cpu")
    second = of.PaperLearner(layer(), config=EXACT, device="cpu")
    run(first, 4)
    second.load_state_dict({k: x for k, x in first.state_dict().items() if k != "seconds"})
    assert second.config == first.config
    for image in images(6)[4:]:
        np.testing.assert_array_equal(first.step(image), second.step(image))


def test_a_frozen_step_keeps_the_weights_and_a_reset_takes_another_size():
    learner = of.PaperLearner(layer())
    run(learner, 4)
    before = learner.state_dict()
    assert np.abs(learner.step(images(5)[-1], learn=False)).max() > 0
    with pytest.raises(ValueError, match="the last was 20x20"):
        learner.step(np.zeros((5, 7), np.uint8))
    learner.reset_state()
    assert learner.step(np.zeros((5, 7), np.uint8)) is None
    assert learner.step(np.zeros((5, 7), np.uint8), learn=False).shape == (5, 7, 2)
    for name in ("model.network.weight", "modifier.network.weight"):
        assert learner.state_dict()[name].equal(before[name])


def test_bfloat16_agrees_with_float32():
    exact, rounded = (
        run(of.PaperLearner(config=of.PaperConfig(precision=precision), device="cpu"), 4)
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.abs(rounded - exact).max() < 0.1 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"c": 0}, "c must be positive"),
        ({"lambda_p": math.nan}, "lambda_p must be zero or positive"),
        ({"reading": "print"}, "Did you mean 'printed'"),
        ({"costate": "fliped"}, "Did you mean 'flipped'"),
        ({"reading": "printed", "costate": "zero"}, "needs the forward costate"),
        ({"min_steps": 70}, "more than max_steps"),
        ({"method": "verlet"}, "positions and momenta"),
        ({"weights": "builtins:dict"}, "made no weight control"),
        ({"method": "builtins:dict"}, "must make a Stepper"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        of.PaperLearner(config=of.PaperConfig(**settings))


def test_a_cuda_graph_is_refused_where_it_cannot_work():
    with pytest.raises(ValueError, match="cannot stop early"):
        of.PaperLearner(device="cpu", cuda_graph=True)
    with pytest.raises(ValueError, match="needs a CUDA device"):
        of.PaperLearner(config=of.PaperConfig(max_steps=5), device="cpu", cuda_graph=True)


@pytest.mark.parametrize("velocity", [(0.6, -0.3), (0.0, 0.8)])
def test_horn_schunck_finds_a_translation(velocity):
    y, x = np.mgrid[:40, :48]

    def waves(t):
        u, v = x - velocity[0] * t, y - velocity[1] * t
        return 0.5 + 0.2 * np.sin(u / 4 + v / 9) + 0.2 * np.cos(v / 3.5 - u / 11)

    flow = of.horn_schunck(waves(0), waves(1))[4:-4, 4:-4]
    assert of.endpoint_error(flow, np.broadcast_to(velocity, flow.shape)) < 0.02


@pytest.mark.parametrize(
    "config",
    [
        of.PaperConfig(max_steps=5),
        of.PaperConfig(costate="quasi_steady", weights="velocity"),
        of.PaperConfig.recommended(),
    ],
)
def test_a_frame_stays_on_its_device(config):
    """The meta device raises on reading a value, on mixed devices and on data-dependent shapes."""
    learner = of.PaperLearner(config=config, device="meta")
    flows = [learner.step_on_device(image) for image in images(3)]
    assert flows[-1].is_meta
    assert flows[-1].shape == (20, 20, 2)
    assert [k for k, x in learner.state_dict().items() if not x.is_meta] == ["version", "varying"]


@needs_cuda
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_cuda_agrees_with_the_cpu(cuda_graph):
    config = replace(EXACT, max_steps=5)
    on_cpu = run(of.PaperLearner(config=config, device="cpu"), 8)
    on_gpu = run(of.PaperLearner(config=config, device="cuda", cuda_graph=cuda_graph), 8)
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.1 * np.abs(on_cpu).max())


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_frame_with_a_fixed_inner_loop_never_waits_for_cuda():
    learner = of.PaperLearner(config=of.PaperConfig(max_steps=5), device="cuda")
    frames = [torch.from_numpy(image).cuda() for image in images(4)]
    for frame in frames[:2]:
        learner.step_on_device(frame)
    torch.cuda.set_sync_debug_mode("error")
    try:
        flows = [learner.step_on_device(frame) for frame in frames[2:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert flows[-1].is_cuda
