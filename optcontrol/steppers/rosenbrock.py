"""Rosenbrock methods: one factorisation a step, and no Newton iteration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers.base import Step, Stepper
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field

# fmt: off
_GAMMA = 0.25
_TIMES = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_D = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)
_A = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895, 1.0),
)
_C = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054),
)
# Of the dense output y + θ (Δy + (1 − θ) (a + θ b)): a and b.
_BENDS = (
    (10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823,
     1.025137723295662),
    (-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386,
     -6.594389125716872),
)
# fmt: on


@dataclass(frozen=True)
class Rodas4(Stepper):
    """RODAS (Hairer and Wanner, Solving ODEs II, section VI.4). Each stage solves

        (M − γ dt J) uᵢ = γ [dt f(t + cᵢ dt, y + Σ aᵢⱼ uⱼ) + M Σ Cᵢⱼ uⱼ + dᵢ dt² ∂f/∂t].

    The last stage is a method of order 3, and its u is both the final correction and the error.
    """

    traits = Traits(order=4, l_stable=True, implicit=True, error_order=3, dae=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Step:
        combine, linearization = f.ops.combine, f.linearize(t, y)
        solve, drift = linearization.coupled(dt, ((_GAMMA,),)), linearization.rhs_by_time(dt)
        u: list[Vector] = []
        weighted: list[Vector] = []
        for time, d, a, c in zip(_TIMES, _D, _A, _C, strict=True):
            stage = combine(a, u, base=y)
            slope = combine((d,), (drift,), dt, f.rhs(t + time * dt, stage))
            u += solve([combine(c, weighted, _GAMMA, (_GAMMA * dt) * slope)])
            weighted.append(f.times_mass(u[-1]))
        y_new = stage + u[-1]

        def end_slopes() -> tuple[Vector, Vector]:
            a, b = (combine(row, u) for row in _BENDS)
            return y_new - y + a, y_new - y - a - b

        return Step(y_new, error=u[-1], end_slopes=end_slopes)


RODAS4 = Rodas4()
