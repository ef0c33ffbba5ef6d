"""Where a run's metrics and samples go."""
