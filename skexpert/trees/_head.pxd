# The heads that map a block's pooled responses to class scores: the forward and backward passes.
#
# A head's parameters are one vector, and a block's activations are stored layer after layer,
# starting with the responses.
#
# - A multilayer perceptron has `children` NULL. Its parameters are, per layer, the (n_out, n_in)
#   weights and then the biases.
# - A soft graph has `sizes` (n_splits, 2 * n_splits + n_leaves, n_classes). Its middle layer holds
#   each split's gate (the probability of its right child), then the probability of reaching each
#   split, and then each leaf. Its parameters are the splits' intercepts, and then the leaves'
#   (n_classes, n_leaves) scores.

from libc.string cimport memset

from skexpert._core.simd cimport pick, splat, vabs, vec
from skexpert.trees._pooling cimport multiply_block

cdef enum:
    MAX_GATE_LOGIT = 16


cdef inline vec _compute_sigmoid(vec x) noexcept nogil:
    """Return the logistic function of `x`, with an absolute error under 1e-6."""
    cdef vec one = splat(1), limit = splat(MAX_GATE_LOGIT), power, fraction
    cdef int i
    # exp(|x|) is the 16th power of a Taylor polynomial of exp(|x| / 16).
    fraction = pick(vabs(x), limit, limit, vabs(x)) * splat(1.0 / 16)
    power = one + fraction * splat(1.0 / 5)
    power = one + fraction * splat(1.0 / 4) * power
    power = one + fraction * splat(1.0 / 3) * power
    power = one + fraction * splat(1.0 / 2) * power
    power = one + fraction * power
    for i in range(4):
        power = power * power
    fraction = one / (one + power)
    return pick(x, splat(0), one - fraction, fraction)


cdef inline Py_ssize_t _get_node_index(Py_ssize_t node, Py_ssize_t n_splits) noexcept nogil:
    """Return the index of a split, or of the leaf `~node`, among the splits and then the leaves."""
    return node if node >= 0 else n_splits + ~node


cdef inline float* _compute_graph_forward(const Py_ssize_t[::1] sizes, const Py_ssize_t* children,
                                          const float* head, vec* responses) noexcept nogil:
    """Route a block through a soft graph; return the leaves' scores, weighted by their reach."""
    cdef Py_ssize_t n_splits = sizes[0], n_leaves = sizes[1] - 2 * sizes[0], split, left, right, i
    cdef vec* gates = responses + 2 * n_splits
    cdef vec* reach = gates + 2 * n_splits
    cdef vec* scores = gates + 2 * sizes[1]
    cdef vec gate, inflow
    memset(reach, 0, 2 * (n_splits + n_leaves) * sizeof(vec))
    reach[0] = reach[1] = splat(1)
    for split in range(n_splits):
        left = 2 * _get_node_index(children[2 * split], n_splits)
        right = 2 * _get_node_index(children[2 * split + 1], n_splits)
        for i in range(2):
            gate = _compute_sigmoid(responses[2 * split + i] + splat(head[split]))
            # Flushing small probabilities to zero prevents slow, subnormal numbers.
            inflow = pick(reach[2 * split + i], splat(1e-9), reach[2 * split + i], splat(0))
            gates[2 * split + i] = gate
            reach[2 * split + i] = inflow
            reach[left + i] += inflow * (splat(1) - gate)
            reach[right + i] += inflow * gate
    multiply_block(head + n_splits, n_leaves, 1, sizes[2], n_leaves, reach + 2 * n_splits, scores)
    return <float*>scores


cdef inline void _compute_graph_backward(const Py_ssize_t[::1] sizes, const Py_ssize_t* children,
                                         const float* head, const vec* responses, vec* deltas,
                                         vec* sums) noexcept nogil:
    """Propagate `deltas` through a soft graph, children first."""
    cdef Py_ssize_t n_splits = sizes[0], n_leaves = sizes[1] - 2 * sizes[0], split, left, right, i
    cdef const vec* gates = responses + 2 * n_splits
    cdef const vec* reach = gates + 2 * n_splits
    cdef vec* reach_deltas = deltas + 4 * n_splits
    cdef vec* score_deltas = deltas + 2 * (n_splits + sizes[1])
    cdef vec gate, difference
    _add_weight_gradients(sizes[2], n_leaves, score_deltas, reach + 2 * n_splits, sums + n_splits)
    multiply_block(head + n_splits, 1, n_leaves, n_leaves, sizes[2], score_deltas,
                   reach_deltas + 2 * n_splits)
    for split in range(n_splits - 1, -1, -1):
        left = 2 * _get_node_index(children[2 * split], n_splits)
        right = 2 * _get_node_index(children[2 * split + 1], n_splits)
        for i in range(2):
            gate = gates[2 * split + i]
            difference = reach_deltas[right + i] - reach_deltas[left + i]
            reach_deltas[2 * split + i] = reach_deltas[left + i] + gate * difference
            deltas[2 * split + i] = reach[2 * split + i] * gate * (splat(1) - gate) * difference
            sums[split] += deltas[2 * split + i]


cdef inline void _add_weight_gradients(Py_ssize_t n_out, Py_ssize_t n_in, const vec* deltas,
                                       const vec* x, vec* sums) noexcept nogil:
    """Add the outer products of a block's `deltas` and inputs `x` to the (n_out, n_in) `sums`."""
    cdef Py_ssize_t i, j
    cdef vec d0, d1
    for i in range(n_out):
        d0 = deltas[2 * i]
        d1 = deltas[2 * i + 1]
        for j in range(n_in):
            sums[i * n_in + j] += d0 * x[2 * j] + d1 * x[2 * j + 1]


cdef inline float* _compute_perceptron_forward(const Py_ssize_t[::1] sizes, const float* head,
                                               vec* x) noexcept nogil:
    """Compute a perceptron's activations after the responses `x`; return the last layer's."""
    cdef Py_ssize_t layer, i, n_in, n_out
    cdef Py_ssize_t n_layers = sizes.shape[0] - 1
    cdef vec value
    for layer in range(n_layers):
        n_in = sizes[layer]
        n_out = sizes[layer + 1]
        multiply_block(head, n_in, 1, n_out, n_in, x, x + 2 * n_in)
        head += n_out * n_in
        x += 2 * n_in
        # Add the biases, and apply the ReLU in hidden layers.
        for i in range(2 * n_out):
            value = x[i] + splat(head[i >> 1])
            x[i] = value if layer == n_layers - 1 else pick(value, splat(0), value, splat(0))
        head += n_out
    return <float*>x


cdef inline void _compute_perceptron_backward(const Py_ssize_t[::1] sizes, const float* head,
                                              const vec* x, vec* deltas, vec* sums) noexcept nogil:
    """Propagate `deltas` through a perceptron, last layer first."""
    cdef Py_ssize_t layer, n_in, n_out, i, unit = 0, offset = 0
    for layer in range(sizes.shape[0] - 1):
        unit += sizes[layer]
        offset += (sizes[layer] + 1) * sizes[layer + 1]
    for layer in range(sizes.shape[0] - 2, -1, -1):
        n_in = sizes[layer]
        n_out = sizes[layer + 1]
        offset -= (n_in + 1) * n_out
        _add_weight_gradients(n_out, n_in, deltas + 2 * unit, x + 2 * (unit - n_in), sums + offset)
        for i in range(n_out):
            sums[offset + n_out * n_in + i] += deltas[2 * (unit + i)] + deltas[2 * (unit + i) + 1]
        multiply_block(head + offset, 1, n_in, n_in, n_out, deltas + 2 * unit,
                       deltas + 2 * (unit - n_in))
        unit -= n_in
        if layer > 0:
            for i in range(2 * unit, 2 * (unit + n_in)):
                deltas[i] = pick(x[i], splat(0), deltas[i], splat(0))


cdef inline float* compute_head_forward(const Py_ssize_t[::1] sizes, const Py_ssize_t* children,
                                        const float* head, float* activations) noexcept nogil:
    """Compute the `activations` of the layers after the first; return the last, the scores."""
    if children == NULL:
        return _compute_perceptron_forward(sizes, head, <vec*>activations)
    return _compute_graph_forward(sizes, children, head, <vec*>activations)


cdef inline void compute_head_backward(const Py_ssize_t[::1] sizes, const Py_ssize_t* children,
                                       const float* head, const float* activations, float* deltas,
                                       vec* sums) noexcept nogil:
    """Propagate `deltas` from the scores to the responses; add the head's gradient to `sums`."""
    if children == NULL:
        _compute_perceptron_backward(sizes, head, <const vec*>activations, <vec*>deltas, sums)
    else:
        _compute_graph_backward(sizes, children, head, <const vec*>activations, <vec*>deltas, sums)


cdef inline const Py_ssize_t* get_children_pointer(
        const Py_ssize_t[:, ::1] children) noexcept nogil:
    """Return the address of a graph's (n_splits, 2) `children`, or NULL if they are None."""
    return NULL if children is None else &children[0, 0]
