"""`solve` and `step`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from optcontrol._core.arrays import is_tensor, to_host, widest_float
from optcontrol._core.progress import progress_bar
from optcontrol.adjoint.dispatch import run_stepper
from optcontrol.integrate.dispatch import Drive
from optcontrol.integrate.native.repeats import remember, repeat
from optcontrol.integrate.output.failures import first_failure
from optcontrol.integrate.output.solution import Solution, assemble
from optcontrol.integrate.posing.options import Options, refuse_unknown
from optcontrol.integrate.posing.problem import Problem, is_symbolic, pose
from optcontrol.integrate.run import Run, Show
from optcontrol.steppers.base import Stepper

if TYPE_CHECKING:
    from collections.abc import Sequence
    from concurrent.futures import Executor

    from scipy.sparse import sparray

    from optcontrol._core.types import ArrayLike, Key, Span
    from optcontrol.integrate.output.solution import States
    from optcontrol.integrate.posing.options import (
        EventLike,
        GivenJacobian,
        InitialState,
        Parameters,
        Tolerance,
    )
    from optcontrol.linalg.solvers import LinearSolver
    from optcontrol.steppers.controllers import Controller
    from optcontrol.systems.callables import System


def solve(
    system: System,
    t_span: Span,
    y0: InitialState,
    *,
    method: str | Stepper = "auto",
    dt: float | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
    first_step: float | None = None,
    min_step: float | None = None,
    max_step: float | None = None,
    max_steps: float | None = None,
    controller: Controller | None = None,
    t_eval: ArrayLike | None = None,
    dense: bool = False,
    events: EventLike | Sequence[EventLike] | None = None,
    breakpoints: ArrayLike | None = None,
    params: Parameters | None = None,
    mass: ArrayLike | sparray | None = None,
    jacobian: GivenJacobian | None = None,
    jac_sparsity: ArrayLike | sparray | None = None,
    linear_solver: LinearSolver | str = "auto",
    batch_dims: int | None = None,
    backend: str = "auto",
    sensitivities: Sequence[Key | int] | None = None,
    gradient: str = "auto",
    on_failure: str = "raise",
    progress: bool = False,
    threads: int | None = None,
    lanes: int | None = None,
    executor: Executor | None = None,
    chunks: int | None = None,
    **unknown: object,
) -> Solution:
    """Integrate y′ = f(t, y) over `t_span` from `y0`.

    Args:
        system: An `ODE`, which is compiled, or a callable `f(t, y)` on numpy arrays or tensors.
            A pure function of numpy arrays is traced and compiled too. If it cannot be,
            `sol.stats.eager_reason` says why.
        t_span: (start, end), forward or backward. Either may have a value for each row.
        y0: For an `ODE`, an array (*batch, n), an `sp.Matrix`, or a dict by state or name. For a
            callable, an array of any shape or a tuple of arrays, real or complex.
        method: A name from `methods()`, a `Stepper`, "scipy:NAME" or "torchdiffeq:NAME". "auto"
            is explicit until a row turns out stiff, and then implicit.
        dt: Take fixed steps of this length. The span sets the direction.
        rtol, atol: Keep each component's local error within atol + rtol |y|. rtol defaults to
            1e-8 (1e-5 in float32), and is never below the state's rounding unit. atol defaults to
            rtol/100, or less as described below. Either may be given by component.
        first_step: The length of the first adaptive attempt. By default it is estimated.
        min_step: Fail rather than take a shorter adaptive step, other than to land on a time.
        max_step: The longest adaptive step.
        max_steps: Fail after this many attempts; by default 10⁶ adaptive ones, 10⁷ if symbolic,
            and 10¹¹ fixed steps. A `dt` that needs more than that default is refused at once,
            unless a terminal event may end the solve. The default is less if keeping every step
            would pass 2 GiB, or with `dt` the machine's memory.
        controller: Chooses the adaptive steps in place of the predictive rule, as `PID()` does.
        t_eval: The times to report. They do not change the steps, and are filled at the method's
            own accuracy. By default one trajectory reports every step, and a batch both ends.
        dense: Make `sol(s)` work for any times s.
        events: Expressions, callables `g(t, y)` or `Event`s, whose zeros are found. An
            `Event` may reset the state.
        breakpoints: Times to step onto, such as the jumps of a function that stays eager.
        params: Numbers, arrays that broadcast against the batch, `Signal`s or `Feedback`, by
            symbol or name. A callable receives them as keyword arguments. A signal's knots are
            breakpoints, and reading outside its record raises.
        mass: The constant M of M y′ = f(t, y), on the flattened state: dense, sparse, its diagonal
            or a number. If it is singular, y0 is first made consistent with the algebraic
            equations, keeping M y0, and a row without such a state is `Status.INCONSISTENT`. A
            regular M suits every method that is not semilinear, splitting or external.
        jacobian: For a callable, `J(t, y)` (dense or scipy sparse), or "differences". By default
            it is exact if compiled, from autograd on torch, and otherwise from differences.
        jac_sparsity: For a callable that stays eager, a matrix (dense or scipy sparse) that is
            nonzero wherever the Jacobian of one row's flattened state may be. Without it, one
            numpy trajectory of 20 to 10,000 states has its pattern found. Other Jacobians are dense
            up to 600 states, and beyond that GMRES solves from their products, or where that is
            slow up to 6,000 states are factored after all.
        linear_solver: For implicit methods: "dense", "banded", "sparse", "krylov", a `Krylov` or
            a `LinearSolver` of your own. "auto" goes by the Jacobian's pattern. It has no effect
            while autograd follows the Jacobian, as it does for `rodas4`.
        batch_dims: How many leading axes of a callable's state are independent rows. `t` then has
            an entry for each row, shaped to broadcast against `y`.
        backend: "llvm", "numpy" or "torch". "auto" compiles what it can, where that pays.
            "llvm" raises for a function that cannot be traced, and "numpy" does not try. Compiled
            code computes in float64 and returns the dtype of y0. Time is always float64.
        sensitivities: The parameters, and the states for their initial values, that
            `sol.sensitivity` is to differentiate by. For a callable, the names of parameters,
            indices into the state, or "y0" for all of it. If they come from differences,
            `sol.stats` counts the first solve alone.
        gradient: How tensors get their derivatives. "forward" compiles sensitivities, for few
            parameters, and "adjoint" a backward solve, for many. "auto" picks the cheaper. On
            torch, "checkpoint" recomputes steps on the way back instead of storing them, with
            the same gradient and random numbers. The adjoint keeps up to 32 MiB of steps, and
            recomputes beyond that.
        on_failure: "status" marks failed rows in `sol.status` instead of raising.
        progress: Show a progress bar.
        threads, lanes: The threads and SIMD lanes of a compiled batch; by default all there are,
            but one thread for each chunk on an executor.
        executor: Solves the batch in chunks, on its threads, processes or cluster. The results
            are the same (if eager, to rounding), but carry no gradients. An array in `params` is
            cut with the batch if its leading axes are the batch's. An exception or Ctrl-C cancels
            the chunks that have not started.
        chunks: The most tasks that the executor gets. By default 64 for a compiled `ODE`, and
            otherwise one for each core of this machine.

    Raises:
        SolverError: With the time, the row and the likely cause. A NaN in a trial step only
            shortens it. The outputs and events before a failure are kept under `on_failure`.

    **The default atol** follows the largest that each component has been so far. While a whole row
    has been below 0.01, it is rtol/100 of the row's largest. For a component far below that it is
    at most 10 rtol of its own size, or √rtol of it while it grows. For one that starts at 0 it is
    not below 2e-16 or rtol²/100, scaled as the row's is. A falling algebraic state keeps half of
    rtol's digits, down to 1e-16, but one that is the difference of far larger terms has their atol.
    None is held below the rounding of the field.

    **Arrays of symbols.** A whole matrix or `IndexedBase` in `params` or `y0` takes an array
    (*batch, *shape) or one number for all, and an entry that is given alone overrides it. In
    `params` it also takes `Feedback(-K * X)`, or a list with signals in it. The key for a mutable
    matrix is `X.as_immutable()`. A base without `shape=` is as long as its highest index shows,
    `Piecewise` on an index sets the ends, and `Sum` and `Product` need integer limits.

    **Supported functions** are differentiated on every back end:

    - Powers, `exp`, `log`, the trigonometric and hyperbolic functions and their inverses, `atan2`,
      `sinc`, and the principal branch of `LambertW`.
    - `Abs`, `sign`, `Min`, `Max`, `Heaviside`, `floor`, `ceiling`, `frac`, `Mod` and `Piecewise`.
    - `gamma`, `loggamma` (log |Γ|), `factorial`, `binomial`, `beta`, `digamma`, `polygamma`, `zeta`
      (Hurwitz's for s ≥ −4), and `lowergamma` and `uppergamma` of a positive order.
    - `erf`, `erfc`, `erfi`, `erfinv`, `erfcinv`, `Ei`, `E1`, `Si`, `Ci`, `fresnels`, `fresnelc`,
      and the complete `elliptic_k` and `elliptic_e`.
    - `besselj`, `bessely`, `besseli`, `besselk`, `jn`, `yn`, `airyai`, `airybi`, `airyaiprime` and
      `airybiprime`.

    A slope by the order of a Bessel or incomplete gamma function has about eight digits. On a GPU,
    the functions of `scipy.special` are computed on the host.

    **Switches.** A state that stays within its tolerance of a switch does not cross it. More than
    64 kinks in linear functions of the state, as in a ReLU network, are left to the error control.
    Sliding compiles and runs the solve again, and takes up to 256 surfaces. Motion that spirals
    into a point by ever faster switches goes on in many short steps. A step in a `Hamiltonian`
    needs H to be quadratic in the momenta, and a path that starts on one has passed it.

    **Eager functions.** While every component rests or moves uniformly, no step is longer than 1/50
    of the span. That finds a pulse as narrow as 1/1000 of the span, or 1/200 at `rtol=1e-3`.

    >>> round(float(oc.solve(lambda t, y: -y, (0, 1), 1.0).y_final), 6)
    0.367879
    """
    for name in unknown:
        refuse_unknown(name)
    # fmt: off
    options = Options(
        method, dt, rtol, atol, max_step, max_steps, t_eval, dense, events, breakpoints, params,
        jacobian, batch_dims, backend, gradient, on_failure, progress, threads, lanes,
        executor, chunks, first_step, min_step, sensitivities=sensitivities, controller=controller,
        linear_solver=linear_solver, jac_sparsity=jac_sparsity, mass=mass,
    )
    # fmt: on
    if repeated := is_symbolic(system) and repeat(system, t_span, y0, options):
        problem, run = repeated
    else:
        options.check()
        problem = pose(system, t_span, y0, options)
        remember(problem, t_span, run := _run(problem, t_span))
    return assemble(problem, _checked(problem, run), t_span)


def step(
    system: System,
    t: ArrayLike,
    y: InitialState,
    dt: ArrayLike,
    *,
    method: str | Stepper = "rk4",
    params: Parameters | None = None,
    jacobian: GivenJacobian | None = None,
    batch_dims: int | None = None,
    backend: str = "auto",
    check: bool = True,
) -> States:
    """The state after one step from (t, y). `dt` is negative to go backward.

    Args:
        system, method, params, jacobian, batch_dims, backend: As for `solve`.
        check: If False, a result that is not finite is returned as it is, and an explicit step on
            a GPU does not wait for the device.

    >>> oc.step(lambda t, y: -y, 0, np.ones(1), 0.1, method="euler")
    array([0.9])
    """
    length = dt if isinstance(dt, (float, int)) else float(abs(to_host(dt, "dt")).max())
    options = Options(
        method,
        abs(length) or 1.0,
        t_eval=(),
        params=params,
        jacobian=jacobian,
        batch_dims=batch_dims,
        backend=backend,
    )
    options.check()
    t_span = (t, _widened(t) + _widened(dt))
    problem = pose(system, t_span, y, options, check)
    if problem.model.calls_python:  # its one step is a map, taken and differentiated as written
        problem = problem._replace(plan=problem.plan._replace(locates=False))
    if backend == "auto" and problem.model.calls_python:  # one step would not repay tracing
        problem = problem._replace(
            options=options._replace(backend=problem.model.layout.ops.xp.__name__)
        )
    return problem.model.layout.unpack(_checked(problem, _run(problem, t_span)).y)


def _widened(time: ArrayLike) -> Any:
    """In float64, so that a sum of times loses nothing."""
    if isinstance(time, (float, int)):
        return float(time)
    if is_tensor(time):
        return time.to(widest_float(time.device))
    array = to_host(time, "The time")
    return array if array.ndim else float(array)


def dispatch(problem: Problem, t_span: Span, show: Show) -> Run:
    """Run a problem in this process. The run's states are arrays of the kind that the user gave."""
    method = problem.options.method
    if isinstance(method, str) and ":" in method:
        if problem.model.mass_matrix:
            raise ValueError(f"{method} takes no mass matrix or algebraic equations.")
        from optcontrol.adapters import run_external

        return run_external(problem, show, t_span)
    return run_stepper(problem, t_span, show)


def _run(problem: Problem, t_span: Span) -> Run:
    drive: Drive = dispatch
    if problem.variables:
        from optcontrol.sensitivities.dispatch import run_with_sensitivities

        drive = partial(run_with_sensitivities, drive)
    if problem.options.executor is not None:
        from optcontrol.parallel.executor import run_on_executor

        drive = partial(run_on_executor, drive)
    if problem.options.progress:
        with progress_bar(problem.settings.t0, problem.settings.t1) as show:
            return drive(problem, t_span, show)
    return drive(problem, t_span, None)


def _checked(problem: Problem, run: Run) -> Run:
    if problem.options.on_failure == "raise" and min(run.status.tolist() or [0]) < 0:
        raise first_failure(problem, run)
    return run
