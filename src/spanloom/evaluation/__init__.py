"""Runs a model on the splits of a task, and scores its predictions."""
