"""Each library set up for a problem as its documentation advises.

Every function returns `run(tolerance)`, which gives the end state as a numpy array. Setting up and
compiling happen before the first call, or in it.
"""

import math
from functools import partial

import numpy as np
import sympy as sp

import optcontrol as oc


def symbolic(problem):
    states, mu = sp.symbols(f"y:{problem.y0.shape[-1]}"), sp.Symbol("mu")
    rates = problem.field(None, states, mu, sp)
    params = {} if problem.parameter is None else {mu: problem.parameter}
    return oc.ODE(dict(zip(states, rates, strict=True))), params


def ours(problem, method, **options):
    system, params = symbolic(problem)
    options = {"threads": 1, "t_eval": [problem.end], "params": params, "method": method} | options
    span, y0, ratio = (0, problem.end), problem.y0, problem.atol_ratio
    return lambda tol: oc.solve(system, span, y0, rtol=tol, atol=tol * ratio, **options).y_final


def python_field(problem, tuned=True):
    """Tuned, it computes on Python's floats, which are quicker than the numpy scalars in y."""
    if problem.y0.ndim > 1:
        return lambda t, y: np.ravel(problem.field(t, y.reshape(2, -1), problem.parameter, np))
    if tuned:
        return lambda t, y: problem.field(t, y.tolist(), problem.parameter, math)
    return lambda t, y: problem.field(t, y, problem.parameter, np)


def ours_on_callable(problem, method):
    solve = partial(oc.solve, python_field(problem), (0, problem.end), problem.y0, method=method)
    return lambda tol: solve(rtol=tol, atol=tol * problem.atol_ratio).y_final


def solve_ivp(problem, method, tuned=True):
    from scipy.integrate import solve_ivp

    field, y0 = python_field(problem, tuned), problem.y0.T
    options = {"jac": problem.jacobian} if method in ("Radau", "BDF", "LSODA") else {}

    def run(tol):
        tolerances = {"rtol": tol, "atol": tol * problem.atol_ratio}
        result = solve_ivp(field, (0, problem.end), y0.ravel(), method, **tolerances, **options)
        return result.y[:, -1].reshape(y0.shape).T

    return run


def judge(problem):
    """A function that gives an end state's error, against scipy at its tightest."""
    method, tol = ("Radau", 1e-12) if problem.jacobian else ("DOP853", 3e-14)
    reference = solve_ivp(problem, method)(tol)
    scale = abs(reference) if problem.relative else 1
    return lambda end: float((abs(end - reference) / scale).max())


def casadi(problem, method):
    """The field and its Jacobian run in CasADi's virtual machine, with no call of Python."""
    import casadi as ca

    y, built = ca.SX.sym("y", len(problem.y0)), {}
    rates = problem.field(None, ca.vertsplit(y), problem.parameter, ca)
    system = {"x": y, "ode": ca.vertcat(*rates)}

    def run(tol):
        if tol not in built:
            options = {"reltol": tol, "abstol": tol * problem.atol_ratio, "max_num_steps": 10**6}
            built[tol] = ca.integrator("F", method, system, 0, problem.end, options)
        return built[tol](x0=problem.y0)["xf"].full().ravel()

    return run


def _torch_field(problem):
    import torch

    mu = None if problem.parameter is None else torch.tensor(problem.parameter)
    return lambda t, y: torch.stack(problem.field(t, y.unbind(-1), mu, torch), -1)


def torchdiffeq(problem, method):
    import torch
    from torchdiffeq import odeint

    field, y0 = _torch_field(problem), torch.tensor(problem.y0)
    times = torch.tensor([0.0, problem.end], dtype=torch.float64)

    @torch.inference_mode()
    def run(tol):
        return odeint(field, y0, times, rtol=tol, atol=tol, method=method)[-1].numpy()

    return run


def torchode(problem, method):
    import torch
    import torchode as to

    term, y0 = to.ODETerm(_torch_field(problem)), torch.tensor(problem.y0)
    start = torch.zeros(len(y0), dtype=torch.float64)
    posed = to.InitialValueProblem(y0, start, start + problem.end)

    @torch.inference_mode()
    def run(tol):
        controller = to.IntegralController(atol=tol, rtol=tol, term=term)
        solver = to.AutoDiffAdjoint(getattr(to, method)(term=term), controller)
        return solver.solve(posed).ys[:, -1].numpy()

    return run


def _jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax, jax.numpy


def diffrax(problem, method):
    import diffrax as dx

    jax, jnp = _jax()
    term = dx.ODETerm(lambda t, y, mu: jnp.stack(problem.field(t, y, mu, jnp)))

    def one(y0, mu, tol):
        return dx.diffeqsolve(
            *(term, getattr(dx, method)(), 0.0, problem.end, None, y0, mu),
            stepsize_controller=dx.PIDController(rtol=tol, atol=tol * problem.atol_ratio),
            adjoint=dx.ForwardMode(),  # its quickest loop: nothing is kept for a backward pass
            max_steps=10**6,
            throw=False,
        ).ys[0]

    solve = jax.jit(jax.vmap(one, (0, 0, None)) if problem.y0.ndim > 1 else one)
    y0, mu = (
        jnp.array(problem.y0),
        jnp.array(0.0 if problem.parameter is None else problem.parameter),
    )
    return lambda tol: np.asarray(solve(y0, mu, tol))


def diffrax_verlet(problem, dt):
    """Its semi-implicit Euler between two half kicks, which is Verlet at one force a step."""
    import diffrax as dx

    jax, jnp = _jax()

    def force(t, q, _):
        return jnp.stack(problem.field(t, (*q, 0, 0), None, jnp)[2:])

    @jax.jit
    def solve(q, p):
        terms = dx.ODETerm(lambda t, p, _: p), dx.ODETerm(force)
        steps = round(problem.end / dt)
        q, p = dx.diffeqsolve(
            *(
                terms,
                dx.SemiImplicitEuler(),
                0.0,
                problem.end,
                dt,
                (q, p + dt / 2 * force(0, q, 0)),
            ),
            adjoint=dx.ForwardMode(),
            max_steps=steps + 1,
        ).ys
        return jnp.concatenate([q[0], p[0] - dt / 2 * force(0, q[0], 0)])

    return lambda: np.asarray(solve(problem.y0[:2], problem.y0[2:]))


def heyoka(problem, registers=1):
    """An ensemble runs through one batch integrator, a few SIMD registers at a time."""
    import heyoka as hy

    states = hy.make_vars(*(f"y{k}" for k in range(problem.y0.shape[-1])))
    system = list(zip(states, problem.field(None, states, hy.par[0], hy), strict=True))
    width, integrators = registers * hy.recommended_simd_size(), {}

    def single(tol):
        if tol not in integrators:
            integrators[tol] = hy.taylor_adaptive(system, problem.y0, tol=tol)
        integrator = integrators[tol]
        integrator.time, integrator.state[:] = 0.0, problem.y0
        integrator.propagate_until(problem.end)
        return integrator.state.copy()

    def ensemble(tol):
        if tol not in integrators:
            integrators[tol] = hy.taylor_adaptive_batch(
                system, problem.y0[:width].T.copy(), tol=tol
            )
        integrator, ends = integrators[tol], np.empty_like(problem.y0)
        state, parameters = integrator.state, integrator.pars
        for first in range(0, len(ends), width):
            rows = slice(first, first + width)
            integrator.set_time(0.0)
            state[:], parameters[0] = problem.y0[rows].T, problem.parameter[rows]
            integrator.propagate_until(float(problem.end))
            ends[rows] = state.T
        return ends

    return single if problem.y0.ndim == 1 else ensemble
