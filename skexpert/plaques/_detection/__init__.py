"""Plaque detection in volumes, without labels."""
