"""`steady_state`, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import Status
from optcontrol._core.options import checks_options
from optcontrol._core.summary import summary
from optcontrol._solve import solve
from optcontrol.equilibria.field import field_of
from optcontrol.equilibria.matrices import Matrix, dense
from optcontrol.equilibria.newton import Balance, Root
from optcontrol.equilibria.search import Search
from optcontrol.equilibria.spectrum import Spectrum
from optcontrol.integrate.output.solution import States, Values
from optcontrol.integrate.posing.models import Model
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import pose
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from collections.abc import Sequence

    from scipy.sparse import sparray

    from optcontrol._core.types import ArrayLike, Key
    from optcontrol.integrate.posing.options import GivenJacobian, InitialState, Parameters
    from optcontrol.systems.callables import System

_MOST_STEPS = 3000  # in a decade of the motion
_MOST_STATES_TO_ANALYSE_FOR_REPR = 200  # the eigenvalues of more would keep a prompt waiting


@dataclass(frozen=True, eq=False)
class SteadyState:
    """A state at which every rate vanishes. `state[x]` is any sympy expression there.

    >>> oc.steady_state(lambda t, y: [2 - y[0]], [0.0])
    SteadyState that is stable
      y            [2.]
      eigenvalues  [-1.+0.j]
    """

    y: States
    """Shaped like the guess."""
    conserved: np.ndarray
    """(laws, n): the weights of each linear combination of the flat state that cannot change."""
    jacobian: Matrix = field(repr=False)
    """∂f/∂y there. That of a large sparse system is a scipy sparse array."""
    eager_reason: str | None = field(repr=False)
    """Why a Python function was not compiled."""
    _model: Model = field(repr=False)
    _found: tuple[Balance, Root] | None = field(repr=False)

    @cached_property
    def _spectrum(self) -> Spectrum:
        assert self._found is not None
        with np.errstate(all="ignore"):
            return Spectrum.of(*self._found)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The Jacobian's, by falling real part, without the zero of each conservation law.

        With a mass matrix they are the finite λ of J x = λ M x.
        For a sparse system of over 600 states: the six nearest to 0, and any found further right.
        """
        return self._spectrum.values

    @property
    def stable(self) -> bool:
        """Whether every small change that keeps the conserved totals dies away exponentially."""
        return self._spectrum.stable

    @property
    def marginal(self) -> bool:
        """Whether the largest real part is 0 within its error, so that it decides nothing.

        That happens at a centre, at a bifurcation and on a continuum. `stable` is then false.
        """
        return not (self._spectrum.stable or self._spectrum.unstable)

    def __getitem__(self, expression: Key | Sequence[Key]) -> Values:
        if isinstance(expression, tuple | list):
            return tuple(self[item] for item in expression)
        return self._model.evaluate(expression, np.zeros(1), np.asarray(self.y)[None])[0]

    def __getstate__(self) -> dict[str, object]:
        kept = {"_spectrum": self._spectrum, "_found": None, "_model": self._model.for_reading()}
        return vars(self) | kept

    def __repr__(self) -> str:
        if self.jacobian.shape[0] > _MOST_STATES_TO_ANALYSE_FOR_REPR:
            return summary("SteadyState", y=self.y)
        verdict = "stable" if self.stable else "marginal" if self.marginal else "unstable"
        return summary(
            f"SteadyState that is {verdict}",
            y=self.y,
            eigenvalues=self.eigenvalues,
            conservation_laws=len(self.conserved) or None,
        )


@checks_options
def steady_state(
    system: System,
    guess: InitialState,
    *,
    params: Parameters | None = None,
    stable: bool = False,
    mass: ArrayLike | sparray | None = None,
    jacobian: GivenJacobian | None = None,
    jac_sparsity: ArrayLike | sparray | None = None,
    backend: str = "auto",
) -> SteadyState:
    """Find a y with f(y) = 0 that has the guess's value of every linear conservation law.

    Newton's method goes first. If that fails, it is tried along the motion from the guess, and
    last from twelve scattered points. The search also goes on past a root that is one of a
    continuum, or that has a negative state which the field cannot make negative.

    A law may have any weights, and may hold only for these parameters. With a mass matrix its total
    is c·My. A leak below about 1e-13 of a state's other rates is taken for none, and the number of
    laws times that of states may be about 10⁷.

    A function that stays eager has its Jacobian from differences. Beyond 10,000 states, or 3,000 if
    that is dense, it needs `jac_sparsity` or a sparse `jacobian`.

    Args:
        system: An `ODE`, a `DAE` or a function `f(t, y)` of numpy arrays, that ignores the time.
        guess: One state, as `solve` takes y0.
        params, mass, jacobian, jac_sparsity, backend: As for `solve`.
        stable: Find the state in which the motion from the guess comes to rest. Otherwise the
            result may be an unstable state near the guess.

    Raises:
        SolverError: If none is found, with what became of the motion.

    >>> found = oc.steady_state(lambda t, y: [y[1] - 3 * y[0], 3 * y[0] - y[1]], [4.0, 0.0])
    >>> found.y.round(9), found.eigenvalues.real.round(9), found.stable
    (array([1., 3.]), array([-4.]), True)
    """
    shared: dict[str, Any] = {"params": params, "mass": mass, "backend": backend}
    shared |= {"jacobian": jacobian, "jac_sparsity": jac_sparsity}
    options = Options(**shared)
    options.check()
    problem = pose(system, (0.0, 0.0), guess, options)
    model, layout = problem.model, problem.model.layout
    if layout.batch or layout.ops is not FLOAT64:
        raise ValueError(
            "steady_state takes one guess and one value of each parameter, as numbers or numpy "
            "arrays in float64. For several, call it in a loop."
        )

    def motion(y: np.ndarray, duration: float, atol: np.ndarray) -> tuple[np.ndarray, Status]:
        solution = solve(
            system,
            (0.0, duration),
            layout.unpack(y),
            rtol=1e-9,
            atol=float(atol.min()) if layout.plain_shape is None else layout.unpack(atol),
            t_eval=(times := np.linspace(0, duration, 65)),
            max_steps=_MOST_STEPS,
            on_failure="status",
            **shared,
        )
        reached = range(int((times < solution.t_final).sum()))
        parts = layout.parts(solution.y)
        states = [*(layout.join(x[k] for x in parts) for k in reached), solution.y_final]
        return np.array([layout.pack(x) for x in states]), solution.status

    start = to_host(model.y0)
    with np.errstate(all="ignore"):
        rates, reason = field_of(problem)
        if not np.isfinite(start + rates.rate(start)).all():
            raise ValueError(
                "The field is not finite at the guess. Check it and the parameters."
                + model.suspicion()
            )
        search = Search(rates, start, motion, model.state_name)
        root = search.attractor() if stable else search.any_state()
    laws = dense(search.balance.laws.weights)
    return SteadyState(
        layout.unpack(root.y), laws, root.jacobian, reason, model, (search.balance, root)
    )
