"""From the arguments of `fit` to a `Setup` for each experiment."""
