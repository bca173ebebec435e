"""What `solve` returns, or raises."""
