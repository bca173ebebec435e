"""Run the installed scipy's own tests of `solve_ivp` and `odeint` on our stand-ins.

python benchmarks/scipy_suite.py

The two names are replaced in the tests' modules. A test that fails is run again with its checks of
scipy's own `nfev`, `njev` and `nlu` waived. The exit status is 1 if it still fails.
"""

import os
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from harness import command_line, print_table  # isort: skip

import pytest
import scipy

from optcontrol.compat import scipy as ours

MODULES = ("scipy.integrate._ivp.tests.test_ivp", "scipy.integrate.tests.test_integrate")
SELECTION = "test_ivp or odeint or test_repeated_t_values"

PASSES = "Passes"
INTERNAL = "Calls neither function: it tests scipy's solver classes or helpers"
COUNTS = "Passes, but for its bounds on scipy's own `nfev`, `njev` and `nlu`"


class AnyCount(int):
    """A count that meets every bound."""

    def _meets(self, other):
        return True

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _meets
    __hash__ = int.__hash__


class Substitution:
    """A pytest plugin that replaces the two functions, and notes how each test ends."""

    def __init__(self, only=None):
        self.only, self.outcomes, self.backends = only, {}, Counter()

    def solve_ivp(self, *args, **kwargs):
        self.called = True
        result = ours.solve_ivp(*args, **kwargs)
        self.backends[result.backend] += 1
        if self.only is not None:
            result.update({name: AnyCount(result[name]) for name in ("nfev", "njev", "nlu")})
        return result

    def odeint(self, *args, **kwargs):
        self.called = True
        return ours.odeint(*args, **kwargs)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self.only is None or item.name in self.only]

    def pytest_runtest_setup(self, item):
        self.called = False
        item.module.solve_ivp, item.module.odeint = self.solve_ivp, self.odeint

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo:
            message = " ".join(call.excinfo.exconly().split())[:200]
            self.outcomes[item.name] = f"**Fails**: {message}"
        elif call.when == "call":
            self.outcomes[item.name] = PASSES if self.called else INTERNAL


def run(only=None):
    plugin = Substitution(only)
    quiet = ["-p", "no:cacheprovider", "--no-header", "--no-summary", "-qq", "-c", os.devnull]
    # By way of links the modules are no part of scipy, so their functions are traced as a user's.
    with tempfile.TemporaryDirectory() as folder:
        for module in MODULES:
            source = Path(find_spec(module).origin)
            Path(folder, source.name).symlink_to(source)
        options = ["-p", "scipy.conftest", "--import-mode=importlib", "-k", SELECTION]
        code = pytest.main([*quiet, *options, folder], [plugin])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"pytest could not run scipy's tests: {code!r}")
    return plugin


def main():
    command_line(__doc__)
    sys.dont_write_bytecode = True
    first = run()
    outcomes = first.outcomes
    if failed := {name for name, x in outcomes.items() if x not in (PASSES, INTERNAL)}:
        for name, outcome in run(failed).outcomes.items():
            outcomes[name] = COUNTS if outcome == PASSES else outcome
    print(f"\n{len(outcomes)} tests of scipy {scipy.__version__}\n")
    rows = [
        (outcome, count, ", ".join(k for k, x in outcomes.items() if x == outcome != PASSES))
        for outcome, count in Counter(outcomes.values()).most_common()
    ]
    print_table(["Outcome", "Tests", "Names"], rows)
    print_table(["`solve_ivp` ran on", "Times"], first.backends.most_common())
    return set(outcomes.values()) <= {PASSES, INTERNAL, COUNTS}


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
