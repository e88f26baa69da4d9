"""The training loop, with its batches, optimizers and learning rate schedules."""
