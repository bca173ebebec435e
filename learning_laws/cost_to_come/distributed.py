"""Replicas share their gradients, so they must share their inputs too, or drift apart."""

from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from learning_laws.cost_to_come.layers import Inputs, merge


def process_group(model: nn.Module) -> "dist.ProcessGroup | None":
    """The processes that train replicas of the model, or None if this is the only one."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group
    raise ValueError(
        "CostToComeOptimizer must share each layer's inputs between the processes, so give it the "
        "DistributedDataParallel wrapper, not the module inside it. If each process trains a model "
        "of its own, pass local=True. Sharded models are not supported."
    )


def gather(
    own: dict[Tensor, Inputs], weights: list[Tensor], group: "dist.ProcessGroup"
) -> dict[Tensor, Inputs]:
    """The inputs that all the processes saw. Each lists the same weights in the same order."""
    sent = {k: replace(own[w], rows=own[w].rows.cpu()) for k, w in enumerate(weights) if w in own}
    received: list[dict[int, Inputs]] = [{} for _ in range(dist.get_world_size(group))]
    dist.all_gather_object(received, sent, group)
    gathered = {}
    for k, weight in enumerate(weights):
        if parts := [each[k] for each in received if k in each]:
            inputs = merge(parts)
            gathered[weight] = replace(inputs, rows=inputs.rows.to(weight.device))
    return gathered
