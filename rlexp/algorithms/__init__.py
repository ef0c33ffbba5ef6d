"""Training loops and losses. Nothing here knows of ranks, Ray or Hydra."""
