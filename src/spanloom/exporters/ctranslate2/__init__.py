"""The CTranslate2 format: writing a model, and running the result."""
