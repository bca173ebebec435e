import numpy as np
import pytest

import optical_flow as of
from optical_flow.imaging.baselines import Dis, farneback

CLASSICAL = {
    "horn-schunck": of.horn_schunck,
    "farneback": farneback,
    "dis": lambda first, second: Dis()(first, second),
}


@pytest.mark.parametrize("method", CLASSICAL)
def test_a_baseline_follows_motion_of_many_pixels(method):
    first, second = of.translation_stream((9.5, -6.25), frames=2, size=(121, 97))
    flow = CLASSICAL[method](first.image, second.image)
    assert flow.dtype == np.float32
    assert np.median(np.linalg.norm(flow - second.flow, axis=-1)) < 0.3


@pytest.mark.parametrize("method", CLASSICAL)
@pytest.mark.parametrize("shape", [(1, 1), (7, 9, 3), (16, 16), (13, 300), (300, 13)])
def test_a_baseline_takes_small_thin_and_black_frames(method, shape):
    black = np.zeros(shape, np.uint8)
    assert np.array_equal(CLASSICAL[method](black, black), np.zeros((*shape[:2], 2)))


def test_dis_finds_the_motion_in_a_frame_below_its_own_least_size():
    first, second = of.translation_stream((1, 0), frames=2, size=(200, 11))
    flow = Dis(FinestScale=0)(first.image, second.image)
    assert of.endpoint_error(flow, second.flow) < 0.1


def test_a_warm_start_leaves_the_last_flow_alone():
    a, b, c = (frame.image for frame in of.layered_stream(frames=3, size=(64, 64)))
    warm = Dis(warm=True)
    flow = warm(a, b)
    assert not np.array_equal(warm(b, c), Dis()(b, c))
    assert np.array_equal(flow, Dis()(a, b))


def test_horn_schunck_on_one_level_stays_near_what_moves():
    first, second = np.zeros((2, 96, 96), np.uint8)
    first[8:32, 8:32] = second[8:32, 9:33] = next(of.translation_stream(size=(24, 24))).image
    local = of.horn_schunck(first, second, levels=1, warps=1, iterations=15)
    u, v = local[10:30, 10:30].mean(axis=(0, 1))
    assert abs(v) < 0.2 * u  # one linearisation finds the direction, and too short a vector
    assert not local[-1, -1].any()
    assert of.horn_schunck(first, second)[-1, -1] == pytest.approx((1, 0), abs=0.3)
