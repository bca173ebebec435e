"""Flow fields as numpy arrays: their shape, their error and their colours."""

import numpy as np

# The Middlebury wheel: its six primary and secondary hues, and the steps from each to the next.
_HUES = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1)])
_STEPS = (15, 6, 4, 11, 13, 6)
_WHEEL = np.array(
    [
        255 * hue + (following - hue) * (255 * step // steps)
        for hue, following, steps in zip(_HUES, np.roll(_HUES, -1, axis=0), _STEPS, strict=True)
        for step in range(steps)
    ],
    dtype=np.float32,
)
_SLOPE = np.roll(_WHEEL, -1, axis=0) - _WHEEL


def as_flow(flow: np.ndarray) -> np.ndarray:
    """`flow` as (H, W, 2) float32, or a ValueError."""
    flow = np.asarray(flow, dtype=np.float32)
    if flow.ndim != 3 or flow.shape[-1] != 2 or flow.size == 0:
        raise ValueError(f"Flow has shape (H, W, 2), not {flow.shape}.")
    return flow


def speed(flow: np.ndarray) -> np.ndarray:
    """The (H, W) length of each vector."""
    flow = as_flow(flow)
    return np.sqrt(np.square(flow[..., 0]) + np.square(flow[..., 1]))


def endpoint_error(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """The mean of ‖flow − truth‖ in pixels, where `valid` is set and the truth is finite."""
    flow, truth = _scored(flow, truth, valid)
    return float(speed(flow - truth).mean(dtype=np.float64))


def angular_error(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """The mean angle in degrees between the vectors (u, v, 1), where `endpoint_error` scores.

    This is Middlebury's measure (Barron, Fleet and Beauchemin, IJCV 12(1), 1994).
    """
    (u, v), (true_u, true_v) = (field[0].T.astype(float) for field in _scored(flow, truth, valid))
    # From ‖a × b‖ and a·b, since the arc cosine loses small angles.
    cross = np.hypot(np.hypot(u - true_u, v - true_v), u * true_v - v * true_u)
    return float(np.degrees(np.arctan2(cross, 1 + u * true_u + v * true_v).mean()))


def direction_error(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """The mean angle in degrees between the vectors (u, v), where `endpoint_error` scores.

    A zero vector has no direction, and counts as 90°, which is what a random one scores.
    """
    found, true = (field.astype(float) @ (1, 1j) for field in _scored(flow, truth, valid))
    turn = found * true.conj()
    return float(np.where(turn == 0, 90, np.abs(np.angle(turn, deg=True))).mean())


def scored_pixels(truth: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """(H, W): where `valid` is set and the truth is finite."""
    known = np.isfinite(speed(truth))
    if valid is not None and np.shape(valid) != known.shape:
        raise ValueError(f"The mask is {np.shape(valid)} but the flow is {np.shape(truth)}.")
    return known if valid is None else known & np.asarray(valid, dtype=bool)


def _scored(
    flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Both fields at the pixels that count, as (1, N, 2)."""
    flow, truth = as_flow(flow), as_flow(truth)
    if flow.shape != truth.shape:
        raise ValueError(f"The flow is {flow.shape} but the truth is {truth.shape}.")
    scored = scored_pixels(truth, valid)
    if not scored.any():
        raise ValueError("No pixel has a valid truth to score against.")
    return flow[scored][None], truth[scored][None]


def flow_to_color(flow: np.ndarray, max_speed: float | None = None) -> np.ndarray:
    """An (H, W, 3) uint8 RGB picture: hue gives direction, and saturation speed.

    Zero is white and `max_speed`, by default the field's largest, is fully saturated. Faster
    vectors are dimmed and unknown ones are black (Baker et al., IJCV 92(1), 2011).
    """
    flow = as_flow(flow)
    radius = speed(flow)
    unknown = ~np.isfinite(radius)
    radius[unknown] = 0
    if max_speed is None:
        max_speed = float(radius.max()) or 1.0
    elif not max_speed > 0:
        raise ValueError(f"max_speed must be positive, not {max_speed}.")
    radius /= max_speed

    turn = np.arctan2(flow[..., 1], flow[..., 0]) / (2 * np.pi)
    turn[unknown] = 0
    position = (turn - np.floor(turn)) * (len(_WHEEL) - 1)
    below = np.floor(position)
    index = below.astype(np.intp)
    hue = _WHEEL.take(index, axis=0) + (position - below)[..., None] * _SLOPE.take(index, axis=0)
    picture = 255 - radius[..., None] * (255 - hue)
    picture[radius > 1] = 0.75 * hue[radius > 1]
    picture[unknown] = 0
    return picture.astype(np.uint8)
