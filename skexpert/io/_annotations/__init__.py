"""Conversion between label images and the vector annotations of ImageJ and QuPath."""
