"""Filippov's field, for motion along the surfaces toward which both sides push.

On surface i the field is a mixture, with a share wᵢ of the branch on the other side. The shares
are those that keep every such surface's argument constant, and the motion leaves a surface when its
share leaves [0, 1].
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from optcontrol.graph.derivatives import Jacobian, jacobian, products
from optcontrol.graph.nodes import FALSE, ONE, ZERO, Node, TooLargeError, apply, where
from optcontrol.graph.traversal import Substitution, dependents
from optcontrol.nonsmooth.switches import Switch
from optcontrol.systems.equations import TIME

_MOST_SURFACES = 256
_DEPENDENT = 1e-9  # of a pivot, or of an angle: the earlier surfaces imply this one


class Share(NamedTuple):
    slides: Node = FALSE
    value: Node = ZERO


def sliding_field(
    rates: Sequence[Node], switches: Sequence[Switch], others: Sequence[Node], states: range
) -> tuple[list[Node], list[Share]]:
    """The rates and each switch's share, for scalars. It slides while its `other` mode differs."""
    movable = dependents([x.argument for x in switches], states)
    surfaces = [k for k, x in enumerate(switches) if not x.kink and x.argument in movable]
    if len(surfaces) > _MOST_SURFACES:
        raise TooLargeError(
            f"The motion slides along one of {len(surfaces):,} surfaces at which the field jumps, "
            f"and the limit is {_MOST_SURFACES}. Smooth the jumps, with tanh for example."
        )
    normals = jacobian([switches[k].argument for k in surfaces], [TIME, *states])
    sliding = [apply("ne", switches[k].mode, others[k]) for k in surfaces]
    twins = _twins(normals, sliding)
    jumps = []
    for i, k in enumerate(surfaces):
        modes = {
            surfaces[j]: where(same, others[surfaces[j]], switches[surfaces[j]].mode)
            for j, same in twins[i].items()
        }
        jumps.append(_jump(rates, switches, modes | {k: others[k]}))
        for j, same in twins[i].items():
            sliding[j] &= ~same
    columns = [products(normals, [ZERO, *jump], len(surfaces)) for jump in jumps]
    speeds = products(normals, [ONE, *rates], len(surfaces))
    rows = [[*row, -speed] for *row, speed in zip(*columns, speeds, strict=True)]
    found = _solved(rows, sliding)
    mixed = list(rates)
    for (slides, share), jump in zip(found, jumps, strict=True):
        mixed = [
            x + where(slides, share * change, ZERO) for x, change in zip(mixed, jump, strict=True)
        ]
    # Adding and taking away rounds a rate that should cancel to exactly 0, and keeps its slopes.
    mixed = [
        x if x is own else (x + 32 * own) - 32 * own for x, own in zip(mixed, rates, strict=True)
    ]
    for i in reversed(range(len(surfaces))):
        for j, same in twins[i].items():
            found[j] = Share(*(where(same, a, b) for a, b in zip(found[i], found[j], strict=True)))
    shares = dict(zip(surfaces, found, strict=True))
    return mixed, [shares.get(k, Share()) for k in range(len(switches))]


def _twins(normals: Jacobian, sliding: list[Node]) -> list[dict[int, Node]]:
    """For each surface, whether each later one slides too and is the same, like 2x and x."""
    rows: list[dict[int, Node]] = [{} for _ in sliding]
    for row, column, entry in zip(*normals, strict=True):
        rows[row][column] = entry
    twins: list[dict[int, Node]] = [{} for _ in sliding]
    for (i, a), (j, b) in combinations(enumerate(rows), 2):
        if a and a.keys() == b.keys():
            lengths, inner = _dot(a, a) * _dot(b, b), _dot(a, b)
            twins[i][j] = sliding[i] & sliding[j] & (inner * inner > (1 - _DEPENDENT) * lengths)
    return twins


def _dot(a: dict[int, Node], b: dict[int, Node]) -> Node:
    return sum((a[k] * b[k] for k in a), ZERO)


def _jump(rates: Sequence[Node], switches: Sequence[Switch], modes: dict[int, Node]) -> list[Node]:
    """The change in the rates if some switches take these modes. Those that read them follow."""
    across = Substitution()
    for k, switch in enumerate(switches):
        if (argument := across(switch.argument)) is not switch.argument:
            across[switch.mode] = switch.natural(argument)
        elif k in modes:
            across[switch.mode] = modes[k]
    return [ZERO if across(x) is x else across(x) - x for x in rates]


def _solved(rows: list[list[Node]], wanted: list[Node]) -> list[Share]:
    """Gaussian elimination on an augmented matrix, in the unknowns that are wanted."""
    slides, diagonal = [], [row[k] for k, row in enumerate(rows)]
    for k, pivot in enumerate(rows):
        slides.append(wanted[k] & (abs(pivot[k]) > _DEPENDENT * abs(diagonal[k])))
        for row in rows[k + 1 :]:
            if (factor := where(slides[k], row[k] / pivot[k], ZERO)) is not ZERO:
                row[k:] = [a - factor * b for a, b in zip(row[k:], pivot[k:], strict=True)]
    values: list[Node] = []
    for k, row in reversed(list(enumerate(rows))):
        rest = sum(map(Node.__mul__, row[k + 1 :], values), ZERO)
        values.insert(0, where(slides[k], (row[-1] - rest) / row[k], ZERO))
    return list(map(Share, slides, values))
