"""ModernBERT (Warner et al., 2024), with mmBERT and Ettin: rotary positions, and mostly local attention."""
