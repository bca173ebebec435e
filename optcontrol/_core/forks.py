"""Letting a forked child solve, whatever another thread of its parent was computing."""

from __future__ import annotations

import sys
import threading
from functools import cached_property


def renew_property_locks() -> None:
    """Unlock the package's cached properties, in a child that lacks the thread which held them.

    Before Python 3.12, each holds one lock for all the instances of its class while it computes.
    """
    if sys.version_info >= (3, 12):
        return
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "optcontrol":
            classes = [x for x in vars(module).values() if isinstance(x, type)]
            for attribute in (x for kind in classes for x in vars(kind).values()):
                if isinstance(attribute, cached_property):
                    vars(attribute)["lock"] = threading.RLock()
