"""How a solve ends, and the errors that it raises."""

from enum import IntEnum


class Status(IntEnum):
    """How a row of a solve ended. Failures are negative.

    >>> oc.solve(lambda t, y: -y, (0, 1), 1.0).status
    <Status.FINISHED: 0>
    """

    FINISHED = 0
    EVENT = 1
    """A terminal event stopped it."""
    NOT_FINITE_AT_START = -1
    STEP_FAILED = -2
    """The new state was not finite, or an implicit step had no solution."""
    STEP_TOO_SMALL = -3
    TOO_MANY_STEPS = -4
    POLE = -5
    """A compiled field has a pole in time here."""
    ZENO = -6
    """Resets or switches pile up here: endlessly many happen in a finite time."""
    INCONSISTENT = -7
    """No state was found that satisfies the algebraic equations here."""


class SolverError(RuntimeError):
    """A solver could not go on. The `message` gives the likely cause and a remedy.

    `t` and `row` say where, and `status` how, if they are known.

    >>> try:
    ...     oc.solve(lambda t, y: y**2, (0, 2), 1.0)
    ... except oc.SolverError as error:
    ...     print(round(error.t, 3))
    1.0
    """

    def __init__(
        self,
        message: str,
        t: float | None = None,
        row: int | tuple[int, ...] | None = None,
        status: Status | None = None,
    ) -> None:
        super().__init__(message)
        self.t, self.row, self.status = t, row, status


class TracingError(ValueError):
    """A Python function cannot be compiled faithfully. The message names the line and the cause.

    Only `backend="llvm"` raises it. By default the function runs eagerly instead, and
    `sol.stats.eager_reason` has the message. Events, resets, `jacobian=` and `Feedback` are traced
    with the function. These compile:

    - Unpacking, lists, dicts, comprehensions, loops of a fixed length, `min`, `max`, `sum`, `abs`,
      `int` and `math`. An `if` on the time or the state is followed both ways, and both sides are
      then computed at each call.
    - Your own functions, closures, decorators, methods and properties, `functools.partial`, and the
      output of `sympy.lambdify`. They may read globals, attributes, dicts and `params=`.
    - States of any shape, complex states, and tuples of arrays.
    - Ufuncs, broadcasting, views, updates in place, reductions, `roll`, `concatenate`, `pad`,
      `diff`, `np.add.at`, `where`, `clip`, `select`, `piecewise`, `y[y < 0] = 0`, `table[int(t)]`.
    - `@` with dense and sparse matrices, `einsum`, `cross` and `norm`; `solve`, `inv` and `det` of
      a varying matrix up to 12 × 12.
    - `gradient`, `convolve` and `scipy.ndimage.laplace` of up to 2,048 numbers, and FFTs of 128.
    - `np.interp`, `interp1d`, scipy's splines in one variable, polynomials, `Signal` and `Table`.
    - The error, gamma, Bessel, Airy and complete elliptic functions, `expit`, `softmax` and
      `logsumexp` of `scipy.special`.

    These do not:

    - Side effects, such as a counter, a cache, `print`, or a buffer outside the function.
    - Random draws, the clock and files.
    - `try`, `with`, `isinstance` on the state, making an object, and functions with no compiled
      form, such as `np.sort` or any of pandas.
    - A length that depends on the state, as in `while y[0] > 0` or `len(y[y > 0])`.
    - More than 128 paths through the branches. Use `np.where`, or put the `if` in a helper function
      of scalars.
    - Under `batch_dims`, rows that are coupled or treated differently, as by `y.mean(0)` or a loop.
    - `Semilinear`, a `Feedback` under a semilinear method, `jacobian="differences"` and `oc.step`.

    A branch that is never taken may print or raise. If a compiled solve gets there, or to where
    Python would raise, as in `math.sqrt(-1)`, it is repeated eagerly and gives Python's own error.
    An integer array that depends on the state neither truncates nor overflows. One without
    dimensions is a number, so `+=` on it does not reach its other names.

    By default a function also stays eager where numpy is faster: products of matrices from about
    32 × 32, and arrays or Jacobians of more than 4 million numbers. One of more than about 12,000
    operations is compiled only if 256 eager steps do not reach the end. A new sparsity pattern,
    loop count, or whole or half exponent compiles again, and so may a value that changes a branch.

    >>> noisy = lambda t, y: np.random.default_rng().random() - y
    >>> try:
    ...     oc.solve(noisy, (0, 1), [1.0], backend="llvm")
    ... except oc.TracingError:
    ...     print("It cannot be compiled.")
    It cannot be compiled.
    """
