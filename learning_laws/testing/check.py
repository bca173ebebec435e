"""Testing a law's certificate of stability by training, and writing up the simplest failure."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TypeAlias, get_args

import optcontrol as oc
from learning_laws.laws.law import Law
from learning_laws.optim.optimizer import lowered
from learning_laws.stability.analysis import LawStability
from learning_laws.stability.hurwitz import Verdict
from learning_laws.testing.strategies import CURVATURES, QuadraticLoss, quadratic_losses
from learning_laws.testing.training import Training
from optcontrol.arguments import label
from optcontrol.testing import simplest

Certificate: TypeAlias = LawStability | float | Callable[[float], Verdict | bool]

_EDGES = (0.999, 1.001)  # times the largest curvature
_NEARBY = (0.5, 2.0, 0.9, 1.1)


def check_law(
    law: Law,
    method: str | oc.Stepper = "imex_euler",
    dt: float = 0.1,
    *,
    t0: float = 0.0,
    certificate: Certificate | None = None,
    examples: int = 10,
    seed: int = 0,
) -> None:
    """Test that `LawOptimizer` is stable on just the losses on which a certificate says it is.

    It trains on quadratic losses with curvatures over seven decades, and on both sides of the
    certified limit. The outcome depends only on the arguments, and nothing is written to disk.

    The limit is tested to 0.1%, and a nonlinear law is kept near rest at 0. A growth below 10⁻⁶ a
    step agrees with any verdict; that margin is wider if the steps fit no whole number of periods.
    For coefficients that settle, pass `t0=1e9` and a certificate made with `at=sp.oo`.

    Args:
        method, dt, t0: As for `LawOptimizer`.
        certificate: By default `law.stability` for that method and step. It may be another result
            of `law.stability`, the curvature up to which you claim that training is stable, or a
            function from a curvature to a verdict or to whether it is stable.
        examples: How many losses of several weights are drawn.
        seed: For drawing them.

    Raises:
        AssertionError: With code that reproduces the simplest failure found.

    >>> from learning_laws.testing import check_law
    >>> check_law(ll.growing_action(theta=4).law(), dt=1, examples=3)
    """
    if examples < 1:
        raise ValueError(f"examples must be at least 1, not {examples}.")
    lowered(law)
    if certificate is None:
        at = {law.coordinates[0]: 0}
        certificate = law.stability(method=method, dt=dt, at=at, t0=t0)
    (claim, curvatures), training = _claims(certificate), Training(law, method, dt, t0)
    if all(claim(k) == "undetermined" for k in curvatures):
        raise ValueError(
            "The certificate is undetermined at every curvature, so there is nothing to test. If "
            "the coefficients settle, test the late steps: pass t0=1e9 and "
            "certificate=law.stability(method=method, dt=dt, at=sp.oo, t0=1e9). If the steps land "
            "on their jumps, move t0 by a fraction of a step."
        )

    @cache
    def failures(loss: QuadraticLoss) -> dict[float, str]:
        return _contradictions(training, loss, claim)

    # All the curvatures train at once. The first of them that fails is the simplest case there is.
    loss = QuadraticLoss(curvatures)
    alone = (QuadraticLoss((curvature,)) for curvature in failures(loss))
    loss = (
        next(filter(failures, alone), None)
        or simplest(quadratic_losses(curvatures), lambda x: bool(failures(x)), examples, seed)
        or loss
    )
    for curvature, failure in failures(loss).items():
        raise AssertionError(_report(training, loss, curvature, claim(curvature), failure))


def assert_verdict(
    law: Law,
    loss: QuadraticLoss,
    verdicts: dict[float, Verdict],
    method: str | oc.Stepper = "imex_euler",
    dt: float = 0.1,
    *,
    t0: float = 0.0,
) -> None:
    """Assert that training on the loss behaves, along each curvature in `verdicts`, as that says.

    Args:
        law, method, dt, t0: As for `LawOptimizer`.

    >>> from learning_laws.testing import QuadraticLoss, assert_verdict
    >>> verdicts = {1.0: "stable", 1000.0: "unstable"}
    >>> assert_verdict(ll.damped_action().law(), QuadraticLoss((1.0, 1000.0)), verdicts)
    """
    lowered(law)
    if not verdicts or verdicts.keys() - set(loss.curvatures):
        raise ValueError(f"verdicts must name some of the loss's curvatures {loss.curvatures}.")
    training = Training(law, method, dt, t0)
    found = _contradictions(training, loss, lambda k: _verdict(verdicts.get(k, "undetermined")))
    if found:
        raise AssertionError(" ".join(found.values()))


def _claims(certificate: Certificate) -> tuple[Callable[[float], Verdict], tuple[float, ...]]:
    """The verdict that it gives on each curvature, and the curvatures on which to test that."""
    if callable(certificate):
        return cache(lambda k: _verdict(certificate(k))), CURVATURES
    largest = certificate.max_curvature if isinstance(certificate, LawStability) else certificate
    if not (limit := math.inf if largest is None else float(largest)) >= 0:
        raise ValueError(f"The largest curvature must not be negative or NaN, but is {limit}.")
    finite = 0 < limit < math.inf
    edges, nearby = ([float(f"{x * limit:.6g}") for x in y if finite] for y in (_EDGES, _NEARBY))

    @cache
    def claim(curvature: float) -> Verdict:
        if isinstance(certificate, LawStability) and limit != 0 and curvature not in edges:
            return certificate.verdict_at(curvature)
        return "stable" if curvature < limit else "unstable"

    return claim, (*CURVATURES, *nearby, *edges)


def _verdict(answer: Verdict | bool) -> Verdict:
    if answer in (True, False):
        return "stable" if answer else "unstable"
    if not isinstance(answer, str) or answer not in get_args(Verdict):
        raise ValueError(f"A verdict is True, False or one of {get_args(Verdict)}, not {answer!r}.")
    return answer


def _contradictions(
    training: Training, loss: QuadraticLoss, claim: Callable[[float], Verdict]
) -> dict[float, str]:
    """By curvature, what training does that the claim rules out."""
    found = {}
    for curvature, growth in zip(loss.curvatures, training.growth(loss), strict=True):
        observed = "stable" if growth < 0 else "unstable"
        if abs(growth) > training.resolution and claim(curvature) not in (observed, "undetermined"):
            found[curvature] = (
                f"At the curvature {curvature:g} the certificate says {claim(curvature)}, but "
                f"training is {observed}: a step multiplies the motion by {math.exp(growth):.7g}."
            )
    return found


def _report(
    training: Training, loss: QuadraticLoss, curvature: float, verdict: Verdict, failure: str
) -> str:
    law, method, dt = training.law, training.method, training.dt
    code = [
        "from sympy import sympify",
        "import learning_laws as ll",
        "from learning_laws import testing",
        f"law = ll.Law([sympify({str(law.equations[0])!r})], [sympify('{law.coordinates[0]}')])",
        f"loss = testing.{loss!r}",
        f"testing.assert_verdict(law, loss, { {curvature: verdict} }, {method!r}, {dt}, "
        f"t0={training.t0})",
    ]
    where = "" if isinstance(method, str) else f" where {type(method).__name__} is defined"
    return (
        f"The law {law} fails its certificate under {label(oc.get_stepper(method))} with "
        f"dt = {dt:g}. {failure}\n\nTo reproduce it, run this{where}:\n\n" + "\n".join(code)
    )
