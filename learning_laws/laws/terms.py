"""Equations as sums of coefficient × term, in the order and notation of a textbook."""

from collections import defaultdict
from functools import lru_cache

import sympy as sp

from learning_laws.potential import V, loss_derivatives
from optcontrol.calculus import Jet


def terms(expression: sp.Expr, jet: Jet) -> dict[sp.Expr, sp.Expr]:
    """Each term of an expression in a jet's symbols with its coefficient, highest order first.

    The coefficients depend on time and parameters only.
    """
    variables = jet.variables(expression)
    sums: dict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    for product in _products(expression, set(variables)):
        coefficient, term = product.as_independent(*variables, as_Add=False)
        sums[term] += coefficient

    def rank(term: sp.Expr) -> tuple[object, ...]:
        order = max((k for _, k in jet.variables(term).values()), default=-1)
        return -order, term.has(V), sp.count_ops(term), sp.default_sort_key(term)

    coefficients = {term: tidy(sums[term]) for term in sorted(sums, key=rank)}
    return {term: value for term, value in coefficients.items() if not value.is_zero}


def collect(expression: sp.Expr, jet: Jet) -> sp.Expr:
    """Evaluate an expression in the coordinates, and gather each term's coefficient."""
    products = terms(jet.to_symbols(expression), jet).items()
    return jet.to_functions(sp.Add(*(coefficient * term for term, coefficient in products)))


def equation_text(expression: sp.Expr, jet: Jet, *, latex: bool = False) -> str:
    """Print with primes (in LaTeX, dots) for time derivatives, and V_q for ∂V/∂q."""
    expression = jet.to_symbols(expression)
    variables = jet.variables(expression)
    show = sp.latex if latex else sp.sstr
    names = {x: _derivative_name(q, k, latex) for x, (q, k) in variables.items()}
    notation = {x: sp.Symbol(name) for x, name in names.items()}
    for slope in loss_derivatives(expression):
        index = "".join(names.get(x) or show(x) for x in slope.variables)
        notation[slope] = sp.Symbol(f"V_{{{index}}}" if latex else f"V_{index}")

    text = ""
    for term, coefficient in terms(expression, jet).items():
        negative = coefficient.could_extract_minus_sign()
        factors = [-coefficient if negative else coefficient, term.xreplace(notation)]
        sign = (" - " if negative else " + ") if text else ("-" if negative else "")
        text += sign + _product_text(factors, latex)
    return text or "0"


@lru_cache(maxsize=1024)
def tidy(coefficient: sp.Expr) -> sp.Expr:
    """Gather common factors, and cancel what is left of a kernel in ḣ/h, which would overflow."""
    products = (sp.powsimp(x, combine="exp") for x in sp.Add.make_args(sp.expand_mul(coefficient)))
    return sp.factor_terms(sp.Add(*(_as_logistic(_with_tanh(x)) for x in products)))


def _products(expression: sp.Expr, variables: set[sp.Symbol]) -> list[sp.Expr]:
    """Multiply out the sums that hold variables, leaving powers and denominators whole."""
    if not expression.free_symbols & variables:
        return [expression]
    if expression.is_Add:
        return [product for part in expression.args for product in _products(part, variables)]
    if not expression.is_Mul:
        return [expression]
    products = [sp.S.One]
    for factor in expression.args:
        parts = _products(factor, variables)
        products = [product * part for product in products for part in parts]
    return products


def _with_tanh(product: sp.Expr) -> sp.Expr:
    arguments = {x.args for x in product.atoms(sp.sinh)} & {x.args for x in product.atoms(sp.cosh)}
    rewritten = product.xreplace({sp.sinh(x): sp.tanh(x) * sp.cosh(x) for (x,) in arguments})
    return product if rewritten.has(sp.cosh) else rewritten


def _as_logistic(product: sp.Expr) -> sp.Expr:
    """Move an exponential into the sum that divides it: eᵗ/(1 + eᵗ) is 1/(e⁻ᵗ + 1), never ∞/∞."""
    factors = sp.Mul.make_args(product)
    above = [x for x in factors if isinstance(x, sp.exp)]
    below = [x for x in factors if x.is_Pow and x.base.is_Add and x.base.has(sp.exp)]
    if len(above) != 1 or len(below) != 1 or not (below[0].exp.is_Integer and below[0].exp < 0):
        return product
    total, power = below[0].args
    share = sp.exp(above[0].exp / power)
    total = sp.Add(*(sp.powsimp(x * share, combine="exp") for x in total.args))
    return sp.Mul(*(x for x in factors if x not in above + below)) * total**power


def _derivative_name(coordinate: sp.Expr, order: int, latex: bool) -> str:
    if not latex:
        return coordinate.name + "'" * order
    name = sp.latex(sp.Symbol(coordinate.name))
    accents = [name, rf"\dot{{{name}}}", rf"\ddot{{{name}}}"]
    return accents[order] if order < len(accents) else f"{name}^{{({order})}}"


def _product_text(factors: list[sp.Expr], latex: bool) -> str:
    texts = []
    for factor in factors:
        if (factor - 1).is_zero:
            continue
        text = sp.latex(factor) if latex else sp.sstr(factor, full_prec=False)
        if factor.is_Add:
            text = rf"\left({text}\right)" if latex else f"({text})"
        texts.append(text)
    return (" " if latex else "*").join(texts) or "1"
