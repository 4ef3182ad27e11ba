"""Checks that lazy arrays are not loaded, and give the same results as arrays in memory."""

from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context

from .._core.image import Image
from .._core.lazy.dask_arrays import is_dask, wrap_in_dask
from ._fixture import EstimatorFixture, assert_outputs_equal

#: A ``working_memory`` that splits a long sample into several blocks.
_WORKING_MEMORY_MIB = 0.1
#: By the number of spatial axes, a shape of 2**30 pixels.
_LARGE_SHAPES = {2: (2**15, 2**15), 3: (256, 2048, 2048)}


class _PeriodicArray:
    """A chunked array that tiles ``sample`` to ``shape``, and fails after ``max_reads`` values."""

    def __init__(
        self, sample: NDArray, shape: tuple[int, ...] = (), max_reads: float = np.inf
    ) -> None:
        self._sample = sample
        self._remaining_reads = max_reads
        self.shape = (*shape, *sample.shape[len(shape) :])
        self.dtype = sample.dtype
        self.ndim = sample.ndim
        self.chunks = tuple(min(n // 2 + 1, 64) for n in self.shape)

    def __getitem__(self, index: Any) -> NDArray:
        axes = zip(np.indices(self.shape, sparse=True), self._sample.shape, strict=True)
        sample_indices = tuple(np.broadcast_to(i % period, self.shape)[index] for i, period in axes)
        self._remaining_reads -= sample_indices[0].size
        assert self._remaining_reads >= 0, "A lazy sample is read before its result is computed."
        return self._sample[sample_indices]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self[()], dtype)


def _require_dask() -> None:
    """Skip the check if Dask is not installed."""
    if find_spec("dask") is None:
        raise SkipTest("Lazy arrays need the extra 'volumes'.")


def check_lazy_independence(name: str, estimator: Any) -> None:
    """Dask arrays and file-backed arrays give the same results as arrays in memory."""
    _require_dask()
    fixture = EstimatorFixture(estimator, shapes=[(5, 17, 131), (3, 23, 19)])
    model = fixture.fit()
    expected = fixture.compute_outputs(model)
    X, y = (
        [_PeriodicArray(first), wrap_in_dask(_PeriodicArray(second))]
        for first, second in (fixture.X, fixture.y)
    )
    assert_outputs_equal(
        fixture.compute_outputs(fixture.fit(X, y)), expected, "whether fit's samples are in memory"
    )
    with config_context(working_memory=_WORKING_MEMORY_MIB):
        actual = fixture.compute_outputs(model, X)
    assert_outputs_equal(
        actual, expected, "whether it is in memory", fixture.traits.block_tolerance
    )


def check_stays_lazy(name: str, estimator: Any) -> None:
    """A sample of 2**30 pixels gives a Dask array, after at most 2**26 values are read."""
    _require_dask()
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    for method in fixture.methods:
        (result,) = getattr(model, method)(
            [_PeriodicArray(fixture.X[0], _LARGE_SHAPES[fixture.n_dims], 2**26)]
        )
        data = result.data if isinstance(result, Image) else result
        assert is_dask(data), f"Given a lazy sample, {name}.{method} must return a Dask array."
