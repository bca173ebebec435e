"""Running the same work on each frame as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

WARM_UP_CALLS = 3
"""The calls that run eagerly, so that libraries can choose their kernels. The next is captured."""

_WATCHED_CALL = 2  # the first may make checks that the others do not
_CAPTURING = threading.Lock()  # torch allows a process one capture at a time
_READS = frozenset(
    {"item", "tolist", "numpy", "nonzero", "argwhere", "unique", "masked_select", "equal"}
    | {"allclose", "__bool__", "__int__", "__index__", "__float__", "__complex__", "__array__"}
)
_COPIES = {"to": 0, "cpu": 0, "cuda": 0, "tensor": 0, "as_tensor": 0, "copy_": 1, "new_tensor": 1}
"""The functions that can copy between the host and a device, each with its source's position."""

Result = TypeVar("Result")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Synchronizations(TorchFunctionMode):
    """Lists, by name, this thread's calls to torch that make the host wait for a device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.calls: list[str] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _READS:
            waits = any(map(self._holds, args))
        else:
            position = _COPIES.get(name, len(args))
            waits = position < len(args) and self._holds(args[position]) != self._holds(result)
        if waits:
            self.calls.append(name)
        return result

    def _holds(self, x: object) -> bool:
        return isinstance(x, Tensor) and x.device == self._device


class Replay(Generic[Result]):
    """A function of one CUDA tensor that, after a few calls, runs as a CUDA graph.

    The function must keep its state in place. Each call overwrites the last one's result. If the
    function waits for the device, or its capture fails, it stays eager, with a warning.
    """

    def __init__(self, function: Callable[[Tensor], Result], like: Tensor) -> None:
        self._function, self._argument, self._calls = function, torch.empty_like(like), 0
        self._stream = torch.cuda.Stream(like.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager = False
        self._obstacle: str | None = None

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, argument: Tensor) -> Result:
        self._argument.copy_(argument)
        self._calls += 1
        with torch.cuda.device(argument.device):
            if not (self._eager or self.captured):
                if self._calls <= WARM_UP_CALLS:
                    return self._warm_up()
                self._capture()
            if self._graph is None:
                return self._function(self._argument)
            self._graph.replay()
        return self._result

    def __reduce__(self) -> tuple[type, tuple[Callable[[Tensor], Result], Tensor]]:
        """A graph cannot be copied, so a copy captures its own."""
        return type(self), (self._function, self._argument)

    def _warm_up(self) -> Result:
        """Only streams wait here: waiting for the whole device would spoil another's capture."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                if self._calls != _WATCHED_CALL:
                    return self._function(self._argument)
                with Synchronizations(self._argument.device) as waits:
                    result = self._function(self._argument)
        finally:
            current.wait_stream(self._stream)
        # A failed capture can leave torch's allocator in a bad state, so it is best not begun.
        self._obstacle = waits.calls[0] if waits.calls else None
        return result

    def _capture(self) -> None:
        """A capture runs no kernel, so one that fails has changed nothing on the device."""
        if self._obstacle:
            self._stay_eager(f"it waits for the device, in {self._obstacle}")
            return
        gc.collect()  # destroying another graph during the capture would spoil it
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _CAPTURING,
                torch.cuda.stream(self._stream),  # a capture that fails does not leave its stream
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._result = self._function(self._argument)
        except RuntimeError as error:
            self._stay_eager(str(error.__context__ or error).partition("\n")[0])
        else:
            self._graph = graph

    def _stay_eager(self, reason: str) -> None:
        self._eager = True
        message = f"The step cannot run as a CUDA graph, and will be slower: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
