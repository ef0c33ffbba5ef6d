"""Finds out what a chat template makes of a message. `template.py` is the way in."""
