"""Tokenizers, text normalization, and training a vocabulary."""
