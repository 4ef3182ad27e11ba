"""Type aliases and protocols for the arrays and inputs that the packages exchange."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike


class Array(Protocol):
    """A sliceable array, in memory or lazy: NumPy, Dask, Zarr, h5py or `LazyArray`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


#: ``X`` or ``y`` of an image estimator: a sequence of arrays or Images, or one stacked array.
type Samples = Iterable[Array | ArrayLike] | Array

#: The values that a ``random_state`` parameter accepts.
type RandomStateLike = int | np.random.RandomState | None
