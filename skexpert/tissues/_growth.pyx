"""Growth of one tree of context features by information gain."""

import numpy as np
from scipy.special import xlogy

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, uint64_t

from .._core.simd cimport LANES, cloned, pick, splat, vec
from ._context cimport Feature, View, Voxel, evaluate_feature, partition_voxels, unpack_view

cdef enum:
    N_THRESHOLDS = 16
    MAX_SUBSAMPLE = 512  # the voxels of a node on which its candidate splits are compared

cdef struct Task:
    Py_ssize_t node, start, n, depth


cdef cloned _count_above(const float* values, const int32_t* labels, Py_ssize_t n,
                         const float* thresholds, float* counts) noexcept nogil:
    """Add to `counts[class, t]` the number of values above `thresholds[t]`."""
    cdef Py_ssize_t i, part
    cdef vec* row
    for i in range(n):
        row = <vec*>(counts + labels[i] * N_THRESHOLDS)
        for part in range(N_THRESHOLDS // LANES):
            row[part] = row[part] + pick(
                splat(values[i]), (<const vec*>thresholds)[part], splat(1), splat(0))


cdef class TreeGrower:
    """A tree that grows incrementally, so that the caller can check for cancellation.

    `views` are results of `make_view`. `voxels` has rows of (z, y, x, row), sorted by view,
    and is reordered. `labels[row]` is the index of a class, and `view_indices[row]` of a view.
    """

    cdef object arrays  # keeps the views' buffers alive
    cdef View* views
    cdef Task* tasks
    cdef const Feature[::1] features
    cdef const int32_t[::1] labels, view_indices
    cdef const double[::1] n_log_n
    cdef int32_t[:, ::1] voxels, scratch
    cdef int32_t[::1] class_counts, node_features, node_children
    cdef float[::1] values, above_counts, node_thresholds
    cdef float[:, ::1] leaves
    cdef Py_ssize_t n_tasks, n_nodes, n_leaves, max_depth, min_leaf, n_candidates
    cdef uint64_t rng_state

    def __cinit__(self, views, features, voxels, labels, view_indices, Py_ssize_t n_classes,
                  Py_ssize_t max_depth, Py_ssize_t min_leaf, Py_ssize_t n_candidates,
                  uint64_t seed):
        cdef Py_ssize_t i, n = len(voxels)
        self.arrays = list(views)
        self.features = features
        self.rng_state = seed
        self.voxels = voxels
        self.labels = labels
        self.view_indices = view_indices
        self.max_depth = min(max_depth, n)
        self.min_leaf = min_leaf
        self.n_candidates = n_candidates
        self.views = <View*>PyMem_Malloc(len(views) * sizeof(View))
        self.tasks = <Task*>PyMem_Malloc((self.max_depth + 1) * sizeof(Task))
        if not (self.views and self.tasks):
            raise MemoryError
        for i in range(len(views)):
            self.views[i] = unpack_view(views[i])
        self.scratch = np.empty_like(voxels)
        self.values = np.empty(n, np.float32)
        self.class_counts = np.empty(n_classes, np.int32)
        self.above_counts = np.empty(n_classes * N_THRESHOLDS, np.float32)
        self.n_log_n = xlogy(np.arange(MAX_SUBSAMPLE + 1), np.arange(MAX_SUBSAMPLE + 1))
        self.node_features, self.node_children = np.empty((2, 2 * n), np.int32)
        self.node_thresholds = np.zeros(2 * n, np.float32)
        self.leaves = np.zeros((n, n_classes), np.float32)
        self.tasks[0] = Task(0, 0, n, 0)
        self.n_tasks = self.n_nodes = 1

    def __dealloc__(self):
        PyMem_Free(self.views)
        PyMem_Free(self.tasks)

    def grow(self, Py_ssize_t budget):
        """Grow for about `budget` feature evaluations, and return whether the tree is complete."""
        with nogil:
            while self.n_tasks and budget > 0:
                self.n_tasks -= 1
                budget -= self._process_node(self.tasks[self.n_tasks])
        return self.n_tasks == 0

    def get_tree(self):
        """Return each node's feature, threshold and child, and each leaf's class distribution.

        Voxels above the threshold go to `child + 1`. A leaf's feature is -1, and its child is
        its row in the distributions.
        """
        return (np.array(self.node_features[:self.n_nodes]),
                np.array(self.node_thresholds[:self.n_nodes]),
                np.array(self.node_children[:self.n_nodes]), np.array(self.leaves[:self.n_leaves]))

    cdef Py_ssize_t _sample_index(self, Py_ssize_t n) noexcept nogil:
        # Knuth's linear congruential generator, of which only the high bits are good.
        self.rng_state = self.rng_state * 6364136223846793005ULL + 1442695040888963407ULL
        return (self.rng_state >> 32) * <uint64_t>n >> 32

    cdef Py_ssize_t _process_node(self, Task task) noexcept nogil:
        """Make a node a split or a leaf, and return the number of feature evaluations."""
        cdef Voxel* voxels = <Voxel*>&self.voxels[task.start, 0]
        cdef Py_ssize_t k, n_left, evaluation_count = task.n
        self.node_features[task.node] = -1
        if task.depth < self.max_depth and task.n >= 2 * self.min_leaf:
            evaluation_count += self._find_split(task.node, voxels, task.n)
        if self.node_features[task.node] < 0:
            self._count_classes(voxels, task.n)
            for k in range(self.class_counts.shape[0]):
                self.leaves[self.n_leaves, k] = <float>self.class_counts[k] / task.n
            self.node_children[task.node] = self.n_leaves
            self.n_leaves += 1
            return evaluation_count
        self._evaluate_feature(self.node_features[task.node], voxels, task.n)
        n_left = partition_voxels(voxels, task.n, &self.values[0], self.node_thresholds[task.node],
                                  <Voxel*>&self.scratch[0, 0])
        self.node_children[task.node] = self.n_nodes
        self.tasks[self.n_tasks] = Task(
            self.n_nodes + 1, task.start + n_left, task.n - n_left, task.depth + 1)
        self.tasks[self.n_tasks + 1] = Task(self.n_nodes, task.start, n_left, task.depth + 1)
        self.n_tasks += 2
        self.n_nodes += 2
        return evaluation_count

    cdef Py_ssize_t _count_classes(self, const Voxel* voxels, Py_ssize_t n) noexcept nogil:
        """Count the voxels of each class, and return the most frequent class."""
        cdef Py_ssize_t i, majority = 0
        self.class_counts[:] = 0
        for i in range(n):
            self.class_counts[self.labels[voxels[i].row]] += 1
        for i in range(self.class_counts.shape[0]):
            if self.class_counts[i] > self.class_counts[majority]:
                majority = i
        return majority

    cdef void _evaluate_feature(self, Py_ssize_t feature, const Voxel* voxels,
                                Py_ssize_t n) noexcept nogil:
        cdef Py_ssize_t view, start = 0, stop = 0
        while start < n:
            view = self.view_indices[voxels[start].row]
            while stop < n and self.view_indices[voxels[stop].row] == view:
                stop += 1
            evaluate_feature(&self.features[feature], self.views + view, voxels + start,
                             stop - start, &self.values[start])
            start = stop

    cdef Py_ssize_t _find_split(self, Py_ssize_t node, const Voxel* voxels,
                                Py_ssize_t n) noexcept nogil:
        """Give the node the best random split, if any reduces entropy; return the evaluations."""
        cdef Voxel subsample[MAX_SUBSAMPLE]
        cdef int32_t labels[MAX_SUBSAMPLE]
        cdef Py_ssize_t pairs[N_THRESHOLDS][2]
        cdef float thresholds[N_THRESHOLDS]
        cdef Py_ssize_t i, t, feature, majority, m = min(n, MAX_SUBSAMPLE)
        cdef double cost, best
        for i in range(m):
            subsample[i] = voxels[i * n // m]
            labels[i] = self.labels[subsample[i].row]
        majority = self._count_classes(subsample, m)
        if self.class_counts[majority] == m:
            return 0
        # Thresholds lie halfway between two voxels of different classes.
        for t in range(N_THRESHOLDS):
            pairs[t][0] = self._sample_index(m)
            i = self._sample_index(m)
            while labels[i] == labels[pairs[t][0]]:
                i = i + 1 if i + 1 < m else 0
            pairs[t][1] = i
        best = self.n_log_n[m] - 1e-6
        for i in range(self.class_counts.shape[0]):
            best -= self.n_log_n[self.class_counts[i]]
        for _ in range(self.n_candidates):
            feature = self._sample_index(self.features.shape[0])
            self._evaluate_feature(feature, subsample, m)
            for t in range(N_THRESHOLDS):
                thresholds[t] = (self.values[pairs[t][0]] + self.values[pairs[t][1]]) / 2
            self.above_counts[:] = 0
            _count_above(&self.values[0], labels, m, thresholds, &self.above_counts[0])
            for t in range(N_THRESHOLDS):
                cost = self._compute_cost(t, m)
                if 0 <= cost < best:
                    best = cost
                    self.node_features[node] = feature
                    self.node_thresholds[node] = thresholds[t]
        return self.n_candidates * (m + N_THRESHOLDS)

    cdef inline double _compute_cost(self, Py_ssize_t t, Py_ssize_t m) noexcept nogil:
        """Return the children's entropies times their sizes, or -1 if one is too small."""
        cdef Py_ssize_t k, count, n_right = 0
        cdef double cost = 0
        for k in range(self.class_counts.shape[0]):
            count = <Py_ssize_t>self.above_counts[k * N_THRESHOLDS + t]
            n_right += count
            cost -= self.n_log_n[count] + self.n_log_n[self.class_counts[k] - count]
        if min(n_right, m - n_right) < self.min_leaf:
            return -1
        return max(cost + self.n_log_n[n_right] + self.n_log_n[m - n_right], 0)
