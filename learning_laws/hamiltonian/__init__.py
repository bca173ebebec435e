"""Online learning as optimal control: the weights steer a state, guided by its costate."""

from learning_laws.hamiltonian.costates import CostatePolicy, QuasiSteady
from learning_laws.hamiltonian.guard import DivergenceError
from learning_laws.hamiltonian.learner import HamiltonianLearner, LearnerOutput
from learning_laws.hamiltonian.transition import Transition
from learning_laws.hamiltonian.weights import WeightControl, WeightVelocity

__all__ = [
    "CostatePolicy",
    "DivergenceError",
    "HamiltonianLearner",
    "LearnerOutput",
    "QuasiSteady",
    "Transition",
    "WeightControl",
    "WeightVelocity",
]
