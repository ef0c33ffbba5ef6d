"""Finds the result in a text, and compares it with an expected answer."""
