"""One gradient a step on a nonlinear law: y ← M (y, V_q, 1, remainder), for each weight.

Such a law may hold only in part of the states, as a relativistic one does below its speed limit.
So a first pass over the weights checks where the step would lead, and a second takes it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import sympy as sp
import torch

import optcontrol as oc
from learning_laws.base_optimizer import all_finite
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.optim.flat import flatten, unflatten
from learning_laws.optim.fused import (
    NativeLoop,
    Pull,
    Registers,
    are_plain,
    in_memory_order,
    step_formula,
)

Write = Callable[[], None]

OUT_OF_RANGE = (
    "a weight would leave the states in which the law is real and finite, as past a relativistic "
    "law's speed limit"
)


@dataclass(frozen=True, eq=False)
class NonlinearStep:
    """A step at one time. `numbers` are those of its formulas that follow the `Pull`."""

    formulas: "_Formulas"
    numbers: list[float]

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, law: WeightLaw, t: float) -> "NonlinearStep":
        """From the n × (n + 3) matrix M, with the remainder read at the time t."""
        formulas = _formulas(law)
        return cls(formulas, [*matrix.ravel().tolist(), *formulas.factors(t).tolist(), 0.0])

    def prepare(self, parameters: Iterable[Registers], pull: Pull, check: bool) -> list[Write]:
        """Change nothing, and return the calls that take the step."""
        numbers = [*pull, *self.numbers]
        plain: list[Registers] = []
        others: dict[tuple[torch.device, torch.dtype], list[Registers]] = defaultdict(list)
        for registers in map(in_memory_order, parameters):
            weight = registers[0]
            alike = plain if are_plain(registers) else others[weight.device, weight.dtype]
            alike.append(registers)
        writes = [self._on_copies(alike, numbers, check) for alike in others.values()]
        return [*writes, self._in_place(plain, numbers, check, math.inf)] if plain else writes

    def _in_place(
        self, parameters: Sequence[Registers], numbers: list[float], check: bool, limit: float
    ) -> Write:
        loop = NativeLoop(parameters)
        _require(not check or loop.is_below(limit, self.formulas.size, numbers))
        return partial(loop.update, self.formulas.step, numbers)

    def _on_copies(
        self, parameters: Sequence[Registers], numbers: list[float], check: bool
    ) -> Write:
        """For parameters of one device and dtype, on flat copies in float32 or wider."""
        columns = list(zip(*parameters, strict=True))
        flat, limit = list(map(flatten, columns)), torch.finfo(columns[0][0].dtype).max
        if are_plain(flat):
            self._in_place([flat], numbers, check, limit)()
            state = flat[:-1]
        else:
            *state, size = torch.as_tensor(self.formulas.both(*flat, *numbers)).unbind(-1)
            _require(not check or all_finite([size.where(size < limit, math.nan)]))

        def write() -> None:
            for vector, tensors in zip(state, columns, strict=False):
                unflatten(vector, tensors)

        return write


def _require(in_range: bool) -> None:
    if not in_range:
        raise oc.SolverError(
            f"No step was taken: {OUT_OF_RANGE}. Lower lr or dt, or clip the gradient."
        )


class _Formulas:
    """The next state, and its `size`, which is NaN where the law has no value at that state.

    Their inputs end with the `factors` of the remainder that depend on time alone, and a zero.
    Those are computed apart, as float32 would overflow in exp(t), or round t too coarsely.
    """

    def __init__(self, law: WeightLaw) -> None:
        factors: dict[sp.Expr, sp.Symbol] = {}
        scaled = without_overflow(law.remainder, law.time, law.variables)
        separated = _separated(scaled, law, factors)

        def remainder(*values: sp.Expr) -> sp.Expr:
            with sp.evaluate(False):
                return separated.xreplace(dict(zip(law.variables, values, strict=True)))

        formula, zero = step_formula(law.order, remainder), sp.Symbol("zero", real=True)
        then = sp.Mul(zero, remainder(*formula.state, formula.slope), evaluate=False)
        size = sp.Add(*(sp.Abs(x, evaluate=False) for x in formula.state), then, evaluate=False)
        inputs = [*formula.registers, *formula.numbers, *factors.values(), zero]
        self.step, self.size = oc.Function(formula.state, inputs), oc.Function(size, inputs)
        self.both = oc.Function([*formula.state, size], inputs)
        self.factors = oc.Function(list(factors), [law.time])


_formulas = lru_cache(maxsize=16)(_Formulas)


def _separated(x: sp.Basic, law: WeightLaw, factors: dict[sp.Expr, sp.Symbol]) -> sp.Basic:
    """With a symbol for each largest part that depends on time alone, as `factors` records."""
    if not x.has(law.time):
        return x
    if isinstance(x, sp.Expr) and not x.has(*law.variables):
        return factors.setdefault(x, sp.Symbol(f"factor{len(factors)}", real=True))
    parts = x.args
    if x.is_Add or x.is_Mul:
        free = x.func(*(part for part in parts if not part.has(*law.variables)))
        parts = (free, *(part for part in parts if part.has(*law.variables)))
    return x.func(*(_separated(part, law, factors) for part in parts))
