"""Running the case study: one run or a sweep, with its checkpoints and figures."""
