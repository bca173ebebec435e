import csv
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import optical_flow as of
from optical_flow.cli import app
from optical_flow.io.checkpoint import read_checkpoint
from optical_flow.paper.experiment import figures, workers
from optical_flow.paper.experiment.results import Results
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.experiment.study import Study

# A small network with dropout, which sends its own process a signal at a chosen call.
NETWORKS = """
import os
from torch import nn

class Small(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 27 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return super().forward(x)

def small():
    return Small(nn.Conv2d(2, 4, 3, padding=1), nn.Dropout(0.1), nn.Conv2d(4, 2, 1))

def narrow():
    return nn.Conv2d(2, 1, 1)
"""
SHORT = ["--preset", "small", "--frames", "8", "--network", "paper_networks:small"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "paper_networks.py").write_text(NETWORKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr(figures, "figure1", lambda results: None)
    monkeypatch.setattr(figures, "figure2", lambda columns: None)
    monkeypatch.setattr(figures, "forgetting", lambda results: None)
    monkeypatch.setattr(figures, "save", lambda figure, path: None)


def invoke(*arguments):
    return CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)


def rows(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def assert_fails(result, message, code=1):
    assert result.exit_code == code
    assert result.stderr.count("\n") == 1
    assert message in result.stderr.split("\r")[-1]


def assert_same_results(first, second):
    one, two = (load_file(x / "checkpoint.safetensors") for x in (first, second))
    np.testing.assert_equal(one, two)
    assert rows(first) == rows(second)


def test_paper_writes_both_figures_and_the_quantities(folder):
    result = invoke("paper", "--preset", "small", "--frames", "3")
    assert result.exit_code == 0
    title, _, learned, zero, classical, *_ = result.stdout.splitlines()
    assert title.startswith("Frozen")
    assert [x.split()[0] for x in (learned, zero, classical)] == ["learned", "zero", "Horn–Schunck"]
    out = folder / "out/paper"
    for name in ("figure1.png", "figure2.png", "forgetting.png"):
        assert matplotlib.image.imread(out / name).std() > 0.05
    first, second = rows(out)
    assert (first["frame"], first["modulus"], first["endpoint_error"]) == ("1", "0", "1")
    assert second["steps"] == "5"
    assert 0 < float(second["intensity"]) < 0.1
    assert_fails(invoke("paper", "--preset", "small"), "--resume or --overwrite")


def test_paper_runs_on_a_video(folder, make_video):
    video = make_video([frame.image for frame in of.translation_stream(frames=3, size=(48, 36))])
    assert invoke("paper", str(video), "--resize", "24x18", "--out", "v").exit_code == 0
    assert [row["angle"] for row in rows(folder / "v")] == ["nan", "nan"]
    assert load_file(folder / "v/checkpoint.safetensors")["picture.2.modified"].shape == (18, 24)
    assert_fails(invoke("paper", str(video), "--out", "v", "--resume"), "resize = [24, 18]")


@pytest.mark.usefixtures("no_drawing")
def test_resuming_after_ctrl_c_gives_the_unbroken_run(folder, monkeypatch):
    invoke("paper", *SHORT, "--out", "whole")
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", str(int(signal.SIGINT)))
        assert_fails(invoke("paper", *SHORT, "--out", "broken"), "with --resume", code=130)
    assert len(rows(folder / "broken")) == 5
    changed = invoke("paper", *SHORT, "--out", "broken", "--resume", "--set", "c=500")
    assert_fails(changed, "c = 1000.0, not 500.0")
    for _ in range(2):
        assert invoke("paper", *SHORT, "--out", "broken", "--resume").exit_code == 0
        assert_same_results(folder / "whole", folder / "broken")


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Small", "Renamed", None),
        ("Dropout(0.1)", "Dropout(0.2)", "another flow network"),
        ("Dropout(0.1)", "Tanh()", "another flow network"),
        ("3, padding=1", "5, padding=2", "another flow network"),
    ],
)
def test_a_checkpoint_knows_its_network_by_the_layers(old, new, message, monkeypatch):
    assert invoke("paper", *SHORT).exit_code == 0
    edited = {}
    exec(NETWORKS.replace(old, new), edited)
    monkeypatch.setattr("paper_networks.small", edited["small"])
    result = invoke("paper", *SHORT, "--resume")
    if message:
        assert_fails(result, message)
    else:
        assert result.exit_code == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.usefixtures("no_drawing")
def test_resuming_after_a_kill_gives_the_unbroken_run(folder):
    script = (
        "import torch; torch.set_num_threads(1);"
        "from optical_flow.paper.experiment import study; study._CHECKPOINT_SECONDS = 0;"
        "from optical_flow.cli import app; app()"
    )
    command = [sys.executable, "-c", script, "paper", *SHORT, "--out", "broken", "--device", "cpu"]
    environment = os.environ | {"SIGNAL": str(int(signal.SIGKILL))}
    assert subprocess.run(command, env=environment, capture_output=True).returncode == -9
    assert len(rows(folder / "broken")) == 4
    invoke("paper", *SHORT, "--out", "broken", "--resume")
    invoke("paper", *SHORT, "--out", "whole")
    assert_same_results(folder / "whole", folder / "broken")


def test_the_printed_reading_stops_with_a_diagnosis(folder):
    options = ["--frames", "40", "--reading", "printed", "--set", "max_steps=5"]
    assert_fails(invoke("paper", *SHORT, *options), "grows by a factor of 51 a frame")
    kept = len(rows(folder / "out/paper"))
    assert 5 < kept < 25
    assert_fails(invoke("paper", *SHORT, *options, "--resume"), f"overflowed at frame {kept + 1}")


def test_sweep_runs_each_of_the_papers_settings_once(folder, monkeypatch):
    monkeypatch.setattr(figures, "figure1", lambda results: figures.Figure((1, 1)))
    monkeypatch.setattr(workers, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(figures, "forgetting", lambda results: figures.Figure((1, 1)))
    result = invoke("sweep", *SHORT, "--frames", "4", "--workers", "1")
    assert result.exit_code == 0
    assert result.stdout.startswith("Frozen")
    assert result.stdout.splitlines()[9].startswith("zero flow")
    out = folder / "out/sweep"
    losses = {run.name: rows(run)[-1]["loss"] for run in out.iterdir() if run.is_dir()}
    assert len(losses) == len(set(losses.values())) == 7
    assert float(losses["lambda_der=1e-1"]) > float(losses["base"])
    assert (out / "figure2.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["paper", "--method", "rk4"], "largest stable step is 0.002785 s"),
        (["paper", "--preset", "smal"], "Did you mean 'small'"),
        (["paper", "--set", "lambda=1"], "Unknown setting 'lambda'"),
        (["paper", "--set", "c"], "NAME=VALUE"),
        (["paper", "--set", "modify_input=2"], "true or false"),
        (["paper", "--resize", "64x64"], "--preset small"),
        (["paper", "--resume", "--overwrite"], "not both"),
        (["paper", "--network", "paper_networks:absent"], "Cannot find"),
        (["paper", "--network", "torch.nn:Conv2d"], "without arguments"),
        (["paper", "--network", "builtins:dict"], "must make a Module"),
        (["paper", "--network", "paper_networks:narrow"], "not (1, 1, 256, 256)"),
        (["paper", "absent.mp4"], "absent.mp4"),
        (["sweep", "--vary", "method=imex_euler,euler"], "largest stable step"),
    ],
)
def test_bad_options_fail_in_one_line_and_write_nothing(arguments, message, folder):
    assert_fails(invoke(*arguments), message)
    assert not list(folder.rglob("*.safetensors"))


@pytest.mark.usefixtures("no_drawing")
def test_options_change_the_recommended_settings(folder):
    options = ["--preset", "small", "--frames", "10", "--costate", "forward", "--set", "c=500"]
    assert invoke("paper", "--recommended", *options).exit_code == 0
    _, settings = read_checkpoint("out/paper/checkpoint.safetensors")
    expected = of.PaperConfig.recommended().replace(costate="forward", c=500)
    assert asdict(expected).items() <= settings.items()
    frozen = Path("out/paper/frozen.csv").read_text().splitlines()
    assert [row["frame"] for row in csv.DictReader(frozen)] == 4 * ["8"] + 9 * ["9"]


def test_legs_are_scored_from_20_frames_after_each_turn():
    frames = np.arange(1, 1200)
    results = Results({"frame": frames, "angle": frames}, {}, of.TileScene())
    assert results.by_leg("angle") == [460.5, 560.5, 660.5, 760.5]


def test_figure_1_shows_the_second_lap():
    scene = of.TileScene(size=8, tile=4, leg=4, laps=2, grain=1)
    config = of.PaperConfig(weights="velocity", precision="float32")
    results = Study(of.PaperLearner(config=config), Source.of(scene)).run()
    assert sorted(results.pictures) == list(range(17, 32, 2))
    truths = [results.pictures[frame]["truth"].sum(axis=(0, 1)) / 16 for frame in (17, 21, 25, 29)]
    np.testing.assert_array_equal(truths, [(0, 1), (1, 0), (0, -1), (-1, 0)])


@pytest.mark.usefixtures("no_drawing")
def test_results_are_never_lost_unasked(folder):
    assert invoke("paper", *SHORT, "--out", "kept").exit_code == 0
    (folder / "kept" / "figure1.png").write_bytes(b"a figure")
    before = {path: path.read_bytes() for path in (folder / "kept").iterdir()}
    assert_fails(invoke("sweep", *SHORT, "--vary", "c=1e2,1e3", "--out", "kept"), "already holds")
    broken = [*SHORT[:-1], "paper_networks:narrow", "--out", "kept", "--overwrite"]
    assert invoke("paper", *broken).exit_code == 1
    assert {path: path.read_bytes() for path in (folder / "kept").iterdir()} == before
    (folder / "kept" / "checkpoint.safetensors").unlink()
    assert_fails(invoke("paper", *SHORT, "--out", "kept", "--resume"), "no checkpoint")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "c=10", "--set", "c=20"], "given twice"),
        (["--costate", "flipped", "--set", "costate=zero"], "disagree"),
        (["--set", "init_scale=2"], "own network"),
    ],
)
def test_no_option_is_dropped_silently(options, message):
    assert_fails(invoke("paper", *SHORT, *options), message)


def test_a_diverging_input_network_is_not_blamed_on_the_costate():
    options = ["--preset", "small", "--set", "input_rate=10", "--set", "max_steps=5"]
    assert_fails(invoke("paper", *options, *SHORT[-2:], "--frames", "14"), "input_rate")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_study_resumes_in_a_folder_whose_name_is_not_utf8(folder, no_drawing):
    out = b"caf\xe9".decode(errors="surrogateescape")
    for options in ([], ["--resume"]):
        assert invoke("paper", *SHORT, "--out", out, *options).exit_code == 0
    assert len(rows(folder / out)) == 7
