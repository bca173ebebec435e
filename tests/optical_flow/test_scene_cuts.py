"""Which pairs the learner takes for cuts, and which for noise."""

import numpy as np
import pytest

import optical_flow as of


def picture(seed, size=(200, 120)):
    return next(of.translation_stream(size=size, seed=seed)).image / 255


def noisy(images, noise=0.02):
    return (images + np.random.default_rng(0).normal(0, noise, np.shape(images))).clip(0, 1)


def findings(images, **options):
    """Each pair's flow, and whether it is a cut."""
    learner = of.FlowLearner("cpu", **options)
    steps = [(learner.step(image, learn=False), learner.scene_cut) for image in images]
    return map(np.array, zip(*steps[1:], strict=True))


def test_a_subtitle_that_stays_does_not_hide_a_cut():
    frames = np.array([picture(1), picture(2)])
    frames[:, 100:112, 40:160] = np.arange(120) // 6 % 2
    _, cuts = findings(frames)
    assert cuts.all()


@pytest.mark.parametrize("turned", [False, True])
def test_black_bars_do_not_hide_a_cut_or_make_one(turned):
    frames = np.array([picture(1), np.roll(picture(1), 3, axis=1), picture(2), picture(3)])
    frames[:, :35] = frames[:, -35:] = 0
    _, cuts = findings(frames.transpose(0, 2, 1) if turned else frames)
    assert cuts.tolist() == [False, True, True]


def test_cuts_are_found_in_tiny_frames():
    _, cuts = findings(picture(seed, (24, 24)) for seed in range(13))
    assert cuts.sum() >= 11


def test_noisy_motion_in_tiny_frames_is_no_cut():
    stream = of.translation_stream((0.6, -0.4), frames=60, size=(16, 16), noise=0.06)
    flows, cuts = findings(frame.image for frame in stream)
    assert not cuts.any()
    assert np.linalg.norm(flows - (0.6, -0.4), axis=-1).mean() < 0.8 * np.hypot(0.6, 0.4)


@pytest.mark.parametrize("method", ["exponential_euler", "imex_euler"])
def test_noise_on_a_blank_wall_in_changing_light_has_no_flow_and_no_cut(method):
    walls = np.ones((4, 96, 128)) * np.array([0.5, 0.5, 0.52, 0.49])[:, None, None]
    flows, cuts = findings(noisy(walls, 0.01), method=method)
    assert not cuts.any()
    assert not flows.any()


def test_a_small_object_before_a_blank_wall_is_followed():
    frames = np.full((2, 192, 256), 0.7)
    frames[0, 90:106, 100:116] = frames[1, 90:106, 103:119] = picture(0)[:16, :16] / 2
    (flow,), cuts = findings(noisy(frames))
    assert not cuts.any()
    np.testing.assert_allclose(flow[94:102, 104:112].mean(axis=(0, 1)), (3, 0), atol=0.5)


@pytest.mark.parametrize("contrast", [0.1, 1])
def test_a_dim_scene_is_followed_through_noise(contrast):
    frames = np.array([picture(0)[:, 4:], picture(0)[:, :-4]])
    (flow,), cuts = findings(noisy(0.3 + contrast * (frames - 0.5)))
    assert not cuts.any()
    np.testing.assert_allclose(flow.mean(axis=(0, 1)), (4, 0), atol=0.5)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_a_grating_is_not_taken_for_bars(noise):
    rows = np.arange(96)[:, None] + np.zeros(128)
    frames = np.array([0.5 + 0.2 * np.sin((rows - shift) / 6) for shift in (0, 2)])
    (flow,), cuts = findings(noisy(frames, noise))
    assert not cuts.any()
    assert flow[..., 1].mean() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("ground", [0.8, 0.4])
def test_a_fast_ball_in_a_clean_drawing_is_no_cut(ground):
    rows, columns = np.mgrid[:240, :320]
    balls = [np.hypot(columns - 60 - 20 * k, rows - 100) < 8 for k in range(3)]
    _, cuts = findings(np.where(rows > 160, ground, 0.8) - 0.6 * ball for ball in balls)
    assert not cuts.any()


def test_clean_motion_in_the_tiniest_frames_is_followed():
    flows, _ = findings(picture(0)[:8, 9 - k : 17 - k] for k in range(3))
    np.testing.assert_allclose(flows.mean(axis=(0, 1, 2)), (1, 0), atol=0.3)
