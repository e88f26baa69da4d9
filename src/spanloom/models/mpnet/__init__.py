"""MPNet (Song et al., 2020): RoBERTa, with T5's relative bias in every layer."""
