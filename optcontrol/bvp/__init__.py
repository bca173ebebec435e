"""Two-point boundary-value problems, by adaptive Gauss collocation."""
