"""Optical flow, learned online from the video itself."""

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
from optical_flow.learner import FlowConfig, FlowLearner
from optical_flow.streams import layered_stream, translation_stream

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
