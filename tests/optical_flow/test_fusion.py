"""A fused function gives what torch gives for the same source."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import optical_flow as of
from optcontrol import native
from optical_flow.fusion import convolution, kernels
from optical_flow.fusion.kernels import fused
from optical_flow.imaging import filters, warping
from optical_flow.imaging.brightness import luma_chroma
from optical_flow.learner.estimator import matching, refinement, selection
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.learner.estimator.scene_cuts import detect_cut

pytestmark = pytest.mark.skipif(not native.has_feature("avx2"), reason="nothing is fused here")


@pytest.fixture(params=sorted({8, kernels.lanes()}), ids="{} lanes".format)
def lanes(request, monkeypatch):
    monkeypatch.setattr(kernels, "lanes", lambda: request.param)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@fused
def elementary(x):
    return x.exp(), x.abs().log(), x.sigmoid(), x.softmax(dim=1), x.round(), 1 / x, 2 - x.floor()


def test_elementary_functions_are_right_to_a_few_digits_in_the_last_place(lanes):
    x = noise(2, 3, 5, 37) * torch.logspace(-6, 1, 37)
    for found, exact in zip(elementary(x), elementary(x.double()), strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=3e-6, atol=1e-7)


def test_nan_stays_nan():
    assert all(y.isnan().all() for y in elementary(torch.full((1, 2, 1, 4), torch.nan)))


@pytest.mark.parametrize("size", [(1, 4), (3, 15), (2, 16), (5, 17), (4, 35)])
def test_filters_repeat_the_edges_at_any_size(lanes, size):
    x, pixels = noise(2, 3, *size), noise(2, 3, 2 * size[0], 2 * size[1])
    box = functional.avg_pool2d(functional.pad(x, (2,) * 4, mode="replicate"), 5, 1)
    torch.testing.assert_close(filters.box(x, 2), box)
    torch.testing.assert_close(filters.double(x), filters.double(x.double()).float())
    torch.testing.assert_close(filters.halve(pixels), filters.halve(pixels.double()).float())


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("size", [(1, 4), (6, 19)])
def test_a_warp_holds_to_the_edges_however_far_it_reaches(lanes, size, side):
    warp = fused(lambda flows, x: warping.warp_cells(x, flows))
    image = noise(2, 2, side * size[0], side * size[1])
    flows = noise(2, 3, 2, *size) * torch.tensor([1, 10, 1e12]).view(3, 1, 1, 1)
    exact = warp(flows.double(), image.double()).float()
    torch.testing.assert_close(warp(flows, image), exact, atol=2e-5, rtol=0)
    assert warp(flows * torch.nan, image).isnan().all()


def test_threads_share_the_rows(monkeypatch):
    x = noise(3, 2, 301, 500)
    alone = filters.box(x, 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(filters.box(x, 2), alone)


def test_an_iteration_equals_its_steps(lanes):
    @fused
    def smoothed(x, weight, step):
        return x.lerp(filters.box(x, 1) * weight, step)

    x = start = noise(2, 2, 5, 19)
    weight, steps = noise(2, 1, 5, 19), (0.5, 1.25, -0.75)
    for step in steps:
        x = smoothed(x, weight, step)
    assert torch.equal(kernels.iterated(smoothed, start, [weight], steps), x)
    assert torch.equal(start, noise(2, 2, 5, 19))


@pytest.mark.skipif(not native.has_feature("avx512bf16"), reason="it needs products of bfloat16")
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (9, 32), (130, 203)])
@pytest.mark.parametrize(
    ("inputs", "outputs", "side", "dilation"), [(5, 11, 1, 1), (16, 16, 3, 1), (16, 16, 3, 4)]
)
@torch.no_grad()
def test_a_native_layer_is_torch_s_convolution(inputs, outputs, side, dilation, size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer = nn.Linear(side * side * inputs, outputs)
    x, skip = noise(1, inputs, *size).bfloat16(), noise(1, outputs, *size).bfloat16()
    kernel = layer.weight.bfloat16().float().view(outputs, side, side, inputs).permute(0, 3, 1, 2)
    exact = functional.conv2d(x.float(), kernel, layer.bias, padding="same", dilation=dilation)
    found = convolution.convolve(x, layer, dilation=dilation, rectify=False)
    torch.testing.assert_close(found, exact)
    found = convolution.convolve(x, layer, skip, dilation)
    torch.testing.assert_close(found, (exact + skip).relu().bfloat16())


def test_a_layer_of_another_type_never_reaches_the_native_loop():
    x, layer = noise(1, 4, 3, 3).bfloat16(), nn.Linear(4, 2).half()
    assert not convolution.suits(x, layer)
    with pytest.raises(ValueError, match="types or shapes"):
        convolution.convolve(x, layer)


def test_a_gradient_passes_through():
    x = noise(1, 1, 4, 8).requires_grad_()
    filters.cell_mean(x).sum().backward()
    assert x.grad.eq(0.25).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x.cumsum(dim=3), "cannot call cumsum"),
        (lambda x, y: x.add_(y), "cannot call add_"),
        (lambda x, y: filters.box(x + y, 1), "only its arguments"),
    ],
)
def test_what_cannot_be_fused_is_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        fused(function)(noise(1, 1, 4, 8), noise(1, 1, 4, 8))


@pytest.mark.parametrize("shape", [(1, 1, 4, 7), (2, 1, 4, 8), (4, 8)])
def test_images_that_share_no_grid_are_refused(shape):
    with pytest.raises(ValueError, match="share no grid"):
        fused(lambda x, y: x + y)(noise(1, 1, 4, 8), noise(*shape))


@torch.no_grad()
def test_the_estimator_gives_the_same_flow_fused_and_unfused(monkeypatch):
    for module in (matching, refinement, selection):
        monkeypatch.setattr(module, "fastest_float", lambda device: torch.float32)
    stream = of.layered_stream(frames=2, size=(150, 94), speed=5.0, color=True, seed=4)
    frames = [luma_chroma(frame.image, torch.device("cpu")) for frame in stream]
    cascade = of.FlowLearner("cpu").model.cascade

    def estimate():
        pyramid = build_pyramid(*frames)
        found = cascade(pyramid, torch.ones(1, 2, 94, 150))
        assert not any(detect_cut(pyramid, found))
        return torch.cat([found.flow, found.hidden], dim=1)

    native_result = estimate()
    monkeypatch.setattr(kernels, "lanes", lambda: 0)
    assert (estimate() - native_result).abs().quantile(0.9) < 2e-3
