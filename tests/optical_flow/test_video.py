from contextlib import closing

import numpy as np
import pytest

import optical_flow as of

av = pytest.importorskip("av")


def noise(count, shape=(18, 32, 3), dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(count, *shape), dtype=dtype)


def test_a_lossless_video_of_odd_size_is_read_exactly(make_video):
    images = noise(3, (17, 31, 3))
    path = make_video(images, "name: with a colon.mkv")
    assert np.array_equal([frame.image for frame in of.read_video(path)], images)
    assert of.video_info(path).rate == 25


def test_times_start_at_zero_and_keep_uneven_steps(make_video):
    path = make_video(noise(4), stamps=[50, 51, 55, 56])
    assert [frame.time for frame in of.read_video(path)] == pytest.approx([0, 0.04, 0.2, 0.24])


def test_a_stream_without_time_stamps_gets_even_ones(make_video):
    path = make_video(noise(3), "bare.h264", "libx264", "yuv420p")
    assert [frame.time for frame in of.read_video(path)] == pytest.approx([0, 0.04, 0.08])


@pytest.mark.parametrize(("pixels", "shades"), [("gray10le", 140), ("gray16le", 570)])
def test_more_than_eight_bits_are_kept(make_video, pixels, shades):
    ramp = (20000 + 16 * np.arange(18 * 32, dtype=np.uint16)).reshape(18, 32)
    (frame,) = of.read_video(make_video([ramp], pixels=pixels))
    assert frame.image.dtype == np.uint16
    assert np.abs(frame.image[..., 1] - ramp.astype(int)).max() < 128
    assert len(np.unique(frame.image)) >= shades  # eight bits would leave 37


@pytest.mark.parametrize("turn", [90, -90, 180])
def test_a_rotation_tag_is_applied_before_resizing(make_video, turn):
    images = noise(1)
    path = make_video(images, "turned.mov", "png", "rgb24", turn=turn)
    (frame,) = of.read_video(path)
    assert np.array_equal(frame.image, np.rot90(images[0], turn // 90))
    (frame,) = of.read_video(path, size=(10, 6))
    assert frame.image.shape == (6, 10, 3)


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "options"),
    [
        ("clip.mkv", "ffv1", "bgr0", {}),
        ("clip.gif", "gif", "rgb8", {}),
        ("clip.avi", "mpeg4", "yuv420p", {}),
        ("clip.mp4", "libx264", "yuv420p", {"movflags": "faststart"}),
    ],
)
def test_a_truncated_file_yields_its_frames_and_then_raises(
    make_video, name, codec, pixels, options
):
    path = make_video(noise(50, (48, 64, 3)), name, codec, pixels, **options)
    assert len(list(of.read_video(path))) == 50
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(of.VideoError, match="truncated"):
        frames.extend(of.read_video(path))
    assert 5 < len(frames) < 45


@pytest.mark.parametrize("shape", [(33, 47), (1, 1)])
def test_the_writer_makes_h264_that_players_open(tmp_path, shape):
    path = tmp_path / "out.mp4"
    with closing(of.VideoWriter(path)) as writer:
        for _ in range(30):
            writer.write(np.full((*shape, 3), (200, 60, 30), np.uint8))
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    frames = list(of.read_video(path))
    assert len(frames) == 30
    assert frames[-1].time == pytest.approx(29 / 25)
    assert frames[-1].image.shape == (shape[0] + 1, shape[1] + 1, 3)
    assert np.abs(frames[-1].image - np.array([200, 60, 30])).max() <= 4


def test_the_writer_reports_a_failure_to_write_the_tail(tmp_path):
    resource = pytest.importorskip("resource")
    writer = of.VideoWriter(tmp_path / "out.mp4")
    for image in noise(5):
        writer.write(image)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
