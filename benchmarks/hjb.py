"""`solve_hjb` beside hj-reachability, at equal error.

    python benchmarks/hjb.py

The problem is ẋ = (−x₂, x₁, 0) + u with ‖u‖ ≤ 1, and the cost ‖x(T) − (0.5, 0, 0)‖ − 0.3 at
T = 0.5, on [−2, 2]ⁿ. The error is the mean over ‖x‖ ≤ 1.5, from where no path can leave the grid.
The peer's WENO5 sets the error, and `solve_hjb` takes the coarsest grid that meets it. (The peer's
WENO3 has over twice the error in about the same time.) Both sides use CFL 0.9.
"""

import harness  # isort: skip

import time
from functools import partial

import hj_reachability as hj
import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp

import optcontrol as oc

END, CFL = 0.5, 0.9
CASES = [(2, 201, "float32"), (2, 201, "float64"), (3, 61, "float32"), (3, 61, "float64")]


def error(values):
    """The rotation keeps distances, so the value is that to the target turned back, less T."""
    size, nodes = values.ndim, np.linspace(-2, 2, len(values))
    points = np.stack(np.meshgrid(*[nodes] * size, indexing="ij"), -1)
    target = 0.5 * np.array([np.cos(END), -np.sin(END), 0])[:size]
    exact = np.maximum(np.linalg.norm(points - target, axis=-1) - END, 0) - 0.3
    return float(abs(values - exact)[np.linalg.norm(points, axis=-1) <= 1.5].mean())


def ours(size, dtype, nodes):
    x, u = sp.symbols(f"x:{size}"), sp.symbols(f"u:{size}")
    drift = [-x[1], x[0], 0]
    problem = oc.ControlProblem(
        {x[k]: drift[k] + u[k] for k in range(size)},
        u,
        terminal_cost=sp.sqrt((x[0] - 0.5) ** 2 + sum(y**2 for y in x[1:])) - 0.3,
        constraints=[sum(v**2 for v in u) <= 1],
        t_span=(0, END),
    )
    grid = dict.fromkeys(x, (-2, 2, nodes))
    return lambda: oc.solve_hjb(problem, grid, dtype=dtype, cfl=CFL, threads=1).on_grid()


class Rotation(hj.Dynamics):
    """With the Hamiltonian and the speeds written out, which is the peer's quickest form."""

    def __init__(self):
        super().__init__("min", "max", None, None)

    def __call__(self, state, control, disturbance, time):
        return jnp.concatenate([-state[1:2], state[:1], 0 * state[2:]]) + control

    def optimal_control_and_disturbance(self, state, time, grad_value):
        return -hj.utils.unit_vector(grad_value), None

    def hamiltonian(self, state, time, value, grad_value):
        turning = grad_value[1] * state[0] - grad_value[0] * state[1]
        return turning - jnp.linalg.norm(grad_value)

    def partial_max_magnitudes(self, state, time, value, grad_value_box):
        return jnp.abs(self(state, 0, None, time)) + 1


def peer(size, dtype, nodes):
    jax.config.update("jax_enable_x64", dtype == "float64")
    box = hj.sets.Box(np.full(size, -2.0), np.full(size, 2.0))
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, (nodes,) * size)
    final = jnp.linalg.norm(grid.states - jnp.array([0.5, 0, 0][:size]), axis=-1) - 0.3
    settings, dynamics = hj.SolverSettings.with_accuracy("very_high", CFL_number=CFL), Rotation()
    return lambda: np.asarray(
        hj.step(settings, dynamics, grid, END, final, 0.0, progress_bar=False)
    )


def coarsest(make, target, nodes):
    """Grow the grid until it meets the target, taking the error to fall as h² at best."""
    while (reached := error((run := make(nodes))())) > target:
        nodes = max(nodes + 1, int(nodes * (reached / target) ** 0.4))
    return nodes, reached, harness.best_time(run)


def measure(size, nodes, dtype):
    started = time.process_time()
    ours(size, dtype, nodes)()
    first_call = time.process_time() - started
    reference = peer(size, dtype, nodes)
    target, weno5 = error(reference()), harness.best_time(reference)
    our_nodes, reached, seconds = coarsest(partial(ours, size, dtype), target, nodes // 2)
    same_grid = harness.best_time(ours(size, dtype, nodes))
    return (
        f"{size}-D {dtype}",
        f"{target:.1e}",
        f"{1e3 * weno5:.0f} ({nodes})",
        f"{1e3 * seconds:.0f} ({our_nodes})",
        f"{reached:.1e}",
        weno5 / seconds,
        weno5 / same_grid,
        first_call,
    )


if __name__ == "__main__":
    harness.command_line(__doc__)
    print(f"{harness.machine()}. One thread; warm CPU ms (nodes an axis).\n")
    header = ["Grid", "Peer's error", "hj-reachability", "solve_hjb", "Our error"]
    header += ["Ratio at equal error", "Ratio on one grid", "Our first call, s"]
    harness.print_table(header, (measure(*case) for case in CASES))
