"""A stock GPU machine, which of this project's libraries has only torch, numpy, scipy and sympy."""

import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PRESENT = {"torch", "numpy", "scipy", "sympy", "mpmath"}  # sympy brings the last
# Of the two test modules, one fails on import, and the other as it runs.
SCRIPT = """
import gc, sys
sys.modules.update(dict.fromkeys({}))
gc.set_threshold(50_000)
import gpu, pytest
assert gpu.main()
tests = ["tests/optical_flow/test_cli.py", "tests/optcontrol/test_repeats.py"]
sys.exit(pytest.main(["-rs", "-p", "no:cacheprovider", *tests]))
"""


@pytest.fixture(scope="module")
def output():
    """What `make gpu` and then pytest print there. They share a process, and its imports."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    lines = [*project["dependencies"], *extras["dask"], *extras["testing"]]
    absent = {re.match(r"[\w.-]+", line)[0] for line in lines} - PRESENT
    modules = [m for m, names in packages_distributions().items() if names[0].lower() in absent]
    path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(modules), "--device=cpu"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split("test session starts")


def test_make_gpu_checks_every_part_and_names_what_it_skips(output):
    table, _ = output
    checked = re.findall(r"^\| (\w+) .* agrees \|$", table, re.MULTILINE)
    assert set(checked) == {"solve", "optimizer", "paper", "flow"}
    assert set(re.findall(r"it needs (\w+)", table)) == {"CUDA", "av", "llvmlite", "safetensors"}


def test_pytest_skips_by_name(output):
    _, report = output
    assert set(re.findall(r"needs (\w+)", report)) == {"av", "llvmlite"}
