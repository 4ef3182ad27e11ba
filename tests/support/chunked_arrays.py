"""A mock of a file-backed array, which counts the reads of each chunk."""

import itertools
from collections import Counter

import numpy as np


class ReadCountingArray:
    """Returns ``values(region)``, or ``values[region]`` for an array; ``reads`` counts by chunk."""

    def __init__(self, values, chunks, shape=None, dtype=None):
        self._values = values if callable(values) else values.__getitem__
        self.shape = shape or values.shape
        self.dtype = np.dtype(dtype or values.dtype)
        self.ndim = len(self.shape)
        self.chunks = chunks
        self.reads = Counter()

    def __getitem__(self, region):
        region = (*region, *[slice(None)] * (self.ndim - len(region)))
        region = tuple(slice(*s.indices(n)) for s, n in zip(region, self.shape, strict=True))
        chunk_ranges = [
            range(s.start // c, -(-s.stop // c)) for s, c in zip(region, self.chunks, strict=True)
        ]
        self.reads.update(itertools.product(*chunk_ranges))
        return self._values(region)


def make_repeating_array(sample, shape, chunks):
    """Return a `ReadCountingArray` of ``shape`` that tiles ``sample`` periodically."""

    def read_values(region):
        axes = zip(region, sample.shape, strict=True)
        return sample[np.ix_(*(np.arange(s.start, s.stop) % n for s, n in axes))]

    return ReadCountingArray(read_values, chunks, shape, sample.dtype)
