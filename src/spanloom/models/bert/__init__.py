"""BERT (Devlin et al., 2019), with RoBERTa, XLM-R and CamemBERT."""
