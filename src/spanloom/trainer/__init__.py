"""Takes one training run through its stages, or resumes it. Start reading at pipeline.py."""
