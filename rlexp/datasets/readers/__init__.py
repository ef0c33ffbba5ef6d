"""Reads rows from files, folders and the hub. `sources.py` is the way in."""
