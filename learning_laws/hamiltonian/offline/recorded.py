"""A recorded stream as a problem of optimal control, discretised as the learner steps."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.model.parts import Parts


@dataclass(frozen=True, eq=False)
class RecordedProblem(oc.SampledProblem):
    """The state is w, and the control is ẇ, or the next w if that has no mass.

    The model's own state follows from the weights' path, and is left out. `dynamics` gives
    the risk of a path with its gradient, and `inputs` are the samples.
    """

    mass: float = 0.0

    def sweep(self, controls: Tensor | Parts) -> oc.Sweep:
        assert self.inputs is not None
        assert isinstance(controls, Tensor)
        assert isinstance(self.initial, Tensor)
        first, dt = self.initial[None], controls.new_tensor([x.dt for x in self.inputs])[:, None]
        later = first + (dt * controls).cumsum(0) if self.mass else controls
        path = torch.cat([first, later])
        cost, slopes = self.dynamics(path[:-1])
        costates = torch.cat([slopes, torch.zeros_like(first)])
        gradient = costates[1:]
        if self.mass:
            costates = costates.flip(0).cumsum(0).flip(0)
            gradient = dt * costates[1:].add(controls, alpha=self.mass)
            speeds = controls.square().sum(1) * dt[:, 0]
            cost += self.mass / 2 * math.fsum(speeds.tolist())
        if not math.isfinite(cost + gradient.sum().item()):
            raise oc.SolverError(
                "The stream's cost, or its gradient by the weights, is not finite."
            )
        return oc.Sweep(cost, controls, path, costates, gradient)
