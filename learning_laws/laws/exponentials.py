"""Ratios of exponentials in time, written so that they overflow only if their value does.

As in log-sum-exp, a sum Σ cᵢ exp(aᵢ) is exp(M) Σ cᵢ exp(aᵢ − M) with M = max aᵢ, and the factors
exp(M) of a product cancel before they are formed. That holds for any M, so derivatives of the
result are right as well, even where M has a kink.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy as sp
from sympy.core.function import AppliedUndef

_BOUNDED = (sp.sin, sp.cos, sp.tanh)
_HEADROOM = 5  # by which an exponent may exceed the scale of its sum


def without_overflow(
    expression: sp.Expr, time: sp.Symbol, states: Sequence[sp.Symbol] = ()
) -> sp.Expr:
    """The same function. Exponentials of the states, or of abstract functions, stay as they are."""
    return _Scaling(time, tuple(states)).rewrite(expression)


def relative(kernel: sp.Expr, time: sp.Symbol, origin: sp.Expr) -> sp.Expr:
    """h(t)/h(origin), which is finite near the origin however large or small h is there."""
    mantissa, exponent = _Scaling(time, ()).split(kernel)
    scale = mantissa.subs(time, origin)
    if scale.is_zero or scale.has(sp.zoo, sp.nan):
        raise ValueError(f"The kernel {kernel} is zero or infinite at the origin {origin}.")
    return mantissa / scale * sp.exp(exponent - exponent.subs(time, origin))


@dataclass(frozen=True)
class _Scaling:
    time: sp.Symbol
    states: tuple[sp.Symbol, ...]

    def rewrite(self, x: sp.Expr) -> sp.Expr:
        """Each term is scaled by itself, and a lone sum is left to its terms."""
        if not self._grows(x):
            return x
        if x.is_Add:
            return sp.Add(*map(self.rewrite, x.args))
        if x.is_Mul and sum(map(self._grows, x.args)) == 1:
            return sp.Mul(*map(self.rewrite, x.args))
        if x.is_Mul and (sums := [f for f in x.args if f.is_Add and self._divides(f)]):
            others = [f for f in x.args if f != sums[0]]
            return sp.Add(*(self.rewrite(sp.Mul(term, *others)) for term in sums[0].args))
        if self._exponent(x) is not None:
            return x
        mantissa, exponent = self.split(x)
        return mantissa * sp.exp(self._cancelled(exponent))

    def split(self, x: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """(m, e) with x = m exp(e), where no exponential in m is large."""
        if not self._grows(x):
            return x, sp.S.Zero
        if (exponent := self._exponent(x)) is not None:
            return self._split_exponential(x, exponent)
        if x.is_Mul:
            mantissas, exponents = zip(*map(self.split, x.args), strict=True)
            return sp.Mul(*mantissas), sp.Add(*exponents)
        if x.is_Pow and not x.exp.has(self.time, *self.states):
            mantissa, exponent = self.split(x.base)
            return mantissa**x.exp, sp.expand_mul(x.exp * exponent)
        if x.is_Add and not self._divides(x):
            return self._sum(list(map(self.split, x.args)))
        if isinstance(x, sp.log):
            mantissa, exponent = self.split(x.args[0])
            return sp.log(mantissa) + exponent, sp.S.Zero
        if isinstance(x, sp.Piecewise):
            values, conditions = zip(*x.args, strict=True)
            columns = zip(*map(self.split, values), strict=True)
            mantissa, exponent = (sp.Piecewise(*zip(c, conditions, strict=True)) for c in columns)
            return mantissa, exponent
        return x.func(*map(self.rewrite, x.args)), sp.S.Zero

    def _split_exponential(self, x: sp.Expr, exponent: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        exponent = sp.expand_mul(exponent)
        if not isinstance(x, sp.cosh | sp.sinh):
            return sp.S.One, exponent
        mantissa, largest = self._sum([(sp.S.Half, exponent), (sp.S.Half, -exponent)])
        # tanh keeps the digits near zero that a difference of exponentials would lose.
        return mantissa * (sp.tanh(exponent) if isinstance(x, sp.sinh) else 1), largest

    def _divides(self, x: sp.Expr) -> bool:
        """Ratios get no common scale: theirs tie for long, and rounding would pass for kinks."""
        return any(p.exp.is_negative and self._grows(p.base) for p in x.atoms(sp.Pow))

    def _grows(self, x: sp.Expr) -> bool:
        parts = x.atoms(sp.exp, sp.cosh, sp.sinh, sp.Pow)
        return any(self._exponent(part) is not None for part in parts)

    def _exponent(self, x: sp.Expr) -> sp.Expr | None:
        """The a of exp(a), cosh(a) or sinh(a), if time alone can make it large."""
        if isinstance(x, sp.exp | sp.cosh | sp.sinh):
            exponent = x.args[0]
        elif x.is_Pow and x.exp.has(self.time) and not x.base.has(self.time):
            exponent = x.exp * sp.log(x.base)
        else:
            return None
        trend = exponent.xreplace({part: sp.Dummy() for part in exponent.atoms(*_BOUNDED)})
        known = not exponent.has(AppliedUndef, *self.states)
        return exponent if known and trend.has(self.time) else None

    def _sum(self, terms: Sequence[tuple[sp.Expr, sp.Expr]]) -> tuple[sp.Expr, sp.Expr]:
        scale = self._largest([exponent for _, exponent in terms])
        return sp.Add(*(m * sp.exp(self._cancelled(e - scale)) for m, e in terms)), scale

    def _largest(self, exponents: Sequence[sp.Expr]) -> sp.Expr:
        """Their maximum, or near enough. Sympy is slow with a `Max` of many, and two usually do."""
        gaps = [self._cancelled(x - exponents[0]) for x in exponents]
        lines = [gap.as_independent(self.time, as_Add=True) for gap in gaps]
        if all(offset.is_number and (drift / self.time).is_number for offset, drift in lines):
            slopes = [float(drift / self.time) for _, drift in lines]
            low, high = slopes.index(min(slopes)), slopes.index(max(slopes))
            crossing = float(lines[low][0] - lines[high][0]) / (max(slopes) - min(slopes) or 1)
            if all((gap - gaps[low]).subs(self.time, crossing) < _HEADROOM for gap in gaps):
                return exponents[low] + sp.Max(0, gaps[high] - gaps[low])
        return sp.Max(*set(exponents))

    def _cancelled(self, exponent: sp.Expr) -> sp.Expr:
        """Multiplied out if that leaves no power of the time, as in (t − 1)² − t²."""
        if not exponent.has(sp.Pow):
            return exponent
        expanded = exponent.expand(power_exp=False, log=False)
        return exponent if any(p.has(self.time) for p in expanded.atoms(sp.Pow)) else expanded
