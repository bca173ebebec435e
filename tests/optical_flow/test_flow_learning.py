"""What watching a video does to a FlowLearner, scored frozen on frames that it has not seen."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import optical_flow as of
from optical_flow.imaging.brightness import brightness
from optical_flow.io.checkpoint import read_checkpoint
from optical_flow.learner.appearance import appearance, likeness, variety
from optical_flow.learner.control import OrthogonalVelocity
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.learner.noise import noisiness

EVERY_PAIR = of.FlowConfig(lesson_every=1)


def stream(frames, size=(64, 64), **settings):
    return list(of.layered_stream(frames=frames, size=size, color=True, **settings))


def watch(learner, images, **options):
    learner.reset_state()
    return [learner.step(image, **options) for image in images][1:]


def frozen_error(learner, frames):
    flows = watch(learner, [frame.image for frame in frames], learn=False)
    pairs = zip(flows, frames[1:], strict=True)
    return np.mean([of.endpoint_error(flow, frame.flow, frame.valid) for flow, frame in pairs])


def learned(learner):
    return torch.cat([x.flatten() for x in learner.model.state_dict().values()])


def test_learning_from_scratch_helps_on_another_scene_and_noise_does_not_undo_it():
    learner, other = of.FlowLearner("cpu", pretrained=False), stream(6, (96, 96), seed=1)
    before = frozen_error(learner, other)
    watch(learner, [frame.image for frame in stream(70, (96, 96), seed=11)])
    after = frozen_error(learner, other)
    assert after < 0.9 * before
    watch(learner, poor_video("noisy"))
    assert frozen_error(learner, other) == after


def test_the_shipped_weights_adapt_to_a_noise_that_they_have_not_seen():
    rng = np.random.default_rng(0)
    frames = [
        replace(frame, image=(frame.image / 255 + rng.normal(0, 0.05, (96, 1, 1))).clip(0, 1))
        for frame in stream(60, (96, 96), speed=2.0, seed=3)
    ]
    learner = of.FlowLearner("cpu", config=EVERY_PAIR)
    before = frozen_error(learner, frames[45:])
    watch(learner, [frame.image for frame in frames[:40]])
    assert frozen_error(learner, frames[45:]) < 0.85 * before


def test_the_shipped_weights_learn_from_clean_video_and_only_for_video_like_it():
    frames = stream(60, (96, 96), speed=3.0, texture="dots", noise=0.0, seed=2)
    learner, other = of.FlowLearner("cpu", config=EVERY_PAIR), stream(3, seed=1)
    before, elsewhere = (frozen_error(learner, x) for x in (frames[48:], other))
    watch(learner, [frame.image for frame in frames[:44]])
    assert frozen_error(learner, frames[48:]) < 0.93 * before
    assert frozen_error(learner, other) == elsewhere


def poor_video(kind):
    rng, images = np.random.default_rng(0), np.array([x.image / 255 for x in stream(10, seed=5)])
    page = np.kron(rng.random((60, 32)) > 0.2, np.ones((2, 2)))
    video = {
        "static": images[:1] + rng.normal(0, 0.03, images.shape),
        "dark": 0.05 * images + rng.normal(0, 0.005, images.shape),
        "noisy": images + rng.normal(0, 0.15, images.shape),
        "only noise": rng.random(images.shape),
        "cuts": [np.rot90(image, k // 2) for k, image in enumerate(images)],
        "screen": [page[k // 2 * 9 :][:64] for k in range(10)],
    }[kind]
    return np.rint(255 * np.clip(video, 0, 1)).astype(np.uint8)


@pytest.mark.parametrize("kind", ["static", "dark", "noisy", "only noise", "cuts", "screen"])
def test_poor_video_does_not_harm_the_flow_of_clean_video(kind):
    """At ten times the usual rate, which takes the weights as far as a long video does."""
    learner, clean = of.FlowLearner("cpu", config=replace(EVERY_PAIR, mass=40)), stream(4, seed=1)
    before = frozen_error(learner, clean)
    watch(learner, poor_video(kind))
    assert frozen_error(learner, clean) < 1.03 * before


@pytest.mark.parametrize("velocity", [(0, 0), (2, -1)])
def test_uniform_motion_does_not_harm_varied_motion_that_looks_the_same(velocity):
    varied = list(of.layered_stream(frames=4, size=(64, 64), seed=4))
    learner = of.FlowLearner("cpu", config=replace(EVERY_PAIR, mass=40))
    before, rng = frozen_error(learner, varied), np.random.default_rng(0)
    pan = (np.roll(varied[0].image / 255, np.multiply(velocity, k), (1, 0)) for k in range(9))
    watch(learner, [(image + rng.normal(0, 0.003, image.shape)).clip(0, 1) for image in pan])
    assert learner.model.averaged[1] > 0
    assert frozen_error(learner, varied) == before


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("case", ["cut", "repeated frame", "frozen"])
def test_some_pairs_teach_nothing_even_in_the_midst_of_learning(case, pretrained):
    images = [frame.image for frame in stream(6, noise=0.04)]
    learner = of.FlowLearner("cpu", config=EVERY_PAIR, pretrained=pretrained)
    start = learned(learner)
    watch(learner, images[:5])
    before = learned(learner)
    image = {"cut": stream(1, seed=9)[0].image, "repeated frame": images[4], "frozen": images[5]}
    learner.step(image[case], learn=case != "frozen")
    assert torch.equal(learned(learner), before)
    assert not torch.equal(before, start)


def test_both_ways_to_step_learn_alike_as_the_window_moves():
    one, other = (of.FlowLearner("cpu", config=EVERY_PAIR) for _ in range(2))
    for frame in stream(9, (160, 48)):
        one.step(frame.image), other.step_on_device(frame.image)
    assert torch.equal(learned(one), learned(other))
    assert one.model.averaged[1] >= 2


@pytest.mark.parametrize(
    ("noise", "gain", "least", "most"),
    [(0.005, 1, 0, 0), (0.0185, 1, 0.3, 0.7), (0.04, 1, 1, 1), (0.06, 0.1, 1, 1)],
)
def test_noisiness_follows_the_noise_and_not_the_light_or_black_bars(noise, gain, least, most):
    rng = np.random.default_rng(0)
    scene = rng.uniform(0.3, 0.7, (200, 1))
    pair = scene + rng.normal(0, noise, (2, 200, 200)) + np.array([0, 0.1])[:, None, None]
    pair[:, :8] = pair[:, -8:] = 0
    first, second = (brightness(gain * image, torch.device("cpu")) for image in pair)
    along_stripes = torch.tensor([0.5, 0]).view(1, 2, 1, 1).expand(1, 2, 200, 200)
    assert least <= noisiness(first, second, along_stripes) <= most


def test_the_control_moves_each_layer_along_its_gradient_s_polar_factor():
    layers, generator = ((6, 40), (9, 2)), torch.Generator().manual_seed(0)
    gradients = [
        torch.randn(m, n + 1, generator=generator) * torch.logspace(0, -1, m)[:, None] * scale
        for (m, n), scale in zip(layers, (1, 1e-3), strict=True)
    ]
    force = torch.cat([x for g in gradients for x in (g[:, :-1].flatten(), g[:, -1])])
    control, weights = OrthogonalVelocity(layers, mass=1.0), torch.zeros_like(force)
    moved, _ = control.update(control.init(weights), weights, lambda w: force, 1.0)
    parts = moved.split([6 * 40, 6, 9 * 2, 9])
    for gradient, matrix, bias in zip(gradients, parts[::2], parts[1::2], strict=True):
        step = torch.cat([matrix.view(len(bias), -1), bias[:, None]], dim=1)
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        assert torch.cosine_similarity(step.flatten(), -(left @ right).flatten(), dim=0) > 0.95


def test_the_tether_bounds_how_far_any_video_can_take_the_weights():
    weights = home = torch.zeros(4 * 9 + 4)
    control = OrthogonalVelocity(((4, 9),), mass=100.0, home=home, tether=0.1)
    memory, force = control.init(weights), torch.randn(40, generator=torch.Generator())
    for _ in range(200):
        weights, memory = control.update(memory, weights, lambda w: force, 1.0)
    assert weights.square().mean().sqrt() == pytest.approx(0.2 / 100 / 0.1, rel=0.35)


def test_a_learner_of_version_2_keeps_its_weights_and_goes_on_learning(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/run-2-checkpoint-2.zip", tmp_path)
    path = tmp_path / "run/checkpoint.safetensors"
    (stored, facts), learner = read_checkpoint(path), of.FlowLearner.load(path, "cpu")
    assert (facts["learner"], learner.pairs) == (2, facts["pairs"])
    assert (learner.config.mass, learner.config.tether) == pytest.approx((400, 0.01))
    weights = learner.model.cascade.state_dict()
    assert all(torch.equal(x, stored[f"model.cascade.{name}"]) for name, x in weights.items())
    trained = torch.cat([x.flatten() for name, x in weights.items() if "top." not in name])
    assert torch.equal(learner.model.average, trained)
    watch(learner, [frame.image for frame in stream(6, noise=0.05)])
    assert torch.equal(learner.model.home, trained)
    assert not torch.equal(learner.model.average, trained)


def test_a_learner_of_version_3_goes_on_using_what_it_learned_from_noise(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/run-2-flow-learner-3.zip", tmp_path)
    path = tmp_path / "run/checkpoint.safetensors"
    (stored, facts), model = read_checkpoint(path), of.FlowLearner.load(path, "cpu").model
    assert facts["learner"] == 3
    assert stored["state.2"] > 0
    assert torch.equal(model.home, stored["model.home"])
    assert torch.equal(model.average, stored["model.average"])
    pyramid = build_pyramid(stored["last_frame"], stored["last_frame"], 2)
    assert likeness(appearance(*pyramid, variety(stored["state.0"])), model.familiar) == 1
