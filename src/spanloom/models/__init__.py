"""Models on flat tokens, and their Hugging Face files. Each family is a folder and a row of `architectures.py`."""
