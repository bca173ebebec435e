"""Reverse mode on the graph, against forward mode and closed forms."""

import numpy as np
import pytest

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.nodes import (
    Table,
    concat,
    element,
    inputs,
    segment_sums,
    stretch,
    take,
    where,
)
from optcontrol.graph.program import Program
from optcontrol.graph.reverse import pullback
from optcontrol.graph.table import call
from optcontrol.graph.traversal import ordered
from optcontrol.nonsmooth.functions import slices


def evaluate(nodes, point):
    return NativeFunction(Program(nodes), len(point), lanes=1)(np.array(point)[:, None])[:, 0]


def random_graph(rng, count):
    """Vectors of many lengths that are sliced, gathered, joined, summed and broadcast."""
    pool = [stretch("input", 0, count), stretch("input", 3, 20), *inputs(3, 1)]
    for _ in range(14):
        a, b = (pool[k] for k in rng.integers(len(pool), size=2))
        like = take(b, Table(rng.integers(b.size, size=a.size))) if b.size > 1 else b
        offsets = np.sort([0, a.size, *rng.integers(a.size + 1, size=rng.integers(6))])
        made = [
            a * like,
            call("sin", a) - like,
            a / (2 + like * like),
            where(a > like, call("tanh", a), like),
            concat([a, b]),
            segment_sums(a, Table(offsets)),
            take(a, Table(rng.permutation(a.size)[: max(1, a.size - 2)])),
            element(a, int(rng.integers(a.size))) * b,
        ]
        pool.append(made[rng.integers(len(made))])
    return pool[-4:]


@pytest.mark.parametrize("seed", range(8))
def test_a_pullback_is_the_transposed_jacobian(seed):
    rng, count = np.random.default_rng(seed), 30
    outputs = random_graph(rng, count)
    size = sum(x.size for x in outputs)
    point, groups = rng.normal(size=count + size), (range(10), [29, 12, 11])
    rows, columns, entries = jacobian(outputs, range(count))
    matrix = np.zeros((size, count))
    matrix[rows, columns] = evaluate(entries, point)
    found = pullback(outputs, slices(outputs, count), *groups)
    expected = (point[count:] @ matrix)[[*groups[0], *groups[1]]]
    np.testing.assert_allclose(evaluate([*found[0], *found[1]], point), expected, atol=1e-12)


def test_its_size_follows_the_graph_and_not_the_variables():
    n = 300
    matrix, y = stretch("input", 0, n * n), stretch("input", n * n, n)
    product = segment_sums(
        matrix * take(y, Table(np.tile(range(n), n))), Table(range(0, n * n + 1, n))
    )
    (gradient,) = pullback([product], slices([product], n * n + n), range(n * n + n))
    assert len(ordered(gradient)) < 25


def test_an_unused_branch_and_a_singular_point_give_no_nan():
    x, k, weight = inputs(3)
    outputs = [
        where(x > 0, k * call("log", x), k * x),
        k * x * call("sqrt", x * x + x * x * x * x),
        1 / (1 + k * call("exp", 1000 - x)),
    ]
    (gradient,) = pullback(outputs, [weight] * 3, [0, 1], varying={0})
    np.testing.assert_array_equal(evaluate(gradient, [0.0, 2.0, 1.0]), [2.0, 0.0])
