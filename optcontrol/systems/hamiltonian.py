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
from optcontrol.systems.legendre import ostrogradsky
from optcontrol.systems.ode import ODE, as_expression, as_written, plain_symbol, time_of


class Hamiltonian(ODE):
    """Hamilton's equations q̇ = ∂H/∂p and ṗ = −∂H/∂q, as an `ODE` whose state is (q, p).

    A step in H refracts or reflects the path, so that energy is conserved.

    q and p are each a variable, a matrix, an `IndexedBase`, or a list of those.

    H may also be a torch callable `H(q, p)`, or `H(t, q, p)` with `time=True`. Its state is then a
    pair (q, p), or one tensor with q and p as the halves of its last axis.

    >>> q, p = sp.symbols("q p")
    >>> oc.Hamiltonian(p**2 / 2 - sp.cos(q), q=[q], p=[p]).rates
    (p, -sin(q))
    """

    velocities: Mapping[sp.Expr, sp.Expr] = {}
    """For a system from a Lagrangian, each derivative of q that is no position, in the state."""
    momenta: Mapping[sp.Expr, sp.Expr] = {}
    """For a system from a Lagrangian, each p in terms of q and its derivatives."""
    kernel: sp.Expr = sp.S.One
    """For a system from a Lagrangian, the function of time that multiplies it."""

    def __new__(cls, H: object = None, q: object = (), p: object = (), time: object = None) -> Any:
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
        # A position that is a velocity, as Ostrogradsky's q̇ is, trades places with its momentum in
        # a splitting. That is canonical, and makes the term p·q̇ part of the kinetic half.
        odd = [isinstance(x, sp.Derivative) and x.derivative_count % 2 == 1 for x in self.q]
        positions = tuple(k + len(odd) * traded for k, traded in enumerate(odd))
        self._define((*self.q, *self.p), rates, time, positions)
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
    def from_lagrangian(
        cls, L: sp.Expr, coordinates: Sequence[sp.Expr], kernel: sp.Expr | float = 1
    ) -> Hamiltonian:
        """The Legendre transform of kernel(t) · L, for coordinates such as `sp.Function("a")(t)`.

        The momentum of `a` is the symbol `p_a`. A dict `y0` may give `a.diff(t)` in its place, and
        `sol[a.diff(t)]` is the velocity.

        If L holds derivatives up to a⁽ⁿ⁾, this is Ostrogradsky's Hamiltonian. The positions are a,
        …, a⁽ⁿ⁻¹⁾, with the momenta `p_a`, `p1_a`, …, for which a⁽ⁿ⁾, …, a⁽²ⁿ⁻¹⁾ may stand in.
        """
        jet = Jet(flattened(coordinates))
        transform = ostrogradsky(as_expression(L), jet, as_expression(kernel))
        system = cls(transform.H, transform.positions, list(transform.momenta), jet.time)
        system.momenta, system.velocities = transform.momenta, transform.velocities
        system.kernel = as_expression(kernel)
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
