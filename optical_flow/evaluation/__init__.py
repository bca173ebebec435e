"""Scoring flow methods against the truth, on public data sets and generated streams."""

from optical_flow.evaluation.suite import STREAMS

__all__ = ["STREAMS"]
