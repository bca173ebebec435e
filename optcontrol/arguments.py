"""For libraries built on this one: arguments read, and named in messages, as `solve` does it."""

from optcontrol._core.arrays import as_array, to_host, widest_float
from optcontrol._core.cores import available_cores
from optcontrol._core.naming import unknown
from optcontrol.analysis.labels import label
from optcontrol.integrate.posing.schedule import span_ends

__all__ = [
    "as_array",
    "available_cores",
    "label",
    "span_ends",
    "to_host",
    "unknown",
    "widest_float",
]
