"""The traced form of a function, evaluated without a solve and without the check at its ends."""

import numpy as np

from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.integrate.tracing.calls import Calls
from optcontrol.integrate.tracing.equations import Traces, traced
from optcontrol.systems.layout import Layout


class Probe:
    def __init__(self, function, y0, batch_dims=0, params=None):
        self.function, self.params = function, params or {}
        self.layout = layout = Layout.of(y0, batch_dims)
        self.shape = layout.pack(y0).shape
        rates, recording = tracing(
            lambda: Calls(layout, self.shape[-1]).rates(function, self.params)
        )
        self.traced = traced(
            Traces(layout.rows, self.shape[-1], tuple(rates), (), (), (), None, None)
        )
        self.data = recording.data()

    def compiled(self, t, y):
        """The flat rates, or None if the code reports that Python would raise."""
        rows = self.layout.rows
        by_row = self.data[self.traced.parameter_places]
        self.data[FAULT] = 0
        columns = np.vstack([np.broadcast_to(t, rows), y.reshape(rows, -1).T, by_row])
        rates = self.traced.probe(columns, self.data).T.reshape(self.shape)
        return None if self.data[FAULT] else rates

    def plain(self, t, y):
        layout = self.layout
        t = layout.time(np.reshape(t, (-1, 1))) if layout.batch else float(t)
        with np.errstate(all="ignore"):
            return layout.pack(self.function(t, layout.lend(y), **self.params))

    def points(self, count, seed=0):
        """Times in (0, 3) and states in (−2, 2). Every third is on a grid, to make ties."""
        rng = np.random.default_rng(seed)
        for k in range(count):
            t = rng.uniform(0, 3, self.layout.rows if self.layout.batch else None)
            y = rng.uniform(-2, 2, self.shape)
            yield (t, y) if k % 3 < 2 else (np.round(2 * t) / 2, np.round(2 * y) / 2)


def assert_faithful(function, y0, batch_dims=0, params=None, count=24):
    probe = Probe(function, y0, batch_dims, params)
    for t, y in probe.points(count):
        compiled = probe.compiled(t, y)
        assert compiled is not None, f"a fault at {t}, {y}"
        np.testing.assert_allclose(
            compiled, probe.plain(t, y), rtol=1e-10, atol=1e-11, err_msg=f"at {t}, {y}"
        )
