"""The Jacobian of a Python function, by whichever means its arrays allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Jacobian
from optcontrol.linalg.differences import differenced_jacobian


def jacobian_of(
    ops: EagerOperations, function: Callable[[Any], Any], y: Any, rtol: float
) -> Jacobian:
    """By differences on numpy, and by autograd on torch.

    A large Jacobian is not stored, and its systems are solved well within `rtol`.
    """
    if ops.xp is np:
        return differenced_jacobian(ops, function, y, rtol)
    from optcontrol.linalg.autograd import autograd_jacobian

    return autograd_jacobian(ops, function, y, rtol)
