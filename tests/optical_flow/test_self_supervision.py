"""What the estimator learns from: the generated clips, and the training pairs that it makes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import optical_flow as of
from optical_flow.cli import app
from optical_flow.imaging import filters, warping
from optical_flow.imaging.brightness import luma_chroma
from optical_flow.learner.training_pairs.collage import collage
from optical_flow.synthetic import clips


def mismatch(first, second, flow, hidden):
    errors = (warping.warp(second, flow) - first).abs()[:, :1]
    return errors[~hidden].median()


def assert_true_flow(*pair, flow, hidden):
    """It explains the second frame better than any flow half a pixel away."""
    pair = [image - filters.box(image, 2) for image in pair]  # the light may change
    best = mismatch(*pair, flow, hidden)
    for offset in filters.AXES:
        assert best < mismatch(*pair, flow + torch.tensor(offset).view(2, 1, 1) / 2, hidden)


def training_pair(number, noise=0.0, size=(128, 128)):
    stream = of.translation_stream((2.0, -1.0), frames=2, size=size, noise=noise)
    first, second = (luma_chroma(frame.image, torch.device("cpu")) for frame in stream)
    residual = (second.roll((1, -2), (2, 3)) - first) * (noise > 0)
    return collage(first, residual, torch.tensor(number))


@pytest.mark.parametrize(("number", "size"), [(1, (128, 128)), (2, (30, 20)), (10**9, (300, 96))])
def test_a_training_pair_s_flow_is_true(number, size):
    made = training_pair(number, size=size)
    assert_true_flow(made.first, made.second, flow=made.flow, hidden=made.hidden)


def test_a_training_pair_has_the_noise_of_the_video():
    pairs = [training_pair(number, noise=0.1) for number in range(1, 6)]
    # Two frames' noise, the second's thinned by interpolation, and a normal law's median size.
    expected = 0.1 * np.sqrt(1 + 4 / 9) * 0.6745
    found = np.median([mismatch(x.first, x.second, x.flow, x.hidden) for x in pairs])
    assert found == pytest.approx(expected, rel=0.3)


def test_the_previous_flow_is_near_the_answer_but_is_seldom_it():
    told = [made for number in range(1, 41) if (made := training_pair(number)).previous.any()]
    misses = [(made.previous - made.flow).norm(dim=1).median() for made in told]
    assert 0.02 < np.percentile(misses, 20) < 0.2
    assert max(misses) > 1


def test_training_pairs_range_from_slow_to_fast():
    speeds = [float(training_pair(k).flow.norm(dim=1).mean()) for k in range(1, 41)]
    assert min(speeds) < 0.7
    assert max(speeds) > 12


def test_a_clip_s_flow_is_true(monkeypatch):
    monkeypatch.setattr(clips, "photograph", lambda rng, images, flows: images)
    studio = clips.Studio(np.random.default_rng(0), 2)
    for _ in range(5):
        clip = studio.film(64, 96)
        for n in range(clips.FRAMES - 1):
            pair = clip.images[n : n + 2, None]
            assert_true_flow(*pair, flow=clip.flows[n, None], hidden=clip.hidden[n, None])


def test_pretraining_is_repeatable_and_overwrites_nothing(tmp_path):
    def pretrain(name):
        return CliRunner().invoke(app, ["pretrain", str(tmp_path / name), "--steps", "2"])

    assert pretrain("a").exit_code == pretrain("b").exit_code == 0
    made, again = load_file(tmp_path / "a"), load_file(tmp_path / "b")
    assert made.keys() == load_file(Path(of.__file__).with_name("weights.safetensors")).keys()
    assert all(torch.equal(made[name], again[name]) for name in made)
    assert made["fine.refiner.network.head.weight"].any()  # it starts at zero
    loaded = of.FlowLearner.load(tmp_path / "a", "cpu").model.cascade.state_dict()
    assert all(torch.equal(made[name], loaded[name]) for name in made)
    refusal = pretrain("a")
    assert refusal.exit_code == 1
    assert "already exists" in refusal.output
