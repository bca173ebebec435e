"""Whether a torch field could jump, judging by the functions that one call of it uses.

Most networks are made only of functions that are known to be continuous, and need no closer look.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optcontrol._core.autograd import differentiated
from optcontrol.backends.interception import uncompiled

Field = Callable[[Tensor, Tensor], Tensor]

# Names are without their outer underscores. One that is missing only costs the closer look.
_CONTINUOUS = frozenset(
    """
    get getitem setitem clone detach contiguous requires_grad to type type_as float32 double half
    bfloat16 cpu cuda copy view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze
    expand expand_as broadcast_to broadcast_tensors repeat repeat_interleave tile t transpose
    permute movedim swapaxes flip roll narrow select split chunk unbind iter cat concat concatenate
    stack hstack vstack column_stack pad gather index_select index_add scatter_add diag diagonal
    diag_embed tril triu where masked_fill complex conj add radd iadd sub rsub isub mul rmul imul
    neg addcmul lerp square sum mean prod cumsum diff var std norm linalg_norm linalg_vector_norm
    matmul rmatmul mm bmm mv dot outer cross linalg_cross addmm baddbmm einsum tensordot linear
    bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d interpolate
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d max_pool1d max_pool2d max_pool3d
    batch_norm layer_norm group_norm instance_norm rms_norm dropout dropout1d dropout2d dropout3d
    scaled_dot_product_attention multi_head_attention_forward gru_cell lstm_cell rnn_tanh_cell
    fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 exp expm1 sin cos
    sinh cosh tanh erf sigmoid log_sigmoid softmax log_softmax logsumexp softplus softsign relu
    relu6 leaky_relu prelu elu selu celu gelu silu mish glu hardtanh hardswish hardsigmoid abs clamp
    clamp_min clamp_max clip maximum minimum max min amax amin
    """.split()  # noqa: SIM905
)
_CONTINUOUS_IF_REAL = frozenset({"sqrt", "log", "log1p", "atan", "asinh"})
_SHAPE_ONLY = frozenset(
    """
    size dim len numel is_floating_point is_complex zeros_like ones_like full_like empty_like
    rand_like randn_like new_zeros new_ones new_full new_empty
    """.split()  # noqa: SIM905
)
_DETACHING = {Tensor.detach, torch.detach, Tensor.item, Tensor.__float__, Tensor.data.__get__}  # type: ignore[attr-defined]

# What a tensor depends on. A jump can move only where something has both.
_GRADIENT, _INSTANT = 1, 2
_BOTH = _GRADIENT | _INSTANT


class Survey:
    """What the calls of a field that were looked at have shown."""

    def __init__(self) -> None:
        self.may_jump = False
        """It used a function that could jump, on the state or on a source."""
        self.branches = False
        """Python read the value of a tensor, so another call may use other functions."""
        self.sources: dict[int, Tensor] = {}
        """The tensors from outside that carry a derivative, by id."""
        self.dtypes: set[torch.dtype] = set()
        """Those that the state or a source went through."""
        self._outside: dict[int, Tensor] = {}

    @property
    def epsilon(self) -> float:
        """The coarsest rounding unit among them."""
        return max(torch.finfo(x).eps for x in self.dtypes if x.is_floating_point or x.is_complex)

    def call(self, field: Field, t: Tensor, y: Tensor) -> Tensor:
        call = _Following(self, t, y)
        value = uncompiled(call, field, t, y)
        self._outside = call.outside
        self.sources |= call.sources
        self.dtypes.add(y.dtype)
        return value

    def look(self, field: Field, t: Tensor, y: Tensor) -> Tensor:
        """A tensor that is new at every call comes from code that cannot be seen into."""
        for _ in range(2):
            known, value = self._outside, self.call(field, t, y)
            if self._outside.keys() <= known.keys():
                return value
        self.may_jump = True
        self.sources = {k: x for k, x in self.sources.items() if k in known and k in self._outside}
        return value


class _Following(TorchFunctionMode):
    """Follows what each tensor depends on through one call."""

    def __init__(self, survey: Survey, t: Tensor, y: Tensor) -> None:
        super().__init__()
        self.outside: dict[int, Tensor] = {}
        self.sources: dict[int, Tensor] = {}
        self._survey, self._inside = survey, {id(t): (t, _INSTANT), id(y): (y, _BOTH)}
        self._everywhere = 0
        """What has gone into Python, or into memory that tensors may share."""

    def _dependence(self, x: Any) -> int:
        if id(x) in self._inside:
            return self._inside[id(x)][1] | self._everywhere
        if not isinstance(x, Tensor):
            return self._everywhere & _INSTANT
        self.outside[id(x)] = x
        if differentiated(x):
            self.sources[id(x)] = x
        return _GRADIENT * (id(x) in self.sources) | self._everywhere

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result, survey = func(*args, **kwargs or {}), self._survey
        name = "float32" if func is Tensor.float else getattr(func, "__name__", "").strip("_")
        outputs = _tensors(result)
        if not outputs and (name == "get" or name in _SHAPE_ONLY):
            return result
        inputs = _tensors([*args, *kwargs.values()] if kwargs else args)
        if name in _SHAPE_ONLY or (detaches(func) and id(inputs[0]) not in self._inside):
            inputs = []  # a source that is detached is meant as a constant
        dependence = 0
        for x in inputs:
            dependence |= (own := self._dependence(x))
            if own & _GRADIENT:
                survey.dtypes.add(x.dtype)
        if dependence == _BOTH and not (
            all(map(_inexact, outputs)) and self._continuous(name, args, kwargs)
        ):
            survey.may_jump = True
        if name == "setitem" or any(x is inputs[0] for x in outputs if inputs):
            self._everywhere |= dependence & ~self._dependence(inputs[0])
        elif dependence & _INSTANT and not outputs:
            survey.branches, self._everywhere = True, self._everywhere | _INSTANT
        for x in outputs:
            if id(x) not in self.outside:
                kept = dependence if _inexact(x) else dependence & _INSTANT
                self._inside[id(x)] = x, kept | self._inside.get(id(x), (x, 0))[1]
        return result

    def _continuous(self, name: str, args: Any, kwargs: Any) -> bool:
        if name in ("div", "truediv", "itruediv"):  # x / |x| jumps
            return not kwargs and len(args) == 2 and self._dependence(args[1]) != _BOTH
        if name == "pow" and isinstance(args[-1], int | float):
            return args[-1] >= 0 and (isinstance(args[-1], int) or not args[0].is_complex())
        if name in _CONTINUOUS_IF_REAL:
            return bool(args) and not args[0].is_complex()
        return name in _CONTINUOUS


def detaches(func: Any) -> bool:
    return func in _DETACHING


def _inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _tensors(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x]
    return (
        [tensor for item in x for tensor in _tensors(item)] if isinstance(x, (tuple, list)) else []
    )
