"""Sums over all pairs of differently ranked samples, without listing the pairs."""


def sum_weaker_partners(const double[:] strengths, const Py_ssize_t[:] levels, double margin,
                        const double[:] values, double[::1] tree, double[:] out):
    """Write to out[i] the sum of values[j] over the j of a lower level than i for which
    strengths[i] - strengths[j] < margin.

    Requires strengths in descending order, 0 <= levels < len(tree), and a tree of zeros. It
    becomes a Fenwick tree over the levels of the samples that are within the margin so far.
    """
    cdef Py_ssize_t i, j = 0, node, n = strengths.shape[0]
    cdef double total
    with nogil:
        for i in range(n):
            while j < n and strengths[i] - strengths[j] < margin:
                node = levels[j] + 1
                while node < tree.shape[0]:
                    tree[node] += values[j]
                    node += node & -node
                j += 1
            total = 0
            node = levels[i]
            while node:
                total += tree[node]
                node &= node - 1
            out[i] = total
