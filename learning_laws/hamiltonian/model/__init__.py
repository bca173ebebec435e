"""A torch model and its loss as a state equation, and one step of it."""
