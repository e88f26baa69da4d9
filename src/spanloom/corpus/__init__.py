"""Pre-training corpora: raw text is tokenized once into shards, which are then read by random access."""
