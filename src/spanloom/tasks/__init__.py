"""Turns the files of a task into training examples: templates, labels, splits, mixtures and built-in benchmarks."""
