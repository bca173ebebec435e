"""Scoring flow methods against the truth, on public data sets and generated streams."""

from optical_flow.evaluation.layouts import find_scenes
from optical_flow.evaluation.methods import METHODS
from optical_flow.evaluation.metrics import Score, pooled, score_flow
from optical_flow.evaluation.scenes import Scene
from optical_flow.evaluation.scoring import Evaluation
from optical_flow.evaluation.suite import STREAMS, generated_scene

__all__ = [
    "METHODS",
    "STREAMS",
    "Evaluation",
    "Scene",
    "Score",
    "find_scenes",
    "generated_scene",
    "pooled",
    "score_flow",
]
