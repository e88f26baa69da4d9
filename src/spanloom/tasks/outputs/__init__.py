"""What a task can predict. Each value of `predicts` is a file here, a head in `models/heads`, and a table row."""
