"""Scoring the case study's learner frozen, and the settings that learn flow."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import optical_flow as of
from optical_flow.paper import frozen, parts, tile
from optical_flow.paper.experiment.results import Results
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.experiment.study import Study
from optical_flow.paper.least_squares import LeastSquaresFlow

SCENE = of.TileScene(size=56, tile=36, leg=16, laps=2, seed=7)
RECOMMENDED = of.PaperConfig.recommended()


def worst(errors):
    return np.nanmax(list(errors.values()), axis=0)


def test_an_unseen_clip_has_another_texture_and_moves_as_its_truth_says():
    first, second = tile.unseen_clip(SCENE, (0.6, -0.3), 1)
    seen, moved = list(of.tile_stream(SCENE))[:2]
    still, other = tile.unseen_clip(SCENE, (0, 0), 1)
    assert abs(np.corrcoef(seen.image[moved.valid], still.image[other.valid])[0, 1]) < 0.5
    inside = np.s_[18:38, 18:38]
    flow = of.horn_schunck(first.image[inside], second.image[inside])
    assert of.endpoint_error(flow, second.flow[inside]) < 0.03


@pytest.mark.parametrize("c", [1e3, 10.0])
def test_a_network_that_has_learned_one_direction_is_found_out(c):
    downward = nn.Conv2d(2, 2, 1)
    nn.init.zeros_(downward.weight)
    downward.bias.data = torch.tensor([0.0, 20.0])  # pixels a second
    errors = of.frozen_errors(of.PaperLearner(downward, config=RECOMMENDED.replace(c=c)), SCENE)
    expected = {"down": (0, 0), "left": (90, 2**0.5), "up": (180, 2), "still": (math.nan, 1)}
    for name, error in expected.items():
        np.testing.assert_allclose(errors[name], error, atol=2e-3)
    assert errors["up-left"].angle == pytest.approx(135)


def test_scoring_leaves_the_learner_as_it_was():
    network = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    learner = of.PaperLearner(network, device="cpu")
    for frame in tile.unseen_clip(SCENE, (1, 0), 2):
        learner.step(frame.image)
    before = learner.state_dict()
    of.frozen_errors(learner, SCENE)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    assert network.training
    with pytest.raises(ValueError, match="speed must be positive"):
        of.frozen_errors(learner, SCENE, speed=0)


def test_the_recommended_settings_learn_flow_from_random_weights():
    learner = of.PaperLearner(config=RECOMMENDED, device="cpu")
    assert worst(of.frozen_errors(learner, SCENE))[1] > 0.75
    results = Study(learner, Source.of(SCENE)).run()
    assert results.learned.keys() == frozen.MOTIONS.keys()
    for speed in (0.5, 1.0, 2.0):
        errors = of.frozen_errors(learner, replace(SCENE, seed=8), speed)
        assert (worst(errors) < (10, 0.25 * speed)).all()
        assert errors["still"].endpoint_error < 0.05
    assert max(later.angle for _, later in results.forgetting()) < 10


@pytest.mark.parametrize(
    "changes", [{"costate": "receding_horizon"}, {"method": "exponential_euler"}]
)
def test_the_recommended_settings_learn_with_other_parts(changes):
    learner = of.PaperLearner(config=RECOMMENDED.replace(**changes), device="cpu")
    for frame in of.tile_stream(replace(SCENE, laps=1)):
        learner.step(frame.image)
    assert worst(of.frozen_errors(learner, SCENE))[0] < 15


def test_a_blur_and_its_derivative_make_the_network_exact_at_any_size():
    network, blur = LeastSquaresFlow(interval=0.5), torch.tensor([1.0, 4, 6, 4, 1]) / 16
    network.temporal.data[:] = torch.outer(blur, blur)
    network.spatial.data[:] = torch.outer(blur, torch.tensor([-1.0, -2, 0, 2, 1]) / 8)
    y, x = torch.meshgrid(torch.arange(41.0), torch.arange(46.0), indexing="ij")
    last, now = (((x - 0.6 * k) / 5).sin() + ((y + 0.9 * k) / 6).cos() for k in (0, 1))
    flow = network(torch.stack([now, (now - last) / 0.5])[None])[0].detach()
    assert flow.shape == (2, 41, 46)
    np.testing.assert_allclose(flow[:, 20, 22], (1.2, -1.8), rtol=0.02)


def test_the_network_treats_both_axes_alike_with_any_weights():
    torch.manual_seed(0)
    network, inputs = LeastSquaresFlow(interval=1.0), torch.rand(1, 2, 9, 14)
    torch.testing.assert_close(network(inputs.mT), network(inputs).flip(1).mT)


def test_a_growing_mass_shortens_the_steps_as_one_over_the_time():
    control, weights = parts.weight_control(RECOMMENDED, 1), torch.zeros(1, dtype=torch.float64)
    memory = control.init(weights)
    for n in range(1, 30):
        moved, memory = control.update(memory, weights, torch.ones_like, 0.05)
        expected = RECOMMENDED.rate / (1 + RECOMMENDED.mass_growth * n * 0.05)
        assert -float(moved) == pytest.approx(expected)


def test_forgetting_is_counted_from_the_end_of_a_directions_last_side():
    errors = {k: dict.fromkeys(tile.DIRECTIONS, k) for k in range(8, 200, 8)}
    pairs = Results({}, {}, SCENE, errors).forgetting()
    assert pairs[:7] == [(16, 72), *((80, k) for k in range(88, 129, 8))]
    assert pairs[-7:] == [(64, k) for k in range(72, 128, 8)]
