"""Pictures: the processor, the vision tower, and its features in a pass."""
