"""Executes a plan: the loop, its checkpoints, its logs, and stopping."""
