"""Workers, in this process or as Ray actors."""
