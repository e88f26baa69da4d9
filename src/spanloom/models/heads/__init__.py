"""Heads turn hidden states into logits and a loss. Each works on any encoder."""
