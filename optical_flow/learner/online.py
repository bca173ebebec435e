"""Optical flow learned online, from the video itself and without labels."""

import math
import os
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

import optcontrol as oc
from learning_laws import HamiltonianLearner, QuasiSteady
from optical_flow.devices import keep_freed_memory, to_numpy, usable, without_tf32
from optical_flow.imaging import filters, warping
from optical_flow.imaging.brightness import exposed_like, luma_chroma, require_fit
from optical_flow.io.checkpoint import read_checkpoint, write_checkpoint
from optical_flow.learner.adaptation import AdaptingModel
from optical_flow.learner.control import OrthogonalVelocity
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.migration import VERSION, migrated
from optical_flow.learner.model import Pair, State
from optical_flow.learner.scratch import ScratchModel
from optical_flow.replay import Replay, has_graphs

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights.safetensors"

_METHOD = "exponential_euler"
_LAG = 0.1  # the most by which a step of the state may miss the exact one
_INTERVAL = 4  # pairs: the default `lesson_every` of pretrained weights
# Untrained weights have far to go. They start with this share of the mass, which later grows.
_SCRATCH_MASS, _SCRATCH_ANNEALING = 0.4, 500


@dataclass(frozen=True)
class FlowConfig:
    """The settings of a `FlowLearner`.

    >>> of.FlowLearner("cpu", config=of.FlowConfig(lesson_every=8)).config.lesson_every
    8
    """

    lesson_every: int | None = None
    """The pairs of frames from one training step to the next: by default 4, or 1 from scratch.

    Pretrained weights skip a step until three pairs have been seen in their window.
    """
    mass: float = 400.0
    """The weights' mass: the inverse of a learning rate."""
    tether: float = 0.01
    """The share of the way back to the pretrained weights that each training step takes."""
    relaxation: float = 50.0
    """The rate c, for each frame, at which the state follows the estimator."""
    max_pixels: int = 4096 * 2304
    """Larger frames are refused, since memory grows with the frame."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if (name, value) != ("lesson_every", None) and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}.")
        if (self.lesson_every or 1) % 1:
            raise ValueError(f"lesson_every must be a whole number, not {self.lesson_every}.")


class _Outputs(NamedTuple):
    flow: Tensor
    occlusion: Tensor
    loss: Tensor
    scene_cut: Tensor


class FlowLearner:
    """Estimates the flow between each frame and the last, and then learns from that pair.

    Flow is (H, W, 2) float32, (u right, v down) in pixels per frame, from the previous frame to
    this one, on the previous frame's grid. Across a scene cut it is zero.

    It starts from the shipped weights, or those in the file `pretrained`, and adapts them to the
    video. With `pretrained=False` it draws the weights from `seed`, and learns flow itself.
    `method` is the optcontrol stepper of the state, which must damp a stiff mode, as
    "imex_euler" does. `device="auto"` takes CUDA if there is one.

    `config` is a `FlowConfig`, with the settings of its learning.

    >>> learner = of.FlowLearner("cpu")
    >>> for frame in of.translation_stream((2, -1), frames=2, size=(64, 64)):
    ...     flow = learner.step(frame.image)
    >>> np.median(flow, axis=(0, 1)).round().tolist()
    [2.0, -1.0]
    """

    replayed = False
    """Whether the last step ran as a CUDA graph."""
    _buffer: Tensor | None = None
    """Where the last frame is kept. It outlives a video, since a graph knows it by its address."""

    @torch.inference_mode(False)
    def __init__(
        self,
        device: str | torch.device = "auto",
        seed: int = 0,
        *,
        config: FlowConfig | None = None,
        method: str | oc.Stepper = _METHOD,
        pretrained: bool | str | os.PathLike[str] = True,
    ) -> None:
        self.device = usable(device)
        keep_freed_memory()
        self.config = config = config or FlowConfig()
        _require_settling(method, config.relaxation)
        self.method, self.pretrained = method, bool(pretrained)
        cascade = Cascade(seed)
        if pretrained:
            source = SHIPPED_WEIGHTS if isinstance(pretrained, bool) else pretrained
            weights, _ = read_checkpoint(source)
            if weights.keys() != cascade.state_dict().keys():
                raise ValueError(f"{source} does not hold weights from `optical-flow pretrain`.")
            cascade.load_state_dict(weights)
        self.model = (AdaptingModel if pretrained else ScratchModel)(cascade, config.relaxation)
        self.model.to(self.device, torch.float32)
        layers, mass = self.model.layers, config.mass
        if pretrained:
            control = OrthogonalVelocity(layers, mass, home=self.model.home, tether=config.tether)
        else:
            control = OrthogonalVelocity(layers, mass * _SCRATCH_MASS, _SCRATCH_ANNEALING)
        self._interval = config.lesson_every or (_INTERVAL if pretrained else 1)
        self.hamiltonian = HamiltonianLearner(
            self.model,
            _running_cost,
            self.model.start(2, 2),
            method=method,
            costate=QuasiSteady(linear_only=True),
            weights=control,
        )
        self._training_seed = torch.full((), 1 + seed % 2**11 * 2**20, device=self.device)
        self._replays: dict[tuple[bool, bool], Replay[_Outputs]] = {}
        self.reset_state()

    @torch.inference_mode(False)
    def reset_state(self) -> None:
        """Start a new video, of any size, and keep what has been learned.

        CUDA graphs are kept for a video of the same size.
        """
        self.pairs = 0
        """How many pairs of this video have been seen."""
        self._last_frame: Tensor | None = None
        self._outputs: _Outputs | None = None
        self.hamiltonian.reset_state()

    @property
    def occlusion(self) -> np.ndarray | None:
        """(H, W): the pixels of the pair's earlier frame that are covered or leave the frame."""
        return None if self._outputs is None else to_numpy(self._outputs.occlusion)

    @property
    def loss(self) -> float | None:
        """The mean difference in brightness that the last flow leaves, for white = 1."""
        return None if self._outputs is None else float(self._outputs.loss)

    @property
    def scene_cut(self) -> bool:
        """Whether the last pair of frames was found to be unrelated.

        That is so if much of the frame changes by more than noise, and the best flow leaves their
        detail with a correlation below about a third. The flow is then zero, and every pixel is
        occluded.
        """
        return self._outputs is not None and bool(self._outputs.scene_cut)

    def step(self, image: np.ndarray | Tensor, *, learn: bool = True) -> np.ndarray | None:
        """The flow from the last image to this one, or None for the first.

        The image is grey, RGB or RGBA, and uint8, uint16 or float in [0, 1]. On CUDA the work is
        replayed as a graph, unless the method is implicit: Newton's iteration reads the device.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.step)(image, learn=learn)
        replay = has_graphs(self.device) and not oc.get_stepper(self.method).traits.implicit
        train = learn and self.pairs % self._interval == 0 and self.model.can_train()
        flow = self._step(image, learn, train, replay=replay)
        self.hamiltonian.check()
        return None if flow is None else to_numpy(flow)

    def step_on_device(self, image: np.ndarray | Tensor, *, learn: bool = True) -> Tensor | None:
        """`step`, leaving the flow on the device and never waiting for it.

        A step that is not finite is discarded, and `hamiltonian.check()` reports it.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.step_on_device)(image, learn=learn)
        return self._step(image, learn, learn and self.pairs % self._interval == 0, replay=False)

    def compile(self, **options: object) -> None:
        """Run the estimator as one graph of `torch.compile`, which takes the `options`.

        The rest of a step is bookkeeping, and stays out of any graph, the caller's too. So does
        training. A copy or a loaded learner is not compiled.
        """
        self.model.estimator.cascade.compile(**{"dynamic": False, **options})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically, from which `load` continues exactly."""
        tensors = self.hamiltonian.state_dict() | {"training_seed": self._training_seed}
        if self._last_frame is not None:
            tensors |= {"last_frame": self._last_frame, **self.model.recent()}
        facts = {"config": asdict(self.config), "pretrained": self.pretrained, "pairs": self.pairs}
        method = self.method if isinstance(self.method, str) else None
        write_checkpoint(path, tensors, {"learner": VERSION, "method": method, **facts})

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device = "auto",
        *,
        method: str | oc.Stepper | None = None,
    ) -> Self:
        """The learner that `save` wrote, or a new one on the weights that `pretrain` wrote.

        Call `reset_state` to use it on another video. A stepper that is not a name must be given.
        """
        tensors, facts = read_checkpoint(path)
        if facts.keys() == {"steps", "seed"}:
            return cls(device, method=method or _METHOD, pretrained=path)
        if facts.get("learner") not in range(2, VERSION + 1):
            raise ValueError(f"{path} does not hold a FlowLearner of version 2 to {VERSION}.")
        tensors, facts = migrated(tensors, facts)
        if (method := method or facts["method"]) is None:
            raise ValueError(f"{path} was made with a stepper object. Pass it as `method`.")
        config = FlowConfig(**facts["config"])
        learner = cls(device, config=config, method=method, pretrained=facts["pretrained"])
        if "last_frame" in tensors:
            learner._start(tensors.pop("last_frame").to(learner.device, copy=True))
            for name, tensor in learner.model.recent().items():
                tensor.copy_(tensors.pop(name, tensor))  # earlier versions have none
        else:
            learner.hamiltonian.reset_state(learner.model.start(*tensors["state.0"].shape[-2:]))
        learner._training_seed.copy_(tensors.pop("training_seed"))
        learner.hamiltonian.load_state_dict(tensors)
        learner.pairs = facts["pairs"]
        return learner

    def __getstate__(self) -> dict[str, Any]:
        """CUDA graphs cannot be copied, so a copy captures its own."""
        return vars(self) | {"_replays": {}}

    @torch.inference_mode(False)
    def _step(
        self, image: np.ndarray | Tensor, learn: bool, train: bool, *, replay: bool
    ) -> Tensor | None:
        frame = luma_chroma(image, self.device)
        require_fit(frame, self._last_frame, self.config.max_pixels)
        if self._last_frame is None:
            self._start(frame)
            return None
        advance, kind = partial(self._advance, self._last_frame, learn, train), (learn, train)
        if replay and kind not in self._replays:
            self._replays[kind] = Replay(advance, frame)
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            without_tf32(self.device),
        ):
            self._outputs = self._replays[kind](frame) if replay else advance(frame)
        self.replayed = replay and self._replays[kind].captured
        self.pairs += 1
        return self._outputs.flow

    def _advance(self, last: Tensor, learn: bool, train: bool, frame: Tensor) -> _Outputs:
        """One step, with static shapes, that keeps all its state in place and on the device."""
        height, width = frame.shape[-2:]
        first, second = filters.to_even(last), filters.to_even(exposed_like(frame, last))
        pair = Pair(first, second, self._training_seed if train else None)
        flow, *_ = self.hamiltonian.step(pair, learn=train, check=False).prediction
        flow = flow[..., :height, :width] * ~self.model.flowless
        occlusion = self.model.hidden[..., :height, :width] | warping.leaves(flow)
        loss = warping.warp_error(flow, last[:, :1], frame[:, :1]).mean()
        self.model.conclude(pair, learn)
        torch.where(frame.sum().isfinite(), frame, last, out=last)
        if train:
            self._training_seed += self.model.relevance
        flow = flow[0].permute(1, 2, 0).contiguous()
        return _Outputs(flow, occlusion[0, 0], loss, self.model.scene_cut)

    def _start(self, frame: Tensor) -> None:
        """A video of the last one's size starts in the same tensors, so its graphs still serve."""
        if self._buffer is None or self._buffer.shape != frame.shape:
            self._buffer, self._replays = frame, {}
        self.hamiltonian.reset_state(self.model.start(*(n + n % 2 for n in frame.shape[-2:])))
        self._last_frame, self.replayed = self._buffer.copy_(frame), False


def _require_settling(method: str | oc.Stepper, relaxation: float) -> None:
    left = float(
        oc.step(oc.Semilinear(-relaxation, lambda t, y: 0.0), 0.0, 1.0, 1.0, method=method)
    )
    if abs(left - math.exp(-relaxation)) > _LAG:
        raise ValueError(
            f"This method is unstable or rings at relaxation = {relaxation:g}: each flow would "
            f"keep {left:.3g} times the last one's error. Use 'exponential_euler' or 'imex_euler'."
        )


def _running_cost(state: State) -> Tensor:
    return state[1]
