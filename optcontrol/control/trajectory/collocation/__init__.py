"""Direct collocation: the problem as a sparse nonlinear program on a mesh that is refined."""
