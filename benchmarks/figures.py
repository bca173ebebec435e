"""Rerun every published figure, and redraw every picture of the manual.

    python benchmarks/figures.py [PART ...] [--data DIR] [--out DIR]

Each part runs in processes of its own, and its tables are kept in OUT/PART.md. Naming an earlier
OUT resumes the case study's runs. The exit status is 1 if a part fails or misses a target.
"""

import harness  # isort: skip

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLES, IMAGES = HERE.parent / "docs" / "examples", HERE.parent / "docs" / "images"
PICTURES = {
    "cart_pole.py": "cart-pole.png",
    "check_stability.py": "stability.png",
    "derive_a_law.py": "law-stability.png",
    "goddard.py": "goddard.png",
    "model_predictive.py": "model-predictive.png",
    "value_function.py": "value-function.png",
}
PLAIN = (
    "integrators",
    "gradients",
    "neural_odes",
    "fitting",
    "nonsmooth",
    "daes",
    "stiff",
    "scipy_suite",
    "optimal_control",
    "mpc",
    "hjb",
    "reachability",
    "optimizer_step",
    "learner_paths",
    "learner_step",
    "costates",
    "paper",
    "gpu",
)

Command = list[str | Path]


def commands(data: Path | None, out: Path) -> dict[str, list[Command]]:
    """Each part's scripts, with their arguments."""
    with_data = ["--data", data] if data else []
    return {
        "pictures": [
            *([EXAMPLES / script, IMAGES / picture] for script, picture in PICTURES.items()),
            [HERE / "tutorial_pictures.py"],
            [EXAMPLES / "demo.py", out / "demo"],
        ],
        **{name: [[HERE / f"{name}.py"]] for name in PLAIN},
        "work_precision": [
            [HERE / "work_precision.py", "--picture", IMAGES / "work-precision.png"]
        ],
        "callables": [[HERE / "callables.py"], [HERE / "callables.py", "held_out"]],
        "continual": [[HERE / "continual.py", *with_data]],
        "streams": [[HERE / "streams.py", *with_data]],
        "flow": [[HERE / "flow.py", *with_data]],
        "flow_learning": [[HERE / "flow_learning.py", *with_data]],
        "case_study": [[HERE / "case_study.py", "--out", out / "case-study"]],
    }


def lacking(part: str, data: Path | None) -> str | None:
    if part == "gpu":
        import torch

        return None if torch.cuda.is_available() else "a GPU"
    return "the data" if part in ("continual", "streams") and data is None else None


def succeeds(command: Command, log: Path) -> bool:
    """Run a script, and copy what it prints to the terminal and to the end of the log."""
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, encoding="utf-8", env=environment
        ) as process,
    ):
        for line in process.stdout:
            print(line, end="", flush=True)
            file.write(line)
    return process.returncode == 0


def run(part: str, scripts: list[Command], out: Path) -> bool:
    print(f"\n## {part}\n", flush=True)
    log = out / f"{part}.md"
    log.write_text("")
    outcomes = [succeeds(command, log) for command in scripts]
    if part == "pictures" and outcomes[-1]:
        shutil.copyfile(out / "demo" / "flow.png", IMAGES / "demo-flow.png")
    return all(outcomes)


def main() -> bool:
    arguments = harness.command_line(
        __doc__,
        commands(None, Path()),
        data=harness.DATA,
        out=(Path, time.strftime("out/figures/%Y%m%d-%H%M%S"), "the folder for the tables"),
    )
    data, out, rows, sound = arguments.data, arguments.out, [], True
    out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        started = time.perf_counter()
        if need := lacking(part, data):
            outcome = f"left out: it needs {need}"
        elif run(part, commands(data, out)[part], out):
            outcome = "done"
        else:
            outcome, sound = "**failed, or missed a target**", False
        rows.append([part, outcome, f"{(time.perf_counter() - started) / 60:.1f}"])
    print(f"\nThe tables are in {out}.\n")
    harness.print_table(["Part", "Outcome", "Minutes"], rows)
    return sound


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
