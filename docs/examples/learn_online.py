"""Teach a recurrent cell to recall its input from two samples ago, and measure its regret."""

import torch
from torch import nn

import learning_laws as ll


def stream(length):
    """White noise, and as the target its value two samples earlier. Every tenth is missing."""
    noise = torch.randn(length + 2, 1)
    for k in range(length):
        yield noise[k + 2], None if k % 10 == 9 else noise[k]


for policy in (ll.Flipped(), ll.RecedingHorizon(4)):
    torch.manual_seed(0)
    model = ll.from_cell(nn.RNNCell(1, 8), readout=nn.Linear(8, 1))
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(8), "euler", costate=policy)
    for z, target in stream(600):
        learner.step(z, target)
    frozen = [learner.step(z, target, learn=False).loss for z, target in stream(200)]
    error = torch.stack([loss for loss in frozen if loss is not None]).mean()
    print(f"{policy}: risk {learner.risk:.2f}, and with the weights frozen, error {error:.3f}")

regret = ll.regret(learner, stream(30))
print(f"on 30 more samples: cost {regret.online:.3f} online and {regret.offline:.3f} in hindsight")
