"""DeBERTa-v2 and v3 (He et al., 2021 and 2023): BERT's layers, with scores between content and relative position."""
