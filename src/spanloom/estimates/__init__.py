"""Estimates the time that a run will take, by timing a few steps or from a table of accelerators."""
