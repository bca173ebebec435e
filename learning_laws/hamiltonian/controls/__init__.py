"""What moves the weights: rules on one vector, and torch optimisers."""
