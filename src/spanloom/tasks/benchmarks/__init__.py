"""Public data sets: where to download them, where they are kept, and how each file layout becomes the same rows."""
