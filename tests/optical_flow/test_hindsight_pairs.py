"""The flow that pretrained weights learn from: their own, corrected by the frames around it."""

import numpy as np
import pytest
import torch

import optical_flow as of
from optical_flow.imaging import warping
from optical_flow.imaging.brightness import luma_chroma
from optical_flow.learner.appearance import appearance, likeness
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.learner.training_pairs.hindsight import in_hindsight
from optical_flow.learner.training_pairs.window import Window

CPU, YES = torch.device("cpu"), torch.tensor(True)
INNER = ..., slice(16, -16), slice(16, -16)


def uniform(u, v, size=(64, 64)):
    return torch.tensor([u, v], dtype=torch.float32).view(1, 2, 1, 1).repeat(1, 1, *size[::-1])


def recorded(flows, velocity=(0, 0), size=(64, 64)):
    stream = of.translation_stream(velocity, frames=len(flows) + 1, size=size)
    frames, window = [luma_chroma(frame.image, CPU) for frame in stream], Window()
    window.start(*size[::-1], CPU)
    for first, second, flow in zip(frames, frames[1:], flows, strict=False):
        window.record(first, second, flow, torch.zeros_like(flow[:, :1], dtype=torch.bool), YES)
    return window


def goal(flows, onward):
    return in_hindsight(recorded(flows), lambda *_: onward, torch.tensor(1)).flow[INNER]


def test_an_error_that_every_pair_shares_is_corrected():
    # Each flow falls 0.2 short of 2. So the earliest frame is warped 0.2 too little, and the flow
    # from it to the latest is 4.2, of which the estimator again finds 0.2 less.
    found = goal([uniform(1.8, 0)] * 3, onward=uniform(4.0, 0))
    torch.testing.assert_close(found, uniform(2, 0)[INNER], atol=0.02, rtol=0)


def test_noise_in_the_two_frames_cancels():
    one, other = 0.015 * torch.randn(2, 1, 2, 64, 64, generator=torch.Generator().manual_seed(0))
    flows = [one, other - one, -other]
    assert goal(flows, onward=-one).std() < 0.2 * flows[1].std()


@pytest.mark.parametrize("speeds", [(1.0, 1.3, 1.6), (0.2, -0.3, 0.4), (0.0, 5.0, 0.0)])
def test_a_camera_s_changes_of_speed_are_no_error(speeds):
    found = goal([uniform(x, 0) for x in speeds], onward=uniform(sum(speeds[1:]), 0))
    torch.testing.assert_close(found, uniform(speeds[1], 0)[INNER])


@pytest.mark.parametrize("velocity", [(30, -9), (-70, 3)])
def test_the_window_follows_a_fast_pan_as_far_as_the_frame_allows(velocity):
    size = (400, 200)
    window = recorded([uniform(*velocity, size)] * 3, velocity, size)
    assert window.full
    assert not window.flows[0].any()
    errors = (warping.warp(window.frames[1:], window.flows) - window.frames[:-1]).abs()
    assert (errors * warping.stays(window.flows)).max() < 0.01


@pytest.mark.parametrize("number", [1, 2, 3])
def test_the_window_goes_to_a_moving_object_and_must_then_fill_again(number):
    flow = uniform(0, 0, (400, 200))
    window = recorded([flow] * 3, size=(400, 200))
    flow[..., 150:170, 330:350] = 3
    window.move(flow, torch.tensor(number))
    assert not window.full
    assert 350 - 128 < window.corner[0] <= 400 - 128
    assert window.corner[1] == 200 - 128


def test_a_scene_is_like_itself_later_and_unlike_it_under_noise_or_blur():
    def looks(image):
        frame = luma_chroma(image, CPU)
        return appearance(*build_pyramid(frame, frame, 2), torch.tensor(0.0))

    first, *_, last = (x.image / 255 for x in of.layered_stream(frames=20, color=True))
    noisy = (last + np.random.default_rng(0).normal(0, 0.05, last.shape)).clip(0, 1)
    blurred = sum(np.roll(last, (y, x), (0, 1)) for y, x in np.ndindex(5, 5)) / 25
    assert [float(likeness(looks(first), looks(x))) for x in (last, noisy, blurred)] == [1, 0, 0]
