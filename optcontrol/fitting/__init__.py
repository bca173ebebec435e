"""Estimating parameters and initial values from measurements, by least squares."""
