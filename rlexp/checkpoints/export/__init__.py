"""Writes a checkpoint as a Hugging Face model folder or a PEFT folder."""
