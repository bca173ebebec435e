"""Laws of learning: from an action to its equations, and from those to a torch learner."""

from learning_laws.action import Action
from learning_laws.cost_to_come.optimizer import CostToComeOptimizer
from learning_laws.hamiltonian import (
    CostatePolicy,
    CostToCome,
    DivergenceError,
    Flipped,
    Forward,
    HamiltonianLearner,
    InnerMinimization,
    InputModification,
    LearnerOutput,
    QuasiSteady,
    RecedingHorizon,
    Regret,
    Riccati,
    Transition,
    WeightControl,
    WeightVelocity,
    Window,
    from_cell,
    regret,
)
from learning_laws.laws.law import Law
from learning_laws.minimizer.discrete import DiscreteAction
from learning_laws.minimizer.path import Path
from learning_laws.optim.optimizer import LawOptimizer
from learning_laws.paper_actions import damped_action, decaying_action, growing_action
from learning_laws.potential import V, hessian_dissipation
from learning_laws.stability.analysis import LawStability

__all__ = [
    "Action",
    "CostToCome",
    "CostToComeOptimizer",
    "CostatePolicy",
    "DiscreteAction",
    "DivergenceError",
    "Flipped",
    "Forward",
    "HamiltonianLearner",
    "InnerMinimization",
    "InputModification",
    "Law",
    "LawOptimizer",
    "LawStability",
    "LearnerOutput",
    "Path",
    "QuasiSteady",
    "RecedingHorizon",
    "Regret",
    "Riccati",
    "Transition",
    "V",
    "WeightControl",
    "WeightVelocity",
    "Window",
    "damped_action",
    "decaying_action",
    "from_cell",
    "growing_action",
    "hessian_dissipation",
    "regret",
]
