import numpy as np
import pytest
import torch
from torch.nn import functional

import optical_flow as of
from optical_flow.imaging import filters, warping
from optical_flow.imaging.brightness import luma_chroma
from optical_flow.learner.estimator import matching, smoothing, upsampling
from optical_flow.learner.estimator.dominant import dominant_motion, local_motion
from optical_flow.learner.estimator.pyramid import build_pyramid, depth, warped
from optical_flow.learner.estimator.selection import occlusion_cue

CPU = torch.device("cpu")


def finest_level(velocity, size=(64, 48)):
    frames = of.translation_stream(velocity, frames=2, size=size)
    return build_pyramid(*(luma_chroma(frame.image, CPU) for frame in frames))[0]


def test_relaxation_approaches_the_minimum_of_its_energy():
    generator = torch.Generator().manual_seed(0)
    slopes, pull = (torch.randn(1, 2, 5, 6, generator=generator) for _ in range(2))
    across, down = (torch.rand(1, 1, *shape, generator=generator) for shape in ((5, 5), (4, 6)))
    stiffness = torch.cat([slopes**2 + 0.3, slopes.prod(dim=1, keepdim=True)], dim=1)

    def energy(d):
        data = (slopes * d).sum(dim=1).square().sum() + (0.3 * d**2 - 2 * pull * d).sum()
        return data + (across * d.diff(dim=3) ** 2).sum() + (down * d.diff(dim=2) ** 2).sum()

    hessian = torch.autograd.functional.hessian(energy, torch.zeros_like(pull)).view(60, 60)
    exact = torch.linalg.solve(hessian, 2 * pull.flatten())
    springs = torch.cat([functional.pad(across, (0, 1)), functional.pad(down, (0, 0, 0, 1))], dim=1)
    found = smoothing.relax(stiffness, pull, springs, smoothing.chebyshev_steps(24)).flatten()
    assert (found - exact).norm() < 0.08 * exact.norm()


def test_the_relaxation_s_gradient_agrees_with_finite_differences():
    generator = torch.Generator().manual_seed(0)
    stiffness, pull, springs = (
        torch.rand(2, n, 3, 4, generator=generator, dtype=torch.float64).requires_grad_()
        for n in (3, 2, 2)
    )
    places, size = warping.grid(pull)

    def relaxed(stiffness, pull, springs):
        definite = stiffness + torch.tensor([1, 1, 0]).view(3, 1, 1)
        steps = smoothing.chebyshev_steps(5)
        return smoothing.relax(definite, pull, springs * (places < size - 1), steps)

    assert torch.autograd.gradcheck(relaxed, (stiffness, pull, springs), fast_mode=True)


def test_five_point_slopes_are_exact_for_a_cubic():
    x, y = warping.coordinates(9, 10, CPU).double()
    along_x, along_y = filters.slopes((x**3 + x * y**2)[None, None])
    inner = (slice(2, -2), slice(2, -2))
    torch.testing.assert_close(along_x[0, 0], (3 * x**2 + y**2)[inner])
    torch.testing.assert_close(along_y[0, 0], (2 * x * y)[inner])


def test_the_corrected_warp_is_exact_for_a_cubic():
    def cubic(x, y):
        return (0.02 * x**3 - 0.3 * x**2 + 0.2 * y**2 - 0.01 * y**3)[None, None]

    x, y = warping.coordinates(14, 16, CPU)
    flow = torch.tensor([1.3, -0.2]).view(1, 2, 1, 1).expand(1, 2, 7, 8)
    linear = warped(flow, cubic(x, y))
    corrected = linear + filters.cubic_correction(filters.padded(linear, 2), flow)
    errors = [
        (z - cubic(x + 1.3, y - 0.2))[..., 4:-4, 4:-4].abs().max() for z in (linear, corrected)
    ]
    assert errors[0] > 0.05
    assert errors[1] < 1e-4


@pytest.mark.parametrize("velocity", [(0, 0), (21, -8), (-3, 14)])
def test_the_wide_search_finds_a_shift_to_the_pixel(velocity):
    flow, quality, _ = matching.match_everywhere(finest_level(velocity))
    trusted = quality[0, 1] > 0.5
    assert trusted.float().mean() > 0.25
    assert flow[0][:, trusted].T.eq(torch.tensor(velocity)).all(dim=1).float().mean() > 0.95


def test_the_near_search_corrects_a_guess():
    guess = torch.tensor([4.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 24, 32)
    level = finest_level((6, -1))
    flow = matching.match_nearby(level, guess, warped(guess, level.second[:, :1]))
    assert flow.flatten(2).median(dim=2).values.tolist() == [[6, -1]]


def test_the_dominant_motion_ignores_two_fifths_of_the_matches():
    generator = torch.Generator().manual_seed(1)
    x, y = warping.coordinates(20, 30, CPU)
    affine = torch.stack([5 + 0.1 * x - 0.05 * y, -3 + 0.08 * y])[None]
    wrong = torch.rand(1, 1, 20, 30, generator=generator) < 0.4
    matches = affine + wrong * 20 * torch.randn(affine.shape, generator=generator)
    fit = dominant_motion(matches, torch.ones(1, 1, 20, 30))
    assert (fit - affine).abs().max() < 0.1


def test_the_local_motion_keeps_two_zooms_apart_and_goes_on_where_nothing_is_trusted():
    x, y = warping.coordinates(20, 60, CPU)
    offsets = torch.stack([x - 30, y - 8])[None]
    truth = offsets * torch.where(x < 30, 0.5, 0.1)
    trust = ((x > 5) & (y < 16)).float()[None, None]
    fit = local_motion(truth * trust, trust)
    assert (fit - truth)[..., :24].norm(dim=1).mean() < 0.05 * truth[..., :24].norm(dim=1).mean()
    assert (fit - truth)[..., 40:].abs().max() < 0.3


def test_of_two_cells_that_land_together_the_worse_is_occluded():
    flow, cost = torch.zeros(1, 2, 1, 4), torch.tensor([1.0, 2.0, 5.0, 3.0]).view(1, 1, 1, 4)
    flow[0, 0, 0, 0] = 4  # two cells
    assert occlusion_cue(flow, cost).flatten().tolist() == [0, 0, 4, 0]


def test_a_fast_approach_is_followed_to_the_margins_that_leave_the_frame():
    """The frame grows by a third, so that its corners move 70 pixels and 44% of it is lost."""
    image = next(of.layered_stream(size=(384, 160), objects=30, color=True, seed=3)).image
    first = luma_chroma(image, CPU)
    offsets = warping.coordinates(160, 384, CPU)[None] - torch.tensor([191.5, 79.5]).view(2, 1, 1)
    pyramid = build_pyramid(first, warping.warp(first, offsets * -0.25), 3)
    with torch.no_grad():
        flow = of.FlowLearner("cpu").model.cascade(pyramid, 0 * offsets).flow
    errors = (flow - offsets / 3).norm(dim=1)
    assert errors.mean() < 0.1 * (offsets / 3).norm(dim=1).mean()


def test_untrained_upsampling_is_bilinear():
    flow = torch.randn(1, 2, 24, 32, generator=torch.Generator().manual_seed(2))
    outputs = torch.zeros(1, upsampling.OUTPUTS, 24, 32)
    level = finest_level((0, 0))
    found = upsampling.upsample(flow, outputs, level.first, level.color)
    torch.testing.assert_close(found, filters.double(flow))


@pytest.mark.parametrize("size", [(16, 16), (256, 256), (436, 1024), (2304, 4096), (16, 4096)])
def test_the_wide_search_costs_no_more_than_the_frame_warrants(size):
    top = np.prod(np.ceil(np.array(size) / 2 ** (depth(*size) - 1)))
    assert top**2 / 4 <= min(32 * np.prod(size), 2**24)
