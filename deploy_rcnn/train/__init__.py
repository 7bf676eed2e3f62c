"""Training: batches, targets, losses and the loop."""
