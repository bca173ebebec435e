"""Systems given as Python callables, with structure that some methods need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from optcontrol._core.trajectory import Trajectory
from optcontrol._core.types import ArrayLike, StateLike

if TYPE_CHECKING:
    from torch import Tensor

    from optcontrol.systems.ode import ODE


@dataclass(frozen=True, eq=False)
class Diagonal:
    """A linear part that multiplies the state by `values` elementwise, with broadcasting.

    >>> decay = oc.Semilinear(oc.Diagonal(np.array([-1.0, -2.0])), lambda t, y: 0 * y)
    >>> oc.step(decay, 0, np.ones(2), 1, method="exponential_euler").round(4)
    array([0.3679, 0.1353])
    """

    values: Any


Linear: TypeAlias = "ArrayLike | Diagonal | tuple[Linear, ...]"


@dataclass(frozen=True, eq=False)
class Semilinear:
    """A system split as y′ = Ly + N(t, y), as `imex_euler` and `exponential_euler` need.

    Any method accepts it.

    `linear` is a number, a matrix that acts on the last axis, or a `Diagonal`. For a tuple state
    it may be a tuple with one of these for each part.

    >>> system = oc.Semilinear(-9.0, lambda t, y: y**2)
    >>> oc.step(system, 0, np.ones(1), 1, method="imex_euler").round(6)
    array([0.2])
    """

    linear: Linear
    nonlinear: Callable[..., StateLike]
    """The function N(t, y)."""


@dataclass(frozen=True, eq=False)
class CallableHamiltonian:
    """What `Hamiltonian` makes of a torch callable. Autograd gives its equations."""

    H: Callable[..., Tensor]
    time: bool = False

    def __call__(
        self, t: Tensor, y: Tensor | tuple[Tensor, Tensor], **params: object
    ) -> Tensor | tuple[Tensor, Tensor]:
        import torch

        value = self._value(t, y, params) if torch.is_grad_enabled() else None
        record = value is not None and value.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            q, p = (
                x.clone() if record and x.requires_grad else x.detach().clone().requires_grad_()
                for x in self.halves(y)
            )
            energy = self._value(t.clone(), (q, p), params).sum()
            by_q, by_p = torch.autograd.grad(
                energy, (q, p), create_graph=record, materialize_grads=True
            )
        return (by_p, -by_q) if isinstance(y, tuple) else torch.cat((by_p, -by_q), -1)

    def _value(
        self, t: Tensor, y: Tensor | tuple[Tensor, Tensor], params: dict[str, object]
    ) -> Tensor:
        return self.H(*([t] if self.time else []), *self.halves(y), **params)

    @staticmethod
    def halves(y: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        if isinstance(y, tuple) and len(y) == 2 and y[0].shape == y[1].shape:
            return y
        if isinstance(y, tuple) or not y.shape or y.shape[-1] % 2:
            raise ValueError(
                "The state of a Hamiltonian is a pair (q, p) of one shape, or a tensor with q and "
                "p as the halves of its last axis."
            )
        return y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]

    def energy(self, solution: Trajectory, **params: object) -> Tensor:
        """H at each time of a solution."""
        import torch

        states = zip(*solution.y, strict=True) if isinstance(solution.y, tuple) else solution.y
        pairs = zip(solution.t, states, strict=True)
        return torch.stack([self._value(t, y, params) for t, y in pairs])


System: TypeAlias = "ODE | Semilinear | Callable[..., StateLike]"
"""Whatever `solve` can integrate."""
