"""Reads users' files: tables as rows, and raw text as documents."""
