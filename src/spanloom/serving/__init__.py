"""The HTTP server of `spanloom serve`."""
