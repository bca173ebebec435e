"""The paper's stream: a tile that goes round a square on a black background."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from optcontrol.arguments import unknown
from optical_flow.imaging.frames import Frame

_FRAME_RATE = 20
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))  # down, right, up, left


@dataclass(frozen=True)
class TileScene:
    """A square `tile` in a frame of side `size`, that moves a pixel a frame and turns every `leg`.

    The paper does not give its texture. This one is white noise, blurred over `grain` pixels and
    stretched from black to white.
    """

    size: int = 256
    tile: int = 150
    leg: int = 100
    laps: int = 3
    grain: float = 3.0
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.tile - 1, self.leg, self.laps) < 1 or not 0 <= self.grain <= self.size:
            raise ValueError(
                f"A scene needs tile ≥ 2, leg ≥ 1, laps ≥ 1 and 0 ≤ grain ≤ size, not {self}."
            )
        if self.tile + self.leg > self.size:
            raise ValueError(
                f"A tile of {self.tile} pixels cannot move by {self.leg} within {self.size}."
            )

    @property
    def lap(self) -> int:
        """The frames in a lap."""
        return len(_DIRECTIONS) * self.leg

    @property
    def frames(self) -> int:
        return self.laps * self.lap


PRESETS = {"paper": TileScene(), "small": TileScene(size=80, tile=47, leg=32)}
"""In both, the tile has the same speed and grain, and covers 0.34 of the frame."""


def tile_stream(scene: TileScene | str = "paper") -> Iterator[Frame]:
    """The frames of a scene, or of the preset "paper" or "small". `valid` marks the tile."""
    return _film(preset(scene) if isinstance(scene, str) else scene)


def preset(name: str) -> TileScene:
    if name not in PRESETS:
        raise ValueError(unknown("preset", name, PRESETS))
    return PRESETS[name]


def _film(scene: TileScene) -> Iterator[Frame]:
    from scipy.ndimage import gaussian_filter

    noise = np.random.default_rng(scene.seed).standard_normal((scene.tile, scene.tile))
    texture = gaussian_filter(noise, scene.grain, mode="wrap")
    texture = np.rint(255 * (texture - texture.min()) / np.ptp(texture))
    x = y = (scene.size - scene.tile - scene.leg) // 2
    flow = valid = None
    for n in range(scene.frames):
        covered = np.s_[y : y + scene.tile, x : x + scene.tile]
        image = np.zeros((scene.size, scene.size), np.uint8)
        image[covered] = texture
        yield Frame(image, n / _FRAME_RATE, flow, valid)
        u, v = _DIRECTIONS[n // scene.leg % len(_DIRECTIONS)]
        flow, valid = np.zeros((*image.shape, 2), np.float32), np.zeros(image.shape, bool)
        flow[covered], valid[covered] = (u, v), True
        x, y = x + u, y + v
