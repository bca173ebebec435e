"""pyproject.toml declares the libraries that the packages import, and no others."""

import re
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"optcontrol", "learning_laws", "optical_flow"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
IMPORT = re.compile(r"^ *(?:from ([\w.]+) import |import ([\w.]+)(?: as \w+)?(?:  #.*)?$)", re.M)
# The only places that may import an extra.
EXTRAS = {
    "optcontrol/control/state_space.py": "control",
    "optcontrol/testing/": "testing",
    "learning_laws/testing/": "testing",
    "optical_flow/paper/experiment/workers.py": "dask",
}


def names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


def imported(path):
    modules = {a or b for a, b in IMPORT.findall(path.read_text(encoding="utf-8"))}
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - PACKAGES


def test_the_dependencies_are_what_is_imported():
    providers, used = packages_distributions(), set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        modules = imported(path)
        for module in modules - providers.keys():
            import_module(module)  # which names it, for conftest.py to skip or report
        libraries = names(providers[module][0] for module in modules)
        for place, extra in EXTRAS.items():
            if path.relative_to(ROOT).as_posix().startswith(place):
                libraries -= names(PROJECT["optional-dependencies"][extra])
        used |= libraries
    assert used == names(PROJECT["dependencies"])


def test_every_dependency_is_pinned_for_development():
    extras = [x for extra in EXTRAS.values() for x in PROJECT["optional-dependencies"][extra]]
    pinned = names((ROOT / "constraints.txt").read_text(encoding="utf-8").split())
    assert names([*PROJECT["dependencies"], *extras]) <= pinned


def test_the_citation_and_the_changelog_name_this_version():
    version = import_module("optcontrol").__version__
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {version} (" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
