"""What several solvers read from the graphs of a problem's terms."""
