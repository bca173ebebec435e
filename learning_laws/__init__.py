"""Laws of learning: from an action to its equations, and from those to a torch learner."""

from learning_laws.action import Action
from learning_laws.cost_to_come.optimizer import CostToComeOptimizer
from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.weights import (
    InnerMinimization,
    WeightControl,
    WeightVelocity,
)
from learning_laws.hamiltonian.guard import DivergenceError
from learning_laws.hamiltonian.learner import HamiltonianLearner, LearnerOutput
from learning_laws.hamiltonian.model.cells import from_cell
from learning_laws.hamiltonian.model.transition import Transition, Window
from learning_laws.hamiltonian.modification import InputModification
from learning_laws.hamiltonian.offline.regret import Regret, regret
from learning_laws.hamiltonian.policies.costates import CostatePolicy, Flipped, Forward
from learning_laws.hamiltonian.policies.horizon import RecedingHorizon
from learning_laws.hamiltonian.policies.quasi_steady import QuasiSteady
from learning_laws.hamiltonian.policies.riccati import Riccati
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
