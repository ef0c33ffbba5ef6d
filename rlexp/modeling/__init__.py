"""A transformers model as a source of log-probabilities and next-token logits."""
