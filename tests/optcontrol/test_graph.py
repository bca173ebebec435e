"""The passes over the expression graph, on seeded random graphs."""

import math
import os
import pickle
import subprocess
import sys
import tracemalloc
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph import memory, nodes, rolling
from optcontrol.graph.derivatives import derivative, jacobian
from optcontrol.graph.nodes import Table, apply, concat, segment_sums, stretch, take, where
from optcontrol.graph.program import Program
from optcontrol.graph.rolling import compacted, unrolled
from optcontrol.graph.traversal import ordered
from optcontrol.systems.layout import FLOAT64

INPUTS = 60
FUNCTIONS = {"sin": np.sin, "cos": np.cos, "tanh": np.tanh, "atan": np.arctan, "abs": np.abs}


class Both:
    """Builds a random graph, and beside each node its value (size, points) in plain numpy."""

    def __init__(self, seed, x):
        self.random, self.x = np.random.default_rng(seed), x

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def leaf(self, size):
        if self.random.random() < 0.2:
            values = self.random.choice([0, 1, -1, 2, 0.3], size)
            return nodes.constants(values), values[:, None] + 0 * self.x[:1]
        if size > INPUTS:
            return self.taken(self.leaf(INPUTS), size)
        start = int(self.random.integers(INPUTS - size + 1))
        return stretch("input", start, size), self.x[start : start + size]

    def taken(self, source, size):
        indices = self.random.integers(source[0].size, size=size)
        if self.random.random() < 0.7:
            indices = (self.pick([1, 2, -1]) * np.arange(size) + indices[0]) % source[0].size
        return take(source[0], Table(indices)), source[1][indices]

    def combined(self, kind, operands):
        (a, u), (b, v), (c, w) = operands
        if kind < len(FUNCTIONS):
            name = list(FUNCTIONS)[kind]
            return apply(name, a), FUNCTIONS[name](u)
        return [
            (a + b, u + v),
            (a - 2 * b - c + -a, u - 2 * v - w + -u),
            (a * b, u * v),
            (a / (1 + b**2), u / (1 + v**2)),
            (apply("exp", -(a**2)) * c, np.exp(-(u**2)) * w),
            (apply("log", 2 + b * b), np.log(2 + v * v) + 0 * u) if b.size == a.size else (-a, -u),
            (where((a < 0.137) | ~(b < 0.731), b, c), np.where((u < 0.137) | ~(v < 0.731), v, w)),
            (apply("maximum", a, b + 0.123), np.maximum(u, v + 0.123)),
        ][kind - len(FUNCTIONS)]

    def kind(self):
        return self.random.integers(len(FUNCTIONS) + 8)

    def vectors(self):
        """Of a few sizes, on both sides of the length that is unrolled."""
        sizes = [1, 3, 40, self.pick([17, 150, 400])]
        pool = [self.leaf(size) for size in sizes]

        def of_size(size):
            source = self.pick(pool[-6:] if self.random.random() < 0.7 else pool)
            return source if source[0].size == size else self.taken(source, size)

        for _ in range(30):
            size, choice = self.pick(sizes), self.random.random()
            if choice < 0.1:
                pool.append(self.leaf(size))
            elif choice < 0.2:
                parts = [self.pick(pool) for _ in range(2)]
                pool.append((concat(x for x, _ in parts), np.vstack([x for _, x in parts])))
            elif choice < 0.35:
                width = self.pick([2, 10])
                node, value = of_size(size * width)
                cuts = np.sort(self.random.integers(node.size + 1, size=size + 1))
                offsets = np.arange(size + 1) * width if choice < 0.27 else cuts
                sums = [value[first:last].sum(0) for first, last in pairwise(offsets)]
                pool.append((segment_sums(node, Table(offsets)) / 8, np.array(sums) / 8))
            else:
                operands = [of_size(n) for n in (size, self.pick([1, size]), size)]
                pool.append(self.combined(self.kind(), operands))
        return pool[-4:]

    def scalars(self):
        """Layers of repeated code with a few exceptions, and sums of their terms."""
        pool = [self.leaf(1) for _ in range(INPUTS)]
        for _ in range(8):
            kinds, layer = [self.kind(), self.kind()], []
            for _ in range(self.pick([5, 30, 60])):
                entry = self.pick(pool)
                for kind in kinds if self.random.random() < 0.9 else [self.kind()]:
                    entry = self.combined(kind, [entry, self.pick(pool), self.pick(pool)])
                layer.append(entry)
            for _ in range(self.pick([0, 2, 12])):
                weights = self.random.choice([1, -1, 0.5], self.random.integers(2, 9)).tolist()
                terms = [(w, self.pick(layer)) for w in weights]
                layer.append(tuple(sum(w * x[k] for w, x in terms) / 4 for k in (0, 1)))
            pool += layer
        return [self.pick(pool) for _ in range(20)] + pool[-100:]


@pytest.fixture(autouse=True)
def roll_small_graphs_too(monkeypatch):
    monkeypatch.setattr(rolling, "_MOST_STRAIGHT", 50)


def graph(kind, seed, x):
    pairs = getattr(Both(seed, x), kind)()
    return [node for node, _ in pairs], np.vstack([value for _, value in pairs])


def points(count=11):
    return np.random.default_rng(0).uniform(-1, 1, (INPUTS, count))


def on_numpy(outputs, x):
    return np.array([value + 0 * x[0] for value in Program(outputs)(FLOAT64, list(x))])


def cases(count):
    return pytest.mark.parametrize(
        ("kind", "seed"), [(kind, seed) for kind in ("scalars", "vectors") for seed in range(count)]
    )


@cases(3)
def test_unrolling_and_rolling_keep_the_values(kind, seed):
    outputs, exact = graph(kind, seed, x := points())
    rolled = compacted(outputs, [0, 25] if kind == "scalars" else [0])
    for version in (outputs, unrolled(outputs, 20), rolled):
        assert_allclose(on_numpy(version, x), exact, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_stencil_becomes_a_few_loops(lanes):
    def stencil(u):
        return sum(np.roll(u, k, axis) for k in (1, -1) for axis in (0, 1)) - 4 * u

    x = np.random.default_rng(0).random((400, 5))
    rates = list(stencil(np.reshape(nodes.inputs(400), (10, 40))).flat)
    assert len(ordered(compacted(rates, [0]))) < 30
    exact = stencil(x.reshape(10, 40, 5)).reshape(400, 5)
    assert_allclose(NativeFunction(Program(rates), 400, lanes)(x), exact, atol=1e-14)


@pytest.mark.parametrize("lanes", [1, 4])
@cases(2)
def test_native_code_equals_numpy(kind, seed, lanes):
    outputs, exact = graph(kind, seed, x := points())
    function = NativeFunction(Program(outputs), INPUTS, lanes)
    assert_allclose(function(x), exact, rtol=1e-11, atol=1e-12)
    assert_allclose(function(x[:, 0]), exact[:, 0], rtol=1e-11, atol=1e-12)


@cases(2)
def test_jacobians_equal_differences(kind, seed):
    """Entries outside the pattern stay zero here, so it must hold all the others."""
    x, variables = points(1), range(5, INPUTS)
    nudges = 1e-6 * np.eye(INPUTS)[:, variables]
    (outputs, ahead), (_, behind) = (graph(kind, seed, x + s * nudges) for s in (1, -1))
    differences = (ahead - behind) / 2e-6
    rows, columns, entries = jacobian(outputs, variables)
    assert (np.diff(rows * INPUTS + columns) > 0).all()
    matrix = np.zeros_like(differences)
    if seed % 4:
        matrix[rows, columns] = on_numpy(entries, x).ravel()
    else:
        matrix[rows, columns] = NativeFunction(Program(entries), INPUTS, 1)(x).ravel()
    assert_allclose(matrix, differences, rtol=1e-6, atol=1e-7)
    assert_allclose(on_numpy(derivative(outputs, 30), x)[:, 0], matrix[:, 25], atol=1e-12)


def digests():
    kinds = ("scalars", "vectors")
    return [Program(graph(kind, seed, points(1))[0]).digest for kind in kinds for seed in range(3)]


def test_a_digest_is_the_same_in_another_process():
    code = "import runpy, sys; print(*runpy.run_path(sys.argv[1])['digests']())"
    command = [sys.executable, "-c", code, Path(__file__)]
    found = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert found.split() == digests()
    assert len(set(found.split())) == 6


def test_a_digest_tells_near_graphs_apart():
    x, y = stretch("input", 0, 3), stretch("input", 1, 3)
    near = [x - y, y - x, x + 0.1, x + math.nextafter(0.1, 1), stretch("data", 0, 3) - y]
    near += [take(x, Table([0, 2, k])) for k in (0, 1)]
    near += [segment_sums(x, Table([0, k, 3])) for k in (1, 2)]
    near += [nodes.constants(np.array([1.0, k])) for k in (2, 3)]
    near += [apply("copysign", x, nodes.constant(zero)) for zero in (0.0, -0.0)]
    programs = [*([node] for node in near), [x, y], [y, x]]
    assert len({Program(outputs).digest for outputs in programs}) == len(programs)


def test_a_long_program_keeps_few_arrays():
    (node,), x = nodes.inputs(1), np.zeros(10_000)
    for _ in range(50):
        node = 2 * node - node + 1
    program = Program([node])
    tracemalloc.start()
    (result,) = program(FLOAT64, [x])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result == 50).all()
    assert peak < 8 * x.nbytes


def test_deep_graphs_pickle_differentiate_and_compile():
    (node,), value, slope = nodes.inputs(1), 0.5, 1.0
    for _ in range(1200):
        node, value, slope = apply("sin", node), math.sin(value), slope * math.cos(value)
    program = Program([node, *derivative([node], 0)])
    assert pickle.loads(pickle.dumps(program)).outputs == program.outputs
    assert_allclose(program(FLOAT64, [0.5]), [value, slope])
    assert_allclose(NativeFunction(program, 1, 1)([0.5]), [value, slope])


@cases(2)
def test_random_graphs_pickle(kind, seed):
    outputs, _ = graph(kind, seed, points(1))
    assert pickle.loads(pickle.dumps(Program(outputs))).outputs == tuple(outputs)


def test_the_caches_let_go_of_large_tables(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_BYTES", 2**20)
    x = nodes.stretch("input", 0, 2**15)
    tables = []
    for shift in range(1, 40):
        node = nodes.take(x, nodes.Table(np.roll(np.arange(x.size), shift)))
        tables.append(weakref.ref(node.detail))
    assert sum(table() is not None for table in tables) <= 6
