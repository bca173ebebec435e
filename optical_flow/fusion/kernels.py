"""The decorators that compile a function of images, and the calls of what they compile."""

import ctypes
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, reduce, wraps
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from optcontrol import native
from optical_flow.fusion.assembly import RUN, Image, Loop
from optical_flow.fusion.threads import in_parallel
from optical_flow.fusion.tracing import Traced

_CPU = torch.device("cpu")
_ELEMENTS = {torch.float32: "float", torch.bfloat16: "bfloat"}

Function = TypeVar("Function", bound=Callable[..., Tensor | tuple[Tensor, ...]])


def fused(function: Function, scale: int = 1) -> Function:
    """`function`, as one native loop if its tensors are float32, on the CPU and need no gradient.

    Otherwise it runs as it is written. It must compute each cell of its results from the cells
    nearby. Its first tensor is (N, …, h, w); any other, and each result, is that, (N, …, 2h, 2w)
    or, as an argument, (N, …, 1, 1). It may index all axes but the first and the last two, and
    reaches other cells of its arguments through `filters.padded` and `warping.warp_cells`.

    Arguments are positional. A loop is compiled for any sizes and floats, but anew for other
    numbers of channels and other values of the remaining arguments.
    """

    @wraps(function)
    def call(*arguments: object) -> Tensor | tuple[Tensor, ...]:
        plan, values, _kept = _bound(function, scale, arguments)
        if plan is None:
            return function(*arguments)
        results = [torch.empty(size, dtype=dtype, device=_CPU) for size, dtype in plan.results]
        plan.run(*values, *map(Tensor.data_ptr, results))
        return results[0] if plan.single else tuple(results)

    return cast(Function, call)


def iterated(
    function: Callable[..., Tensor], start: Tensor, given: Sequence[Tensor], steps: Sequence[float]
) -> Tensor:
    """x ← function(x, *given, step) for each of the steps, from `start`, where it is `fused`.

    The arguments are checked once, and two tensors take turns to hold x.
    """
    plan, values, _kept = _bound(inspect.unwrap(function), 1, (start, *given, steps[0]))
    if plan is None:
        return reduce(lambda x, step: function(x, *given, step), steps, start)
    if plan.results != [(start.shape, start.dtype)]:
        raise ValueError(f"{function.__name__} must return an image like its first.")
    source, *addresses, _step = values
    x, spare = torch.empty(2, *start.shape, dtype=start.dtype, device=_CPU)
    for step in steps:
        x, spare = spare, x
        plan.run(source, *addresses, step, source := x.data_ptr())
    return x


def fused_by_cell(function: Function) -> Function:
    """`fused`, for a function whose first tensor has 2×2 pixels in each cell."""
    return fused(function, 2)


@cache
def lanes() -> int:
    """How many cells a loop takes at once, or 0 on a CPU without masked loads and gathers."""
    return 16 if native.has_feature("avx512f") else 8 if native.has_feature("avx2") else 0


class _Fixed(NamedTuple):
    value: object


class _Layout(NamedTuple):
    channels: tuple[int, ...]
    scale: int
    dtype: torch.dtype = torch.float32

    def image(self, name: str) -> Image:
        return Image(name, math.prod(self.channels), self.scale, _ELEMENTS[self.dtype])


class _Kernel(NamedTuple):
    loop: Callable[..., None]
    results: list[_Layout]
    single: bool


class _Plan(NamedTuple):
    """A loop for tensors of given shapes. It takes the arguments, and where to write."""

    loop: Callable[..., None]
    rows: int
    work: int
    grid: tuple[int, int]
    results: list[tuple[tuple[int, ...], torch.dtype]]
    single: bool

    def run(self, *values: float) -> None:
        in_parallel(self.loop, self.rows, self.work, self.grid + values)


def _bound(
    function: Callable[..., object], scale: int, arguments: Sequence[object]
) -> tuple[_Plan | None, list[float], list[Tensor]]:
    """The plan, if a loop can run; the addresses and floats for it; and tensors that must last."""
    if torch.compiler.is_compiling() or not lanes():
        return None, [], []
    shapes: list[Hashable] = []
    values: list[float] = []
    copies, recording = [], torch.is_grad_enabled()
    for x in arguments:
        if type(x) is Tensor:
            if not x.is_cpu or x.dtype is not torch.float32 or (recording and x.requires_grad):
                return None, [], []
            copies.append(x := x.contiguous())
            shapes.append(x.shape)
            values.append(x.data_ptr())
        elif isinstance(x, float):
            shapes.append(float)
            values.append(x)
        elif isinstance(x, Tensor):
            return None, [], []
        else:
            shapes.append(_Fixed(x))
    return _plan(function, scale, lanes(), *shapes), values, copies


@lru_cache(maxsize=1024)
def _plan(
    function: Callable[..., object], scale: int, lanes: int, *arguments: Hashable
) -> _Plan | None:
    """The shapes are checked here, since the loop trusts them."""
    shapes = [x for x in arguments if isinstance(x, torch.Size)]
    batch, height, width = shapes[0][0], shapes[0][-2] // scale, shapes[0][-1] // scale
    if width < RUN or 0 in shapes[0]:
        return None
    scales = {(1, 1): 0, (height, width): 1, (2 * height, 2 * width): 2}
    if any(len(x) < 3 or x[0] != batch or x[-2:] not in scales or 0 in x for x in shapes):
        raise ValueError(f"{function.__name__} got images that share no grid: {shapes}.")
    layouts = (
        _Layout(tuple(x[1:-2]), scales[x[-2], x[-1]]) if isinstance(x, torch.Size) else x
        for x in arguments
    )
    loop, results, single = _compile(function, lanes, *layouts)
    sizes = [(batch, *x.channels, x.scale * height, x.scale * width) for x in results]
    kinds = [(size, x.dtype) for size, x in zip(sizes, results, strict=True)]
    work = sum(map(math.prod, shapes + sizes))
    return _Plan(loop, batch * height, work, (height, width), kinds, single)


@cache
def _compile(function: Callable[..., object], lanes: int, *arguments: Hashable) -> _Kernel:
    loop = Loop(lanes)
    traced = Traced.recording(loop)
    inputs: list[object] = []
    parameters: dict[str, type] = {}
    for index, x in enumerate(arguments):
        name = f"in{index}"
        if isinstance(x, _Fixed):
            inputs.append(x.value)
        elif isinstance(x, _Layout):
            inputs.append(traced.reading(x.image(name), x.channels))
            parameters[f"ptr noalias %{name}"] = ctypes.c_void_p
        else:
            inputs.append(traced.of(loop.argument(name)))
            parameters[f"float %{name}"] = ctypes.c_float

    outputs, results = function(*inputs), []
    for index, output in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
        cells, dtype = traced.numbers(result := cast(Traced, output)), result.stored
        results.append(layout := _Layout(cells.shape[1:-2], cells.shape[-1], dtype))
        image = layout.image(f"out{index}")
        cells = cells.reshape(image.planes, image.scale, image.scale)
        for plane, row in np.ndindex(image.planes, image.scale):
            loop.store(image, plane, row, cells[plane, row].tolist())
        parameters[f"ptr noalias %{image.name}"] = ctypes.c_void_p
    types = [ctypes.c_int64] * 4 + list(parameters.values())
    compiled = native.procedure(loop.assembly(list(parameters)), "loop", types)
    return _Kernel(compiled, results, not isinstance(outputs, tuple))
