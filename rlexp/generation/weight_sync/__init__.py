"""Copies the trainer's weights to a generator that has its own, and verifies them."""
