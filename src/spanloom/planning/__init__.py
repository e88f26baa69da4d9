"""Turns a recipe into a `Plan`, and checks the plan's data and settings before the first training step."""
