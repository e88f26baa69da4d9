"""BERT (Devlin et al., 2019), with RoBERTa and XLM-R."""
