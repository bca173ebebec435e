"""The compiled adjoint: its equations, their integration back along a tape, and autograd."""
