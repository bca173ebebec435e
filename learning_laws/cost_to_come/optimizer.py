"""The layer filter as a torch optimiser."""

import weakref
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, StateDict

from learning_laws.base_optimizer import BaseOptimizer, Closure, Group
from learning_laws.cost_to_come import distributed
from learning_laws.cost_to_come.diagonal import DiagonalFilter
from learning_laws.cost_to_come.layer_filter import LayerFilter
from learning_laws.cost_to_come.layers import Inputs, merge
from learning_laws.cost_to_come.recorder import Recorder


class CostToComeOptimizer(BaseOptimizer):
    """Move least in the directions that past inputs used, and so forget less of a stream.

    A linear, convolutional, recurrent or attention layer z = Wa + b keeps the mean μ of its N past
    inputs, and masses Λ and M, and steps by

        Λ = c diag(s²) + γ Σ(a − μ)(a − μ)ᵀ,    M = 2 (γN + 1),    γ = 1/(1 + N/horizon),
        ΔW = −lr (ηu/φ) (∂ℓ/∂W − ∂ℓ/∂b μᵀ) Λ⁻¹,    Δ(Wμ + b) = −lr (ηu/φ) ∂ℓ/∂b / M.

    Here s is each feature's range, c is twice the mean of Σ(a − μ)²/s², φ is the usual size of the
    loss's slope in each output, and u that of the outputs. So the scales of the inputs and the loss
    cancel. η is 0.1, more in a narrow layer, and less in a convolution under a dense head. Over the
    first examples, a layer whose outputs dwarf a regression's targets is scaled down once.

    Parameters whose inputs cannot be seen have AdaGrad's diagonal mass. Those are embeddings,
    normalisations, transposed convolutions, the inner weights of stacked recurrent layers, and
    parametrised, bare or complex ones.

    Schedulers, autocast, `GradScaler`, gradient accumulation and checkpoints work as usual.
    `torch.compile` keeps one graph, except at recurrent modules; if a step finds that no hook ran,
    it calls `torch.compiler.reset()` once. `torch.jit.script` refuses a model with hooks, and a
    pickle of the whole model needs this package to load.

    Args:
        model: The module to train. Forward hooks read its layers' inputs, until the optimiser is
            deleted. Under `DistributedDataParallel`, give the wrapper, and let all processes take
            the same number of steps. Sharded parameters are refused.
        params: Tensors or parameter groups, by default all the model's. A group may set its own
            `lr`, `weight_decay`, `rank`, `horizon` and `maximize`.
        lr: A factor on the steps, which already shrink as examples add up.
        weight_decay: As in SGD, this times a weight is added to its gradient. So its effect does
            depend on the scales of the loss and the inputs.
        rank: The number of directions that each layer keeps beside a diagonal. A layer of n inputs
            keeps (2 rank + 7) n numbers, and a step costs about 4 rank operations a weight.
        horizon: The most examples that the past may weigh as, so that learning never stops.
            With `math.inf`, the least is forgotten.
        maximize: Climb the loss.
        check_finite: Raise, and change nothing, if a gradient is not finite.
        local: In a distributed job, this process trains a model of its own.

    >>> model, x = nn.Linear(2, 1), torch.randn(8, 2)
    >>> optimizer = ll.CostToComeOptimizer(model)
    >>> before = model(x).square().mean()
    >>> before.backward()
    >>> optimizer.step()
    >>> bool(model(x).square().mean() < before)
    True
    """

    _FORMAT, _VERSION = "CostToComeOptimizer", 1

    def __init__(
        self,
        model: nn.Module,
        params: ParamsT | None = None,
        *,
        lr: float = 1.0,
        weight_decay: float = 0.0,
        rank: int = 16,
        horizon: float = 20_000,
        maximize: bool = False,
        check_finite: bool = True,
        local: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                "CostToComeOptimizer reads each layer's inputs, so it takes the model itself, not "
                f"a {type(model).__name__}: CostToComeOptimizer(model), or (model, parameters)."
            )
        self.model, self.local = model, local
        self._processes()
        options = {"lr": lr, "weight_decay": weight_decay, "rank": rank, "horizon": horizon}
        chosen = model.parameters() if params is None else params
        super().__init__(chosen, options | {"maximize": maximize}, check_finite)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. A layer that is new must already be a part of the model."""
        super().add_param_group(param_group)
        self._watch()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        rank, horizon = group["rank"], group["horizon"]
        if not isinstance(rank, Integral) or rank < 1:
            raise ValueError(f"rank must be a positive whole number, not {rank!r}.")
        if not isinstance(horizon, Real) or not float(horizon) > 0:
            raise ValueError(f"horizon must be a positive number of examples, not {horizon!r}.")
        group["rank"], group["horizon"] = int(rank), float(horizon)
        if any(hasattr(parameter, "device_mesh") for parameter in group["params"]):
            raise ValueError("CostToComeOptimizer needs whole parameters, and these are sharded.")

    def _watch(self) -> None:
        if not hasattr(self, "_recorder"):
            self._recorder = Recorder()
            weakref.finalize(self, self._recorder.release)
        self._recorder.watch(self.model, set(self._parameters()))
        for parameter, state in list(self.state.items()):
            if ("counts" in state) != (parameter in self._recorder.biases):
                del self.state[parameter]  # its layer has joined or left the model
            elif "counts" in state:
                self._recorder.counts[parameter] = LayerFilter.from_state(state).counts

    def _processes(self) -> "distributed.dist.ProcessGroup | None":
        return None if self.local else distributed.process_group(self.model)

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter in self._recorder.biases:
            return LayerFilter.blank(parameter, self._groups()[parameter]["rank"]).state()
        return vars(DiagonalFilter.blank(parameter))

    def _groups(self) -> dict[Tensor, Group]:
        return {p: group for group in self.param_groups for p in group["params"]}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and the inputs that were recorded with them."""
        self._recorder.take()
        super().zero_grad(set_to_none)

    def _update(self, closure: Closure | None) -> None:
        moving = {p: group for p, group in self._groups().items() if p.grad is not None}
        weights = [weight for weight in self._recorder.biases if weight in moving]
        inputs = self._inputs(weights)
        shrunk = [self._step_layer(weight, inputs.get(weight), moving) for weight in weights]
        for parameter, group in moving.items():
            self._step_diagonal(parameter, group)
        if any(shrunk):  # the slopes so far were those of another network
            for state in self.state.values():
                for name in state.keys() & {"slopes", "leverage", "masses"}:
                    state[name].zero_()

    def _inputs(self, weights: list[Tensor]) -> dict[Tensor, Inputs]:
        """What the layers, in all the replicas, were given since the gradients were cleared."""
        processes = self._processes()
        inputs = {weight: merge(parts) for weight, parts in self._recorder.take().items()}
        wanted = any(self._recorder.counts[weight].want_inputs() for weight in weights)
        if wanted and not inputs:
            self._recorder.recompile()
        if processes is None or not wanted:
            return inputs
        return distributed.gather(inputs, weights, processes)

    def _step_layer(
        self, weight: Tensor, inputs: Inputs | None, moving: dict[Tensor, Group]
    ) -> bool:
        """Step a weight and its bias, which leave `moving`. Returns whether they were shrunk."""
        group, bias = moving.pop(weight), self._recorder.biases[weight]
        lr, gradient = float(group["lr"]), self._gradient(weight, group)
        if bias is not None and bias in moving and (moving[bias]["lr"] or not lr):
            bias_group = moving.pop(bias)
            bias_lr, bias_gradient = float(bias_group["lr"]), self._gradient(bias, bias_group)
        else:
            bias, bias_lr, bias_gradient = None, 0.0, None

        riccati = LayerFilter.from_state(self._state(weight))
        descent = riccati.step(gradient, bias_gradient, inputs, group["horizon"])
        descent.apply(weight, lr, bias, bias_lr)

        excess = 1.0
        if inputs is not None and lr and not riccati.counts.calibrated:
            excess = riccati.calibrate(inputs, group["maximize"])
        if excess > 1:
            for each in (weight,) if bias is None else (weight, bias):
                each.div_(excess)
        self.state[weight] = riccati.state()
        self._recorder.counts[weight] = riccati.counts
        return excess > 1

    def _step_diagonal(self, parameter: Tensor, group: Group) -> None:
        gradient = parameter.grad
        if gradient is None or group["weight_decay"] or group["maximize"]:
            gradient = self._gradient(parameter, group)
        diagonal = DiagonalFilter(**self._state(parameter))
        parameter.sub_(diagonal.step(parameter, gradient), alpha=float(group["lr"]))
        self.state[parameter] = vars(diagonal)

    def _name(self, parameter: Tensor) -> str:
        names = [name for name, own in self.model.named_parameters() if own is parameter]
        return f"parameter {names[0]}" if names else super()._name(parameter)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a copy of a saved state. One that does not fit is refused as a whole."""
        super().load_state_dict(state_dict)
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"model": self.model, "local": self.local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model" in state:
            self._watch()
