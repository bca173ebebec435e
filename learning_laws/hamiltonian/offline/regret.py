"""The price of causality: a learner's path against the best one for a recorded stream."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from learning_laws.hamiltonian.learner import HamiltonianLearner
from learning_laws.hamiltonian.model.dynamics import Sample
from learning_laws.hamiltonian.model.trees import snapshot
from learning_laws.hamiltonian.offline.sequential import SequentialRisk
from learning_laws.hamiltonian.offline.time_parallel import fastest_risk

_MOST_CONTROLS = 5_000_000  # the descent keeps some seventy float64 copies of them
_DEFAULTS: list[Any] = [None, None, 1.0]  # of z, the target and dt


@dataclass(frozen=True, eq=False)
class Regret:
    """The cost (1/T) ∫ ℓ + m‖ẇ‖²/2 dt of a learner's path, and of the best path found from it.

    >>> model = ll.from_cell(nn.RNNCell(1, 1))
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1))
    >>> found = ll.regret(learner, [(torch.ones(1), torch.ones(1))] * 3)
    >>> found.gap == found.online - found.offline
    True
    """

    online: float
    """The cost of the learner's path."""
    offline: float
    """The cost of the best path."""
    converged: bool
    """If not, a lower `offline` exists, and `gap` is too small."""
    weights: Tensor = field(repr=False)
    """The offline weights: one row for each sample."""

    @property
    def gap(self) -> float:
        return self.online - self.offline


def regret(
    learner: HamiltonianLearner,
    samples: Iterable[Sequence[object]],
    *,
    mass: float | None = None,
    rtol: float | None = None,
    max_iterations: int = 200,
) -> Regret:
    """Compare the learner, from where it stands, with the offline optimum, which has p(T) = 0.

    Both sides share the first state and weights, the steps, any modified input, and the cost of the
    weights' velocity. The offline solve descends from the online path, to a local optimum. The
    learner is left as it was.

    Weights times samples may reach 5 million. A small model is about three times as fast if
    `torch.vmap` can run it and its loss, and most samples agree in `dt` and shape.

    Args:
        samples: Tuples (z, target) or (z, target, dt). A target may be None.
        mass: The m of the velocity's cost. By default it is the weight control's own `mass`, or
            zero if it has none, and the loss itself must then put a cost on the weights.
        rtol, max_iterations: As in `optcontrol.SampledProblem.optimize`.

    >>> model = ll.from_cell(nn.RNNCell(1, 1))
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1))
    >>> found = ll.regret(learner, [(torch.ones(1), torch.ones(1))] * 3)
    >>> found.offline <= found.online
    True
    """
    # It imports scipy.optimize.
    from learning_laws.hamiltonian.offline.recorded import RecordedProblem

    mass = getattr(learner.weights, "mass", 0.0) if mass is None else mass
    if not 0 <= mass < math.inf:
        raise ValueError(f"mass must be zero or positive, and finite, not {mass}.")
    learner.check()
    # A copy would not do: a loss that refers to the model would go on reading the original.
    with torch.inference_mode(False), _restored(learner), torch.no_grad():
        state = learner.dynamics.as_parts(learner.state)
        seen, path = _run(learner, samples)
        times = [0.0, *accumulate(sample.dt for sample in seen)]
        # Step k is taken at the weights that the control of step k − 1 led to.
        controls = torch.stack([*path[1:], path[-1]])
        if mass:
            lengths = controls.new_tensor([sample.dt for sample in seen])
            controls = (controls - torch.stack(path)) / lengths[:, None]
        sequential = SequentialRisk(learner.dynamics, learner.controlled.parameters, state, seen)
        risk = fastest_risk(sequential, torch.stack(path))
        problem = RecordedProblem(risk, None, path[0], times, mass, inputs=seen)
        best = problem.optimize(
            controls, rtol=rtol, max_iterations=max_iterations, on_failure="status"
        )
    weights = torch.as_tensor(best.states)[:-1]
    return Regret(best.initial_cost / times[-1], best.cost / times[-1], best.converged, weights)


@contextmanager
def _restored(learner: HamiltonianLearner) -> Iterator[None]:
    """Undo what happens meanwhile, also to buffers that a `state_dict` leaves out."""
    saved = learner.state_dict()
    modules = [learner.model, *([learner.modification.network] if learner.modification else [])]
    buffers = [(x, x.clone()) for module in modules for x in module.buffers()]
    try:
        yield
    finally:
        learner.load_state_dict(saved)
        for buffer, value in buffers:
            buffer.copy_(value)


def _run(
    learner: HamiltonianLearner, samples: Iterable[Sequence[object]]
) -> tuple[list[Sample], list[Tensor]]:
    """Each sample as the model saw it, and the weights that it met."""
    seen, path = [], []
    for given in samples:
        if not (isinstance(given, tuple | list) and 1 <= len(given) <= 3):
            raise TypeError("Each sample must be a tuple (z, target) or (z, target, dt).")
        z, target, dt = snapshot(list(given)) + _DEFAULTS[len(given) :]
        path.append(learner.controlled.vector())
        if len(path) * len(path[0]) > _MOST_CONTROLS:
            raise ValueError(
                f"regret takes up to {_MOST_CONTROLS:,} weights times samples, which is "
                f"{len(path) - 1:,} samples for this model."
            )
        seen.append(snapshot(Sample(learner.step(z, target, dt).input, target, float(dt))))
    if not seen:
        raise ValueError("regret needs at least one sample.")
    return seen, path
