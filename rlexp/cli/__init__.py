"""The rlexp command."""
