"""Applying a fitted segmenter to one image, whatever its layout and size."""
