"""Online learning as optimal control: the weights control a state, guided by its costate."""

from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.weights import (
    InnerMinimization,
    WeightControl,
    WeightVelocity,
)
from learning_laws.hamiltonian.guard import DivergenceError
from learning_laws.hamiltonian.learner import HamiltonianLearner, LearnerOutput
from learning_laws.hamiltonian.model.cells import from_cell
from learning_laws.hamiltonian.model.transition import Transition
from learning_laws.hamiltonian.model.window import Window
from learning_laws.hamiltonian.modification import InputModification
from learning_laws.hamiltonian.offline import Regret, regret
from learning_laws.hamiltonian.policies.costates import CostatePolicy, Flipped, Forward
from learning_laws.hamiltonian.policies.horizon import RecedingHorizon
from learning_laws.hamiltonian.policies.quasi_steady import QuasiSteady
from learning_laws.hamiltonian.policies.riccati import Riccati

__all__ = [
    "CostToCome",
    "CostatePolicy",
    "DivergenceError",
    "Flipped",
    "Forward",
    "HamiltonianLearner",
    "InnerMinimization",
    "InputModification",
    "LearnerOutput",
    "QuasiSteady",
    "RecedingHorizon",
    "Regret",
    "Riccati",
    "Transition",
    "WeightControl",
    "WeightVelocity",
    "Window",
    "from_cell",
    "regret",
]
