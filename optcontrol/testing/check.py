"""Testing every trait that a stepper claims, and writing up the simplest case that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from random import Random
from typing import NamedTuple, TypeVar

import sympy as sp
from hypothesis import Phase, Verbosity, currently_in_test_context, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from optcontrol.analysis.labels import label, source
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import get_stepper
from optcontrol.systems.hamiltonian import Hamiltonian
from optcontrol.systems.ode import ODE
from optcontrol.testing import properties
from optcontrol.testing.probes import needs_start_up
from optcontrol.testing.strategies import (
    StableLinearSystem,
    hamiltonians,
    odes,
    p,
    q,
    stable_linear_systems,
    t,
    x,
    y,
)

Case = ODE | StableLinearSystem
Example = TypeVar("Example")


class _Claim(NamedTuple):
    """A property, with the systems among which a counter-example is sought."""

    name: str
    check: Callable[..., None]
    systems: st.SearchStrategy[Case] | None = None
    generic: ODE | None = None
    """If given, the claim is judged on this system alone, and `systems` only simplify a failure."""


@cache
def _generic_system(splitting: bool) -> ODE:
    """One with no symmetry, on which no term of an error vanishes by accident."""
    if splitting:
        H = p**2 / 2 - sp.cos(p) / 3 + q**2 / 2 - sp.sin(q + t) + q * sp.cos(2 * t)
        return Hamiltonian(H, [q], [p], time=t)
    rates = {x: y - sp.sin(x) + sp.cos(x + 2 * y + t), y: y * sp.sin(t) - x + sp.cos(x - 2 * t)}
    return ODE(rates, time=t)


def _claims(stepper: Stepper) -> Iterator[_Claim]:
    traits, multistep = stepper.traits, needs_start_up(stepper)
    drawn = hamiltonians(separable=True) if traits.splitting else odes()
    smooth = None if multistep else drawn  # its tests take too many steps for a search
    generic = _generic_system(traits.splitting)
    yield _Claim(
        f"order {traits.order}", properties.assert_order, smooth, generic if multistep else None
    )
    yield _Claim("its error estimate", properties.assert_error_estimate, smooth, generic)
    yield _Claim("its error estimate", properties.assert_error_estimate_is_sharp, smooth, generic)
    yield _Claim("its interpolant", properties.assert_interpolant, smooth, generic)
    if traits.a_stable:
        if not (traits.splitting or multistep):
            yield _Claim("A-stability", properties.assert_contracts, stable_linear_systems())
        yield _Claim("A-stability", properties.assert_a_stable)
    if traits.l_stable:
        if not multistep:
            yield _Claim("L-stability", properties.assert_damps, stable_linear_systems(max_size=1))
        yield _Claim("L-stability", properties.assert_l_stable)
    if traits.symplectic:
        yield _Claim("symplecticity", properties.assert_symplectic, hamiltonians(traits.splitting))
    yield _Claim("agreement of back ends", properties.assert_backends_agree, smooth, generic)


def check_stepper(method: str | Stepper, *, examples: int = 15, seed: int = 0) -> None:
    """Test each trait that a stepper claims, and whatever else its steps return.

    It tests the order, on nonlinear and time-dependent systems; the error estimate and interpolant;
    A- and L-stability; symplecticity; and that numpy, torch and compiled code agree. The outcome
    depends only on the arguments, and nothing is written to disk. A multistep method is
    tested on equal steps, past its start-up, and must be zero-stable. Its start-up may be of one
    order less. Claiming less than is true passes.

    Args:
        examples: How many systems are drawn for each trait.
        seed: For drawing them.

    Raises:
        AssertionError: With code that reproduces the simplest failure found.

    >>> from optcontrol.testing import check_stepper
    >>> check_stepper("heun", examples=3)
    """
    stepper = get_stepper(method)
    if examples < 1:
        raise ValueError(f"examples must be at least 1, not {examples}.")
    for claim in _claims(stepper):
        cases = _counter_example(stepper, claim, examples, seed)
        if cases is not None and (error := _failure(claim.check, stepper, *cases)):
            cause = None if isinstance(error, AssertionError) else error
            raise AssertionError(_report(stepper, claim, cases, error)) from cause


def _failure(check: Callable[..., None], *arguments: Stepper | Case) -> Exception | None:
    try:
        check(*arguments)
    except Exception as error:  # a step that raises breaks its promises too
        return error
    return None


def _counter_example(
    stepper: Stepper, claim: _Claim, examples: int, seed: int
) -> tuple[Case, ...] | None:
    """The arguments, after the stepper, with which the claim fails."""

    verdicts: dict[str, bool] = {}  # shrinking reaches the same system by many routes

    def fails(*cases: Case) -> bool:
        if (key := repr(cases)) not in verdicts:
            verdicts[key] = _failure(claim.check, stepper, *cases) is not None
        return verdicts[key]

    if claim.systems is None:
        cases = () if claim.generic is None else (claim.generic,)
        return cases if fails(*cases) else None
    if claim.generic is not None and not fails(claim.generic):
        return None
    found = simplest(claim.systems, fails, examples, seed) or claim.generic
    return None if found is None else (found,)


def simplest(
    cases: st.SearchStrategy[Example], fails: Callable[[Example], bool], examples: int, seed: int
) -> Example | None:
    """Draw `examples` cases with a `seed`, and shrink the first that fails; None if none does.

    The outcome depends only on the arguments, and nothing is written to disk.

    >>> from optcontrol.testing import simplest
    >>> from hypothesis import strategies as st
    >>> simplest(st.integers(0, 100), lambda n: n >= 7, examples=20, seed=0)
    7
    """
    options = settings(
        settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        verbosity=Verbosity.quiet,
    )
    search = partial(find, cases, fails, settings=options, random=Random(seed))
    try:
        if not currently_in_test_context():
            return search()
        # Hypothesis refuses to search inside a @given test, unless the search has a thread of its
        # own. Each new thread costs it a full garbage collection.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(search).result()
    except NoSuchExample:
        return None


def _report(stepper: Stepper, claim: _Claim, cases: tuple[Case, ...], error: Exception) -> str:
    what = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
    method = source(stepper)
    code = ["import optcontrol as oc", "from optcontrol import testing"]
    for system in cases:
        code += _definition(system)
    arguments = ", ".join([method, *("system" for _ in cases)])
    code.append(f"testing.{claim.check.__name__}({arguments})")
    where = "" if method.startswith("oc.") else f" where {type(stepper).__name__} is defined"
    return (
        f"{label(stepper)} fails the test of {claim.name}. {what}\n\n"
        f"To reproduce it, run this{where}:\n\n" + "\n".join(code)
    )


def _definition(system: Case) -> list[str]:
    if not isinstance(system, ODE):
        return [f"system = testing.{system!r}"]
    names = [str(symbol) for symbol in (system.time, *system.states)]
    if isinstance(system, Hamiltonian):
        built = f"Hamiltonian({system.H}, q={list(system.q)}, p={list(system.p)}, time=t)"
    else:
        built = f"ODE({dict(zip(system.states, system.rates, strict=True))}, time=t)"
    imports = [*(name for name in ("cos", "sin") if name in built), "symbols"]
    return [
        f"from sympy import {', '.join(imports)}",
        f"{', '.join(names)} = symbols({' '.join(names)!r})",
        f"system = oc.{built}",
    ]
