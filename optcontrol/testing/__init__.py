"""Property tests for steppers, and the hypothesis strategies behind them.

This package needs hypothesis: `pip install ".[testing]"` in a clone.
"""

from optcontrol.testing.check import check_stepper, simplest
from optcontrol.testing.properties import (
    assert_a_stable,
    assert_backends_agree,
    assert_contracts,
    assert_damps,
    assert_error_estimate,
    assert_error_estimate_is_sharp,
    assert_interpolant,
    assert_l_stable,
    assert_order,
    assert_symplectic,
)
from optcontrol.testing.strategies import (
    StableLinearSystem,
    choice,
    hamiltonians,
    odes,
    stable_linear_systems,
    tableaus,
)

__all__ = [
    "StableLinearSystem",
    "assert_a_stable",
    "assert_backends_agree",
    "assert_contracts",
    "assert_damps",
    "assert_error_estimate",
    "assert_error_estimate_is_sharp",
    "assert_interpolant",
    "assert_l_stable",
    "assert_order",
    "assert_symplectic",
    "check_stepper",
    "choice",
    "hamiltonians",
    "odes",
    "simplest",
    "stable_linear_systems",
    "tableaus",
]
