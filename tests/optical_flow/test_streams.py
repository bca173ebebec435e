from itertools import pairwise

import numpy as np
import pytest
from scipy.ndimage import binary_dilation, binary_erosion, map_coordinates

import optical_flow as of


def test_a_whole_pixel_translation_shifts_the_image():
    first, second = of.translation_stream((3, -2), frames=2, size=(40, 30))
    assert first.flow is None
    assert first.image.shape == (30, 40)
    np.testing.assert_allclose(second.flow, np.broadcast_to((3, -2), (30, 40, 2)), atol=1e-6)
    assert np.array_equal(second.image[:-2, 3:], first.image[2:, :-3])
    assert second.valid[2:, :-3].all()
    assert second.valid.sum() == 28 * 37


def residual(before, after, flow):
    """|after(x + flow) − before(x)| in grey levels, by scipy's interpolation."""
    first, second = (np.atleast_3d(frame.image).mean(axis=-1) for frame in (before, after))
    where = np.indices(first.shape) + flow.transpose(2, 0, 1)[::-1]
    return np.abs(map_coordinates(second, where, mode="nearest") - first)


@pytest.mark.parametrize("texture", ["clouds", "dots", "weave"])
def test_the_true_flow_of_a_layered_scene_explains_the_next_frame(texture):
    frames = of.layered_stream(
        frames=4, size=(96, 64), texture=texture, color=True, shake=1.0, noise=0, flicker=0
    )
    for before, after in pairwise(frames):
        assert after.image.shape == (64, 96, 3)
        errors = [
            np.median(residual(before, after, after.flow + bias)[after.valid])
            for bias in (0, 0.25, -0.25)
        ]
        assert errors[0] < 0.6 * min(errors[1:])
        assert after.flow.std(axis=(0, 1)).max() > 0.5


def test_the_occluded_pixels_are_those_that_the_true_flow_does_not_explain():
    before, after = of.layered_stream(frames=2, speed=12, noise=0, flicker=0)
    error = residual(before, after, after.flow)
    assert after.occluded[~after.valid].all()
    assert np.median(error[after.occluded & after.valid]) > 10
    seen = ~binary_dilation(after.occluded, iterations=2)
    assert not binary_erosion(seen & (error > 5), np.ones((3, 3))).any()


def test_lighting_changes_the_images_and_not_the_motion():
    still = {"frames": 200, "size": (32, 32), "speed": 0, "noise": 0, "flicker": 0}
    plain = next(of.layered_stream(**still)).image.astype(float)
    gains = [frame.image.std() / plain.std() for frame in of.layered_stream(**still, exposure=0.1)]
    assert np.log(gains).std() == pytest.approx(0.1, rel=0.15)

    (_, lit), (_, shaded) = (
        of.layered_stream(frames=2, size=(256, 256), noise=0, shadows=depth) for depth in (0, 0.5)
    )
    light = (shaded.image / lit.image.clip(1))[(lit.image > 100) & (lit.image < 255)]
    assert (light.min(), light.max()) == pytest.approx((0.5, 1), abs=0.02)
    assert np.array_equal(lit.flow, shaded.flow)


@pytest.mark.parametrize(
    "bad", [{"size": (0, 8)}, {"texture": "wood"}, {"noise": -1}, {"speed": np.nan}, {"shadows": 2}]
)
def test_a_bad_setting_is_named_at_once(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        of.layered_stream(**bad)


def test_the_seed_decides_the_stream():
    first, again, other = (next(of.layered_stream(seed=seed)).image for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
