"""ELECTRA (Clark et al., 2020): BERT's layers, above embeddings that may have another width."""
