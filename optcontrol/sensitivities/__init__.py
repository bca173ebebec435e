"""Forward sensitivities: the derivatives of a solution, integrated beside it."""
