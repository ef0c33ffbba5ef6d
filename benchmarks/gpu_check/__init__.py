"""Checks rlexp's CUDA paths on one GPU with no network, and prints a table of what passed."""
