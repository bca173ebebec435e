"""Laws of learning: from an action to its equations, and from those to a torch optimiser."""

from learning_laws.action import Action
from learning_laws.law import Law
from learning_laws.paper_actions import damped_action, decaying_action, growing_action
from learning_laws.potential import V

__all__ = [
    "Action",
    "Law",
    "V",
    "damped_action",
    "decaying_action",
    "growing_action",
]
