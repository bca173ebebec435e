"""Laws of learning: from an action to its equations, and from those to a torch learner."""

from learning_laws.action import Action
from learning_laws.hamiltonian import (
    CostatePolicy,
    DivergenceError,
    HamiltonianLearner,
    LearnerOutput,
    QuasiSteady,
    Transition,
    WeightControl,
    WeightVelocity,
)
from learning_laws.law import Law
from learning_laws.optimizer import LawOptimizer
from learning_laws.paper_actions import damped_action, decaying_action, growing_action
from learning_laws.potential import V

__all__ = [
    "Action",
    "CostatePolicy",
    "DivergenceError",
    "HamiltonianLearner",
    "Law",
    "LawOptimizer",
    "LearnerOutput",
    "QuasiSteady",
    "Transition",
    "V",
    "WeightControl",
    "WeightVelocity",
    "damped_action",
    "decaying_action",
    "growing_action",
]
