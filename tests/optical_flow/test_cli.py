import csv
import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import optical_flow as of
from optical_flow.cli import app
from optical_flow.commands.recording import metrics, pipeline, threads
from optical_flow.commands.recording.results import Results
from optical_flow.io.checkpoint import write_checkpoint

PLOT = metrics.plot


class Scripted:
    """u is the step in brightness. v is the sum of the steps learned from, so it has a memory."""

    config = SimpleNamespace(max_pixels=100 * 100)

    def __init__(self, device, *, pretrained=True):
        self.learned, self.last, self.pairs = 0 if pretrained else -1, None, 0

    def before(self):
        """A test's hook."""

    def step(self, image, *, learn=True):
        self.before()
        last, self.last = self.last, int(image[0, 0, 0])
        if last is None:
            return None
        change = self.last - last
        flow = np.full((*image.shape[:2], 2), (change, self.learned), np.float32)
        self.loss, self.scene_cut = 1 / (1 + self.pairs), change > 100
        self.occlusion = np.indices(image.shape[:2])[1] < change
        self.learned, self.pairs = self.learned + learn * change, self.pairs + 1
        return flow

    def reset_state(self):
        self.last, self.pairs = None, 0

    def save(self, path):
        path.write_text(json.dumps([self.learned, self.last, self.pairs]))

    @classmethod
    def load(cls, path, device):
        learner = cls(device)
        learner.learned, learner.last, learner.pairs = json.loads(path.read_text())
        return learner


@pytest.fixture(autouse=True)
def scripted(monkeypatch, request):
    """A quick learner and no drawing, unless the test asks for the real ones."""
    if "real" not in request.fixturenames:
        monkeypatch.setitem(vars(of), "FlowLearner", Scripted)
        monkeypatch.setattr(metrics, "plot", lambda rows: rows.tobytes())


@pytest.fixture
def real():
    return None


def shades(*values, shape=(15, 20)):
    return [np.full(shape, value, np.uint8) for value in values]


@pytest.fixture
def video(make_video):
    """Pair n has u = n + 1. The frame rate varies."""
    return make_video(shades(0, 1, 3, 6, 10, 15, 21, 28), stamps=[0, 1, 2, 5, 6, 8, 9, 10])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "résultats [1]"


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def run(video, out, *options):
    arguments = ["run", video, "--out", out, "--device", "cpu", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_fails(result, message, code=1):
    """The terminal shows one line, after the progress bar has been wiped."""
    assert result.exit_code == code
    assert result.stderr.count("\n") == 1
    assert message in result.stderr.split("\r")[-1]
    assert not [t for t in threading.enumerate() if t.name.startswith(("reader", "writer"))]


def table(out):
    return list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_holds(out, pairs, start=0):
    """Every output is whole and covers the same pairs."""
    names = [f"{index:06d}.flo" for index in range(start, start + pairs)]
    assert sorted(path.name for path in (out / "flow").iterdir()) == names
    assert [int(row["pair"]) for row in table(out)] == list(range(start, start + pairs))
    assert len(list(of.read_video(out / "flow.mp4"))) == pairs
    assert (out / "metrics.png").exists()
    assert not list(out.rglob(".*"))


def assert_same(out, whole):
    """The files are the same, but for the video, whose key frames may lie elsewhere."""
    assert contents(out) | {"flow.mp4": b""} == contents(whole) | {"flow.mp4": b""}
    videos = (of.read_video(folder / "flow.mp4") for folder in (out, whole))
    for frame, expected in zip(*videos, strict=True):
        assert frame.time == pytest.approx(expected.time)
        assert np.abs(frame.image - expected.image.astype(int)).mean() < 4


def test_the_real_learner_finds_the_flow_and_resumes_exactly(real, make_video, tmp_path, out):
    video = make_video([f.image for f in of.translation_stream((2, 0), frames=5, size=(49, 33))])
    assert run(video, tmp_path / "whole", "--occlusion").exit_code == 0
    run(video, out, "--occlusion", "--frames", "3")
    assert run(video, out, "--occlusion", "--resume").exit_code == 0
    assert_holds(out, 4)
    for name in ("flow/000003.flo", "occlusion/000003.png", "metrics.csv", "metrics.png"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    flow = of.read_flo(out / "flow/000003.flo")
    assert of.endpoint_error(flow, np.broadcast_to((2, 0), (33, 49, 2))) < 0.5
    assert of.FlowLearner.load(out / "checkpoint.safetensors").pairs == 4
    write_checkpoint(other := tmp_path / "other.safetensors", {}, {"lambda_p": 1})
    assert_fails(run(video, out, "--overwrite", "--weights", other), "other.safetensors")
    for device in ("gpu", "cuda:99"):
        assert_fails(run(video, out, "--overwrite", "--device", device), f"'{device}'")


def test_the_metrics_and_masks(video, out):
    assert run(video, out, "--occlusion", "--frozen").stdout.startswith("Wrote the flow of 7 pairs")
    assert_holds(out, 7)
    lines = (out / "metrics.csv").read_text().splitlines()
    assert lines[0] == "pair,time,loss,mean_speed,max_speed,occluded,scene_cut"
    assert lines[4] == "3,0.240000,0.25,4,4,0.2,0"
    mask = cv2.imdecode(np.fromfile(out / "occlusion/000003.png", np.uint8), cv2.IMREAD_UNCHANGED)
    assert mask.tolist() == [[255] * 4 + [0] * 16] * 15


def test_the_video_keeps_one_colour_scale_and_the_input_s_timing(make_video, out):
    run(make_video(shades(9, 8, 5, 5), stamps=[0, 1, 6, 8]), out, "--max-speed", "4", "--frozen")
    frames = list(of.read_video(out / "flow.mp4"))
    colours = [np.median(frame.image, axis=(0, 1)) for frame in frames]
    np.testing.assert_allclose(colours, [(191, 243, 255), (64, 220, 255), (255,) * 3], atol=8)
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.24])
    with av.open(str(out / "flow.mp4")) as container:
        assert container.duration == pytest.approx(0.32e6)


def test_the_video_has_the_input_s_pixel_shape(tmp_path, out):
    writer = of.VideoWriter(tmp_path / "wide.mp4", aspect=Fraction(4, 3))
    for image in shades(0, 1, shape=(16, 16, 3)):
        writer.write(image)
    writer.close()
    run(tmp_path / "wide.mp4", out)
    assert of.video_info(out / "flow.mp4").aspect == Fraction(4, 3)


def test_scene_cuts_are_reported_and_drawn(make_video, out, monkeypatch):
    monkeypatch.setattr(metrics, "plot", PLOT)
    assert run(make_video(shades(0, 0, 200)), out).stdout.endswith("metrics.csv: 1\n")
    assert [row["scene_cut"] for row in table(out)] == ["0", "1"]
    assert next(of.read_video(out / "metrics.png")).image.shape == (600, 800, 3)


def test_files_are_numbered_by_the_input_s_frames(video, out):
    assert run(video, out, "--start", "3", "--frames", "3", "--resize", "30x21").exit_code == 0
    assert_holds(out, 2, start=3)
    assert np.array_equal(of.read_flo(out / "flow/000003.flo"), np.full((21, 30, 2), (4, 0)))
    assert float(table(out)[0]["time"]) == 0.24


@pytest.mark.parametrize(
    ("options", "v"), [([], 3), (["--frozen"], 0), (["--from-scratch"], 2), (["--weights"], 31)]
)
def test_where_learning_starts(video, tmp_path, out, options, v):
    if options == ["--weights"]:
        run(video, tmp_path / "first")
        options = ["--weights", tmp_path / "first/checkpoint.safetensors"]
    run(video, out, *options)
    assert of.read_flo(out / "flow/000002.flo")[0, 0].tolist() == [3, v]


def test_the_other_formats(video, out, monkeypatch):
    run(video, out, "--format", "kitti")
    assert of.read_kitti(out / "flow/000002.png")[0, 0].tolist() == [3, 3]
    run(video, out, "--format", "none", "--overwrite")
    assert not list(out.glob("flow/*"))
    assert len(table(out)) == 7

    monkeypatch.setattr(Scripted, "before", lambda learner: setattr(learner, "learned", 600))
    result = run(video, out, "--format", "kitti", "--overwrite", "--frames", "2")
    assert "300 vectors pass KITTI's ±512 pixels" in result.stdout
    assert np.isnan(of.read_kitti(out / "flow/000000.png")).all()


def test_results_are_replaced_only_on_request(video, out):
    run(video, out, "--format", "kitti", "--occlusion")
    mine = dict.fromkeys(("notes.txt", "flow/12.flo", "flow/000001.txt", ".hidden"), b"mine")
    for name, data in mine.items():
        (out / name).write_bytes(data)
    before = contents(out)
    assert_fails(run(video, out), "--overwrite")
    assert_fails(run(out / "notes.txt", out, "--overwrite"), "notes.txt")
    assert_fails(run(video, out, "--overwrite", "--start", "7"), "two frames")
    os.link(out / "flow.mp4", out.parent / "link.mp4")
    for own in (out / "flow.mp4", out / "flow", out / "occlusion/*.png", out.parent / "link.mp4"):
        assert_fails(run(own, out, "--overwrite"), "would be replaced")
    weights = ("--weights", out / "checkpoint.safetensors")
    assert_fails(run(video, out, "--overwrite", *weights), "would be replaced")
    assert contents(out) == before

    assert run(video, out, "--frames", "2", "--overwrite").exit_code == 0
    after = contents(out)
    assert after.items() > mine.items()
    assert [name for name in after.keys() - mine.keys() if "/" in name] == ["flow/000000.flo"]


def test_the_plot_cannot_become_a_frame_of_the_input(tmp_path):
    for index, image in enumerate(shades(0, 1)):
        tifffile.imwrite(tmp_path / f"{index}.tif", image)
    assert_fails(run(tmp_path, tmp_path), "would mix with the images")
    assert run(tmp_path, tmp_path / "results").exit_code == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.mp4", None, "No such file"),
        ("bad.mp4", b"", "is empty"),
        ("bad.mp4", b"just some text" * 9, "not a video"),
        ("bad.txt", b"just some text\n" * 999, "no video"),
        ("bad.tif", b"II*\0just some text", "damaged"),
        ("*.png", None, "matches no images"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_unreadable_input(tmp_path, out, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert_fails(run(tmp_path / name, out), message)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--resize 64", "640x360"),
        ("--resize 0x10", "640x360"),
        ("--resize 101x100", "too large"),
        ("--start 8", "its last is frame 7"),
        ("--start 7", "two frames"),
        ("--max-speed nan", "positive"),
        ("--resume --overwrite", "not both"),
        ("--weights absent", "absent: No such file"),
        ("--weights absent --from-scratch", "not both"),
        ("frame2.png", "in quotes"),
    ],
)
def test_bad_options(video, out, options, message):
    assert_fails(run(video, out, *options.split()), message)
    assert not out.exists()


def test_too_large_a_frame_needs_resizing(make_video, out):
    video = make_video(shades(0, 1, shape=(100, 102)))
    assert_fails(run(video, out), "102x100 frame is too large")
    assert run(video, out, "--resize", "51x50").exit_code == 0


def test_a_truncated_video_keeps_its_pairs_and_resumes_once_whole(make_video, tmp_path, out):
    video = make_video(np.random.default_rng(0).integers(99, size=(40, 16, 16), dtype=np.uint8))
    run(video, tmp_path / "whole")
    data = video.read_bytes()
    video.write_bytes(data[: len(data) // 2])
    result = run(video, out)
    assert_fails(result, "truncated")
    pairs = len(list(out.glob("flow/*")))
    assert f"The {pairs} finished pairs are kept" in result.stderr
    assert_holds(out, pairs)
    video.write_bytes(data)
    run(video, out, "--resume")
    assert_same(out, tmp_path / "whole")


def test_an_image_of_another_size_is_named_and_can_be_removed(tmp_path, out):
    for index, image in enumerate([*shades(0, 1, 2), *shades(3, shape=(8, 9)), *shades(4)]):
        tifffile.imwrite(tmp_path / f"{index}.tif", image)
    assert_fails(run(tmp_path, out), "3.tif, page 0 is 9x8, but the frames before it are 20x15")
    assert_holds(out, 2)
    (tmp_path / "3.tif").unlink()
    assert run(tmp_path, out, "--resume").exit_code == 0
    assert_holds(out, 3)


def test_ctrl_c_finishes_the_pair_in_hand(video, tmp_path, out, monkeypatch, ctrl_c):
    run(video, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Scripted, "before", lambda learner: learner.pairs == 2 and ctrl_c())
        assert_fails(run(video, out), "Interrupted. The 3 finished pairs", code=130)
    assert_holds(out, 3)
    assert Scripted.load(out / "checkpoint.safetensors", "cpu").pairs == 3
    (out / "metrics.csv").write_text("pair;time\r\n0;0,04\r\n", "utf-16")  # by a spreadsheet
    for _ in range(2):  # the second time there is nothing left to do
        assert run(video, out, "--resume").exit_code == 0
        assert_same(out, tmp_path / "whole")


def test_a_learner_that_fails_in_a_step_is_not_saved(video, out, monkeypatch):
    def fail(learner):
        if learner.pairs == 3:
            raise MemoryError

    monkeypatch.setattr(Scripted, "before", fail)
    assert_fails(run(video, out), "Out of memory")
    assert_holds(out, 3)
    assert not (out / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_run_killed_at_any_moment_resumes(video, tmp_path, out, monkeypatch, seconds):
    """A kill leaves the folder as it is. So copy it at each rename, in a run and in its sequel."""
    options = ("--format", "none", "--start", "3", "--resume")
    run(video, tmp_path / "whole", *options)
    copies, replace, lock = [], Path.replace, threading.Lock()

    def copy_and_replace(path, target):
        with lock:
            copies.append(shutil.copytree(out, tmp_path / f"killed{len(copies)}"))
            replace(path, target)
            copies.append(shutil.copytree(out, tmp_path / f"killed{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "CHECKPOINT_SECONDS", seconds)
        patch.setattr(Path, "replace", copy_and_replace)
        run(video, out, *options, "--frames", "3")
        run(video, out, *options)
    assert len(copies) >= 16
    for copy in copies:
        assert run(video, copy, *options).exit_code == 0
        assert_same(copy, tmp_path / "whole")


def test_resuming_does_not_repeat_the_checkpoint_s_pairs(video, out, monkeypatch):
    run(video, out, "--frames", "6")
    steps = []
    monkeypatch.setattr(Scripted, "before", lambda learner: steps.append(learner.pairs))
    run(video.rename(video.with_name("moved.mkv")), out, "--resume")
    assert steps == [5, 6]


def test_resume_refuses_another_run(video, make_video, out):
    run(video, out, "--frames", "4", "--resize", "20x15")
    before, same = contents(out), ("--resume", "--resize", "20x15")
    assert_fails(run(video, out, "--resume"), "started with --resize 20x15.")
    assert_fails(run(video, out, *same, "--frozen"), "started without --frozen.")
    assert_fails(run(video, out, *same, "--format", "none"), "with --format flo.")
    assert_fails(run(video, out, *same, "--frames", "3"), "has read 4 frames")
    for values in ((0, 1, 4, 6, 10), (0, 1)):
        other = make_video(shades(*values), "other.mkv")
        assert_fails(run(other, out, *same), "different input: the pair that starts at frame 1")
    assert contents(out) == before


@pytest.mark.parametrize("name", ["flow.mp4", "journal.bin"])
def test_resume_names_what_has_been_lost(video, out, name):
    run(video, out, "--frames", "4")
    (out / name).write_bytes((out / name).read_bytes()[:40])
    assert_fails(run(video, out, "--resume"), name)
    (out / name).unlink()
    assert_fails(run(video, out, "--resume"), name)


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-8],
    "half zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "one bit": lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
}


@pytest.mark.parametrize(
    ("form", "name", "damage"),
    [
        *(("flo", "flow/000003.flo", damage) for damage in DAMAGE),
        ("kitti", "flow/000001.png", "cut"),
        ("none", "occlusion/000004.png", "one bit"),
    ],
)
def test_resume_writes_a_damaged_file_again(video, tmp_path, out, form, name, damage):
    options = ("--format", form, "--occlusion", "--start", "1")
    run(video, tmp_path / "whole", *options)
    run(video, out, *options, "--frames", "5")
    (out / name).write_bytes(DAMAGE[damage]((out / name).read_bytes()))
    assert "written again: 1" in run(video, out, *options, "--resume").stdout
    assert_same(out, tmp_path / "whole")


def test_resume_gives_a_finished_run_its_missing_files(video, tmp_path, out):
    run(video, tmp_path / "whole")
    run(video, out)
    shutil.rmtree(out / "flow")
    assert "written again: 7" in run(video, out, "--resume").stdout
    assert_same(out, tmp_path / "whole")


@pytest.mark.parametrize("start", [0, 2])
def test_resume_starts_again_if_only_the_times_differ(video, make_video, tmp_path, out, start):
    run(video, tmp_path / "whole", "--start", start)
    slower = make_video(shades(0, 1, 3, 6, 10), "slower.mkv", stamps=[0, 3, 6, 9, 12])
    run(slower, out, "--start", start)
    assert run(video, out, "--start", start, "--resume").exit_code == 0
    assert_same(out, tmp_path / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_run_resumes_in_a_folder_whose_name_is_not_utf8(real, make_video, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    video = make_video([f.image for f in of.translation_stream((2, 0), frames=4, size=(32, 32))])
    video = video.rename(video.with_name(f"{out.name}.mkv"))
    assert run(video, out, "--frames", "3").exit_code == 0
    written = (out / "flow/000001.flo").read_bytes()
    (out / "flow/000001.flo").write_bytes(b"")
    assert run(video, out, "--resume").exit_code == 0
    assert_holds(out, 3)
    assert (out / "flow/000001.flo").read_bytes() == written


def test_a_full_disk_leaves_no_partial_file(video, tmp_path, out, monkeypatch):
    run(video, tmp_path / "whole")
    replace = Path.replace

    def full(path, target):
        if target.name == "000002.flo":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        assert_fails(run(video, out), "000002.flo: No space left on device. The 2 finished pairs")
    assert_holds(out, 2)
    run(video, out, "--resume")
    assert_same(out, tmp_path / "whole")


@pytest.mark.parametrize("limit", [10, 300, 1000, 2500])
def test_a_limit_on_file_size_is_reported_wherever_it_strikes(
    make_video, tmp_path, out, monkeypatch, limit
):
    resource = pytest.importorskip("resource")
    video, options = make_video(shades(*range(60))), ("--format", "none", "--resume")
    run(video, tmp_path / "whole", *options)
    monkeypatch.setattr(pipeline, "CHECKPOINT_SECONDS", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        result = run(video, out, *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_fails(result, "File too large")
    assert not list(out.rglob(".*"))
    run(video, out, *options)
    assert_same(out, tmp_path / "whole")


def test_reading_and_writing_overlap_with_the_step(video, out, monkeypatch):
    """The first pair's writing can end only once the third is being stepped."""
    third, write = threading.Event(), Results.write

    def slow(*arguments, **options):
        assert third.wait(30)
        write(*arguments, **options)

    monkeypatch.setattr(Results, "write", slow)
    monkeypatch.setattr(Scripted, "before", lambda learner: learner.pairs == 2 and third.set())
    assert run(video, out).exit_code == 0

    made, full = [], threading.Event()

    def items():
        while True:
            made.append(len(made))
            if len(made) > threads.DEPTH:
                full.set()
            yield made[-1]

    reader = threads.read_ahead(items())
    assert next(reader) == 0
    assert full.wait(30)
    reader.close()
    assert len(made) == threads.DEPTH + 1


def test_memory_does_not_grow_with_the_video(tmp_path, out, monkeypatch):
    tifffile.imwrite(tmp_path / "long.tif", np.zeros((160, 32, 32), np.uint8))
    used = []

    def measure(learner):
        if learner.pairs in (30, 130):
            gc.collect(1)
            used.append(tracemalloc.get_traced_memory()[0])
        if learner.pairs == 10:
            tracemalloc.start()

    monkeypatch.setattr(Scripted, "before", measure)
    try:
        run(tmp_path / "long.tif", out)
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 250_000  # a hundred of the images take 300 kB, and their flow 800


def test_the_command_starts_without_torch():
    """So help and a wrong path answer at once, and Ctrl-C while torch loads is handled."""
    code = "import sys, optical_flow.cli; print({'torch', 'av'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
