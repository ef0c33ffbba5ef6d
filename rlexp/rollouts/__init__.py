"""Sampled and graded groups of completions, and their supply to each step."""
