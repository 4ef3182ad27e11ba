"""Estimating each image's gain and offset independently of its content."""
