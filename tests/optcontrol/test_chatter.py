"""A Python function that chatters across a jump is refused early, and nothing else is."""

import math
from itertools import cycle

import numpy as np
import pytest
import torch

import optcontrol as oc


def relay(t, y):
    return -2.0 if y > 0.3 else 1.0


def test_the_message_names_the_cause():
    with pytest.raises(oc.SolverError, match="chatters across a jump") as caught:
        oc.solve(relay, (0, 2), 0.0, backend="numpy")
    assert caught.value.t == pytest.approx(0.3, abs=1e-3)


def assert_refused_early(solution, time):
    assert solution.status is oc.Status.TOO_MANY_STEPS
    assert float(solution.t_final) == pytest.approx(time, abs=2e-3)
    assert solution.stats.steps + solution.stats.rejected < 5000


CHATTERING = {
    "relay": (relay, (0, 2), 0.0, 0.3),
    "from the start": (relay, (0, 2), 0.3, 0),
    "lopsided": (lambda t, y: -100.0 if y > 0.3 else 1.0, (0, 2), 0.0, 0.3),
    "backward": (lambda t, y: np.sign(y - 0.3), (2, 0), 1.0, 1.3),
    "friction": (lambda t, y: [y[1], -y[0] - 0.3 * np.sign(y[1])], (0, 20), [2, 0], 3 * np.pi),
    "oblique": (lambda t, y: [y[1], -2 * np.sign(y[0] + y[1])], (0, 20), [1, 0], np.sqrt(2) - 1),
    "moving": (lambda t, y: -2 * np.sign(y - t), (0, 20), 3.0, 1),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [*zip(CHATTERING, cycle(["auto"])), *zip(CHATTERING, cycle(["radau5", "rodas4", "bosh3"]))],
)
def test_chatter_is_refused_early(name, method):
    field, span, y0, time = CHATTERING[name]
    options = {"method": method, "backend": "numpy", "on_failure": "status"}
    assert_refused_early(oc.solve(field, span, y0, **options), time)


def test_on_torch_where_the_jump_cannot_be_followed():
    y0 = torch.zeros((), dtype=torch.float64)
    solution = oc.solve(lambda t, y: 1 - 3 * (y.item() > 0.3), (0, 2), y0, on_failure="status")
    assert_refused_early(solution, 0.3)


def test_only_the_rows_that_chatter_fail():
    options = {"batch_dims": 1, "backend": "numpy", "on_failure": "status"}
    solution = oc.solve(lambda t, y: np.where(y > 0.3, -2, 1), (0, 2), [[0.0], [-5]], **options)
    assert solution.status.tolist() == [oc.Status.TOO_MANY_STEPS, oc.Status.FINISHED]
    assert solution.y_final[1] == pytest.approx(-3)


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y: [relay(t, y[0]) if t < 5e-5 else 1, 1],
        lambda t, y: [relay(t, y[0]) if y[1] < 5e-5 else 1, 1],
    ],
    ids=["by the time", "by the state"],
)
def test_a_burst_that_ends_is_followed(field):
    solution = oc.solve(field, (0, 1000), [0.3, 0], first_step=1e-9, backend="numpy")
    assert solution.stats.steps + solution.stats.rejected > 2000
    assert solution.y_final[0] == pytest.approx(1000.3 - 5e-5, abs=1e-5)


def test_chatter_goes_on_to_a_terminal_event_within_reach():
    event = oc.Event(lambda t, y: t - 2e-5, terminal=True)
    solution = oc.solve(relay, (0, 1e6), 0.3, events=event, backend="numpy")
    assert solution.status is oc.Status.EVENT


def test_chatter_goes_on_to_an_end_within_reach():
    solution = oc.solve(relay, (0, 0.8), 0.0, rtol=1e-4, backend="numpy")
    assert solution.y_final == pytest.approx(0.3, abs=0.01)


def test_many_jumps_that_are_crossed_are_not_chatter():
    def field(t, y):
        return [y[1], -np.sign(y[0]), 1]

    event = oc.Event(lambda t, y: y[2] - 100, terminal=True)
    solution = oc.solve(field, (0, 1e12), [0.5, 0, 0], events=event, backend="numpy")
    assert solution.y_final[0] == pytest.approx(0.5, abs=1e-3)


def test_the_search_stays_in_the_domain_of_a_smooth_field():
    def field(t, y):
        return [-(math.sqrt(y[0]) ** 3), -1e4 * (y[1] - math.sqrt(y[0]))]

    end = oc.solve(field, (0, 1e9), [1e12, 0], rtol=1e-10, atol=1e-30, backend="numpy").y_final
    assert end[0] == pytest.approx(4e-18, rel=1e-6, abs=0)
