"""A layer of a small convolutional network, as one native loop on bfloat16 images.

For layers this narrow, torch spends as long on reordering and dispatch as on the products.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from optcontrol import native
from optical_flow.fusion.assembly import integers
from optical_flow.fusion.threads import in_parallel

_CELLS = 32  # that are computed at once: one register of bfloat16, or two of sums
_ROWS = 8  # outputs that are computed at once
_TYPES = [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
_PRODUCTS_A_NUMBER = 32  # as many take as long as reading and writing one number


def suits(x: Tensor, layer: nn.Linear) -> bool:
    """Whether `convolve` takes this image and this layer, on this CPU."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return _has_types(x, layer.weight, layer.bias, x) and len(x) == 1 and _available()


def _has_types(*given: Tensor) -> bool:
    """For an image, weights, biases and a skip."""
    return [x.is_cpu and x.dtype for x in given] == _TYPES


@cache
def _available() -> bool:
    """Whether the CPU has dot products of bfloat16, and no matrix unit for torch to use."""
    return native.has_feature("avx512bf16") and not native.has_feature("amx-bf16")


def convolve(
    x: Tensor, layer: nn.Linear, skip: Tensor | None = None, dilation: int = 1, rectify: bool = True
) -> Tensor:
    """W * x + b + skip, for a bfloat16 image (1, C, h, w) with zeros beyond its edges.

    Each row of the layer's float32 W is a kernel of 1×1 or 3×3 cells, with channels last. The
    result is float32, or with `rectify` its positive part in bfloat16. It records no gradient.
    """
    (_, inputs, height, width), weight, bias = x.shape, layer.weight, layer.bias
    shape = 1, len(bias), height, width
    given = [part.contiguous() for part in (x, weight, bias, x if skip is None else skip)]
    fits = len(x) == 1 and len(weight) == len(bias) and (skip is None or skip.shape == shape)
    if not (fits and _has_types(*given)):  # the loop trusts them
        raise ValueError(f"The layer's types or shapes do not suit an image of {tuple(x.shape)}.")
    loop = _compile(inputs, weight.shape, skip is not None, rectify)
    y = torch.empty(shape, dtype=torch.bfloat16 if rectify else torch.float32, device=x.device)
    cells, arguments = height * width, (height, width, dilation, *map(Tensor.data_ptr, (*given, y)))
    in_parallel(loop, -(-cells // _CELLS), cells * weight.numel() // _PRODUCTS_A_NUMBER, arguments)
    return y


@cache
def _compile(inputs: int, shape: torch.Size, skips: bool, rectify: bool) -> Callable[..., None]:
    outputs, length = shape
    taps, pairs = length // inputs, -(-inputs // 2)
    if length not in (inputs, 18 * pairs) or (taps > 1 and inputs % 2):
        raise ValueError(f"Kernels of {length} weights do not suit {inputs} channels.")
    rows = range(_ROWS)
    text = _LAYER.format(
        inputs=inputs,
        outputs=outputs,
        length=length,
        taps=taps,
        reach=taps // 9,
        pairs=pairs,
        terms=taps * pairs,
        weights=outputs * length,
        room=((outputs + _ROWS) * length // _CELLS + 1) * _CELLS,
        rows=_ROWS,
        lanes=integers(range(_CELLS)),
        # A CPU interleaves two registers within each run of eight numbers.
        low=integers([k + side for k in range(_CELLS) if k % 8 < 4 for side in (0, _CELLS)]),
        high=integers([k + side for k in range(_CELLS) if k % 8 >= 4 for side in (0, _CELLS)]),
        ordered=integers([k // 8 * 4 + k % 4 + k % 8 // 4 * 16 for k in range(_CELLS)]),
        sums="".join(_SUMS.format(row=row) for row in rows),
        products="".join(_PRODUCTS.format(row=row, offset=row * length) for row in rows),
        results="".join(_RESULTS.format(row=row) for row in rows),
        skips=str(skips).lower(),
        store=_RECTIFIED if rectify else _PLAIN,
    )
    for short, element in (("$H", "bfloat"), ("$F", "float"), ("$I", "i32"), ("$B", "i1")):
        text = text.replace(short, f"<{_CELLS} x {element}>")
    types = [ctypes.c_int64] * 5 + [ctypes.c_void_p] * 5
    return native.procedure(text.replace("$S", "<16 x float>"), "layer", types)


# For each block of cells, the inputs that it needs are gathered with the channels in pairs, as the
# CPU's dot product takes them. They are then multiplied by a few rows of weights at a time.
_LAYER = """
define void @layer(i64 %first, i64 %last, i64 %h, i64 %w, i64 %dilation,
                   ptr %x, ptr %weight, ptr %bias, ptr %skip, ptr %y) {{
start:
  %matrix = alloca [{room} x bfloat], align 64
  %gathered = alloca [{terms} x [2 x $H]], align 64
  %area = mul i64 %h, %w
  %width = call $I @spread(i64 %w)
  br label %round
round:
  %r = phi i64 [0, %start], [%r.next, %round]
  %is.weight = call $B @within(i64 %r, i64 {weights})
  %exact.at = getelementptr float, ptr %weight, i64 %r
  %exact = call $F @llvm.masked.load.v32f32.p0(
      ptr %exact.at, i32 4, $B %is.weight, $F zeroinitializer)
  %rounded = fptrunc $F %exact to $H
  %rounded.at = getelementptr bfloat, ptr %matrix, i64 %r
  store $H %rounded, ptr %rounded.at
  %r.next = add i64 %r, 32
  %r.more = icmp slt i64 %r.next, {room}
  br i1 %r.more, label %round, label %block
block:
  %b = phi i64 [%first, %round], [%b.next, %block.end]
  %cell = mul i64 %b, 32
  %columns = call $I @columns(i64 %cell, i64 %w)
  %present = call $B @within(i64 %cell, i64 %area)
  br label %tap
tap:
  %t = phi i64 [0, %block], [%t.next, %tap.end]
  %t.row = udiv i64 %t, 3
  %t.column = urem i64 %t, 3
  %dy = sub i64 %t.row, {reach}
  %dx = sub i64 %t.column, {reach}
  %down = mul i64 %dy, %dilation
  %across = mul i64 %dx, %dilation
  %lines = mul i64 %down, %w
  %shift = add i64 %lines, %across
  %source = add i64 %cell, %shift
  %shifts = call $I @spread(i64 %across)
  %sources = add $I %columns, %shifts
  %in.row = icmp ult $I %sources, %width
  %in.plane = call $B @within(i64 %source, i64 %area)
  %inside = and $B %in.row, %in.plane
  %origin = getelementptr bfloat, ptr %x, i64 %source
  %t.term = mul i64 %t, {pairs}
  br label %pair
pair:
  %p = phi i64 [0, %tap], [%p.next, %pair]
  %even = mul i64 %p, 2
  %odd = add i64 %even, 1
  %has.odd = icmp slt i64 %odd, {inputs}
  %odd.inside = select i1 %has.odd, $B %inside, $B zeroinitializer
  %evens = call $H @read(ptr %origin, i64 %even, i64 %area, $B %inside)
  %odds = call $H @read(ptr %origin, i64 %odd, i64 %area, $B %odd.inside)
  %lows = shufflevector $H %evens, $H %odds, {low}
  %highs = shufflevector $H %evens, $H %odds, {high}
  %term = add i64 %t.term, %p
  %lows.at = getelementptr [2 x $H], ptr %gathered, i64 %term, i64 0
  %highs.at = getelementptr [2 x $H], ptr %gathered, i64 %term, i64 1
  store $H %lows, ptr %lows.at
  store $H %highs, ptr %highs.at
  %p.next = add i64 %p, 1
  %p.more = icmp slt i64 %p.next, {pairs}
  br i1 %p.more, label %pair, label %tap.end
tap.end:
  %t.next = add i64 %t, 1
  %t.more = icmp slt i64 %t.next, {taps}
  br i1 %t.more, label %tap, label %rows
rows:
  %o = phi i64 [0, %tap.end], [%o.next, %rows.end]
  %kernels = getelementptr [{length} x bfloat], ptr %matrix, i64 %o
  br label %multiply
multiply:
  %k = phi i64 [0, %rows], [%k.next, %multiply]{sums}
  %low.at = getelementptr [2 x $H], ptr %gathered, i64 %k, i64 0
  %high.at = getelementptr [2 x $H], ptr %gathered, i64 %k, i64 1
  %low = load $H, ptr %low.at
  %high = load $H, ptr %high.at
  %weights = getelementptr i32, ptr %kernels, i64 %k{products}
  %k.next = add i64 %k, 1
  %k.more = icmp slt i64 %k.next, {terms}
  br i1 %k.more, label %multiply, label %rows.end
rows.end:{results}
  %o.next = add i64 %o, {rows}
  %o.more = icmp slt i64 %o.next, {outputs}
  br i1 %o.more, label %rows, label %block.end
block.end:
  %b.next = add i64 %b, 1
  %b.more = icmp slt i64 %b.next, %last
  br i1 %b.more, label %block, label %end
end:
  ret void
}}

define internal void @write($S %low, $S %high, i64 %output, i64 %cell, i64 %area, $B %present,
                            ptr %bias, ptr %skip, ptr %y) alwaysinline {{
  %exists = icmp slt i64 %output, {outputs}
  br i1 %exists, label %write, label %end
write:
  %sums = shufflevector $S %low, $S %high, {ordered}
  %bias.at = getelementptr float, ptr %bias, i64 %output
  %bias.bits = load i32, ptr %bias.at
  %bias.wide = zext i32 %bias.bits to i64
  %biases.bits = call $I @spread(i64 %bias.wide)
  %biases = bitcast $I %biases.bits to $F
  %skip.at = getelementptr bfloat, ptr %skip, i64 %cell
  %skipping = select i1 {skips}, $B %present, $B zeroinitializer
  %skipped = call $H @read(ptr %skip.at, i64 %output, i64 %area, $B %skipping)
  %carried = fpext $H %skipped to $F
  %affine = fadd $F %sums, %biases
  %value = fadd $F %affine, %carried
  %plane = mul i64 %output, %area
  %index = add i64 %plane, %cell{store}
  br label %end
end:
  ret void
}}

define internal $H @read(ptr %origin, i64 %channel, i64 %area, $B %mask) alwaysinline {{
  %plane = mul i64 %channel, %area
  %at = getelementptr bfloat, ptr %origin, i64 %plane
  %ahead = getelementptr bfloat, ptr %at, i64 128
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 2, i32 1)
  %values = call $H @llvm.masked.load.v32bf16.p0(ptr %at, i32 2, $B %mask, $H zeroinitializer)
  ret $H %values
}}

define internal $I @spread(i64 %number) alwaysinline {{
  %short = trunc i64 %number to i32
  %one = insertelement $I poison, i32 %short, i32 0
  %all = shufflevector $I %one, $I poison, $I zeroinitializer
  ret $I %all
}}

; Which of the numbers from %start on are at least 0 and less than %count.
define internal $B @within(i64 %start, i64 %count) alwaysinline {{
  %starts = call $I @spread(i64 %start)
  %counts = call $I @spread(i64 %count)
  %numbers = add {lanes}, %starts
  %within = icmp ult $I %numbers, %counts
  ret $B %within
}}

; The columns of the cells from %cell on. Vectors have no division of integers.
define internal $I @columns(i64 %cell, i64 %w) alwaysinline {{
  %column = urem i64 %cell, %w
  %starts = call $I @spread(i64 %column)
  %width = call $I @spread(i64 %w)
  %places = add {lanes}, %starts
  %places.real = sitofp $I %places to $F
  %width.real = sitofp $I %width to $F
  %rows.real = fdiv $F %places.real, %width.real
  %rows = fptosi $F %rows.real to $I
  %passed = mul $I %rows, %width
  %columns = sub $I %places, %passed
  ret $I %columns
}}
"""

_SUMS = """
  %low.{row} = phi $S [zeroinitializer, %rows], [%low.{row}.next, %multiply]
  %high.{row} = phi $S [zeroinitializer, %rows], [%high.{row}.next, %multiply]"""

_PRODUCTS = """
  %two.{row}.at = getelementptr bfloat, ptr %weights, i64 {offset}
  %two.{row} = load i32, ptr %two.{row}.at, align 2
  %one.{row} = insertelement <16 x i32> poison, i32 %two.{row}, i32 0
  %all.{row} = shufflevector <16 x i32> %one.{row}, <16 x i32> poison, <16 x i32> zeroinitializer
  %w.{row} = bitcast <16 x i32> %all.{row} to $H
  %low.{row}.next = call $S @llvm.x86.avx512bf16.dpbf16ps.512(
      $S %low.{row}, $H %low, $H %w.{row})
  %high.{row}.next = call $S @llvm.x86.avx512bf16.dpbf16ps.512(
      $S %high.{row}, $H %high, $H %w.{row})"""

_RESULTS = """
  %o.{row} = add i64 %o, {row}
  call void @write($S %low.{row}.next, $S %high.{row}.next, i64 %o.{row}, i64 %cell, i64 %area,
                   $B %present, ptr %bias, ptr %skip, ptr %y)"""

_PLAIN = """
  %at = getelementptr float, ptr %y, i64 %index
  call void @llvm.masked.store.v32f32.p0($F %value, ptr %at, i32 4, $B %present)"""

_RECTIFIED = """
  %negative = fcmp olt $F %value, zeroinitializer
  %positive = select $B %negative, $F zeroinitializer, $F %value
  %rounded = fptrunc $F %positive to $H
  %at = getelementptr bfloat, ptr %y, i64 %index
  call void @llvm.masked.store.v32bf16.p0($H %rounded, ptr %at, i32 2, $B %present)"""
