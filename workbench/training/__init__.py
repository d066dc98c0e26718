"""Losses, the training step, the optimizer and checkpoints. Runs in worker processes."""
