"""Built-in tasks, whose rows are generated."""
