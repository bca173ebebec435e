"""The Gauss–Newton expansion of a step's loss in the weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from learning_laws.hamiltonian.model.parts import Parts, flatten, pullback
from learning_laws.hamiltonian.model.transition import Window
from learning_laws.hamiltonian.model.trees import map_leaves
from optcontrol.arguments import widest_float

_ROUNDING = 1e-6  # of h, which may have been computed in single precision


class Quadratic(NamedTuple):
    """ℓ(w + δ) ≈ ℓ + gradient·δ + ‖factor δ‖²/2."""

    gradient: Tensor
    factor: Tensor
    curvature: float
    """The trace of h."""


class Expansion:
    """ℓ(o(w)) with o taken as linear in w, so that its curvature is JᵀhJ, for h = ℓ_oo.

    The outputs o are the tensors that the loss differentiates: those of the predictions, and any
    weights that it reads itself. `layers` names the layer of each parameter, and `holding`
    puts other weights in the model for a while.
    """

    @torch.enable_grad()
    def __init__(
        self,
        window: Window,
        parameters: Parts,
        layers: Mapping[Tensor, str],
        holding: Callable[[Tensor], AbstractContextManager],
    ) -> None:
        if window.scores is None:
            raise ValueError(
                "CostToCome needs the gradient of the prediction, and not only of H. Use the "
                "costate policy RecedingHorizon, with steps=1 if the past needs no credit."
            )
        self.parameters, self._layers, self._holding = parameters, layers, holding
        dtype = widest_float(parameters[0].device)
        self._evaluate, self._scores = window.scores, window.scores()
        loss, predicted, cut = self._loss_alone()
        pairs = zip((*predicted, *parameters), variables := (*cut, *parameters), strict=True)
        found = pullback([(None, loss)], variables, create_graph=True)
        used = [(*pair, x) for pair, x in zip(pairs, found, strict=True) if x is not None]
        outputs, self._variables, slopes = zip(*used or [(loss.new_zeros(0),) * 3], strict=True)
        self._predicted = [x for x in outputs if x.grad_fn is not None]
        self._outputs, self._slope = flatten(outputs), flatten(slopes)
        self.samples, self.loss, self.dtype = len(self._scores), loss.item(), self._outputs.dtype
        self.outputs, self.slope = (x.detach().to(dtype) for x in (self._outputs, self._slope))

    @torch.no_grad()
    def loss_at(self, weights: Tensor) -> float:
        with self._holding(weights):
            return sum(float(score.loss) for score in self._evaluate() if score.loss is not None)

    def _loss_alone(self) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The loss, the predicted tensors, and the leaves that stand for them in that loss."""
        predicted, cut = [], []

        def detached(_: str, x: object) -> object:
            if not (isinstance(x, Tensor) and x.requires_grad):
                return x
            predicted.append(x)
            cut.append(x.detach().requires_grad_())
            return cut[-1]

        losses = [score.loss_at(*map_leaves(detached, score[:2])) for score in self._scores]
        return reduce(torch.add, [x for x in losses if x is not None]), predicted, cut

    def quadratic(self, least: float, rank: int, seed: int) -> Quadratic:
        """With h raised until, along the slope g, the quadratic falls by no more than `least`.

        That leaves a non-negative quadratic loss as it is, and gives a curvature to one that has
        none, such as |o − target|. Negative curvature counts by its size. With more than `rank`
        outputs, h is sketched by Nyström's method from that many random sums of them.
        """
        g, whole = self.slope, len(self.slope) <= rank
        probes = (torch.eye(len(g)) if whole else _buckets(len(g), rank, seed)).to(g)
        images = self._hessian_times(probes if whole else torch.cat([probes, g[None]]))
        power, raised = float(g @ g), 0.0
        if power and least:
            along = abs(float((images @ g if whole else images[-1]) @ g)) / power
            raised = max(along, power / (2 * least))
            images[: len(probes)] += (raised - along) * probes * (g != 0)
        root, trace = _root(probes, images[: len(probes)])
        if whole:
            jacobian = _rows(self._outputs, self.parameters, probes)
            return Quadratic(g @ jacobian, root @ jacobian, trace)
        # The sketch may miss the slope's own direction, in which a step would then be too long.
        rows = _rows(self._outputs, self.parameters, torch.cat([root, g[None]]))
        gradient = rows[-1].clone()
        rows[-1] *= math.sqrt(raised / power) if power else 0.0
        return Quadratic(gradient, rows, trace)

    def _hessian_times(self, vectors: Tensor) -> Tensor:
        try:
            return _rows(self._slope, self._variables, vectors)
        except RuntimeError:  # torch has no second derivative for some losses
            return torch.zeros_like(vectors)

    def readout(self) -> set[Tensor]:
        """The parameters of the layers that are nearest to the prediction in its graph."""
        nodes = {x.grad_fn for x in self._predicted if x.grad_fn}
        seen, nearest = set(nodes), set[str]()
        while nodes and not nearest:
            nodes = {x for node in nodes for x, _ in node.next_functions if x is not None} - seen
            seen |= nodes
            found = (node.variable for node in nodes if hasattr(node, "variable"))
            nearest = {self._layers[x] for x in found if x in self._layers}
        return {p for p in self.parameters if self._layers[p] in nearest}


def _buckets(count: int, rank: int, seed: int) -> Tensor:
    """Rows of random signs, among which each of `count` places occurs once."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(count, generator=generator) % rank
    signs = 2.0 * torch.randint(2, (count,), generator=generator) - 1
    return torch.zeros(rank, count).index_put_((rows, torch.arange(count)), signs)


def _root(probes: Tensor, images: Tensor) -> tuple[Tensor, float]:
    """R with RᵀR ≈ |h|, and its trace, from the rows of `probes` and those times h."""
    if len(probes) == 1 == probes.shape[1]:
        return images.abs().sqrt(), abs(images.item())
    values, vectors = torch.linalg.eigh((probes @ images.T).nan_to_num(0, 0, 0))
    sizes = values.abs()
    kept = sizes > _ROUNDING * sizes.max()
    root = vectors.T @ images * torch.where(kept, sizes.rsqrt(), 0)[:, None]
    return root * (sizes.sum() / root.square().sum()).nan_to_num(0).sqrt(), float(sizes.sum())


def _rows(outputs: Tensor, inputs: Parts, seeds: Tensor) -> Tensor:
    """`seeds` times the Jacobian of the vector `outputs` by the `inputs`."""

    def pulled(seed: Tensor) -> Tensor:
        batch = seed.shape[:-1]
        slopes = torch.autograd.grad(
            outputs, inputs, seed, True, allow_unused=True, is_grads_batched=bool(batch)
        )
        return torch.cat(
            [
                x.new_zeros(*batch, x.numel()) if y is None else y.to_dense().reshape(*batch, -1)
                for x, y in zip(inputs, slopes, strict=True)
            ],
            -1,
        )

    if not outputs.requires_grad:
        return seeds.new_zeros(len(seeds), sum(x.numel() for x in inputs))
    narrow = seeds.to(outputs.dtype)
    if len(seeds) > 1:
        with suppress(RuntimeError):  # not every operation's backward pass can be batched
            return pulled(narrow).to(seeds.dtype)
    return torch.stack([pulled(seed) for seed in narrow]).to(seeds.dtype)
