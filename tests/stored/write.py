"""Writes the archives in this folder, which hold data as a release stored it.

Each archive is a user's folder after a run that stopped part of the way. Its `expected.npz` is what
the same release got by continuing, and `tests/test_stored.py` continues with today's code.

To add a format, or a new version of one, add an entry to `FORMATS` under a new name, and run this
script with the release that introduces it first on the path:

    PYTHONPATH=<that release's checkout> python tests/stored/write.py NAME

An archive is never written again, since it stands for the files that users have. Commit 7171853
wrote all but `hamiltonian-learner-2`, `law-optimizer-2`, `law-optimizer-2-hessian-damping`,
`case-study-2`, `case-study-3`, `run-2-checkpoint-2`, `run-2-flow-learner-3` and
`run-2-flow-learner-4`.
"""

import contextlib
import itertools
import json
import math
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import tifffile
import torch
from torch import nn
from typer.testing import CliRunner

import learning_laws as ll
import optical_flow as of
from optical_flow.cli import app
from optical_flow.io.checkpoint import read_checkpoint, write_checkpoint

NETWORK = """from torch import nn


def small():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 1))
"""
STUDY = "clip.tif --set precision=float32 --set max_steps=5"
OWN_NETWORK = "--set rate=0.01 --network stored_network:small"
RECOMMENDED = "paper --recommended --preset small --frames 160 --out paper"
RUN = "run clip.tif --out run --weights weights.safetensors --occlusion"


def command(line, status=0):
    result = CliRunner().invoke(app, [*line.split(), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == status, result.stderr


def write_clip(frames, size):
    stream = of.translation_stream((1, 0.5), frames=frames, size=size, noise=0.02)
    tifffile.imwrite("clip.tif", [frame.image for frame in stream], photometric="minisblack")


def columns(folder, *names):
    table = np.genfromtxt(Path(folder, "metrics.csv"), delimiter=",", names=True)
    return {name: table[name] for name in names}


def metadata(path):
    with safetensors.safe_open(path, framework="pt") as file:
        return file.metadata()


def network():
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


class Follower(nn.Module):
    linear = -2.0

    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, y, z):
        return 2.0 * (self.network(z) - y)


def hamiltonian_learner():
    return ll.HamiltonianLearner(Follower(), nn.MSELoss(), torch.zeros(1, dtype=torch.float64))


def follow(learner, steps):
    inputs = (torch.tensor([math.sin(0.7 * n)], dtype=torch.float64) for n in steps)
    return [learner.step(z, z**2, dt=0.5).prediction.item() for z in inputs]


def write_hamiltonian_learner():
    learner = hamiltonian_learner()
    follow(learner, range(12))
    torch.save(learner.state_dict(), "learner.pt")


def continue_hamiltonian_learner():
    learner = hamiltonian_learner()
    learner.load_state_dict(torch.load("learner.pt"))
    predictions = follow(learner, range(12, 24))
    return {"predictions": predictions, "risk": learner.risk, "weights": weights(learner.model)}


def module_learners():
    def recurrent():
        return nn.Sequential(nn.LSTM(1, 3), nn.Linear(3, 1)).double()

    make = partial(ll.HamiltonianLearner.from_module, loss=nn.MSELoss())
    halving = partial(torch.optim.lr_scheduler.StepLR, step_size=5, gamma=0.5)
    return {
        "default": make(network()),
        "filter": make(recurrent(), weights=ll.CostToCome()),
        "adam": make(recurrent(), weights=torch.optim.Adam, scheduler=halving),
    }


def write_module_learners():
    for name, learner in module_learners().items():
        follow(learner, range(12))
        torch.save(learner.state_dict(), f"{name}.pt")


def continue_module_learners():
    found = {}
    for name, learner in module_learners().items():
        learner.load_state_dict(torch.load(f"{name}.pt"))
        found[name] = follow(learner, range(12, 24))
    return found


def law_optimizer(model, **damping):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "dt": 0.2}]
    return ll.LawOptimizer(groups, ll.damped_action(mass=1, friction=2, **damping).law(), dt=0.3)


def train(model, optimizer):
    inputs = torch.linspace(-2, 2, 16, dtype=torch.float64)[:, None]
    for _ in range(5):
        optimizer.zero_grad()
        (model(inputs) - inputs.sin()).square().mean().backward()
        optimizer.step()


def write_cost_to_come():
    model = network().insert(1, nn.LayerNorm(4).double())
    optimizer = ll.CostToComeOptimizer(model)
    for _ in range(4):
        train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "training.pt")


def continue_cost_to_come():
    model, saved = network().insert(1, nn.LayerNorm(4).double()), torch.load("training.pt")
    optimizer = ll.CostToComeOptimizer(model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer)
    return {"weights": weights(model)}


def write_law_optimizer(**damping):
    model = network()
    optimizer = law_optimizer(model, **damping)
    train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "training.pt")


def continue_law_optimizer(**damping):
    model, saved = network(), torch.load("training.pt")
    optimizer = law_optimizer(model, **damping)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer)
    return {"weights": weights(model), "times": [x["time"] for x in optimizer.param_groups]}


def write_case_study():
    """A run that Ctrl-C stops in its third pair of six."""
    write_clip(7, (16, 12))
    Path("stored_network.py").write_text(NETWORK)
    calls = itertools.count(1)

    def interrupt(module, inputs, output):
        if isinstance(module, nn.Tanh) and next(calls) == 15:
            signal.raise_signal(signal.SIGINT)

    with nn.modules.module.register_module_forward_hook(interrupt):
        command(f"paper {STUDY} {OWN_NETWORK} --out paper", status=130)
    assert len(columns("paper", "frame")["frame"]) == 3


def continue_case_study():
    """By `paper`, and by `sweep`, whose folder holds one such run for each setting."""
    shutil.copytree("paper", "sweep/base")
    command(f"paper {STUDY} {OWN_NETWORK} --out paper --resume")
    command(f"sweep {STUDY} {OWN_NETWORK} --out sweep --vary c=1000 --workers 1")
    return {
        f"{folder} {name}": column
        for folder in ("paper", "sweep/base")
        for name, column in columns(folder, "modulus", "loss", "intensity", "costate").items()
    }


def write_recommended_study():
    """A run that Ctrl-C stops after its first measure of forgetting."""
    calls = itertools.count(1)

    def interrupt(module, inputs, output):
        if type(module).__name__ == "LeastSquaresFlow" and module.training and next(calls) == 9:
            signal.raise_signal(signal.SIGINT)

    with nn.modules.module.register_module_forward_hook(interrupt):
        command(RECOMMENDED, status=130)
    assert len(columns("paper", "frame")["frame"]) == 9


def continue_recommended_study():
    command(f"{RECOMMENDED} --resume")
    frozen = np.genfromtxt("paper/frozen.csv", delimiter=",", names=True)
    found = columns("paper", "modulus", "loss") | {"frozen": frozen["endpoint_error"]}
    return {name: column[:12] for name, column in found.items()}  # rounding grows later


def write_case_study_settings():
    """Of a run with the paper's own network, whose weights are too large to keep."""
    write_clip(2, (16, 12))
    command(f"paper {STUDY} --out paper")
    Path("metadata.json").write_text(json.dumps(metadata("paper/checkpoint.safetensors")))
    shutil.rmtree("paper")


def continue_case_study_settings():
    command(f"paper {STUDY} --out paper")
    path, stored = Path("paper/checkpoint.safetensors"), Path("metadata.json").read_text()
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, json.loads(stored))
    command(f"paper {STUDY} --out paper --resume")
    return columns("paper", "frame")


def write_run():
    """With all but two units of each layer switched off, so that the checkpoint compresses."""
    write_clip(8, (48, 32))
    shipped = Path(of.__file__).with_name("weights.safetensors")
    tensors, settings = read_checkpoint(shipped)
    for name, tensor in tensors.items():
        if ".stem." in name or ".layers." in name:
            tensor[2:] = 0
    write_checkpoint("weights.safetensors", tensors, settings)
    command(f"{RUN} --frames 4")
    Path("run/metrics.png").unlink()


def continue_run():
    """By `FlowLearner.load` on the run's checkpoint, and by the command."""
    learner = of.FlowLearner.load("run/checkpoint.safetensors", "cpu")
    before = weights(learner.model)
    flows = [learner.step(frame.image) for frame in of.read_video("clip.tif", start=4)]
    command(f"{RUN} --resume")
    files = [of.read_flo(path) for path in sorted(Path("run/flow").iterdir())]
    return {
        "flows": np.mean(flows, axis=(1, 2)),
        "learned": np.linalg.norm(weights(learner.model) - before),
        "files": np.mean(files, axis=(1, 2)),
        "video frames": len(list(of.read_video("run/flow.mp4"))),
        **columns("run", "pair", "time", "loss", "mean_speed"),
    }


# The writer and the continuation, both run in the archive's folder, and the relative tolerance.
# A `FlowLearner` goes on with its own weights, but with today's searches, solver and rounding.
FORMATS = {
    "cost-to-come-optimizer-1": (write_cost_to_come, continue_cost_to_come, 1e-7),
    "hamiltonian-learner-1": (write_hamiltonian_learner, continue_hamiltonian_learner, 1e-9),
    "hamiltonian-learner-2": (write_module_learners, continue_module_learners, 1e-7),
    "law-optimizer-1": (write_law_optimizer, continue_law_optimizer, 1e-9),
    "law-optimizer-2": (write_law_optimizer, continue_law_optimizer, 1e-9),
    "law-optimizer-2-hessian-damping": (
        partial(write_law_optimizer, hessian_damping=0.1),
        partial(continue_law_optimizer, hessian_damping=0.1),
        1e-9,
    ),
    "case-study-1": (write_case_study, continue_case_study, 1e-3),
    "case-study-2": (write_case_study, continue_case_study, 1e-3),
    "case-study-3": (write_recommended_study, continue_recommended_study, 1e-3),
    "case-study-settings-1": (write_case_study_settings, continue_case_study_settings, 0),
    "run-1-flow-learner-2": (write_run, continue_run, 5e-2),
    "run-2-checkpoint-2": (write_run, continue_run, 5e-2),
    "run-2-flow-learner-3": (write_run, continue_run, 5e-2),
    "run-2-flow-learner-4": (write_run, continue_run, 5e-2),
}


def write(name):
    archive = Path(__file__).resolve().with_name(name)
    if archive.with_suffix(".zip").exists():
        raise FileExistsError(f"{name}.zip is already stored. Give a new version a new name.")
    start, go_on, _ = FORMATS[name]
    with tempfile.TemporaryDirectory() as kept, tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        with contextlib.chdir(kept):
            start()
        with contextlib.chdir(shutil.copytree(kept, scratch, dirs_exist_ok=True)):
            np.savez(Path(kept, "expected.npz"), **go_on())
        shutil.make_archive(str(archive), "zip", kept)


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # which would hold the path of the network's module
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        write(name)
