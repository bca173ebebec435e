"""The affine maps z = Wa + b inside torch's modules, and samples of their inputs a."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d

MOST_ROWS = 256
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Affine:
    """A map's parameters, and where in a call of its module to find its input.

    `source` is the place and the name of an argument, or None for the module's own output, which
    is the next input of a recurrent weight.
    """

    weight: Tensor
    bias: Tensor | None
    source: tuple[int, str] | None

    def find(self, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> object:
        if self.source is None:
            return output
        place, name = self.source
        return args[place] if place < len(args) else kwargs.get(name)


@dataclass(frozen=True)
class Inputs:
    """Inputs of a map, one in each of the `rows`, that stand for `count` examples.

    `positions` is the number of places in an example where a convolution applies the map. `learned`
    says that other parameters produce the inputs. `moments` are those of `calibration`.
    """

    rows: Tensor
    count: int
    positions: int = 1
    learned: bool = False
    moments: Tensor | None = None


def affine_maps(module: nn.Module) -> Iterator[Affine]:
    """The module's own real maps whose input can be seen from outside it."""
    own = dict(module.named_parameters(recurse=False))
    for weight, bias, source in _places(module):
        if weight in own and own[weight].is_floating_point():
            yield Affine(own[weight], own.get(bias), source)


def ends_in_convolution(model: nn.Module) -> bool:
    """Whether the last of its affine layers is one, so that no dense layer reads their features."""
    kinds = Convolution | Transposed
    layers = [x for x in model.modules() if isinstance(x, kinds) or any(_places(x))]
    return bool(layers) and isinstance(layers[-1], kinds)


def _places(module: nn.Module) -> Iterator[tuple[str, str, tuple[int, str] | None]]:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return  # attention's output projection, which is never called
    if isinstance(module, nn.Linear | Convolution):
        yield "weight", "bias", (0, "input")
    elif isinstance(module, nn.RNNCellBase):
        yield "weight_ih", "bias_ih", (0, "input")
        yield "weight_hh", "bias_hh", None
    elif isinstance(module, nn.RNNBase):
        yield "weight_ih_l0", "bias_ih_l0", (0, "input")
        yield "weight_ih_l0_reverse", "bias_ih_l0_reverse", (0, "input")
        if not module.bidirectional:
            last = module.num_layers - 1
            yield f"weight_hh_l{last}", f"bias_hh_l{last}", None
    elif isinstance(module, nn.MultiheadAttention):
        yield "in_proj_weight", "in_proj_bias", (2, "value")


def sample(
    module: nn.Module, weight: Tensor, given: Tensor, learned: bool, seed: int
) -> Inputs | None:
    """A copy of at most `MOST_ROWS` of the map's inputs, or None if `given` holds none."""
    given = given.detach()
    if given.is_nested:
        given = torch.cat(given.unbind())
    if not given.numel() or not given.dim():
        return None
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if isinstance(module, Convolution):
        if given.dim() < weight.dim():
            given = given[None]
        windows = _windows(module, given)
        lead = weight.dim()  # the example, the group, and the position
        rows = _some(windows, lead, seed).flatten(1)
        positions = math.prod(windows.shape[2:lead])
        return Inputs(_bounded(rows.to(dtype)), len(given), positions, learned)
    if given.shape[-1] != weight.shape[1]:  # a subclass that reshapes its input
        return None
    given = torch.atleast_2d(given)
    rows = _some(given, given.dim() - 1, seed)
    by_time = given.dim() == 3 and not getattr(module, "batch_first", True)
    return Inputs(_bounded(rows.to(dtype)), given.shape[by_time], 1, learned)


def _bounded(rows: Tensor) -> Tensor:
    """A copy whose squares can be summed. A NaN here has been kept out of the gradient."""
    largest = torch.finfo(rows.dtype).max ** (1 / 3)
    return rows.nan_to_num(0, 0, 0).clamp_(-largest, largest)


def _windows(module: Convolution, images: Tensor) -> Tensor:
    """The patches, as a view of shape (example, group, *position, channel, *kernel)."""
    spans = [d * (k - 1) + 1 for d, k in zip(module.dilation, module.kernel_size, strict=True)]
    if isinstance(module.padding, str):
        totals = [span - 1 if module.padding == "same" else 0 for span in spans]
    else:
        totals = [2 * side for side in module.padding]
    if any(totals):
        sides = [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        images = nn.functional.pad(images, sides, mode)
    windows = images.unflatten(1, (module.groups, -1))
    for axis, (span, stride) in enumerate(zip(spans, module.stride, strict=True)):
        windows = windows.unfold(3 + axis, span, stride)
    windows = windows[(..., *(slice(None, None, d) for d in module.dilation))]
    return windows.movedim(2, 2 + len(spans))


def _some(tensor: Tensor, lead: int, seed: int) -> Tensor:
    """Evenly scattered entries of the first `lead` axes, which become one axis."""
    shape = tensor.shape[:lead]
    total = shape.numel()
    if total <= MOST_ROWS:
        return tensor.flatten(0, lead - 1)
    turns = torch.arange(MOST_ROWS, dtype=torch.float64, device="cpu") * GOLDEN_RATIO
    flat = ((turns + seed * math.sqrt(2)).frac() * total).long().to(tensor.device)
    places = []
    for size in reversed(shape):
        places.append(flat % size)
        flat = flat // size
    return tensor[tuple(reversed(places))]


def merge(parts: list[Inputs]) -> Inputs:
    """The inputs of several calls as one sample, in which each weighs as its count does."""
    if len(parts) == 1:
        return parts[0]
    count, total = sum(part.count for part in parts), sum(len(part.rows) for part in parts)
    rows = torch.cat([part.rows for part in parts])
    shares = [part.count / len(part.rows) for part in parts]
    if total > MOST_ROWS or len(set(shares)) > 1:
        sizes = torch.tensor([len(part.rows) for part in parts], device="cpu")
        ends = torch.tensor(shares, device="cpu").repeat_interleave(sizes).cumsum(0)
        marks = (torch.arange(MOST_ROWS, device="cpu") + 0.5) * (count / MOST_ROWS)
        rows = rows[torch.searchsorted(ends, marks).to(rows.device)]
    moments = [part.moments for part in parts if part.moments is not None]
    return Inputs(
        rows,
        count,
        max(part.positions for part in parts),
        any(part.learned for part in parts),
        torch.stack(moments).sum(0) if moments else None,
    )
