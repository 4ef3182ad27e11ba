"""A linear head on per-pixel features, which corrects a fitted segmenter's probabilities."""
