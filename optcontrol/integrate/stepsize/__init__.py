"""Choosing the steps and the stepper: error control, tolerances, stiffness and chatter."""
