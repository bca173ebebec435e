"""Optical flow learned online, from the video itself and without labels."""

import math
import os
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian import HamiltonianLearner, QuasiSteady, WeightVelocity
from optical_flow import imaging
from optical_flow.brightness import brightness, require_fit
from optical_flow.devices import usable
from optical_flow.io.checkpoint import read_checkpoint, write_checkpoint
from optical_flow.losses import pyramid_loss
from optical_flow.model import FlowModel, Flows
from optical_flow.network import SelectionNetwork
from optical_flow.pyramid import Pyramid, build_pyramid, cell_shapes

_LAST_FRAME = "last_frame"


@dataclass(frozen=True)
class FlowConfig:
    """The settings of a `FlowLearner`. Time is counted in frames."""

    channels: int = 16
    """The width of the network."""
    relaxation: float = 50.0
    """The rate c at which the state follows the network."""
    mass: float = 125.0
    """The weights' adaptive mass: the inverse of a learning rate."""
    smoothness: float = 1.2e-3
    """The weight of the smoothness term in the loss."""
    max_pixels: int = 4096 * 2304
    """Larger frames are refused, since memory grows with the frame."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (0 < value < math.inf or (name == "smoothness" and value == 0)):
                raise ValueError(f"{name} must be positive and finite, not {value}.")


class FlowLearner:
    """Estimates the flow between each frame and the last, and then learns from that pair.

    Flow is (H, W, 2) float32, (u right, v down) in pixels per frame, from the previous frame to
    this one, on the previous frame's grid. Across a scene cut it is zero. `method` is the
    optcontrol stepper of the state, and `device="auto"` takes CUDA if there is one.
    """

    def __init__(
        self,
        device: str | torch.device = "auto",
        seed: int = 0,
        *,
        config: FlowConfig | None = None,
        method: str | oc.Stepper = "exponential_euler",
    ) -> None:
        self.device = usable(device)
        self.config = config or FlowConfig()
        network = SelectionNetwork(self.config.channels, seed)
        self.model = FlowModel(network, self.config.relaxation).to(self.device)
        self.hamiltonian = HamiltonianLearner(
            self.model,
            self._running_loss,
            self._at_rest(1, 1),
            method=method,
            costate=QuasiSteady(linear_only=True),
            weights=WeightVelocity(self.config.mass, adaptive=True, epsilon=1e-7),
        )
        self._last_frame: Tensor | None = None
        self._loss: Tensor | None = None

    @property
    def loss(self) -> float | None:
        """The loss on the last pair, before it was learned from."""
        return None if self._loss is None else float(self._loss)

    @property
    def scene_cut(self) -> bool:
        """Whether the last pair of frames was found to be unrelated."""
        return bool(self.model.scene_cut)

    def step(self, image: np.ndarray | Tensor, *, learn: bool = True) -> np.ndarray | None:
        """The flow from the last image to this one, or None for the first.

        The image is grey, RGB or RGBA, and uint8, uint16 or float in [0, 1].
        """
        flow = self.step_on_device(image, learn=learn)
        self.hamiltonian.check()
        return None if flow is None else flow.cpu().numpy()

    def step_on_device(self, image: np.ndarray | Tensor, *, learn: bool = True) -> Tensor | None:
        """`step`, leaving the flow on the device and never waiting for it.

        A step that is not finite is discarded, and `hamiltonian.check()` reports it.
        """
        frame = brightness(image, self.device)
        require_fit(frame, self._last_frame, self.config.max_pixels)
        height, width = frame.shape[-2:]
        if self._last_frame is None:
            self._start(frame)
            return None
        output = self.hamiltonian.step(
            build_pyramid(self._last_frame, frame), learn=learn, check=False
        )
        self._last_frame.copy_(torch.where(frame.sum().isfinite(), frame, self._last_frame))
        self._loss = output.loss
        flow = imaging.double(output.prediction[0])
        return flow[0, :, :height, :width].permute(1, 2, 0).contiguous()

    def reset_state(self) -> None:
        """Start a new video, of any size, and keep what has been learned."""
        self._last_frame = self._loss = None
        self.model.scene_cut.fill_(False)
        self.hamiltonian.reset_state(self._at_rest(1, 1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically, from which `load` continues exactly."""
        tensors = self.hamiltonian.state_dict()
        if self._last_frame is not None:
            tensors[_LAST_FRAME] = self._last_frame
        write_checkpoint(path, tensors, asdict(self.config))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device = "auto",
        *,
        method: str | oc.Stepper = "exponential_euler",
    ) -> Self:
        """The learner that `save` wrote. Call `reset_state` to use it on another video."""
        tensors, settings = read_checkpoint(path)
        learner = cls(device, config=FlowConfig(**settings), method=method)
        if _LAST_FRAME in tensors:
            learner._start(tensors.pop(_LAST_FRAME).to(learner.device, copy=True))
        learner.hamiltonian.load_state_dict(tensors)
        return learner

    def _start(self, frame: Tensor) -> None:
        self.hamiltonian.reset_state(self._at_rest(*frame.shape[-2:]))
        self._last_frame = frame

    def _at_rest(self, height: int, width: int) -> Flows:
        return tuple(
            torch.zeros(1, 2, *shape, dtype=torch.float32, device=self.device)
            for shape in cell_shapes(height, width)
        )

    def _running_loss(self, flows: Flows, z: Pyramid) -> Tensor:
        return pyramid_loss(flows, z, smoothness=self.config.smoothness)
