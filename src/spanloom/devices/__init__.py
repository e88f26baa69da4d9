"""Runs a model on its devices: precision, compilation, memory planning, process groups and sharding."""
