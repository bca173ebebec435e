"""One representation of a formula, with its front ends and the passes over it."""
