"""What a method does to errors: its stability, its order and its cost."""
