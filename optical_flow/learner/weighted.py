"""Running the estimator with other weights than those that it is being trained with."""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from optical_flow.learner.estimator.cascade import Cascade


class WeightedCascade:
    """A copy of a cascade that takes its trained weights as one vector, and shares the others."""

    @torch.inference_mode(False)
    def __init__(self, cascade: Cascade) -> None:
        self.cascade = deepcopy(
            cascade, {id(p): p for p in cascade.parameters() if not p.requires_grad}
        )
        trained = self.cascade.trained()
        self._vector = parameters_to_vector(trained).detach()
        vector_to_parameters(self._vector, trained)  # which makes them views of it

    def holding(self, weights: Tensor) -> Cascade:
        """The copy, with these weights until the next call."""
        self._vector.copy_(weights)
        return self.cascade
