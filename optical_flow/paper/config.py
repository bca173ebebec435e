"""The settings of the case study."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from optcontrol.arguments import unknown

PIXELS = 256 * 256
"""The P of equations 16 and 19. It is kept at every frame size, so each pixel behaves alike."""

_CHOICES = {
    "reading": ("averaged", "printed", "attached"),
    "input_method": ("gradient", "adam"),
    "precision": ("auto", "float32", "bfloat16"),
    "units": ("seconds", "mixed"),
    "architecture": ("paper", "least_squares"),
}
_POSITIVE = ("c", "dt", "rate", "input_rate", "init_scale")
_NOT_NEGATIVE = ("lambda_der", "lambda_p", "smoothness", "tolerance", "mass_growth")
_COUNTS = ("min_steps", "max_steps", "slow_after", "max_pixels")


@dataclass(frozen=True)
class PaperConfig:
    """The settings of a `PaperLearner`. The defaults are the paper's, most from its footnote 5.

    Where the paper is silent, or cannot be followed as printed, these are our choices:

    - p·f in equation 17 is averaged over the pixels. As printed, p grows 51 times a frame, and the
      run soon stops with a `CostateOverflow`.
    - P is 256² at every frame size, so that a pixel's costate does not depend on the size. The
      reported loss is a mean over the actual pixels.
    - The paper's Δt is in seconds, but its modulus in pixels a frame. Here time is in seconds, and
      flow is reported in pixels a frame. A video's frames last `dt`, whatever its own rate.
    - F's first weights, "near zero", are torch's default ones times `init_scale`.
    - G's optimiser is plain gradient descent, and the stopping rule takes the mean of H_w².
    - F's convolutions may be bfloat16. The weights, state, costate and loss are float32.

    >>> of.PaperConfig().replace(costate="flipped").costate
    'flipped'
    """

    c: float = 1e3
    """The rate, a second, at which the flow follows the network F."""
    lambda_der: float = 1e-2
    """The weight of the second-order term in the loss."""
    lambda_p: float = 1e9
    """λ_ṗ, the weight of the costate's rate in the index of the network G."""
    smoothness: float = 1.0
    """The weight of |Dv| in the loss."""
    dt: float = 1 / 20
    """The seconds that a frame lasts."""
    reading: str = "averaged"
    """Of Algorithm 1. The forward costate's p·f is "averaged" over pixels or, as "printed", summed.
    "attached" averages it, and differentiates through equation 20 in the first inner step."""
    method: str = "imex_euler"
    """The state's integrator. The default is equation 20. One that is unstable at c·dt is
    refused, with its largest stable step."""
    costate: str = "forward"
    """The costate policy: forward, flipped, quasi_steady, receding_horizon or zero."""
    weights: str = "inner"
    """The weight control: the "inner" loop of Algorithm 1, or the weights' "velocity"."""
    rate: float = 1e-5
    """The learning rate of F."""
    min_steps: int = 5
    """The fewest steps of the inner loop."""
    max_steps: int = 60
    """The most steps of the inner loop."""
    slow_after: int = 30
    """The inner steps after which the rate falls to a tenth."""
    tolerance: float = 3e-5
    """The mean square of H_w at which the inner loop stops, for a frame of 256² pixels."""
    modify_input: bool = True
    """Whether G replaces the frames."""
    input_rate: float = 1e-2
    """The learning rate of G."""
    input_method: str = "gradient"
    """G's one step a frame: plain "gradient" descent, or "adam"."""
    init_scale: float = 1.0
    """F's first weights, as a multiple of torch's default ones."""
    seed: int = 0
    """For the networks' first weights."""
    precision: str = "auto"
    """Of F's convolutions. "auto" is bfloat16 on hardware that has it, and otherwise float32."""
    max_pixels: int = 1920 * 1080
    """Larger frames are refused, since memory grows with the frame."""
    units: str = "seconds"
    """Of time: "seconds" throughout, or "mixed", with v, β̇ and β̈ per frame but f per second."""
    architecture: str = "paper"
    """F, unless one is given: the "paper"'s six layers, or "least_squares" on learned filters."""
    mass_growth: float = 0.0
    """With the weights' "velocity", the rate after t seconds is `rate` / (1 + mass_growth t)."""

    @classmethod
    def recommended(cls) -> "PaperConfig":
        """Settings that learn a flow which holds on other textures, directions and speeds.

        - F is "least_squares": with m the image halfway between two frames, it returns the v that
          minimises Σₖ (v₁ Aₖ∗m + v₂ Aₖᵀ∗m + Bₖ∗β̇)² over 20×20 pixels. Its weights are the eight
          pairs of 5×5 filters. So a still tile gives zero, and the two axes are treated alike,
          which is much of why it forgets so little.
        - The "quasi_steady" costate passes the loss's slope on to the weights, and stays bounded.
          It is already at rest, so G is not needed to keep it there.
        - `smoothness` is lower, since at 1 the loss scores zero flow better than the truth.
        - The weights' "velocity" is the paper's closing proposal. With its adaptive mass it is
          Adam, and takes one backward pass a frame.
        - `mass_growth` stops the weights from following the latest side, which trades accuracy for
          less forgetting. Set it to 0 for a stream that keeps changing.
        - In float32, the result does not depend on the hardware having bfloat16.
        """
        return cls(
            architecture="least_squares",
            smoothness=0.02,
            costate="quasi_steady",
            modify_input=False,
            weights="velocity",
            rate=1e-2,
            mass_growth=8.0,
            precision="float32",
        )

    def replace(self, **changes: Any) -> "PaperConfig":
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(unknown(name, getattr(self, name), choices))
        for name in _POSITIVE + _NOT_NEGATIVE:
            value, may_vanish = getattr(self, name), name in _NOT_NEGATIVE
            if not (0 < value < math.inf or (may_vanish and value == 0)):
                kind = "zero or positive," if may_vanish else "positive"
                raise ValueError(f"{name} must be {kind} and finite, not {value}.")
        for name in _COUNTS:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if self.min_steps > self.max_steps:
            raise ValueError(
                f"min_steps = {self.min_steps} must not be more than max_steps = {self.max_steps}."
            )
        if self.reading != "averaged" and self.costate != "forward":
            raise ValueError(
                f"The {self.reading} reading needs the forward costate, not {self.costate}."
            )
        if self.reading == "attached" and self.method != "imex_euler":
            raise ValueError(f"The attached reading needs imex_euler, not {self.method}.")

    @property
    def interval(self) -> float:
        """The time between two frames, in the unit of v, β̇ and β̈."""
        return self.dt if self.units == "seconds" else 1.0

    @property
    def average(self) -> int:
        """What the forward costate's p·f is divided by."""
        return 1 if self.reading == "printed" else PIXELS
