"""ALBERT (Lan et al., 2020): BERT with narrow embeddings, and layers that share their weights."""
