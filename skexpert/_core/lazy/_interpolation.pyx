"""Weighted sums of taps along one axis, in one pass over the output."""

ctypedef fused real:
    float
    double
    long double


def interpolate_taps(
    const real[:, :, ::1] block,
    const Py_ssize_t[:, ::1] taps,
    const real[:, ::1] weights,
    real[:, :, ::1] out,
):
    """Set ``out[:, j]`` to the sum of ``weights[k, j] * block[:, taps[k, j]]`` over ``k``.

    The weights of a pixel sum to 1. Summing differences from the first tap keeps constant regions,
    such as padding, at exactly their value.
    """
    cdef Py_ssize_t i, j, k, index
    cdef Py_ssize_t length = out.shape[2]
    cdef const real* nearest
    cdef const real* other
    cdef real* target
    cdef real weight
    with nogil:
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                nearest = &block[i, taps[0, j], 0]
                target = &out[i, j, 0]
                for index in range(length):
                    target[index] = nearest[index]
                for k in range(1, taps.shape[0]):
                    other = &block[i, taps[k, j], 0]
                    weight = weights[k, j]
                    for index in range(length):
                        target[index] += (other[index] - nearest[index]) * weight
