"""The named generated streams. The shipped weights have seen none of them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from optical_flow.evaluation.scenes import Scene
from optical_flow.imaging.frames import Frame
from optical_flow.synthetic.streams import layered_stream

_grey = partial(layered_stream, frames=40)
_color = partial(_grey, color=True)
_large = partial(_color, frames=8, size=(384, 320))

STREAMS: dict[str, partial[Iterator[Frame]]] = {
    "slow": partial(_grey, speed=1.5, seed=1),
    "default": partial(_grey, seed=2),
    "fast": partial(_grey, speed=7.0, seed=3),
    "noisy": partial(_grey, speed=2.0, noise=0.03, seed=4),
    "shaky": partial(_grey, speed=2.0, shake=1.0, seed=5),
    "color": partial(_color, seed=6),
    "cells": partial(_color, texture="cells", seed=7),
    "dots": partial(_color, texture="dots", speed=3.0, seed=8),
    "lighting": partial(_color, exposure=0.08, shadows=0.4, seed=9),
    "large": partial(_large, speed=70.0, seed=10),
    "jolts": partial(_large, shake=40.0, seed=13),
    "new-noise": partial(_color, texture="weave", speed=2.0, noise=0.05, seed=12),
}
"""The generated streams by name: each is `layered_stream` with settings that a call may replace.

They have 40 frames of 128×128, but for the last two. Pixels that leave the frame are not scored.

- "slow", "default" and "fast" are grey, and shapes move about 1.5, 4 and 7 pixels a frame.
- "noisy" is grey with sensor noise of 0.03, and "shaky" with camera shake of a pixel.
- "color" is "default" in RGB. "cells" has nearly flat patches, and "dots" stripes with dots.
- "lighting" has moving shadows, and a gain and an offset that change at each frame.
- "new-noise" has a woven texture, and sensor noise of 0.05.
- "large" and "jolts" have 8 frames of 384×320. Shapes, or the whole frame, move up to 100 pixels.

>>> from optical_flow.evaluation import STREAMS
>>> len(list(STREAMS["slow"](frames=2)))
2
"""


def generated_scene(name: str, **settings: Any) -> Scene:
    """The stream with this `name` in `STREAMS`, as a scene. `settings` are `layered_stream`'s.

    >>> from optical_flow.evaluation import generated_scene
    >>> generated_scene("slow", frames=3).label
    'generated/slow'
    """
    if name not in STREAMS:
        raise ValueError(f"The generated streams are {', '.join(STREAMS)}; not {name!r}.")
    return Scene("generated", name, partial(STREAMS[name], **settings))
