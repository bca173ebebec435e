"""Random programs, traced against plain calls. TRACING_SEEDS=5000 makes a longer search."""

import os

import numpy as np
import pytest

from optcontrol._core.errors import TracingError

from .probing import Probe
from .programs import Program

SEEDS = int(os.environ.get("TRACING_SEEDS", "20"))


def is_ill_conditioned(probe, t, y, expected):
    """Whether rounding decides the value here, as at a tie that another order of sums breaks."""
    rng = np.random.default_rng(0)
    for _ in range(30):
        nearby = y + 1e-13 * rng.normal(size=y.shape)
        if not np.allclose(probe.plain(t + 1e-13 * rng.normal(), nearby), expected, 1e-9, 1e-9):
            return True
    return False


def compare(program):
    """The number of points at which the two agree, or None if it is not traced."""
    try:
        probe = Probe(program.function, program.y0, program.batch_dims)
    except TracingError:
        return None
    agreed = 0
    for t, y in probe.points(9):
        compiled = probe.compiled(t, y)
        try:
            expected = probe.plain(t, y)
        except (ArithmeticError, TypeError, ValueError, IndexError):
            continue  # the program is at fault, which the check at a solve's start would find
        if compiled is None:
            continue
        if np.allclose(compiled, expected, 1e-8, 1e-8, equal_nan=True):
            agreed += 1
        else:
            assert is_ill_conditioned(probe, t, y, expected), (
                f"{program.source}at t = {t}, y = {y.tolist()}: {compiled} against {expected}"
            )
    return agreed


@pytest.mark.parametrize("kind", ["real", "complex", "batch"])
def test_a_random_program_gives_the_values_of_a_plain_call(kind):
    agreed = [compare(Program(seed, kind)) or 0 for seed in range(SEEDS)]
    assert np.mean(agreed) > 7
