"""Learn the field of a damped pendulum from its trajectories, as one would with torchdiffeq."""

import torch
from torch import nn

from optcontrol import odeint  # in place of: from torchdiffeq import odeint


def pendulum(t, y):
    angle, velocity = y.unbind(-1)
    return torch.stack([velocity, -angle.sin() - 0.2 * velocity], -1)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, t, y):
        return self.layers(y)


torch.manual_seed(0)
t, starts = torch.linspace(0, 2, 6), 3 * torch.rand(64, 2) - 1.5
observed = odeint(pendulum, starts, t)

field = Field()
optimizer = torch.optim.Adam(field.parameters(), lr=0.03)
for iteration in range(201):
    optimizer.zero_grad()
    loss = (odeint(field, starts, t, method="rk4") - observed).square().mean()
    loss.backward()
    optimizer.step()
    if iteration % 50 == 0:
        print(f"iteration {iteration:3}: mean squared error {loss.item():.1e}")

with torch.no_grad():
    unseen, longer = torch.tensor([1.0, 0.0]), torch.linspace(0, 10, 50)
    error = odeint(field, unseen, longer) - odeint(pendulum, unseen, longer)
print(f"largest error from a new start, over five times the span: {error.abs().max():.3f}")
