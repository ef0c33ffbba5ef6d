"""Each algorithm's settings, step and loss. Nothing here knows of ranks, Ray or Hydra."""
