"""NumPy's functions for symbolic tensors, under their NumPy names where they have one."""

from collections.abc import Sequence

import numpy as np

from ._graph import Index, Operand, Tensor


def exp(values: Tensor) -> Tensor:
    return values.apply("Exp")


def log(values: Tensor) -> Tensor:
    return values.apply("Log")


def sqrt(values: Tensor) -> Tensor:
    return values.apply("Sqrt")


def square(values: Tensor) -> Tensor:
    return values * values


def minimum(left: Tensor, right: Operand) -> Tensor:
    return left.apply("Min", right)


def maximum(left: Tensor, right: Operand) -> Tensor:
    return left.apply("Max", right)


def ptp(values: Tensor, axis: Sequence[int] | None = None) -> Tensor:
    return values.max(axis) - values.min(axis)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """Select elementwise. A constant takes the dtype of the other operand, if that is a tensor."""
    operands = (if_true, if_false)
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Tensor)), None)
    tensors = [condition.graph.convert_to_tensor(operand, dtype) for operand in operands]
    return condition.apply("Where", *tensors, dtype=tensors[0].dtype)


def arange(stop: Tensor) -> Tensor:
    return stop.graph.convert_to_tensor(0, stop.dtype).apply("Range", stop, 1)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0].apply("Concat", *tensors[1:], axis=axis)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    return concatenate([tensor[None] for tensor in tensors])


def full_like(tensor: Tensor, value: Operand) -> Tensor:
    shape = tensor.apply("Shape", dtype=np.int64)
    return tensor.graph.convert_to_tensor(value, tensor.dtype).apply("Expand", shape)


def find_extremes(values: Tensor, count: Index, largest: bool) -> list[Tensor]:
    """Return the ``count`` extreme values of the last axis, sorted stably, and their indices."""
    graph = values.graph
    inputs = [values, graph.build_vector([count])]
    return graph.add_node("TopK", inputs, [values.dtype, np.int64], largest=int(largest))


def sort(vector: Tensor) -> Tensor:
    return find_extremes(vector, vector.get_length(), largest=False)[0]


def argsort(vector: Tensor) -> Tensor:
    return find_extremes(vector, vector.get_length(), largest=False)[1]


def lexsort(keys: Sequence[Tensor]) -> Tensor:
    """Return the indices that sort by the last of ``keys``, then by the one before, and so on."""
    order = argsort(keys[0])
    for key in keys[1:]:
        order = order[argsort(key[order])]
    return order


def count_smaller(values: Tensor, queries: Tensor) -> Tensor:
    """Return the number of ``values`` that are less than each of ``queries``, by one joint sort."""
    query_count = queries.get_length()
    order = argsort(concatenate([queries, values]))
    counts = (order >= query_count).astype(np.int64).cumsum()
    return counts[argsort(order)[:query_count]]


def compute_quantiles(vector: Tensor, fractions: Sequence[float]) -> Tensor:
    """Return the linearly interpolated quantiles of a float64 ``vector``."""
    ordered = sort(vector)
    last_index = vector.get_length() - 1
    positions = last_index.astype(np.float64) * fractions
    indices = positions.astype(np.int64)
    lower = ordered[indices]
    upper = ordered[minimum(indices + 1, last_index)]
    return lower + (positions - indices.astype(np.float64)) * (upper - lower)


def compute_weighted_quantile(vector: Tensor, fraction: float, weights: Tensor) -> Tensor:
    """Return NumPy's quantile with ``method="inverted_cdf"``."""
    order = argsort(vector)
    cumulative_weights = weights[order].cumsum()
    return vector[order[(cumulative_weights / cumulative_weights[-1] < fraction).sum()]]


def compute_masked_median(vector: Tensor, mask: Tensor) -> Tensor:
    """Return the median of ``vector[mask]``, or the maximum of ``vector`` if that is empty."""
    ordered = sort(where(mask, vector, vector.max()))
    count = mask.sum()
    return (ordered[maximum(count - 1, 0) // 2] + ordered[count // 2]) / 2


def reflect_indices(indices: Tensor, length: Tensor) -> Tensor:
    """Map any ``indices`` into ``range(length)`` by symmetric padding."""
    indices = indices % (2 * length)
    return minimum(indices, 2 * length - 1 - indices)
