"""Optical flow, learned online."""
