"""Several runs as one: their jobs, launchers, sharing of devices, and extension."""
