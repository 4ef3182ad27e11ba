"""Labeling and measuring the objects of stored images."""
