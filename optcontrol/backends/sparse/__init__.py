"""What is worked out on the host about a sparse matrix: its band, its order and its fronts."""
