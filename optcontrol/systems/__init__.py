"""What is integrated: symbolic systems and callables."""
