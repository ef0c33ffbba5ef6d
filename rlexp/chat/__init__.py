"""Text to token ids and back, under a model's chat template. `format.py` is the way in."""
