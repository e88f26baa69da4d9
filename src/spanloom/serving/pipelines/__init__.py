"""The tasks of the Inference API, which `transformers` calls pipelines: their parameters and their replies."""
