"""Times rlexp against TRL, transformers and vLLM. `make bench` runs it."""
