"""T5 (Raffel et al., 2020), with T5 1.1, Flan-T5 and mT5."""
