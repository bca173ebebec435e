"""Random pictures and silhouettes, from which the training clips are built."""

import cv2
import numpy as np

SIZE = 384


def picture(rng: np.random.Generator) -> np.ndarray:
    """(SIZE, SIZE, 3) with mean 0 and variance 1: flat shapes or panels, under an uneven grain."""
    kind = rng.choice(3, p=[0.55, 0.15, 0.3])
    if kind == 0:
        base = _dead_leaves(rng)
    elif kind == 1:
        base = _panels(rng)
    else:
        base = _colored_noise(rng, rng.uniform(1.0, 2.2))
    unevenness = np.exp(rng.uniform(0, 1.5) * _noise(rng, 2.5).clip(-3, 1))[..., None]
    grain = _colored_noise(rng, rng.uniform(0.3, 1.5)) * unevenness
    image = _standard(base) + np.exp(rng.uniform(-3.5, 0.3)) * grain
    image += rng.uniform(0, 0.7) * _colored_noise(rng, 2.5)
    return _standard(cv2.GaussianBlur(image.astype(np.float32), (0, 0), rng.uniform(0.5, 1.1)))


def silhouette(rng: np.random.Generator) -> np.ndarray:
    """(SIZE, SIZE) in [0, 1], clear at its edges: a polygon, blob, tree or cloud of leaves."""
    mask = np.zeros((SIZE, SIZE), np.uint8)
    middle = np.full(2, SIZE / 2)
    distance = np.hypot(*(np.indices(mask.shape) - SIZE / 2)) / (SIZE / 2)
    kind = rng.choice(4, p=[0.4, 0.3, 0.2, 0.1])
    if kind == 0:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 10)))
        radii = rng.uniform(0.4, 0.95, len(angles)) * SIZE / 2
        corners = middle + (radii * np.array([np.cos(angles), np.sin(angles)])).T
        cv2.fillPoly(mask, [corners.astype(np.int32)], 255)
    elif kind == 1:
        mask[rng.uniform(0.1, 0.4) * _noise(rng, rng.uniform(1.8, 3)) + 0.6 > distance] = 255
    elif kind == 2:
        joints = [middle]
        for _ in range(rng.integers(3, 25)):
            start = joints[rng.integers(len(joints))]
            joints.append((start + rng.normal(0, 70, 2)).clip(30, SIZE - 30))
            width = int(np.exp(rng.uniform(1, 3.8)))
            cv2.line(mask, start.astype(int).tolist(), joints[-1].astype(int).tolist(), 255, width)
    else:
        mask[_noise(rng, rng.uniform(1.3, 1.8), blur=2.5) > 2 * distance - 1] = 255
    mask[distance > 0.97] = 0
    return cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), 0.7)


def _standard(image: np.ndarray) -> np.ndarray:
    return (image - image.mean(axis=(0, 1))) / image.std()


def _noise(rng: np.random.Generator, slope: float, blur: float = 0.0) -> np.ndarray:
    """Noise whose amplitude falls as frequency^−slope, and faster along one axis."""
    stretch = np.exp(rng.normal(0, 0.5))
    frequency = np.hypot(np.fft.fftfreq(SIZE)[:, None] * stretch, np.fft.rfftfreq(SIZE) / stretch)
    amplitude = np.exp(-2 * (np.pi * blur * frequency) ** 2) / (frequency + 0.005) ** slope
    phases = np.exp(2j * np.pi * rng.random(frequency.shape, np.float32))
    return _standard(np.fft.irfft2(amplitude * phases))


def _colored_noise(rng: np.random.Generator, slope: float) -> np.ndarray:
    tint = rng.normal(0, 0.3, 3)
    return _noise(rng, slope)[..., None] + _noise(rng, slope + 0.3)[..., None] * tint


def _shade(rng: np.random.Generator) -> list[float]:
    return (rng.uniform(50, 205) + rng.normal(0, 20, 3)).tolist()


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Overlapping shapes with sizes from a power law, as in Lee, Mumford and Huang (IJCV, 2001)."""
    image = np.full((SIZE, SIZE, 3), 128, np.uint8)
    smallest, slenderness, boxes = np.exp(rng.uniform(0.7, 3)), rng.uniform(0, 2.5), rng.random()
    for _ in range(min(3000, int(1.5e4 / smallest**1.5))):
        length = min(2 * smallest / rng.random() ** 0.6, SIZE / 2)
        sides = (length, max(1, length * np.exp(-slenderness * rng.random())))
        shape = (rng.uniform(0, SIZE, 2).tolist(), sides, rng.uniform(0, 180))
        if rng.random() < boxes:
            corners = cv2.boxPoints(shape).astype(np.int32)
            cv2.fillConvexPoly(image, corners, _shade(rng), cv2.LINE_AA)
        else:
            cv2.ellipse(image, shape, _shade(rng), -1, cv2.LINE_AA)
    return image.astype(np.float32)


def _panels(rng: np.random.Generator) -> np.ndarray:
    """Walls with rows of windows, whose straight and repeated edges leave the motion ambiguous."""
    image = np.full((SIZE, SIZE, 3), 128, np.float32)
    for _ in range(rng.integers(8, 30)):
        (top, left), (height, width) = rng.integers(0, SIZE - 30, 2), rng.integers(30, 220, 2)
        wall = image[top : top + height, left : left + width]
        wall[:] = _shade(rng)
        rows, columns = (
            np.arange(n) / rng.uniform(6, 40) % 1 < rng.uniform(0.2, 1.2) for n in wall.shape[:2]
        )
        wall[rows[:, None] & columns] += rng.normal(0, 35)
    return image
