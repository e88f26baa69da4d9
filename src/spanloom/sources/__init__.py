"""Finds the config, weights and tokenizer behind a model's name."""
