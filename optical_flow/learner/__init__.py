"""The online flow learner: its estimator, its state equation and its training."""
