"""Online learning as optimal control: the weights control a state, guided by its costate."""
