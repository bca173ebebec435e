"""Flow fields as numpy arrays: their shape and their error."""

import numpy as np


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
    """The mean of ‖flow − truth‖ in pixels, where `valid` is set and the truth is finite.

    >>> of.endpoint_error(np.zeros((1, 1, 2)), np.array([[[3.0, 4.0]]]))
    5.0
    """
    flow, truth = _scored(flow, truth, valid)
    return float(speed(flow - truth).mean(dtype=np.float64))


def angular_error(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """The mean angle in degrees between the vectors (u, v, 1), where `endpoint_error` scores.

    This is Middlebury's measure (Barron, Fleet and Beauchemin, IJCV 12(1), 1994).

    Args:
        flow, truth, valid: As for `endpoint_error`.

    >>> round(of.angular_error(np.zeros((1, 1, 2)), np.array([[[1.0, 0.0]]])), 3)
    45.0
    """
    (u, v), (true_u, true_v) = (field[0].T.astype(float) for field in _scored(flow, truth, valid))
    # From ‖a × b‖ and a·b, since the arc cosine loses small angles.
    cross = np.hypot(np.hypot(u - true_u, v - true_v), u * true_v - v * true_u)
    return float(np.degrees(np.arctan2(cross, 1 + u * true_u + v * true_v).mean()))


def direction_error(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """The mean angle in degrees between the vectors (u, v), where `endpoint_error` scores.

    A zero vector has no direction, and counts as 90°, which is what a random one scores.

    Args:
        flow, truth, valid: As for `endpoint_error`.

    >>> round(of.direction_error(np.array([[[5.0, 5.0]]]), np.array([[[1.0, 0.0]]])), 3)
    45.0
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
    chosen = np.flatnonzero(scored)  # several times as fast as a mask
    return flow.reshape(1, -1, 2).take(chosen, axis=1), truth.reshape(1, -1, 2).take(chosen, axis=1)
