from itertools import pairwise

import numpy as np
from scipy.ndimage import map_coordinates

import optical_flow as of


def test_a_whole_pixel_translation_shifts_the_image():
    first, second = of.translation_stream((3, -2), frames=2, size=(40, 30))
    assert first.flow is None
    assert first.image.shape == (30, 40)
    np.testing.assert_allclose(second.flow, np.broadcast_to((3, -2), (30, 40, 2)), atol=1e-6)
    assert np.array_equal(second.image[:-2, 3:], first.image[2:, :-3])
    assert second.valid[2:, :-3].all()
    assert second.valid.sum() == 28 * 37


def test_the_true_flow_of_a_layered_scene_explains_the_next_frame():
    rows, columns = np.mgrid[:64, :96]
    frames = of.layered_stream(frames=5, size=(96, 64), shake=1.0, noise=0, flicker=0)
    for before, after in pairwise(frames):
        errors = []
        for flow in (after.flow, after.flow + 0.25, after.flow - 0.25):
            where = [rows + flow[..., 1], columns + flow[..., 0]]
            warped = map_coordinates(after.image.astype(float), where, mode="nearest")
            errors.append(np.median(np.abs(warped - before.image)[after.valid]))
        assert errors[0] < 0.6 * min(errors[1:])
        assert after.flow.std(axis=(0, 1)).max() > 0.5


def test_the_seed_decides_the_stream():
    first, again, other = (next(of.layered_stream(seed=seed)).image for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
