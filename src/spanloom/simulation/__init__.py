"""Measures how much a model's explanations help another model to guess its predictions."""
