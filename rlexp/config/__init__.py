"""The schema of a run's settings, and the checks that need no model."""
