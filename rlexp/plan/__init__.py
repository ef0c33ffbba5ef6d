"""All that is checked and settled before a weight is loaded. `planner.py` is the way in."""
