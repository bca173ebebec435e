"""Events: stating them, finding them in a step, and resetting the state."""
