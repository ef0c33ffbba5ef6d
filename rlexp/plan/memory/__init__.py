"""Estimates a run's peak memory, and finds settings with which it fits."""
