"""The derivatives that the solvers are given, against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.sparse import coo_array

import optcontrol as oc
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.trajectory.posing.guess import Guess
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.shooting.linearization import Linearizer
from optcontrol.control.trajectory.transcription.phase import Start, Transcription
from optcontrol.control.trajectory.transcription.program import NonlinearProgram
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.graph.from_sympy import to_program

t, x, v, u, w, z = sp.symbols("t x v u w z")


def differences(function, point, step=1e-6):
    columns = [function(point + h) - function(point - h) for h in step * np.eye(len(point))]
    return np.transpose(columns) / (2 * step)


@pytest.mark.parametrize("count", [0, 1, 3, 8, 9, 37])
def test_a_native_function_takes_any_number_of_points(count):
    a, b = columns = np.random.default_rng(0).normal(size=(2, count))
    expected = [np.sin(a) * b, np.maximum(a, 0), 2 + 0 * a, b]
    function = NativeFunction(to_program([sp.sin(x) * v, sp.Max(x, 0), 2, v], [x, v]), 2)
    results = np.empty((4, count))
    function.bind(columns, results)()
    assert_allclose([function(columns), results], [expected, expected], atol=1e-15)
    with pytest.raises(ValueError, match="2 rows"):
        function(results)


def test_the_nonlinear_program_has_exact_sparse_derivatives():
    problem = oc.ControlProblem(
        {x: v * sp.cos(w) + z, v: u * x - t * v},
        [u, w],
        x**2 * w**2 + 2 * abs(u - v) + z * v,
        t * x * v + z,
        initial=[1, 0.5],
        final_constraints=[sp.Eq(x * t, v**2), v <= z],
        constraints=[x * w <= t],
        t_span=(0.2, oc.Free(1, 3)),
        time=t,
    )
    knots = np.linspace(0, 3, 7)
    instance = Instance.of(problem, {z: oc.Signal(knots, np.sin(knots), "cubic")}, None, None)
    guess, edges = Guess.of(instance, {u: 2, w: 0.3, t: 1.9}), np.array([0.2, 0.7, 1.1, 1.9])
    phase = Transcription(Start(instance, edges, guess), Scales.estimated(instance, guess), 0.7)
    program, rng = NonlinearProgram([phase], 1e-8, smoothing=2), np.random.default_rng(0)
    point = program.start.x + 0.1 * rng.normal(size=len(program.start.x))
    weights = rng.normal(size=1 + len(program.start.multipliers))

    def jacobian(at):
        return coo_array((program.slopes(at), tuple(program.sparsity.jacobian))).toarray()

    entries = program.curvatures(point, weights), tuple(np.sort(program.hessian_pattern, 0))
    hessian = coo_array(entries, (len(point),) * 2).toarray()
    assert_allclose(jacobian(point), differences(program.values, point), atol=1e-7)
    expected = np.triu(differences(lambda at: weights @ jacobian(at), point))
    assert_allclose(hessian, expected, atol=1e-7)


def test_the_arcs_transitions_are_their_derivatives_by_the_nodes_and_the_final_time():
    problem = oc.ControlProblem(
        {x: v, v: u - t * sp.sin(x)},
        [u],
        1 + u**2,
        initial=[0, 0],
        final={x: 1, v: 0},
        bounds={u: (-2, 0.8)},
        t_span=(0.5, oc.Free(1, 5)),
        time=t,
    )
    arcs = oc.optimize(problem, transcription="shooting", method="tsit5").legs[0].path
    linearize = Linearizer("tsit5")

    def ends(change):
        nodes = arcs.nodes + change[:4] * arcs.sizes
        edges = arcs.edges + change[4] * (arcs.edges - 0.5)
        return (
            linearize(replace(arcs, nodes=nodes, edges=edges), 1e-12).jumps[:, :4] + change[:4]
        ).T

    transitions = linearize(arcs, 1e-12).transitions[:, :4]
    assert_allclose(transitions, differences(ends, np.zeros(5), 1e-5), atol=1e-4)
