"""Install the project outside the checkout, and use it there as the README does.

python .ci/check_install.py           # a wheel, beside this environment's dependencies
python .ci/check_install.py --fresh   # with its own dependencies, and no others
python .ci/check_install.py --git     # the last commit, from a git+file:// URL
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("optcontrol", "learning_laws", "optical_flow")
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out")


def run(*command: object, cwd: Path | None = None) -> None:
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def pip(*arguments: object) -> None:
    run(sys.executable, "-m", "pip", "--quiet", *arguments)


def build_wheel(folder: Path) -> Path:
    """From a copy, since setuptools would reuse whatever an earlier build left in the checkout."""
    source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
    pip("wheel", "--no-deps", "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def files(root: Path) -> set[str]:
    paths = (path.relative_to(root) for name in PACKAGES for path in (root / name).rglob("*.*"))
    return {path.as_posix() for path in paths if "__pycache__" not in path.parts}


def check(folder: Path, *, git: bool, fresh: bool) -> None:
    source = f"git+{ROOT.as_uri()}" if git else build_wheel(folder)
    environment = folder / "environment"
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    python, site = shutil.which("python", path=paths["scripts"]), Path(paths["purelib"])
    options = ["--constraint", ROOT / "constraints.txt"] if fresh else ["--no-deps"]
    pip("--python", python, "install", "--no-compile", *options, source)
    if not fresh:  # This lends the libraries. An editable install, which needs a .pth, stays out.
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if not git and (missing := files(folder / "source") - files(site)):
        sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    run(python, "-I", __file__, "--use", cwd=folder)


def use() -> None:
    """This runs in the new environment."""
    import optical_flow as of

    assert Path(of.__file__).is_relative_to(sys.prefix), f"{of.__file__} is not the installed copy."
    readme, scope = (ROOT / "README.md").read_text(encoding="utf-8"), {"__name__": "__main__"}
    frames = list(of.translation_stream(frames=4, size=(96, 64)))
    video = of.VideoWriter("clip.mp4")
    for frame in frames:
        video.write(frame.image[..., None].repeat(3, axis=2))
    video.close()
    for block in re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE):
        exec(block, scope)
    command = shutil.which("optical-flow", path=sysconfig.get_path("scripts"))
    run(command, "run", "clip.mp4", "--out", "results")
    flow, truth = of.read_flo("results/flow/000000.flo"), frames[1]
    found, still = (of.endpoint_error(x, truth.flow, truth.valid) for x in (flow, 0 * flow))
    assert found < still / 2, f"The first flow is off by {found:.2f} pixels, of {still:.2f}."
    print(f"The installed copy works. Its first flow is within {found:.2f} pixels, of {still:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--git", action="store_true", help="install the last commit, not a wheel")
    parser.add_argument("--fresh", action="store_true", help="install the dependencies anew")
    parser.add_argument("--use", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.use:
        use()
    else:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder).resolve(), git=arguments.git, fresh=arguments.fresh)
