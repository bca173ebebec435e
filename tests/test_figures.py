"""One command reruns every benchmark and redraws every picture."""

import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the harness pins threads
    return runpy.run_path(str(BENCHMARKS / "figures.py"))


def test_every_benchmark_and_picture_has_its_part(figures, tmp_path):
    parts = figures["commands"](tmp_path, tmp_path)
    scripts = {command[0] for commands in parts.values() for command in commands}
    runnable = {x for x in BENCHMARKS.glob("*.py") if "__main__" in x.read_text(encoding="utf-8")}
    assert runnable - scripts == {BENCHMARKS / "figures.py"}
    assert all(script.exists() for script in scripts)
    drawn = {
        x.name for kind in ("case-study", "tutorial") for x in figures["IMAGES"].glob(f"{kind}-*")
    }
    pictures = {x.name for x in figures["IMAGES"].iterdir()} - drawn
    assert pictures == {*figures["PICTURES"].values(), "demo-flow.png", "work-precision.png"}


def test_a_failing_script_keeps_its_output_and_the_next_one_runs(figures, tmp_path):
    scripts = [["-c", "print('one'); raise SystemExit(1)"], ["-c", "print('two')"]]
    assert not figures["run"]("part", scripts, tmp_path)
    assert (tmp_path / "part.md").read_text().split() == ["one", "two"]


def test_what_the_benchmarks_import_from_the_packages_exists():
    """Most need their peers and many minutes, so no test runs them."""
    ours = r"^ *(from (?:optcontrol|learning_laws|optical_flow)\S* import (?:\([^)]*\)|.*))"
    for script in BENCHMARKS.rglob("*.py"):
        for statement in re.findall(ours, script.read_text(encoding="utf-8"), re.MULTILINE):
            exec(statement, {})
