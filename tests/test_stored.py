"""Data that a release stored still opens, and continues as it did in that release."""

import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from optical_flow import FlowLearner
from optical_flow.io.checkpoint import read_checkpoint
from optical_flow.paper.experiment import figures, workers

STORED = Path(__file__).with_name("stored")
WRITE = runpy.run_path(str(STORED / "write.py"))
FORMATS = WRITE["FORMATS"]
# An older flow learner goes on by today's rule, which moves its weights by another amount.
OLDER_LEARNERS = ["run-1-flow-learner-2", "run-2-checkpoint-2", "run-2-flow-learner-3"]
CHANGED = {name: {"learned"} for name in OLDER_LEARNERS}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda name: shutil.unpack_archive(STORED / f"{name}.zip")
    sys.modules.pop("stored_network", None)


@pytest.mark.parametrize("name", sorted({*FORMATS, *(x.stem for x in STORED.glob("*.zip"))}))
def test_stored_data_continues_as_it_did(name, unpack):
    unpack(name)
    _, go_on, tolerance = FORMATS[name]
    found = go_on()
    with np.load("expected.npz") as expected:
        assert found.keys() == set(expected)
        for key in found.keys() - CHANGED.get(name, set()):
            allowed = tolerance * abs(expected[key]).max()
            np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=allowed, err_msg=key)


@pytest.mark.parametrize("name", ["case-study-1", "case-study-2"])
def test_a_stored_case_study_refuses_another_network_of_the_same_shapes(name, unpack):
    unpack(name)
    module = Path("stored_network.py")
    module.write_text(module.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(AssertionError, match="another flow network"):
        FORMATS[name][1]()


def test_a_run_in_mixed_units_keeps_them_and_gives_them_to_the_rest_of_its_sweep(
    unpack, monkeypatch
):
    monkeypatch.setattr(workers, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(figures, "save", lambda figure, path: None)
    unpack("case-study-2")
    options = f"{WRITE['STUDY']} {WRITE['OWN_NETWORK']}"
    shutil.copytree("paper", "sweep/base")
    for _ in range(2):  # the second reads what today's code stored
        WRITE["command"](f"sweep {options} --out sweep --vary c=1000,500 --workers 1")
        for run in ("base", "c=500"):
            tensors, settings = read_checkpoint(f"sweep/{run}/checkpoint.safetensors")
            assert (settings["study"], settings["units"]) == (3, "mixed")
            assert not tensors["learner.seconds"]
            assert tensors["frozen.6"].shape == (9, 2)


def test_an_emptied_file_of_a_run_without_checksums_is_written_again(unpack):
    unpack("run-1-flow-learner-2")
    for name in ("run/flow/000001.flo", "run/occlusion/000002.png"):
        Path(name).write_bytes(b"")
    found = FORMATS["run-1-flow-learner-2"][1]()
    with np.load("expected.npz") as expected:
        np.testing.assert_allclose(found["files"], expected["files"], atol=0.03)
    assert Path("run/occlusion/000002.png").stat().st_size


@pytest.mark.parametrize("name", OLDER_LEARNERS)
def test_a_stored_flow_learner_keeps_every_weight(name, unpack):
    unpack(name)
    tensors, _ = read_checkpoint("run/checkpoint.safetensors")
    cascade = FlowLearner.load("run/checkpoint.safetensors", "cpu").model.cascade
    stored = {k.partition("cascade.")[2]: x for k, x in tensors.items() if "model.cascade." in k}
    torch.testing.assert_close(dict(cascade.state_dict()), stored, rtol=0, atol=0)
