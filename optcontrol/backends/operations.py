"""The small interface that steppers, the step-size controller and the loop are written against.

Values come in three kinds, and each holds one item for every row (trajectory) in flight: a
*scalar* is a number, a *mask* a truth value and a *vector* a state. Python's arithmetic and
comparison operators, `abs`, `&` and `|` work on them; everything else goes through `Operations`.
Python numbers and booleans stand for scalars and masks that are the same in every row.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from optcontrol.graph.program import Program


class Truths(Protocol):
    """Truth values that a back end holds: an array, a tensor or a value in compiled code."""

    def __and__(self, other: bool | Self, /) -> Self: ...
    def __or__(self, other: bool | Self, /) -> Self: ...
    def __xor__(self, other: bool | Self, /) -> Self: ...
    def __rand__(self, other: bool, /) -> Self: ...
    def __ror__(self, other: bool, /) -> Self: ...


class Numbers(Protocol):
    """Numbers that a back end holds. They cannot be indexed, branched on or given to numpy."""

    def __add__(self, other: float | Self, /) -> Self: ...
    def __sub__(self, other: float | Self, /) -> Self: ...
    def __mul__(self, other: float | Self, /) -> Self: ...
    def __truediv__(self, other: float | Self, /) -> Self: ...
    def __pow__(self, other: float | Self, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...
    def __lt__(self, other: float | Self, /) -> Truths: ...
    def __le__(self, other: float | Self, /) -> Truths: ...
    def __gt__(self, other: float | Self, /) -> Truths: ...
    def __ge__(self, other: float | Self, /) -> Truths: ...


Scalar: TypeAlias = float | Numbers
Mask: TypeAlias = bool | Truths
Vector: TypeAlias = Numbers
Operand = TypeVar("Operand", bound=Scalar)
"""A scalar or a vector. An elementwise operation on a vector gives a vector."""
Block: TypeAlias = tuple[tuple[float, ...], ...]
BlockSolver: TypeAlias = Callable[[Sequence[Vector]], Sequence[Vector]]
Tree = TypeVar("Tree")

Pattern: TypeAlias = tuple[np.ndarray, np.ndarray]
"""The rows and the columns of a sparse matrix's entries."""

Mass: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The rows, the columns and the values of a constant matrix's entries, each place once."""

ZERO: Scalar = 0.0
UNIT_BLOCK: Block = ((1.0,),)


def map_tree(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to the matching leaves of nested, possibly named, tuples."""
    if not isinstance(tree, tuple):
        return function(tree, *others)
    items = [map_tree(function, *group) for group in zip(tree, *others, strict=True)]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def leaves(tree: object) -> list[Any]:
    """List the leaves of nested tuples, in order."""
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple) else [tree]


def is_zero(weight: Scalar) -> bool:
    """Whether a weight is the constant 0, so that its term can be left out."""
    return isinstance(weight, float) and weight == 0


def as_complex(block: Block) -> complex | None:
    """The number that a block stands for: a for [[a]], and a − ib for [[a, b], [−b, a]]."""
    if len(block) == 1:
        return block[0][0]
    pair = len(block) == 2 and block[1] == (-block[0][1], block[0][0])
    return complex(block[0][0], -block[0][1]) if pair else None


class Jacobian(Protocol):
    """A linear map J that need not be stored."""

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        """Prepare to solve M xᵢ − h Σⱼ blockᵢⱼ J xⱼ = bᵢ. A row that cannot be solved is NaN."""


class ShiftedSolver(Protocol):
    """Solves M xᵢ − h Σⱼ blockᵢⱼ J xⱼ = bᵢ for one block, and for a stored J."""

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        """Factor, with J as it is now. Outside these rows, neither h nor J has changed."""

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        """A row that cannot be solved is not finite."""


class StoredMatrix(Protocol):
    """Room in compiled code for the matrix whose entries a program gives."""

    def form(self, y: Vector, inputs: Sequence[Scalar], scale: Vector | None = None) -> None: ...

    def solver(self, block: Block, mass: Mass | None = None) -> ShiftedSolver: ...


class Matrix(Jacobian, Protocol):
    """A stored square matrix for each row."""

    def __call__(self, y: Vector) -> Vector:
        """Multiply a vector."""

    def full(self) -> FullMatrix: ...


class FullMatrix(Protocol):
    """One that stores its zeros too, so that sums and products have room."""

    def __add__(self, other: Self) -> Self: ...

    def __mul__(self, factor: Scalar) -> Self: ...

    def __matmul__(self, other: Self) -> Self: ...

    def __call__(self, y: Vector) -> Vector:
        """Multiply a vector."""

    def identity(self) -> Self: ...

    def norm(self) -> Scalar:
        """The largest sum of magnitudes in a column."""


class Table(Protocol):
    """Numbers given at run time, which each row reads at its own index."""

    def read(self, index: Scalar) -> list[Scalar]: ...


class Sink(Protocol):
    """Where the loop leaves its output."""

    def write(self, mask: Mask, scalars: Sequence[Scalar], vectors: Sequence[Vector]) -> None:
        """Add one record for each row in the mask."""


class Tally(Protocol):
    """Counts how often a piece of code runs, through any control flow."""

    def add(self, count: Scalar = 1.0) -> None: ...

    def take(self) -> Scalar:
        """Return the count, and start again from zero."""


class Lasting(Generic[Tree]):
    """Scalars and vectors that keep their values through any control flow, and between steps."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def load(self) -> Tree:
        return self._tree

    def store(self, tree: Tree) -> object:
        """In every row, even inside a `when` that only some rows entered."""
        self._tree = tree
        return self


def _elementwise(name: str) -> Callable[[Operations, Operand], Operand | Numbers]:
    def method(self: Operations, x: Operand) -> Operand | Numbers:
        return self.apply(name, x)

    return method


class Operations(ABC):
    """What a back end provides. Steppers reach it as `f.ops`."""

    epsilon: float
    """The rounding unit of the state. Time is always float64."""
    tiny: float
    """A positive number, negligible in the state's precision, that is safe to divide by."""

    @property
    def recording(self) -> bool:
        """Whether autograd is following."""
        return False

    def unrecorded(self) -> AbstractContextManager[object]:
        """A context in which autograd does not follow."""
        return nullcontext()

    def measure(self, x: Scalar) -> Scalar:
        """A scalar to steer by: float64 and without a derivative."""
        return x

    @abstractmethod
    def apply(self, name: str, *arguments: Scalar) -> Any:
        """Apply the elementwise function that C's math library calls `name`."""

    sqrt = _elementwise("sqrt")
    exp = _elementwise("exp")
    expm1 = _elementwise("expm1")
    log = _elementwise("log")
    sin = _elementwise("sin")
    cos = _elementwise("cos")
    tanh = _elementwise("tanh")
    floor = _elementwise("floor")

    @abstractmethod
    def where(self, mask: Mask, a: Operand, b: Scalar) -> Operand | Numbers:
        """Take a where the mask holds and b elsewhere."""

    def maximum(self, a: Operand, b: Scalar) -> Operand | Numbers:
        return self.where(a < b, b, a)

    def minimum(self, a: Operand, b: Scalar) -> Operand | Numbers:
        return self.where(b < a, b, a)

    def clip(self, x: Operand, low: Scalar, high: Scalar) -> Operand | Numbers:
        return self.minimum(self.maximum(x, low), high)

    def dyadic_power(self, x: Scalar, exponent: float) -> Scalar:
        """For an exponent of a few bits in (0, 1). Unlike pow, square roots run in SIMD lanes."""
        if isinstance(x, float):
            return x**exponent
        result: Scalar = 1.0
        while exponent:
            x, exponent = self.sqrt(x), 2 * exponent
            if exponent >= 1:
                result, exponent = result * x, exponent - 1
        return result

    def invert(self, mask: Mask) -> Mask:
        return mask ^ True

    def select(self, mask: Mask, a: Tree, b: Tree) -> Tree:
        """`where` for nested tuples of values."""
        if isinstance(mask, bool):
            return a if mask else b
        return map_tree(lambda x, y: x if x is y else self.where(mask, x, y), a, b)

    def gate(self, mask: Mask, x: Operand) -> Operand:
        """Return x, letting derivatives through only where the mask holds."""
        return x

    def finite_or_zero(self, x: Scalar) -> Scalar:
        return self.where(abs(x) < math.inf, x, 0.0)

    def nan_outside(self, x: Operand, low: Scalar, high: Scalar) -> Operand | Numbers:
        return self.where((low <= x) & (x <= high), x, math.nan)

    def like_state(self, x: Operand) -> Operand:
        """Round to the precision of the state."""
        return x

    @abstractmethod
    def zeros_like(self, y: Vector) -> Vector: ...

    def evaluated(self, *vectors: Vector) -> list[Vector]:
        """The same. Compiled code would else compute a long vector again wherever it is used."""
        return list(vectors)

    def ramp(self, like: Vector) -> Vector:
        """The vector 1, 2, …, n."""
        raise NotImplementedError

    def sparse_product(self, matrix: Mass, y: Vector) -> Vector:
        raise NotImplementedError

    @abstractmethod
    def largest(self, y: Vector) -> Scalar:
        """The largest magnitude in each row, or NaN if it has one. It carries no derivative."""

    def least(self, y: Vector) -> Scalar:
        """The least component in each row. It carries no derivative."""
        raise NotImplementedError

    @abstractmethod
    def dot(self, a: Vector, b: Vector) -> Scalar:
        """The inner product in each row. It carries no derivative."""

    def largest_each(self, *vectors: Vector) -> list[Scalar]:
        """`largest` of several vectors, for which a GPU is waited for only once."""
        return [self.largest(y) for y in vectors]

    def dot_each(self, *pairs: tuple[Vector, Vector]) -> list[Scalar]:
        """`dot` of several pairs, likewise."""
        return [self.dot(a, b) for a, b in pairs]

    def finite(self, y: Vector) -> Mask:
        return self.largest(y) < math.inf

    def flag(self, mask: Mask, like: Vector) -> Scalar:
        """1 in each row in which the mask holds for any component of a vector, and else 0."""
        return self.largest(self.where(mask, self.zeros_like(like) + 1, 0.0))

    def terms(self, like: Vector, count: int) -> list[Vector]:
        """An empty list, to which up to `count` vectors will be appended for `combine`."""
        return []

    def combine(
        self,
        weights: Sequence[Scalar],
        vectors: Sequence[Vector],
        scale: Scalar = 1.0,
        base: Vector | None = None,
    ) -> Vector:
        """Return base + scale · Σ weightᵢ vectorᵢ, over as many terms as there are weights."""
        total = None
        for weight, vector in zip(weights, vectors, strict=False):
            if not is_zero(weight):
                total = weight * vector if total is None else total + weight * vector
        if total is None:
            return self.zeros_like(vectors[0]) if base is None else base
        return scale * total if base is None else base + scale * total

    @abstractmethod
    def while_loop(
        self, condition: Callable[[Tree], Mask], body: Callable[[Tree, Mask], Tree], carry: Tree
    ) -> Tree:
        """Repeat `carry = body(carry, active)` while `active = condition(carry)` has any row.

        The body is in charge of leaving the other rows as they are.
        """

    @abstractmethod
    def when(self, mask: Mask, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        """`select(mask, compute(), otherwise)`, which skips the work when no row needs it."""

    @abstractmethod
    def cached(self, compute: Callable[[Scalar], Tree]) -> Callable[[Scalar], Tree]:
        """Wrap a function so that it runs again only when its argument changes."""

    def lasting(self, example: Tree) -> Lasting[Tree]:
        """Room for values like these. At first its scalars are 0, and its vectors anything."""
        return Lasting(example)

    def by_parts(
        self, solve: BlockSolver, vectors: Sequence[Vector], firsts: Sequence[Vector]
    ) -> Sequence[Vector]:
        """Solve for each consecutive part of the vectors. `firsts` is the result for the first.

        Only compiled code has sensitivities, whose implicit steps need this.
        """
        raise NotImplementedError

    def stored_matrix(self, program: Program, pattern: Pattern, y: Vector) -> StoredMatrix | None:
        """Lasting room for a `matrix`, if this back end cannot simply hold on to one."""
        return None

    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def scalars(self, program: Program, y: Vector, inputs: Sequence[Scalar]) -> list[Scalar]:
        """Run a program on the inputs and then y, with each vector standing for its components."""

    @abstractmethod
    def vector(self, program: Program, y: Vector, inputs: Sequence[Scalar]) -> Vector:
        """The outputs of `scalars` as one vector."""

    def head(self, y: Vector, size: int) -> Vector:
        """The first components. Compiled code does not compute the others for it."""
        raise NotImplementedError

    @abstractmethod
    def matrix(
        self,
        program: Program,
        pattern: Pattern,
        y: Vector,
        inputs: Sequence[Scalar],
    ) -> Matrix:
        """Run a program whose outputs are the entries of a matrix at the given places."""
