"""Turns a YAML recipe and its overrides into validated settings."""
