"""One-step methods, each written once for every back end."""
