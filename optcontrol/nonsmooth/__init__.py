"""Jumps, kinks, pulses and poles: switches as events, and the interval guard."""
