"""Decides the order of the training examples, and lays them out as micro-batches of tensors."""
