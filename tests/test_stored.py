"""Data that a release stored still opens, and continues as it did in that release."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

STORED = Path(__file__).with_name("stored")
FORMATS = runpy.run_path(str(STORED / "write.py"))["FORMATS"]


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
        for key, values in expected.items():
            allowed = tolerance * abs(values).max()
            np.testing.assert_allclose(found[key], values, rtol=0, atol=allowed, err_msg=key)


@pytest.mark.parametrize("name", ["case-study-1", "case-study-2"])
def test_a_stored_case_study_refuses_another_network_of_the_same_shapes(name, unpack):
    unpack(name)
    module = Path("stored_network.py")
    module.write_text(module.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(AssertionError, match="another flow network"):
        FORMATS[name][1]()


def test_an_emptied_file_of_a_run_without_checksums_is_written_again(unpack):
    unpack("run-1-flow-learner-2")
    for name in ("run/flow/000001.flo", "run/occlusion/000002.png"):
        Path(name).write_bytes(b"")
    found = FORMATS["run-1-flow-learner-2"][1]()
    with np.load("expected.npz") as expected:
        np.testing.assert_allclose(found["files"], expected["files"], atol=1e-3)
    assert Path("run/occlusion/000002.png").stat().st_size
