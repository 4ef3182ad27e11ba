"""Postprocessing of membrane probabilities: cleaning, and labeling of cells."""
