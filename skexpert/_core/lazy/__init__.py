"""Lazy arrays: regions, tiled evaluation, block planning, Dask, storage and resampling."""
