"""Hamiltonian systems written in sympy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp

from optcontrol._core.trajectory import Trajectory
from optcontrol.systems.calculus import gradient
from optcontrol.systems.callables import CallableHamiltonian
from optcontrol.systems.euler_lagrange import Jet
from optcontrol.systems.expressions import ENTRIES, flattened, instances, subexpressions
from optcontrol.systems.impulses import STEPS, impulses
from optcontrol.systems.ode import ODE, as_expression, as_written, name_of, plain_symbol, time_of


class Hamiltonian(ODE):
    """q̇ = ∂H/∂p and ṗ = −∂H/∂q: an `ODE` whose state is (q, p).

    A step in H refracts or reflects the path, so that energy is conserved.

    q and p are each a variable, a matrix, an `IndexedBase`, or a list of those.

    H may also be a torch callable `H(q, p)`, or `H(t, q, p)` with `time=True`. Its state is then a
    pair (q, p), or one tensor with q and p as the halves of its last axis.

    >>> q, p = sp.symbols("q p")
    >>> Hamiltonian(p**2 / 2 - sp.cos(q), q=[q], p=[p]).rates
    (p, -sin(q))
    """

    velocities: Mapping[sp.Expr, sp.Expr] = {}
    """For a system from a Lagrangian, each q̇ in terms of the state."""
    momenta: Mapping[sp.Expr, sp.Expr] = {}
    """For a system from a Lagrangian, each p in terms of q and q̇."""

    def __new__(cls, H: Any = None, q: Any = (), p: Any = (), time: Any = None) -> Any:
        if callable(H) and not isinstance(H, sp.Basic | sp.MatrixBase):
            return CallableHamiltonian(H, time=bool(time))
        return super().__new__(cls)

    def __init__(
        self, H: object, q: object = (), p: object = (), time: sp.Symbol | None = None
    ) -> None:
        self.H = as_expression(H)
        self.q, self.p = (flattened(x, subexpressions([self.H])) for x in (q, p))
        if not self.q or len(self.q) != len(self.p) or len({*self.q, *self.p}) < 2 * len(self.q):
            raise ValueError(
                f"q and p must list equally many distinct symbols; got q={q} and p={p}."
            )
        time = time_of((*self.q, *self.p), time)
        by_q, by_p = self._slopes(self.H)
        rates = *by_p, *(-slope for slope in by_q)
        self._define((*self.q, *self.p), rates, time, positions=len(self.q))
        if self.H.has(*STEPS):
            states, count = self.equations.states, len(self.q)
            plain = self.in_symbols(self.H)
            self.impulses = tuple(impulses(plain, states[:count], states[count:], self.time))

    def _slopes(self, expression: sp.Expr) -> tuple[list[sp.Expr], list[sp.Expr]]:
        """Term by term, so that a long sum costs its length and not the square of that."""
        states = *self.q, *self.p
        entries = instances(subexpressions([expression]), *ENTRIES)
        symbols = {x: plain_symbol(x) for x in dict.fromkeys([*states, *entries])}
        parts: dict[sp.Symbol, list[sp.Expr]] = {symbols[x]: [] for x in states}
        for term in sp.Add.make_args(expression.xreplace(symbols)):
            present = [x for x in term.free_symbols if x in parts]
            for x, slope in zip(present, gradient(term, present), strict=True):
                parts[x].append(slope)
        slopes = [as_written(sp.Add(*own)) for own in parts.values()]
        return slopes[: len(self.q)], slopes[len(self.q) :]

    @classmethod
    def from_lagrangian(cls, L: sp.Expr, coordinates: Sequence[sp.Expr]) -> Hamiltonian:
        """The Legendre transform of L(t, q, q̇), for coordinates such as `sp.Function("a")(t)`.

        The momentum of `a` is the symbol `p_a`. A dict `y0` may give `a.diff(t)` in its place, and
        `sol[a.diff(t)]` is the velocity.
        """
        jet = Jet(flattened(coordinates))
        lagrangian = jet.to_symbols(as_expression(L))
        for q in jet.coordinates:
            if jet.order(lagrangian, q) > 1:
                raise ValueError(f"The Lagrangian has a derivative of {q} beyond the first.")
        rates = [jet.symbol(q, 1) for q in jet.coordinates]
        p = [sp.Symbol(f"p_{name_of(q)}") for q in jet.coordinates]
        if taken := {x.name for x in p} & {x.name for x in lagrangian.free_symbols}:
            raise ValueError(f"The Lagrangian already uses {min(taken)}, the name of a momentum.")
        momenta = gradient(lagrangian, rates)
        velocities, H = _legendre_transform(lagrangian, momenta, rates, p, jet.coordinates)
        system = cls(jet.to_functions(H), jet.coordinates, p, jet.time)
        system.momenta = dict(zip(p, map(jet.to_functions, momenta), strict=True))
        system.velocities = {
            q.diff(jet.time): jet.to_functions(velocity)
            for q, velocity in zip(jet.coordinates, velocities, strict=True)
        }
        return system

    def in_symbols(self, expression: object) -> sp.Expr:
        return super().in_symbols(as_expression(expression).xreplace(self.velocities))

    @property
    def separable(self) -> bool:
        """Whether H = T(p) + V(q), as the explicit symplectic methods need."""
        return self.equations.separable

    def poisson_bracket(self, f: object, g: object) -> sp.Expr:
        """{f, g} = Σ ∂f/∂q ∂g/∂p − ∂f/∂p ∂g/∂q. A conserved f(q, p) has {f, H} = 0."""
        (f_q, f_p), (g_q, g_p) = (
            self._slopes(as_expression(x).xreplace(self.velocities)) for x in (f, g)
        )
        return sp.expand_mul(sp.Matrix(f_q).dot(g_p) - sp.Matrix(f_p).dot(g_q))

    def energy(self, solution: Trajectory) -> Any:
        """H at each time of a solution."""
        return solution[self.H]

    def __repr__(self) -> str:
        return f"Hamiltonian({self.H}, q={list(self.q)}, p={list(self.p)})"


def _legendre_transform(
    lagrangian: sp.Expr,
    momenta: list[sp.Expr],
    rates: list[sp.Symbol],
    p: list[sp.Symbol],
    coordinates: Sequence[sp.Expr],
) -> tuple[list[sp.Expr], sp.Expr]:
    """Solve p = ∂L/∂q̇ for q̇. Return that, and H = p · q̇ − L."""
    mass = sp.Matrix([gradient(momentum, rates) for momentum in momenta])
    mass = mass.applyfunc(
        lambda entry: sp.trigsimp(sp.expand(entry)) if entry.has(sp.sin, sp.cos) else entry
    )
    determinant = mass.det(method="berkowitz")
    if sp.expand(determinant) == 0:
        idle = [q for k, q in enumerate(coordinates) if not any(mass.row(k))] or coordinates
        raise ValueError(
            f"The Lagrangian is degenerate in {', '.join(map(str, idle))}: the momenta do not "
            "determine the velocities, so it has no Hamiltonian."
        )
    if not mass.has(*rates):  # L is quadratic in the velocities
        at_rest = dict.fromkeys(rates, sp.S.Zero)
        kinetic = sp.Matrix(p) - sp.Matrix(momenta).xreplace(at_rest)
        scaled = mass.adjugate(method="berkowitz") * kinetic
        if mass.is_diagonal():
            scaled, determinant = mass.inv() * kinetic, 1
        H = kinetic.dot(scaled) / (2 * determinant) - lagrangian.xreplace(at_rest)
        return list(scaled / determinant), H
    return _nonlinear_transform(lagrangian, momenta, rates, p)


def _nonlinear_transform(
    lagrangian: sp.Expr, momenta: list[sp.Expr], rates: list[sp.Symbol], p: list[sp.Symbol]
) -> tuple[list[sp.Expr], sp.Expr]:
    """Squaring can give sympy spurious branches, so keep those that invert p at sample points."""
    residuals = [momentum - x for momentum, x in zip(momenta, p, strict=True)]
    others = sorted(lagrangian.free_symbols - set(rates), key=sp.default_sort_key)

    def inverts(branch: dict[sp.Symbol, sp.Expr], sign: int) -> bool:
        point = {x: 1 + sp.Rational(k, 7) for k, x in enumerate(others)}
        point |= {x: sp.Rational(sign, 10 + k) for k, x in enumerate(rates)}
        point |= {x: momentum.xreplace(point) for x, momentum in zip(p, momenta, strict=True)}
        errors = [(branch.get(x, sp.oo).xreplace(point) - point[x]).evalf() for x in rates]
        return all(error.is_number and abs(complex(error)) < 1e-9 for error in errors)

    try:
        branches = sp.solve(residuals, rates, dict=True, check=False)
    except NotImplementedError:
        branches = []
    for branch in branches:
        if inverts(branch, 1) and inverts(branch, -1):
            velocities = [branch[rate] for rate in rates]
            return velocities, sp.Matrix(p).dot(velocities) - lagrangian.xreplace(branch)
    raise ValueError(
        "sympy cannot solve the momenta for the velocities in closed form. Give H directly, or "
        "integrate the Euler–Lagrange equations as an ODE."
    )
