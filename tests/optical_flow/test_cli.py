import csv
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import optical_flow as of
from optical_flow.cli import app


@pytest.fixture
def video(make_video):
    return make_video([f.image for f in of.translation_stream((2, 0), frames=6, size=(65, 47))])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


def run(video, out, *options):
    arguments = ["run", str(video), "--out", str(out), "--device", "cpu", *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def assert_fails(result, message, code=1):
    """The terminal shows one line, after the progress bar has been wiped."""
    assert result.exit_code == code
    assert result.stderr.count("\n") == 1
    assert message in result.stderr.split("\r")[-1]


def assert_holds(out, pairs):
    """Every output is whole and covers the same pairs."""
    names = [f"{index:06d}.flo" for index in range(pairs)]
    assert sorted(path.name for path in (out / "flow").iterdir()) == names
    assert len((out / "metrics.csv").read_text().splitlines()) == 1 + pairs
    assert len(list(of.read_video(out / "flow.mp4"))) == pairs
    assert of.FlowLearner.load(out / "checkpoint.safetensors").hamiltonian.risk > 0


def test_run_writes_the_flow_of_a_video(video, out):
    result = run(video, out)
    assert result.exit_code == 0
    assert "0/6" in result.stderr or "0frame" in result.stderr
    assert_holds(out, 5)
    flow = of.read_flo(out / "flow/000004.flo")
    assert of.endpoint_error(flow, np.broadcast_to((2, 0), (47, 65, 2))) < 0.1
    *_, row = csv.DictReader((out / "metrics.csv").read_text().splitlines())
    assert (row["pair"], float(row["time"]), row["scene_cut"]) == ("4", 0.2, "0")
    assert float(row["mean_speed"]) == pytest.approx(2, abs=0.1)


def test_the_video_keeps_one_colour_scale(make_video, out):
    texture = next(of.translation_stream(size=(80, 48))).image
    video = make_video([texture[:, start : start + 64].copy() for start in (0, 1, 4)])
    run(video, out, "--max-speed", "4")
    colours = [np.median(f.image, axis=(0, 1)) for f in of.read_video(out / "flow.mp4")]
    np.testing.assert_allclose(colours, [(191, 243, 255), (64, 220, 255)], atol=8)


def test_scene_cuts_are_reported(make_video, out):
    first, second = (next(of.layered_stream(size=(64, 48), seed=seed)).image for seed in (0, 1))
    assert run(make_video([first, first, second]), out).stdout.endswith("metrics.csv: 1\n")
    rows = csv.DictReader((out / "metrics.csv").read_text().splitlines())
    assert [row["scene_cut"] for row in rows] == ["0", "1"]


def test_resize_and_frames(video, out):
    assert run(video, out, "--resize", "130x47", "--frames", "3").exit_code == 0
    assert_holds(out, 2)
    flow = of.read_flo(out / "flow/000001.flo")
    assert of.endpoint_error(flow, np.broadcast_to((4, 0), (47, 130, 2))) < 0.2


def test_results_are_replaced_only_on_request(video, out):
    run(video, out)
    (out / "notes.txt").write_text("mine")
    assert_fails(run(video, out, "--frames", "2"), "--overwrite")
    assert_fails(run(out / "notes.txt", out, "--overwrite"), "notes.txt")
    assert_fails(run(out / "flow.mp4", out, "--overwrite"), "would be replaced")
    assert_holds(out, 5)
    assert run(video, out, "--frames", "2", "--overwrite").exit_code == 0
    assert_holds(out, 1)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "is empty"), (b"just some text" * 9, "not a video")],
)
def test_unreadable_input(tmp_path, out, content, message):
    pytest.importorskip("av")
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    assert_fails(run(tmp_path / "bad.mp4", out), message)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resize", "64"], "640x360"),
        (["--resize", "0x10"], "640x360"),
        (["--resize", "90000x90000"], "too large"),
        (["--device", "gpu"], "'gpu'"),
        (["--device", "cuda:99"], "'cuda:99'"),
    ],
)
def test_bad_options(video, out, options, message):
    assert_fails(run(video, out, *options), message)
    assert not out.exists()


def test_one_frame_is_not_enough(make_video, out):
    assert_fails(run(make_video([np.zeros((16, 16), np.uint8)]), out), "two frames")


def test_too_large_a_frame(make_video, out):
    video = make_video([np.zeros((2400, 4100), np.uint8)], pixels="gray")
    assert_fails(run(video, out), "4100x2400 frame is too large")


def test_a_truncated_video_keeps_the_finished_pairs(make_video, out):
    video = make_video([f.image for f in of.translation_stream(frames=24, size=(32, 32))])
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 3])
    result = run(video, out)
    assert_fails(result, "truncated")
    pairs = len(list(out.glob("flow/*")))
    assert f"The {pairs} finished pairs are kept" in result.stderr
    assert_holds(out, pairs)


def test_ctrl_c_finishes_the_pair_in_hand(video, out, monkeypatch):
    step = of.FlowLearner.step

    def interrupted(learner, image):
        if (out / "flow/000001.flo").exists():
            signal.raise_signal(signal.SIGINT)
        return step(learner, image)

    monkeypatch.setattr(of.FlowLearner, "step", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_fails(run(video, out), "Interrupted. The 3 finished pairs", code=130)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_holds(out, 3)


def test_a_full_disk_leaves_no_partial_file(video, out, monkeypatch):
    replace = Path.replace

    def full(path, target):
        if target.name == "000002.flo":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", full)
    assert_fails(run(video, out), "000002.flo: No space left on device")
    assert_holds(out, 2)


def test_the_command_starts_without_torch():
    """So help and a wrong path answer at once, and Ctrl-C while torch loads is handled."""
    code = "import sys, optical_flow.cli; print({'torch', 'av'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
