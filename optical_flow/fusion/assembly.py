"""LLVM assembly for a loop over the cells of some images, a SIMD register of cells at a time."""

import math
import struct
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

RUN = 4
"""The pixels that are loaded together after a move. No image may be narrower."""

_AHEAD = 512  # bytes: a CPU follows too few arrays at once to fetch them early by itself
_FETCH = "call void @llvm.prefetch.p0(ptr {0}, i32 0, i32 2, i32 1)"
_SUFFIXES = {"float": "f32", "bfloat": "bf16"}


class Image(NamedTuple):
    """A contiguous array of (N, planes, scale h, scale w), on a grid of h×w cells.

    With a scale of 0 each plane is one number, which all cells share.
    """

    name: str
    planes: int
    scale: int
    element: str
    """LLVM's name for its type: float, or for a result bfloat."""


class Loop:
    """The body of the loop. Each distinct instruction is kept once, and known by its number.

    In an instruction, F and I are vectors of floats and integers, and {0}, {1}, … are earlier
    instructions. %x and %y are the first cell's column and row, and %n is its image's number.
    """

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._numbers: dict[tuple[str, tuple[int, ...]], int] = {}
        self._instructions: list[tuple[str, tuple[int, ...]]] = []
        self._stores: list[int] = []
        self._fetches: dict[int, list[int]] = {}

    def emit(self, text: str, *operands: int) -> int:
        number = self._numbers.setdefault((text, operands), len(self._instructions))
        if number == len(self._instructions):
            self._instructions.append((text, operands))
        return number

    def constant(self, value: float) -> int:
        (single,) = struct.unpack("f", struct.pack("f", value))
        return self.emit(f"bitcast $F splat (float 0x{struct.pack('>d', single).hex()}) to $F")

    def arithmetic(self, name: str, a: int, b: int) -> int:
        """`name` is add, sub, mul or div."""
        return self.emit(f"f{name} contract $F {{0}}, {{1}}", a, b)

    def intrinsic(self, name: str, x: int) -> int:
        return self.emit(f"call $F @llvm.{name}.v{self._lanes}f32($F {{0}})", x)

    def choose(self, relation: str, a: int, b: int, then: int, otherwise: int) -> int:
        holds = self.emit(f"fcmp {relation} $F {{0}}, {{1}}", a, b)
        return self.emit("select $B {0}, $F {1}, $F {2}", holds, then, otherwise)

    def maximum(self, a: int, b: int) -> int:
        return self.choose("olt", a, b, b, a)

    def minimum(self, a: int, b: int) -> int:
        return self.choose("ogt", a, b, b, a)

    def exp(self, x: int) -> int:
        """2ⁿ eʳ for |r| ≤ ½ log 2, with x held to where that is a normal number."""
        x = self.minimum(self.maximum(x, self.constant(-87)), self.constant(88))
        n = self.intrinsic("rint", self._series(x, (0, 1 / math.log(2))))
        rest = self.arithmetic("sub", x, self._series(n, (0, math.log(2))))
        exponent = self.emit("add $I {0}, splat (i32 127)", self._integer(n))
        power = self.emit("bitcast $I {0} to $F", self.emit("shl $I {0}, splat (i32 23)", exponent))
        series = self._series(rest, [1 / math.factorial(k) for k in range(7)])
        return self.arithmetic("mul", series, power)

    def log(self, x: int) -> int:
        """n log 2 + 2 artanh((m − 1)/(m + 1)), for a positive x = 2ⁿ m with ½ ≤ m² < 2."""
        bits, one = self.emit("bitcast $F {0} to $I", x), self.constant(1)
        n = self.emit(f"sub $I {{0}}, splat (i32 {0x3F3504F3})", bits)  # the bits of √½
        n = self.emit("ashr $I {0}, splat (i32 23)", n)
        m = self.emit("sub $I {0}, {1}", bits, self.emit("shl $I {0}, splat (i32 23)", n))
        m = self.emit("bitcast $I {0} to $F", m)
        s = self.arithmetic("div", self.arithmetic("sub", m, one), self.arithmetic("add", m, one))
        series = self._series(self.arithmetic("mul", s, s), (2, 2 / 3, 2 / 5, 2 / 7))
        whole = self._series(self.emit("sitofp $I {0} to $F", n), (0, math.log(2)))
        total = self.arithmetic("add", self.arithmetic("mul", s, series), whole)
        return self.arithmetic("add", total, self._series(x, (0, 0)))  # NaN stays NaN

    def argument(self, name: str) -> int:
        return self._spread(self.emit(f"freeze float %{name}"), "float", self._lanes)

    def place(self, axis: int) -> int:
        """Each cell's column (axis 0) or row (axis 1)."""
        return self.emit("sitofp $I {0} to $F", self._place(axis))

    def count(self, axis: int) -> int:
        """How many columns or rows of cells there are."""
        return self.emit("sitofp $I {0} to $F", self._spread_integer(self._side(axis, 1)))

    def load(self, image: Image, plane: int, down: int, across: int) -> int:
        """The pixel so far from each cell's first, where the image's edges repeat for ever."""
        if not (scale := image.scale):
            value = self.emit("load float, ptr {0}", self._plane(image, plane))
            return self._spread(value, "float", self._lanes)
        size, (shift, phase) = scale * self._lanes, divmod(across, scale)
        row, vector = self._row(image, plane, down), f"<{size} x float>"
        edge = self._offset(image, row, self.emit("sub i64 {0}, 1", self._side(0, scale)))
        beyond = self.emit("load float, ptr {0}", edge if shift > 0 else row)
        values = self.emit(
            f"call {vector} @llvm.masked.load.v{size}f32.p0"
            f"(ptr {{0}}, i32 4, <{size} x i1> {{1}}, {vector} {{2}})",
            *self._run(image, row, shift),
            self._spread(beyond, "float", size) if shift else self.emit(f"freeze {vector} undef"),
        )
        return self._shuffle(values, values, size, range(phase, size, scale))

    def gather(self, image: Image, plane: int, moves: Sequence[int], down: int, across: int) -> int:
        """As `load`, after each cell's own move by whole pixels, and for `across` below RUN.

        Loading a run of pixels for each cell is several times as fast as the CPU's gather.
        """
        width, height = (self._side(axis, image.scale) for axis in (0, 1))
        x, y = (self._moved(axis, image.scale, move) for axis, move in enumerate(moves))
        start = self._within(x, 0, width, RUN)
        row = self.emit(
            "mul $I {0}, {1}", self._within(y, down, height), self._spread_integer(width)
        )
        index, runs = self.emit("add $I {0}, {1}", row, start), []
        for lane in range(self._lanes):
            offset = self.emit(
                "zext i32 {0} to i64", self.emit(f"extractelement $I {{0}}, i32 {lane}", index)
            )
            address = self._offset(image, self._plane(image, plane), offset)
            runs.append(self.emit(f"load <{RUN} x float>, ptr {{0}}, align 4", address))
        quads = self._transposed([self._joined(runs[k::RUN], RUN) for k in range(RUN)])
        # Beside an edge, the run starts elsewhere than the cell does.
        wanted, value = (
            self.emit("sub $I {0}, {1}", self._within(x, across, width), start),
            quads[0],
        )
        for k in range(1, RUN):
            matches = self.emit(f"icmp eq $I {{0}}, splat (i32 {k})", wanted)
            value = self.emit("select $B {0}, $F {1}, $F {2}", matches, quads[k], value)
        return value

    def store(self, image: Image, plane: int, down: int, values: Sequence[int]) -> None:
        """Write one row of each cell's pixels."""
        scale, lanes = image.scale, self._lanes
        size = scale * lanes
        order = [k * lanes + lane for lane, k in product(range(lanes), range(scale))]
        pixels = self._shuffle(values[0], values[-1], lanes, order)
        if image.element != "float":
            pixels = self.emit(f"fptrunc <{size} x float> {{0}} to <{size} x bfloat>", pixels)
        store = self.emit(
            f"call void @llvm.masked.store.v{size}{_SUFFIXES[image.element]}.p0"
            f"(<{size} x {image.element}> {{0}}, ptr {{1}}, i32 2, <{size} x i1> {{2}})",
            pixels,
            *self._run(image, self._row(image, plane, down), 0),
        )
        self._stores.append(store)

    def assembly(self, parameters: Sequence[str]) -> str:
        """A function `loop(first, last, h, w, …)`, over those of the N h rows of cells."""
        lines: dict[int, str] = {}

        def write(number: int) -> str:
            if number not in lines:
                text, operands = self._instructions[number]
                text = text.format(*map(write, operands))
                lines[number] = text if text.startswith("call void") else f"%v{number} = {text}"
                for fetch in self._fetches.get(number, ()):
                    write(fetch)
            return f"%v{number}"

        for store in self._stores:
            write(store)
        text = _FUNCTION.format(
            parameters=", ".join(parameters), body="\n".join(lines.values()), lanes=self._lanes
        )
        for short, element in (("$F", "float"), ("$I", "i32"), ("$B", "i1")):
            text = text.replace(short, f"<{self._lanes} x {element}>")
        return text

    def _series(self, x: int, coefficients: Sequence[float]) -> int:
        total = self.constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.arithmetic("mul", total, x)
            if coefficient:
                total = self.arithmetic("add", total, self.constant(coefficient))
        return total

    def _integer(self, x: int) -> int:
        """Of NaN it is some integer, and not LLVM's poison."""
        return self.emit("freeze $I {0}", self.emit("fptosi $F {0} to $I", x))

    def _of(self, variable: str, scale: int = 1, shift: int = 0) -> int:
        return self.emit(f"add i64 {{0}}, {shift}", self.emit(f"mul i64 {variable}, {scale}"))

    def _side(self, axis: int, scale: int) -> int:
        return self._of(("%w", "%h")[axis], scale, 0 if scale else 1)

    def _place(self, axis: int) -> int:
        return self._columns(1, 0) if axis == 0 else self._spread_integer(self._of("%y"))

    def _moved(self, axis: int, scale: int, move: int) -> int:
        """The column or row of each cell's first pixel, after a move."""
        move = self.minimum(self.maximum(move, self.constant(-1e9)), self.constant(1e9))
        start = self.emit(f"mul $I {{0}}, splat (i32 {scale})", self._place(axis))
        return self.emit("add $I {0}, {1}", start, self._integer(move))

    def _within(self, places: int, step: int, side: int, length: int = 1) -> int:
        """Places some steps on, held to where so many pixels from there lie within a side."""
        places = self.emit(f"add $I {{0}}, splat (i32 {step})", places)
        last = self._spread_integer(self.emit(f"sub i64 {{0}}, {length}", side))
        return self._clamp(places, last, "$I", f"v{self._lanes}i32")

    def _clamp(self, x: int, last: int, kind: str, suffix: str) -> int:
        x = self.emit(f"call {kind} @llvm.smax.{suffix}({kind} {{0}}, {kind} zeroinitializer)", x)
        return self.emit(f"call {kind} @llvm.smin.{suffix}({kind} {{0}}, {kind} {{1}})", x, last)

    def _shuffle(self, a: int, b: int, size: int, order: Sequence[int]) -> int:
        vector = f"<{size} x float>"
        return self.emit(f"shufflevector {vector} {{0}}, {vector} {{1}}, {integers(order)}", a, b)

    def _transposed(self, rows: Sequence[int]) -> list[int]:
        """The 4×4 blocks that four registers make, each transposed in the steps that CPUs have."""

        def mixed(a: int, b: int, order: Sequence[int]) -> list[int]:
            starts = range(0, self._lanes, 4)
            picks = [start + k % 4 + k // 4 * self._lanes for start in starts for k in order]
            return [self._shuffle(a, b, self._lanes, [k + half for k in picks]) for half in (0, 2)]

        upper, lower = (mixed(rows[k], rows[k + 1], (0, 4, 1, 5)) for k in (0, 2))
        return [x for a, b in zip(upper, lower, strict=True) for x in mixed(a, b, (0, 1, 4, 5))]

    def _joined(self, parts: Sequence[int], size: int) -> int:
        """Vectors of this size, end to end."""
        if len(parts) == 1:
            return parts[0]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return self._joined([self._shuffle(*x, size, range(2 * size)) for x in pairs], 2 * size)

    def _spread(self, x: int, element: str, size: int) -> int:
        vector = f"<{size} x {element}>"
        first = self.emit(f"insertelement {vector} poison, {element} {{0}}, i32 0", x)
        order = f"<{size} x i32> zeroinitializer"
        return self.emit(f"shufflevector {vector} {{0}}, {vector} poison, {order}", first)

    def _spread_integer(self, x: int, scale: int = 1) -> int:
        return self._spread(self.emit("trunc i64 {0} to i32", x), "i32", scale * self._lanes)

    def _columns(self, scale: int, shift: int) -> int:
        first = self._spread_integer(self._of("%x", scale, scale * shift), scale)
        return self.emit(f"add {integers(range(scale * self._lanes))}, {{0}}", first)

    def _offset(self, image: Image, pointer: int, count: int) -> int:
        return self.emit(f"getelementptr {image.element}, ptr {{0}}, i64 {{1}}", pointer, count)

    def _plane(self, image: Image, plane: int) -> int:
        area = self.emit("mul i64 {0}, {1}", *(self._side(axis, image.scale) for axis in (0, 1)))
        start = self.emit("mul i64 {0}, {1}", self._of("%n", image.planes, plane), area)
        return self.emit(f"getelementptr {image.element}, ptr %{image.name}, i64 {{0}}", start)

    def _row(self, image: Image, plane: int, down: int) -> int:
        last = self.emit("sub i64 {0}, 1", self._side(1, image.scale))
        row = self._clamp(self._of("%y", image.scale, down), last, "i64", "i64")
        start = self.emit("mul i64 {0}, {1}", row, self._side(0, image.scale))
        return self._offset(image, self._plane(image, plane), start)

    def _run(self, image: Image, row: int, shift: int) -> tuple[int, int]:
        """The address in a row of the cells `shift` further on, and which pixels there exist."""
        scale = image.scale
        width = self._spread_integer(self._side(0, scale), scale)
        exist = f"icmp ult <{scale * self._lanes} x i32> {{0}}, {{1}}"
        start = self._offset(image, row, self._of("%x", scale, scale * shift))
        if not shift:
            lines = (f"getelementptr i8, ptr {{0}}, i64 {_AHEAD + 64 * k}" for k in range(scale))
            self._fetches[start] = [self.emit(_FETCH, self.emit(line, start)) for line in lines]
        return start, self.emit(exist, self._columns(scale, shift), width)


def integers(values: Sequence[int]) -> str:
    """A constant vector, with its type."""
    return f"<{len(values)} x i32> <{', '.join(f'i32 {value}' for value in values)}>"


_FUNCTION = """define void @loop(i64 %first, i64 %last, i64 %h, i64 %w, {parameters}) {{
start:
br label %row
row:
%line = phi i64 [%first, %start], [%next.line, %end.row]
%n = udiv i64 %line, %h
%y = urem i64 %line, %h
br label %cells
cells:
%x = phi i64 [0, %row], [%next.x, %cells]
{body}
%next.x = add i64 %x, {lanes}
%more.cells = icmp slt i64 %next.x, %w
br i1 %more.cells, label %cells, label %end.row
end.row:
%next.line = add i64 %line, 1
%more.rows = icmp slt i64 %next.line, %last
br i1 %more.rows, label %row, label %end
end:
ret void
}}"""
