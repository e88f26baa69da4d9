"""DistilBERT (Sanh et al., 2019): BERT's encoder without token types, under other names and with its own pooler."""
