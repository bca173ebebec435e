"""A named video with a truth."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from optical_flow.imaging.frames import Frame


@dataclass(frozen=True)
class Scene:
    """Calling `frames` reads the video afresh. Those of its frames that have a flow are scored."""

    dataset: str
    name: str
    frames: Callable[[], Iterable[Frame]]

    @property
    def label(self) -> str:
        """The data set and the name, on one line whatever the name holds."""
        return "".join(c if c.isprintable() else "?" for c in f"{self.dataset}/{self.name}")
