"""Threads that solve at once, first compilation included."""

import math
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

x, u, k = sp.symbols("x u k")


def together(function, arguments):
    barrier, interval = threading.Barrier(len(arguments)), sys.getswitchinterval()

    def run(argument):
        barrier.wait()
        return function(argument)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(arguments)) as pool:
            return list(pool.map(run, arguments))
    finally:
        sys.setswitchinterval(interval)


def test_the_same_and_different_systems_compile_at_once():
    def decay(n):
        system, rates = oc.ODE({x: -(n % 3 + 23) * k * x}), np.linspace(0, n / 100, 50)
        method = ("tsit5", "radau5")[n % 2]
        solution = oc.solve(system, (0, 1), [1], params={k: rates}, method=method, dense=True)
        return solution(0.5)[:, 0] / np.exp(-(n % 3 + 23) * rates / 2)

    np.testing.assert_allclose(together(decay, range(12)), 1, rtol=1e-6)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_each_thread_gets_its_own_gradient(backend):
    def slope(rate):
        rate = torch.tensor(rate, dtype=torch.float64, requires_grad=True)
        system = oc.ODE({x: -k * x / 29})
        oc.solve(system, (0, 29), [1], params={k: rate}, backend=backend).y_final.backward()
        return float(rate.grad)

    rates = np.linspace(0.5, 2, 4)
    np.testing.assert_allclose(together(slope, rates), -np.exp(-rates), rtol=1e-6)


def test_other_libraries_methods_leave_the_warning_filters_alone():
    def decay(n):
        options = [{"method": "scipy:LSODA"}, {"method": "torchdiffeq:implicit_adams", "dt": 0.05}]
        return float(oc.solve(lambda t, y: -y, (0, 1), float(n), **options[n % 2]).y_final) / n

    decay(1), decay(2)  # importing them may add filters
    filters = list(warnings.filters)
    np.testing.assert_allclose(together(decay, range(1, 7)), 1 / math.e, rtol=1e-5)
    assert warnings.filters == filters


@pytest.mark.parametrize("transcription", ["shooting", "collocation"])
def test_one_control_problem_is_optimised_from_several_starts(transcription):
    problem = oc.ControlProblem({x: u}, [u], 31 * (x**2 + u**2), initial={x: 1}, t_span=(0, 1))
    starts = np.arange(1.0, 5)
    costs = together(
        lambda start: oc.optimize(problem, initial=[start], transcription=transcription).cost,
        starts,
    )
    np.testing.assert_allclose(costs, 31 * math.tanh(1) * starts**2, rtol=1e-6)
