"""Groups of ranks, and how a model is cut across them."""
