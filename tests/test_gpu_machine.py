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


@pytest.fixture(scope="module")
def run_without_the_others():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    lines = [*project["dependencies"], *extras["dask"], *extras["testing"]]
    absent = {re.match(r"[\w.-]+", line)[0] for line in lines} - PRESENT
    modules = [m for m, names in packages_distributions().items() if names[0].lower() in absent]

    def run(code, *arguments):
        blocking = f"import runpy, sys; sys.modules.update(dict.fromkeys({modules}))"
        path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
        result = subprocess.run(
            [sys.executable, "-c", f"{blocking}; {code}", *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_make_gpu_checks_every_part_and_names_what_it_skips(run_without_the_others):
    table = run_without_the_others("runpy.run_module('gpu', run_name='__main__')", "--device=cpu")
    checked = re.findall(r"^\| (\w+) .* agrees \|$", table, re.MULTILINE)
    assert set(checked) == {"solve", "optimizer", "paper", "flow"}
    assert set(re.findall(r"it needs (\w+)", table)) == {"CUDA", "av", "llvmlite", "safetensors"}


def test_pytest_skips_by_name(run_without_the_others):
    """One module fails on import, and one test as it runs."""
    tests = ["tests/optical_flow/test_cli.py", "tests/optcontrol/test_repeats.py"]
    code = "runpy.run_module('pytest', run_name='__main__')"
    report = run_without_the_others(code, "-rs", "-p", "no:cacheprovider", *tests)
    assert set(re.findall(r"needs (\w+)", report)) == {"av", "llvmlite"}
