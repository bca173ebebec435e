"""The best weights for a recorded stream, and a learner's regret against them."""
