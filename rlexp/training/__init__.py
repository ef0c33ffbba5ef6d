"""One rank's forward pass, backward pass and optimizer."""
