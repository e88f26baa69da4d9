"""Estimates a run's time, cost, memory and disk, by timing a few steps or from a table of accelerators."""
