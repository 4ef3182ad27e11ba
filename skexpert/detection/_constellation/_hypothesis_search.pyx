"""Branch and bound over the ways to give a constellation's parts distinct regions.

A *pattern* has bit p set if part p is visible; its lowest bit is the landmark. A hypothesis scores
its pattern's constant, plus each visible part's gain, minus half its shape's squared Mahalanobis
distance. That distance only grows as parts are assigned, so a partial hypothesis can at best end
with the distance it has and the highest gains that are left.
"""

import numpy as np

from libc.math cimport INFINITY, exp

cdef enum:
    MAX_PARTS = 10
    MAX_CANDIDATES = 64
    #: One search ends after this many steps, some 0.1 s, with the best that it has found.
    MAX_STEPS = 4000000


cdef struct Option:
    int region
    double gain
    double[3] deviation  # from the part's mean, in the landmark's frame


cdef struct SearchState:
    int n_parts
    const double* constants
    const double* whiteners
    # For the current landmark:
    Option[MAX_PARTS][MAX_CANDIDATES] options
    int[MAX_PARTS] n_options
    double[MAX_PARTS] best_gain
    double[2 << MAX_PARTS] upper_bounds  # at (1 << next part) | pattern so far
    # The partial hypothesis:
    int[MAX_PARTS] chosen
    double[3 * MAX_PARTS] deviations
    # The best hypotheses so far, in no order:
    double* scores
    int* kept_regions
    Py_ssize_t n_kept, worst, steps
    double margin, min_score


cdef inline double _squared_norm(
    const double* rows, Py_ssize_t length, const double* start, const double* deviation
) noexcept nogil:
    """Return the squared norm of start + rows @ deviation, for lower triangular rows."""
    cdef double a = start[0] + rows[0] * deviation[0]
    cdef double b = start[1] + rows[length] * deviation[0] + rows[length + 1] * deviation[1]
    rows += 2 * length
    cdef double c = (
        start[2] + rows[0] * deviation[0] + rows[1] * deviation[1] + rows[2] * deviation[2]
    )
    return a * a + b * b + c * c


cdef void _keep_hypothesis(SearchState* s, double score) noexcept nogil:
    """Replace the worst kept hypothesis by the current one, and raise the pruning threshold."""
    cdef Py_ssize_t i
    s.steps += s.n_kept // 16
    s.scores[s.worst] = score
    for i in range(s.n_parts):
        s.kept_regions[s.worst * s.n_parts + i] = s.chosen[i]
    for i in range(s.n_kept):
        if s.scores[i] < s.scores[s.worst]:
            s.worst = i
    s.min_score = max(s.min_score, score - s.margin, s.scores[s.worst])


cdef double _tabulate_bounds(SearchState* s, int part, int pattern) noexcept nogil:
    """Tabulate an upper bound on what the parts from ``part`` on, and the constant, can add."""
    cdef double value
    s.steps += 1
    if part == s.n_parts:
        value = s.constants[pattern]
    else:
        value = _tabulate_bounds(s, part + 1, pattern)
        if s.n_options[part]:
            value = max(value, s.best_gain[part] + _tabulate_bounds(s, part + 1, pattern | 1 << part))
    s.upper_bounds[1 << part | pattern] = value
    return value


cdef void _extend_hypothesis(SearchState* s, int part, int pattern, double score) noexcept nogil:
    """Recursively assign each option, or occlusion, to ``part`` and the parts after it."""
    cdef int i, k, new_pattern = pattern | 1 << part, length = 3 * s.n_parts
    cdef double[3] start
    cdef double upper_bound, extended
    cdef const double* rows
    cdef Option* option
    cdef bint is_taken
    if score + s.upper_bounds[1 << part | pattern] <= s.min_score or s.steps > MAX_STEPS:
        return
    if part == s.n_parts:
        _keep_hypothesis(s, score + s.constants[pattern])
        return
    s.steps += 1 + s.n_options[part]
    if s.n_options[part]:
        rows = s.whiteners + new_pattern * 3 * length
        upper_bound = s.upper_bounds[2 << part | new_pattern]
        for k in range(3):
            start[k] = 0
            for i in range(3 * part):
                start[k] += rows[k * length + i] * s.deviations[i]
        for k in range(s.n_options[part]):
            option = &s.options[part][k]
            extended = score + option.gain
            extended -= _squared_norm(rows + 3 * part, length, start, option.deviation) / 2
            if extended + upper_bound <= s.min_score:
                continue
            is_taken = False
            for i in range(part):
                is_taken |= s.chosen[i] == option.region
            if not is_taken:
                s.chosen[part] = option.region
                for i in range(3):
                    s.deviations[3 * part + i] = option.deviation[i]
                _extend_hypothesis(s, part + 1, new_pattern, extended)
        s.chosen[part] = -1
    _extend_hypothesis(s, part + 1, pattern, score)


cdef void _list_options(
    SearchState* s, int landmark, int part, const double* locations, const int* candidates,
    const double* gains, Py_ssize_t n, const double* mean, double gate,
) noexcept nogil:
    """List the candidates that lie within the gate of where the landmark expects a part."""
    cdef int length = 3 * s.n_parts
    cdef const double* rows = s.whiteners + (1 << landmark | 1 << part) * 3 * length + 3 * part
    cdef const double* origin = locations + 3 * s.chosen[landmark]
    cdef const double* location
    cdef double inverse_radius = exp(-origin[2])
    cdef double[3] zero = [0, 0, 0]
    cdef Option* option
    cdef Py_ssize_t k
    s.n_options[part] = 0
    s.best_gain[part] = -INFINITY
    for k in range(n):
        if gains[k] == -INFINITY or candidates[k] == s.chosen[landmark]:
            continue
        location = locations + 3 * candidates[k]
        option = &s.options[part][s.n_options[part]]
        option.deviation[0] = (location[0] - origin[0]) * inverse_radius - mean[0]
        option.deviation[1] = (location[1] - origin[1]) * inverse_radius - mean[1]
        option.deviation[2] = location[2] - origin[2] - mean[2]
        if _squared_norm(rows, length, zero, option.deviation) <= gate:
            # The density of clutter is inversely proportional to its squared radius.
            option.region = candidates[k]
            option.gain = gains[k] + 2 * (location[2] - origin[2])
            s.best_gain[part] = max(s.best_gain[part], option.gain)
            s.n_options[part] += 1


def search_hypotheses(
    const double[:, :, ::1] locations, const int[:, :, ::1] candidates,
    const double[:, :, ::1] gains, const double[:, :, ::1] means,
    const double[:, :, ::1] whiteners, const double[::1] constants,
    double gate, double margin, Py_ssize_t n_kept,
):
    """Return each image's ``n_kept`` best hypotheses, as scores and each part's region or -1.

    They come in no order. Those more than ``margin`` below the best may be missing, and an
    unused entry scores minus infinity.

    Parameters
    ----------
    locations : (n_images, n_regions, 3)
        y, x and log radius.
    candidates, gains : (n_images, n_parts <= 10, n_candidates <= 64)
        The regions that each part may take, and what that adds: minus infinity for none.
    means : (n_parts, n_parts, 3)
        Each part's location in each landmark's frame.
    whiteners : (2 ** n_parts, 3, 3 * n_parts)
        Per pattern, its last part's rows of the inverse Cholesky factor of its covariance; zero in
        the columns of the landmark and of hidden parts.
    constants : (2 ** n_parts,)
    gate : float
        The largest squared Mahalanobis distance of a part, given the landmark alone.
    """
    cdef Py_ssize_t image, k, n_images = gains.shape[0], n = gains.shape[2]
    cdef int landmark, part, n_parts = gains.shape[1]
    if n_parts > MAX_PARTS or n > MAX_CANDIDATES:
        raise ValueError(f"Cannot search {n_parts} parts with {n} candidates each.")
    cdef double[:, ::1] scores = np.full((n_images, n_kept), -np.inf)
    cdef int[:, :, ::1] kept_regions = np.full((n_images, n_kept, n_parts), -1, np.intc)
    cdef SearchState s
    s.n_parts = n_parts
    s.n_kept = n_kept
    s.margin = margin
    s.constants = &constants[0]
    s.whiteners = &whiteners[0, 0, 0]
    with nogil:
        for image in range(n_images):
            s.scores = &scores[image, 0]
            s.kept_regions = &kept_regions[image, 0, 0]
            s.worst = 0
            s.steps = 0
            s.min_score = -INFINITY
            for part in range(n_parts):
                s.chosen[part] = -1
            for k in range(3 * n_parts):
                s.deviations[k] = 0
            _keep_hypothesis(&s, constants[0])
            for landmark in range(n_parts):
                for k in range(n):
                    if gains[image, landmark, k] == -INFINITY:
                        continue
                    s.chosen[landmark] = candidates[image, landmark, k]
                    for part in range(landmark + 1, n_parts):
                        _list_options(
                            &s, landmark, part, &locations[image, 0, 0],
                            &candidates[image, part, 0], &gains[image, part, 0], n,
                            &means[landmark, part, 0], gate,
                        )
                    _tabulate_bounds(&s, landmark + 1, 1 << landmark)
                    _extend_hypothesis(
                        &s, landmark + 1, 1 << landmark, gains[image, landmark, k]
                    )
                s.chosen[landmark] = -1
    return np.asarray(scores), np.asarray(kept_regions)
