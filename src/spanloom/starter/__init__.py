"""`spanloom init`: from a table of data to a first recipe."""
