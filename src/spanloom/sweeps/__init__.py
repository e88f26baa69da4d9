"""Expands a sweep into its runs, and runs them."""
