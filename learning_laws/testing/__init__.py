"""Property tests for laws, and the hypothesis strategies behind them.

This package needs hypothesis: `pip install ".[testing]"` in a clone.
"""

from learning_laws.testing.check import assert_verdict, check_law
from learning_laws.testing.strategies import QuadraticLoss, actions, quadratic_losses

__all__ = ["QuadraticLoss", "actions", "assert_verdict", "check_law", "quadratic_losses"]
