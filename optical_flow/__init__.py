"""Optical flow, learned online from the video itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optical_flow.fields import endpoint_error, flow_to_color
from optical_flow.frames import Frame
from optical_flow.io import (
    VideoError,
    VideoInfo,
    VideoWriter,
    read_flo,
    read_video,
    video_info,
    write_flo,
)
from optical_flow.streams import layered_stream, translation_stream

if TYPE_CHECKING:
    from optical_flow.learner import FlowConfig, FlowLearner

__all__ = [
    "FlowConfig",
    "FlowLearner",
    "Frame",
    "VideoError",
    "VideoInfo",
    "VideoWriter",
    "endpoint_error",
    "flow_to_color",
    "layered_stream",
    "read_flo",
    "read_video",
    "translation_stream",
    "video_info",
    "write_flo",
]


def __getattr__(name: str) -> Any:
    """Load the learner, and torch with it, on first use. Files and streams need neither."""
    if name in ("FlowConfig", "FlowLearner"):
        return getattr(import_module("optical_flow.learner"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
