"""Video and flow files."""

from optical_flow.io.decoding.source import VideoError, VideoInfo
from optical_flow.io.flo import read_flo, write_flo
from optical_flow.io.kitti import read_kitti, write_kitti
from optical_flow.io.video import read_video, video_info
from optical_flow.io.video_writer import VideoWriter

__all__ = [
    "VideoError",
    "VideoInfo",
    "VideoWriter",
    "read_flo",
    "read_kitti",
    "read_video",
    "video_info",
    "write_flo",
    "write_kitti",
]
