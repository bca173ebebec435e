"""What is pickled here, used or not, gives the same answers in a process that has never seen it."""

import pickle
import subprocess
import sys

import numpy as np
import sympy as sp

import learning_laws as ll
import optcontrol as oc

t, x, v, u, mu = sp.symbols("t x v u mu")
q, z = sp.Function("q")(t), sp.Function("z")(t)

WORKER = """
import pickle, sys
import learning_laws as ll, optcontrol as oc, sympy as sp
t, x, v, u, mu = sp.symbols("t x v u mu")
q, z = sp.Function("q")(t), sp.Function("z")(t)
cases = [(pickle.loads(it), use) for it, use in pickle.load(sys.stdin.buffer)]
answers = [(eval(use), it) for it, use in cases]
pickle.dump(answers, sys.stdout.buffer)
"""


def cases():
    """Each object, with an expression that puts `it` to use."""
    van_der_pol = oc.ODE({x: v, v: mu * (1 - x**2) * v - x})
    yield van_der_pol, "repr(it), oc.solve(it, (0, 1), [2, 0], params={mu: 1}).y_final"
    pendulum = oc.Hamiltonian.from_lagrangian(q.diff(t) ** 2 / 2 + sp.cos(q) + z * q, [q])
    yield pendulum, "oc.solve(it, (0, 1), {q: 1, q.diff(t): 0}, params={z: 2})[q.diff(t)]"
    signal = oc.Signal([0, 0.5, 1], [0, 1, 0])
    swing = oc.solve(
        pendulum,
        (0, 1),
        [1, 0],
        params={z: signal},
        events=[q - 0.9, lambda t, y: y[1] + 0.1],
        dense=True,
    )
    yield swing, "it(0.3), it[z * q.diff(t)], it.t_events, it.status"
    yield oc.solve(lambda t, y: -y, (0, 1), 1, dense=True), "it(0.3), it.y, repr(it)"
    heun = oc.RungeKutta([[0, 0], [1, 0]], [0.5, 0.5])
    yield heun, "oc.step(oc.ODE({x: -x}), 0, [1], 0.1, method=it)"
    yield oc.stability("rk4"), "it.function, it.max_step(-1)"
    layer = oc.solve_bvp(oc.ODE({x: v, v: x}), (0, 1), initial={x: 1}, final={x: 2})
    yield layer, "it(0.5), it[x * v]"

    problem = oc.ControlProblem({x: u}, [u], (x**2 + u**2) / 2, initial={x: 1}, t_span=(0, 1))
    yield problem, "oc.optimize(it).cost"
    yield problem.pontryagin(), "it.hamiltonian"
    for transcription in ("shooting", "collocation"):
        best = oc.optimize(problem, transcription=transcription)
        yield best, "it.costate(0.2), it.hamiltonian(0.5), it[x * u]"
    yield (problem, best), "oc.optimize(it[0], initial=[0.9], guess=it[1]).cost"
    value = oc.solve_hjb(problem, {x: (-2, 2, 41)})
    yield value, "it(0.3, [1]), it.policy(0.3, [1])"
    yield value.feedback(), "oc.solve(oc.ODE({x: u}), (0, 1), [1], params=it, rtol=1e-3).y_final"
    yield oc.lqr([[0, 1], [0, 0]], [0, 1], 1, 1), "it.gain()"
    model = oc.linearize(problem, state={x: 0})
    yield model, "it.at(0).B"
    yield oc.lqr(model), "it.policy(0.3, [1])"

    action = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), coordinates=[q], kernel=sp.exp(2 * t))
    yield action, "it.law().equations"
    yield action.law(), "it.equations, it.stability(curvature=1).verdict"
    yield action.law().stability(curvature=mu), "it.conditions, it.max_curvature"
    yield action.law().stability(curvature=1, method="euler", dt=0.1), "it.max_curvature"
    decaying = ll.decaying_action(epsilon=0.1, rho=1, nu=1, potential=lambda t, q: q**2 / 2)
    yield decaying, "it.minimize(t_span=(0, 1), q0=1, v0=0)(0.5)"
    yield decaying.minimize(t_span=(0, 1), q0=1, v0=0), "it(0.5, derivative=1)"


def test_there_and_back():
    sent, expected = [], []
    for it, use in cases():
        unused = pickle.dumps(it)
        expected += 2 * [eval(use, globals(), {"it": it})]
        sent += [(unused, use), (pickle.dumps(it), use)]
    worker = subprocess.run(
        [sys.executable, "-W", "error", "-c", WORKER], input=pickle.dumps(sent), capture_output=True
    )
    assert worker.returncode == 0, worker.stderr.decode()
    returned = pickle.loads(worker.stdout)
    for (answer, it), (_, use), own in zip(returned, sent, expected, strict=True):
        np.testing.assert_equal(answer, own, err_msg=use)
        np.testing.assert_equal(eval(use, globals(), {"it": it}), own, err_msg=use)
