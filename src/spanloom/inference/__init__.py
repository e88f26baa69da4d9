"""Runs a trained model on new text, for `spanloom.load` and `spanloom predict`."""
