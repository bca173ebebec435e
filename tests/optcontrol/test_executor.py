"""An ensemble that is split over an executor has the results of the whole."""

import pickle
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import astuple, replace

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.integrate.native import kernel

t, x, v, mu, z, u = sp.symbols("t x v mu z u")
VAN_DER_POL = oc.ODE({x: v, v: mu * (1 - x**2) * v - x})
FORCED = oc.ODE({x: v, v: z - x + sp.Heaviside(t - mu)}, time=t)
STARTS = np.random.default_rng(0).uniform(0.5, 2, (5, 7, 2))


class Pickling(Executor):
    """Runs each task at once, on a copy that has been through pickle."""

    tasks = 0

    def submit(self, function):
        self.tasks += 1
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))())))
        return future


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as executor:
        yield executor


def contents(solution):
    arrays = [solution.t, solution.y, solution.t_final, solution.y_final, solution.status]
    arrays += [*solution.t_events, *solution.y_events, *solution.event_rows]
    parts = [part for x in arrays for part in (x if isinstance(x, tuple) else [x])]
    # Uncompiled, every call of the field counts for all the rows that are still under way.
    stats = solution.stats
    stats = stats if stats.backend == "llvm" else replace(stats, evaluations=None)
    return [(type(x), np.asarray(x).dtype, np.asarray(x)) for x in parts], astuple(stats)


def both(executor, *arguments, chunks=3, **options):
    local = oc.solve(*arguments, **options)
    split = oc.solve(*arguments, **options, executor=executor, chunks=chunks)
    np.testing.assert_equal(contents(split), contents(local))
    return split, local


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
def test_every_output_of_a_batch_with_two_axes(backend):
    knots = np.linspace(0, 3, 5)
    split, local = both(
        Pickling(),
        FORCED,
        (0, np.linspace(2, 3, 5)[:, None]),
        STARTS,
        params={mu: np.linspace(0.5, 2, 7), z: oc.Signal(knots, np.outer(knots, range(7)) / 9)},
        method="tsit5",
        rtol=1e-5,
        t_eval=[0.3, 1, 2.9],
        events=[v, oc.Event(x - 2.2, terminal=True)],
        dense=True,
        backend=backend,
    )
    assert {oc.Status.FINISHED, oc.Status.EVENT} == set(split.status.flat)
    assert split.event_rows[0].max() == 34
    np.testing.assert_array_equal(split([0.1, 2.5]), local([0.1, 2.5]))
    np.testing.assert_array_equal(split[x * z + mu], local[x * z + mu])


def test_rows_that_turn_stiff_and_chunks_of_any_size(threads):
    params = {mu: np.r_[np.linspace(0.1, 2, 18), 1e4, 1]}
    for chunks in (None, 1, 1000):
        split, _ = both(threads, VAN_DER_POL, (0, 5), [2, 0], params=params, chunks=chunks)
    assert split.stats.methods == ("dop853", "radau5")


def test_a_worker_compiles_a_system_once(monkeypatch):
    compiled, original = [], kernel.Kernel
    monkeypatch.setattr(kernel, "Kernel", lambda *x: compiled.append(x) or original(*x))
    executor, signal = Pickling(), oc.Signal([0, 1], [0, 1])
    system, y0 = oc.ODE({x: z - 17 * x}), np.ones((640, 1))
    oc.solve(system, (0, 1), y0, params={z: signal}, method="euler", dt=0.1, executor=executor)
    assert (executor.tasks >= 40, len(compiled)) == (True, 1)


def test_failures_name_the_row_of_the_whole_batch(threads):
    y0 = np.zeros((2, 4, 1))
    y0[1, 1], y0[1, 3] = 1, 2
    problem = (lambda t, y: y**2, (0, 2), y0)
    options = {"batch_dims": 2, "method": "rk4", "dt": 0.1}
    split, _ = both(threads, *problem, **options, on_failure="status")
    assert np.argwhere(split.status < 0).tolist() == [[1, 1], [1, 3]]
    with pytest.raises(oc.SolverError, match=r"in row \(1, 1\).* 2 of 8 rows") as caught:
        oc.solve(*problem, **options, executor=threads)
    assert caught.value.row == (1, 1)


@pytest.mark.parametrize("xp", [np, torch], ids=["numpy", "torch"])
def test_a_callable_gets_its_own_rows_of_the_params(xp, threads):
    def field(t, y, rate, shared):
        return -rate * y[0], shared * y[1]

    y0 = (xp.ones((1, 5, 2), dtype=xp.float64), xp.ones((1, 5, 3), dtype=xp.complex128))
    rate = xp.asarray(np.linspace(1, 2, 5).reshape(1, 5, 1))
    params = {"rate": rate, "shared": xp.asarray(np.array([1j, 2j, 3j]))}
    options = {"method": "tsit5", "rtol": 1e-5, "events": lambda t, y: y[0][..., 0] - 0.5}
    split, _ = both(threads, field, (0, 1), y0, params=params, batch_dims=2, **options)
    np.testing.assert_allclose(split.t_events[0], np.log(2) / np.linspace(1, 2, 5), rtol=1e-4)


def test_feedback_linear_parts_other_libraries_and_one_trajectory(threads):
    feedback = {u: oc.Feedback(lambda t, y: -y[..., 0])}
    both(threads, oc.ODE({x: v, v: u}), (0, 1), STARTS, params=feedback)
    decay = oc.Semilinear(oc.Diagonal(-STARTS[0]), lambda t, y: np.sin(y))
    both(threads, decay, (0, 1), STARTS[1], batch_dims=1, method="exponential_euler", dt=0.1)
    for method in ("scipy:LSODA", "torchdiffeq:bosh3"):
        both(threads, VAN_DER_POL, (0, 1), STARTS[0], params={mu: 1}, method=method, rtol=1e-3)
    both(threads, lambda t, y: -y, (1, 0), STARTS[0])


@pytest.mark.parametrize(
    ("field", "params"),
    [
        (lambda t, y: -STARTS[0] * y, {}),
        (lambda t, y: y - y.mean(0), {}),
        (lambda t, y: y * np.arange(len(y))[:, None], {}),
        (lambda t, y, shared: y * shared.sum(), {"shared": np.ones(7)}),
    ],
)
def test_a_callable_that_cannot_be_split_is_refused(field, params, threads):
    with pytest.raises(ValueError, match="part of the batch"):
        oc.solve(field, (0, 1), STARTS[0], params=params, batch_dims=1, executor=threads)


@pytest.mark.parametrize(
    ("coupling", "xp"),
    [
        (lambda t, y: y.mean(0) - y, np),
        (lambda t, y: y.mean(0) - y, torch),
        (lambda t, y: (t > 0.95) * y.mean(0), torch),
        (lambda t, y: (t > 0.95) * y.mean(0), np),
        (lambda t, y: (abs(t - 0.4) < 0.1) * y.mean(0), np),
        (lambda t, y: (y < 0.5) * -y.sum(0), np),
    ],
    ids=[
        "once apart",
        "once apart on torch",
        "late on torch",
        "late",
        "for a while",
        "in a region",
    ],
)
def test_rows_that_affect_each_other_only_later_are_refused(coupling, xp, threads):
    def field(t, y, rate):
        return coupling(t, y) - rate * y

    params = {"rate": xp.asarray(np.linspace(1, 2, 4)[:, None])}
    options = {"params": params, "batch_dims": 1, "method": "euler", "dt": 0.04}
    with pytest.raises(ValueError, match="part of the batch"):
        oc.solve(field, (0, 1), xp.ones((4, 1)), **options, executor=threads)


def test_rows_that_meet_again_at_the_end_are_compared_at_the_outputs(threads):
    def field(t, y, push):
        return push * np.cos(t), (y[0].mean(0) - y[0]) ** 3

    options = {"params": {"push": np.arange(4.0)[:, None]}, "t_eval": [1, 2], "batch_dims": 1}
    with pytest.raises(ValueError, match="part of the batch"):
        oc.solve(field, (0, np.pi), (np.zeros((4, 1)),) * 2, **options, executor=threads)


def test_independent_rows_pass_at_rest_and_on_an_orbit_around_a_hole(threads):
    torch.manual_seed(0)
    mixing = torch.eye(32) + 0.05 * torch.randn(32, 32)
    options = {"batch_dims": 1, "executor": threads, "chunks": 5}
    rest = oc.solve(lambda t, y: 1 - y @ mixing, (0, 40), torch.randn(5, 32), **options).y_final
    assert (rest @ mixing - 1).abs().max() < 1e-3

    def orbit(t, y):
        if (abs(y) < 0.5).any():
            raise ArithmeticError("This is inside the planet.")
        return 1j * y

    ends = oc.solve(orbit, (0, np.pi), np.ones((5, 1), complex), **options).y_final
    np.testing.assert_allclose(ends, -1, atol=1e-6)


def test_gradients_are_refused_and_never_dropped(threads):
    weight, y0 = torch.tensor(1.0, requires_grad=True), torch.ones(4, 2)

    def late(t, y):
        return -y * weight if t.max() > 0.5 else -y

    for system, params in ((VAN_DER_POL, {mu: 2 * weight}), (late, {})):
        options = {"params": params, "batch_dims": 1, "method": "rk4", "dt": 0.25}
        with pytest.raises(ValueError, match=r"torch\.no_grad"):
            oc.solve(system, (0, 1), y0, **options, executor=threads)
        with torch.no_grad():
            both(threads, system, (0, 1), y0, **options)


def test_an_error_in_one_chunk_cancels_the_others():
    class Failing(Executor):
        def submit(self, function):
            futures.append(Future())
            if len(futures) == 2:
                futures[-1].set_exception(OSError("The worker is gone."))
            return futures[-1]

    futures = []
    with pytest.raises(OSError, match="gone"):
        oc.solve(VAN_DER_POL, (0, 1), STARTS, params={mu: 1}, executor=Failing(), chunks=3)
    assert [future.cancelled() for future in futures] == [True, False, True]


def test_progress_and_bad_options(threads, capsys):
    problem = (lambda t, y: -y, (0, 1), STARTS[0])
    oc.solve(*problem, batch_dims=1, executor=threads, progress=True)
    assert "100%" in capsys.readouterr().err
    with pytest.raises(TypeError, match="get_executor"):
        oc.solve(*problem, executor=4)
    with pytest.raises(ValueError, match="needs executor"):
        oc.solve(*problem, chunks=4)
    with pytest.raises(ValueError, match="whole number"):
        oc.solve(*problem, executor=threads, chunks=0)
