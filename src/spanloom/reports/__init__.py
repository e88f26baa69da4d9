"""Builds tables and HTML pages from the results that runs have stored."""
