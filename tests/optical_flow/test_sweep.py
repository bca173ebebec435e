"""`optical-flow sweep`, on local processes and on a Dask cluster that the tests start."""

import csv
import multiprocessing
import signal
import sys
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sympy as sp
import torch
from distributed import Client, LocalCluster
from PIL import Image
from safetensors import safe_open
from typer.testing import CliRunner

import optcontrol as oc
import optical_flow as of
from optical_flow.cli import app
from optical_flow.paper.experiment import figures, workers

# With dropout. It can press Ctrl-C, which a terminal sends to the command and to its workers.
NETWORK = """
import itertools, multiprocessing, os, signal, time
from torch import nn

class Small(nn.Sequential):
    def forward(self, x):
        if int(os.environ.get("CALLS", 0)) == next(calls):
            for process in (multiprocessing.parent_process().pid, os.getpid()):
                os.kill(process, signal.SIGINT)
            time.sleep(600)
        return super().forward(x)

calls = itertools.count(1)

def small():
    return Small(nn.Conv2d(2, 4, 3, padding=1), nn.Dropout(0.1), nn.Conv2d(4, 2, 1))
"""
INPUT = ["frames", "--network", "sweep_network:small", "--device", "cpu"]
INPUT += ["--set", "min_steps=1", "--set", "max_steps=1"]
GRID = ["--vary", "reading=printed,averaged", "--vary", "c=1e2,1e3"]
RUNS = {"reading=printed": "diverged", "base": "finished", "c=1e2": "finished"}


@contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(figures, "figure1", lambda results: figures.Figure((1, 1)))
        patch.setattr(figures, "figure2", lambda columns: figures.Figure((1, 1)))
        yield


class InThisProcess(Executor):
    """Stands for a local process, which would take seconds to start. The test of Ctrl-C has one."""

    def submit(self, task):
        future = Future()
        future.set_result(task())
        return future


def local_cluster(**options):
    return LocalCluster(
        **options,
        threads_per_worker=1,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="module")
def scheduler():
    """Its worker starts in another folder than the client's, so it sees none of its files."""
    with local_cluster(n_workers=1) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="module")
def home(tmp_path_factory, scheduler):
    """A folder with a video, a network, and the results of a sweep on two local workers."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep_network.py").write_text(NETWORK)
    (folder / "frames").mkdir()
    for k, frame in enumerate(of.tile_stream(of.TileScene(size=16, tile=9, leg=7, laps=1))):
        Image.fromarray(frame.image).save(folder / "frames" / f"{k}.png")
    with inside(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "ProcessPoolExecutor", lambda *_: InThisProcess())
        assert sweep("--out", "local", "--workers", "2").exit_code == 0
    return folder


@pytest.fixture
def at_home(home):
    with inside(home):
        yield


def sweep(*options):
    return CliRunner().invoke(app, ["sweep", *INPUT, *GRID, *options], catch_exceptions=False)


def table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def contents(folder):
    with safe_open(Path(folder, "checkpoint.safetensors"), "numpy") as file:
        names, metadata = file.keys(), file.metadata()
        tensors = {name: file.get_tensor(name) for name in names}
    return tensors, metadata, table(Path(folder, "metrics.csv"))


def assert_equal_to_local(out):
    assert table(f"{out}/runs.csv") == table("local/runs.csv")
    for run in RUNS:
        np.testing.assert_equal(contents(f"{out}/{run}"), contents(f"local/{run}"))


def written(out):
    return {path: path.stat().st_mtime_ns for path in Path(out).glob("*/*")}


@pytest.mark.usefixtures("at_home")
def test_a_diverging_run_is_recorded_while_the_others_go_on():
    diverged, *finished = runs = table("local/runs.csv")
    assert {run["run"]: run["status"] for run in runs} == RUNS
    assert [run["frames"] for run in finished] == ["28", "28"]
    assert f"overflowed at frame {diverged['frames']}" in diverged["cause"]
    assert len({table(f"local/{run}/metrics.csv")[-1]["loss"] for run in RUNS}) == 3
    assert all(Path("local", name).exists() for name in ("figure2.png", "base/figure1.png"))


@pytest.mark.usefixtures("at_home")
def test_a_run_in_stretches_is_the_unbroken_run():
    CliRunner().invoke(app, ["paper", *INPUT, "--set", "c=1e2", "--out", "single"])
    np.testing.assert_equal(contents("single"), contents("local/c=1e2"))


@pytest.mark.usefixtures("at_home")
def test_a_cluster_gives_the_local_results_and_skips_what_is_finished(scheduler):
    options = ["--out", "cluster", "--scheduler", scheduler]
    assert sweep(*options).exit_code == 0
    assert_equal_to_local("cluster")
    before = written("cluster")
    again = sweep(*options, "--vary", "lambda_der=0.1")
    assert "reading=printed: The costate reached" in again.stdout
    assert {path.parent.name for path, _ in written("cluster").items() - before.items()} == {
        "lambda_der=0.1"
    }


@pytest.mark.usefixtures("at_home")
def test_results_of_other_settings_are_not_taken_for_finished():
    before = written("local")
    for options in (["--set", "seed=1"], ["--frames", "9"], ["--resize", "20x20"]):
        refused = sweep("--out", "local", *options)
        assert (refused.exit_code, "was made with" in refused.stderr) == (1, True)
    assert written("local") == before


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.usefixtures("at_home")
def test_ctrl_c_leaves_no_workers_and_the_sweep_goes_on_elsewhere(scheduler, monkeypatch):
    others = set(multiprocessing.active_children())
    monkeypatch.setenv("CALLS", "13")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        assert sweep("--out", "broken", "--workers", "1").exit_code == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(multiprocessing.active_children()) == others
    assert 4 <= len(table("broken/reading=printed/metrics.csv")) < 7
    assert sweep("--out", "broken", "--scheduler", scheduler).exit_code == 0
    assert_equal_to_local("broken")


def test_an_ensemble_on_the_cluster_equals_the_local_one(scheduler):
    t, mu = sp.symbols("t mu")
    x, z = sp.Function("x")(t), sp.Function("z")(t)
    rates = np.linspace(1, 2, 40)
    problems = [
        (oc.ODE({x: z - mu * x}), {mu: rates, z: oc.Signal([0, 1, 2], [0, 1, 0])}, x - 0.7),
        (lambda t, y, mu: -mu * y, {"mu": rates[:, None]}, lambda t, y: y - 0.7),
    ]
    with Client(scheduler, set_as_default=False) as client:
        for system, params, event in problems:
            options = {"params": params, "events": event, "batch_dims": 1, "t_eval": [0.5, 2]}
            local, split = (
                oc.solve(system, (0, 2), np.ones((40, 1)), **options, executor=executor)
                for executor in (None, client.get_executor())
            )
            for name in ("y", "t_events", "event_rows"):
                np.testing.assert_equal(getattr(split, name), getattr(local, name))


def test_a_cluster_that_has_lost_its_workers_is_not_waited_for():
    with local_cluster(n_workers=1, processes=False) as cluster:
        with workers.dask_workers(cluster.scheduler_address, "cpu", None, []) as (worker,):
            worker.check()
            cluster.sync(cluster.workers[0].close)
            with pytest.raises(RuntimeError, match="workers are gone"):
                worker.check()
        with pytest.raises(ValueError, match="no workers"):
            workers.dask_workers(cluster.scheduler_address, "cpu", None, []).__enter__()


@pytest.mark.parametrize("address", ["127.0.0.1", "tpc://127.0.0.1:8786", "tcp://127.0.0.1:port"])
def test_a_malformed_address_is_refused_before_a_client_is_made(address):
    with pytest.raises(ValueError, match="takes tcp://HOST:PORT"):
        workers.dask_workers(address, "cpu", None, []).__enter__()


def see_gpus(monkeypatch, *identities):
    def properties(device):
        return SimpleNamespace(uuid=identities[device.index], major=9)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(identities))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return workers.devices("auto")


@pytest.mark.parametrize(
    ("choice", "count", "expected"),
    [
        ("auto", None, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda", 8, ["cuda:0", "cuda:1", "cuda:2"]),
        ("auto", 2, ["cuda:0", "cuda:1"]),
        ("cpu", 2, ["cpu", "cpu"]),
    ],
)
def test_each_local_gpu_gets_a_process_of_its_own(choice, count, expected, monkeypatch):
    see_gpus(monkeypatch, "a", "b", "c")
    with workers.local_workers(choice, count) as pool:
        assert [worker.device.name for worker in pool] == expected
        assert len({worker.executor for worker in pool}) == len(pool)


def test_each_gpu_of_a_cluster_gets_one_run_however_many_workers_see_it(monkeypatch):
    seen = {
        "first": see_gpus(monkeypatch, "a", "b"),
        "second": see_gpus(monkeypatch, "b", "a"),
        "third": see_gpus(monkeypatch, "a", "b"),
        "alone": see_gpus(monkeypatch, "c", "d"),
        "without": workers.devices("cpu"),
    }
    assert sorted((worker, device.name) for worker, device in workers.assign(seen)) == [
        ("alone", "cuda:0"),
        ("alone", "cuda:1"),
        ("first", "cuda:0"),
        ("second", "cuda:0"),
    ]
