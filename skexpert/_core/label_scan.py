"""Loading of label images of any size, in one pass and in bounded memory."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .labels import SparseLabels
from .lazy.dask_arrays import is_lazy
from .lazy.file_arrays import ensure_channel_axis, iter_array_blocks
from .lazy.tiling import materialize_array
from .runtime.context import get_sample_name
from .validation import check_label_values, find_label_values

#: Lazy label images with more pixels than this in total are not loaded as dense arrays.
_MAX_LOADED = 2**25
#: More labeled pixels than this are subsampled. No fit uses nearly as many.
_MAX_KEPT = 2**23
#: The number of pixels of each class that are exempt from subsampling.
_MIN_KEPT_PER_CLASS = 256
#: The number of classes that have this exemption.
_MAX_EXEMPT_CLASSES = 1024


class _PixelBatch(NamedTuple):
    """Labeled pixels, each with the number of halvings of the sampling rate that it survives."""

    indices: NDArray
    values: NDArray
    priorities: NDArray

    def subsample(self, min_priority: int) -> _PixelBatch:
        is_kept = self.priorities >= min_priority
        return _PixelBatch(*(array[is_kept] for array in self))


def load_labels(labels: Sequence[Any], unlabeled: int | None) -> list[Any]:
    """Return each label image as a NumPy array or, if it is large, as `SparseLabels`."""
    lazy_labels = [y for y in labels if not isinstance(y, SparseLabels) and is_lazy(y)]
    if sum(math.prod(y.shape) for y in lazy_labels) > _MAX_LOADED:
        return _load_sparse_labels(labels, unlabeled)
    results = []
    for i, label in enumerate(labels):
        if not isinstance(label, np.ndarray | SparseLabels):
            name = get_sample_name(i, "y")
            array = ensure_channel_axis(label, len(label.shape), name)
            label = materialize_array(array)[..., 0]
            check_label_values(label, name)
        if isinstance(label, np.ndarray) and _is_large_and_sparse(label, unlabeled):
            (label,) = _load_sparse_labels([label], unlabeled)
        results.append(label)
    return results


def _is_large_and_sparse(label: NDArray, unlabeled: int | None) -> bool:
    if unlabeled is None or label.size <= _MAX_LOADED:
        return False
    blocks = iter_array_blocks(label)
    labeled_count = sum(np.count_nonzero(block != unlabeled) for _, block in blocks)
    return bool(labeled_count <= min(label.size // 32, _MAX_KEPT))


def _load_sparse_labels(labels: Sequence[Any], unlabeled: int | None) -> list[SparseLabels]:
    """Collect the labeled pixels, and halve the sampling rate whenever they exceed `_MAX_KEPT`."""
    batches: list[list[_PixelBatch]] = [[] for _ in labels]
    exempt_counts: Counter[Any] = Counter()
    rng = np.random.default_rng(0)
    halving_count = 0
    kept_count = 0
    for i, label in enumerate(labels):
        name = get_sample_name(i, "y")
        for region, block in iter_array_blocks(label, name):
            flat = block.ravel()
            labeled = (
                np.arange(len(flat)) if unlabeled is None else np.flatnonzero(flat != unlabeled)
            )
            if not len(labeled):
                continue
            values = flat[labeled]
            check_label_values(values, name)
            priorities = _sample_priorities(values, exempt_counts, rng)
            batch = _PixelBatch(labeled, values, priorities).subsample(halving_count)
            points = np.unravel_index(batch.indices, block.shape[:-1])
            points = tuple(p + part.start for p, part in zip(points, region, strict=True))
            batches[i].append(batch._replace(indices=np.ravel_multi_index(points, label.shape)))
            kept_count += len(batch.indices)
            while kept_count > _MAX_KEPT and halving_count < 32:
                halving_count += 1
                batches = [[b.subsample(halving_count) for b in sample] for sample in batches]
                kept_count = sum(len(b.indices) for sample in batches for b in sample)
    fill_value = -1 if unlabeled is None else unlabeled
    results = []
    for label, sample in zip(labels, batches, strict=True):
        dtype = label.dtype.newbyteorder("=")
        indices = np.concatenate([np.empty(0, np.intp), *(batch.indices for batch in sample)])
        values = np.concatenate([np.empty(0, dtype), *(batch.values for batch in sample)])
        sparse = SparseLabels(tuple(label.shape), indices, values, fill_value, halving_count > 0)
        results.append(sparse.select(np.argsort(indices, kind="stable")))
    return results


def _sample_priorities(
    values: NDArray, exempt_counts: Counter[Any], rng: np.random.Generator
) -> NDArray:
    """Return geometric priorities, maximal for each class's first pixels. Update the counts."""
    priorities = (-np.log2(1 - rng.random(len(values), np.float32))).astype(np.uint8)
    for value in find_label_values(values).tolist():
        missing_count = _MIN_KEPT_PER_CLASS - exempt_counts[value]
        if missing_count > 0 and len(exempt_counts) <= _MAX_EXEMPT_CLASSES:
            exempt = np.flatnonzero(values == value)[:missing_count]
            priorities[exempt] = 255
            exempt_counts[value] += len(exempt)
    return priorities
