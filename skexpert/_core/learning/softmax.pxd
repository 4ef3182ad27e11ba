# The softmax for compiled code. `softmax.py` has the NumPy version.

from libc.math cimport expf, logf


cdef inline float compute_softmax(const float* scores, Py_ssize_t n_classes, Py_ssize_t stride,
                                  float min_log_ratio, bint flush_to_zero,
                                  float* out) noexcept nogil:
    """Write the softmax of `scores` to `out`, and return their log-sum-exp.

    Both arrays hold `n_classes` values, `stride` floats apart, and may be the same array.
    To avoid slow subnormal numbers, a score below `max(scores) + min_log_ratio` is clipped to
    that bound or, with `flush_to_zero`, gets probability 0.
    """
    cdef Py_ssize_t c
    cdef float score
    cdef float max_score = scores[0]
    cdef float total = 0
    for c in range(1, n_classes):
        max_score = max(max_score, scores[c * stride])
    for c in range(n_classes):
        score = scores[c * stride]
        if score == max_score:
            out[c * stride] = 1
        elif flush_to_zero and score < <double>max_score + min_log_ratio:
            out[c * stride] = 0
        else:
            out[c * stride] = expf(max(score - max_score, min_log_ratio))
        total += out[c * stride]
    for c in range(n_classes):
        out[c * stride] /= total
    return logf(total) + max_score
