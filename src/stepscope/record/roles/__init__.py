"""Finds which blocks are a model's weights, gradients and optimizer state."""
