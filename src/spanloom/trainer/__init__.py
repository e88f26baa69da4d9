"""Takes one training run through its stages, and resumes it."""
