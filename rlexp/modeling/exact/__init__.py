"""`numerics=exact`: arithmetic whose bits depend on no layout, batch or thread count."""
