"""Keeps released names working after they have moved. Nothing else in rlexp uses them.

names.py says what became of each name, and hook.py puts it back where it was. Where a call has
changed its form, an adapter in one of the other modules translates it.
"""
