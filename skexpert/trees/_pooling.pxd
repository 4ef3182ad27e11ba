# Max-pooling of a kernel's response over transformations: the forward and backward passes.
#
# Samples are processed in blocks of BLOCK_SIZE, stored as (n_coefs, BLOCK_SIZE). One vector
# instruction then serves several samples, and no sample's result depends on the others in its
# block. `_space.KernelSpace` defines view, pose, reflection and part.

from libc.string cimport memcpy, memset

from skexpert._core.simd cimport LANES, pick, splat, vabs, vec

cdef enum:
    BLOCK_SIZE = 2 * LANES  # samples
    KERNEL_GROUP_SIZE = 4  # kernels whose partial sums are held at once

cdef struct SpaceView:
    Py_ssize_t n_coefs, n_views, n_poses, n_reflections
    Py_ssize_t part_starts[9]
    const float* signs
    # The pose operator, in CSR format.
    const int* indptr
    const int* indices
    const float* data

cdef struct PreconditionerView:
    Py_ssize_t n_factors
    Py_ssize_t sizes[4]
    const float* forward[4]
    const float* backward[4]


cdef inline SpaceView get_space_view(kernel_space) except *:
    """Return pointers into the arrays of `kernel_space`, which must outlive the result."""
    cdef SpaceView view
    cdef const float[:, ::1] signs = kernel_space.signs
    cdef const int[::1] indptr = kernel_space.pose_operator.indptr
    cdef const int[::1] indices = kernel_space.pose_operator.indices
    cdef const float[::1] data = kernel_space.pose_operator.data
    view.n_coefs = kernel_space.n_coefs
    view.n_views = kernel_space.n_views
    view.n_poses = kernel_space.n_poses
    view.n_reflections = signs.shape[0]
    for i in range(view.n_reflections + 1):
        view.part_starts[i] = kernel_space.part_starts[i]
    view.signs = &signs[0, 0]
    view.indptr = &indptr[0]
    view.indices = &indices[0]
    view.data = &data[0]
    return view


cdef inline PreconditionerView get_preconditioner_view(preconditioner) except *:
    """Return pointers into the arrays of `preconditioner`, which must outlive the result."""
    cdef PreconditionerView view
    cdef const float[:, ::1] matrix
    view.n_factors = len(preconditioner.factors)
    for i in range(view.n_factors):
        matrix = preconditioner.factors[i]
        view.sizes[i] = matrix.shape[0]
        view.backward[i] = &matrix[0, 0]
        matrix = preconditioner.transposes[i]
        view.forward[i] = &matrix[0, 0]
    return view


cdef inline Py_ssize_t get_pooling_scratch_size(const SpaceView* space) noexcept nogil:
    """Return the number of floats that `max_pool_forward` needs as `scratch`."""
    return space.n_reflections * KERNEL_GROUP_SIZE * space.n_poses * BLOCK_SIZE


cdef inline float* align_to_cache_line(float* buffer) noexcept nogil:
    """Advance `buffer` by up to 15 floats to a cache line: loads that span two are slower."""
    return <float*>((<size_t>buffer + 63) & ~(<size_t>63))


cdef inline void axpy(Py_ssize_t n, float a, const float* x, float* y) noexcept nogil:
    """Add `a * x` to `y`, as BLAS's routine of this name does."""
    cdef Py_ssize_t i
    for i in range(n // LANES):
        (<vec*>y)[i] += splat(a) * (<const vec*>x)[i]
    for i in range(n - n % LANES, n):
        y[i] += a * x[i]


cdef inline float sum_lanes(vec a) noexcept nogil:
    """Return the sum of the lanes of `a`."""
    cdef Py_ssize_t i
    cdef float result = 0
    for i in range(LANES):
        result += (<float*>&a)[i]
    return result


cdef inline void multiply_block(const float* matrix, Py_ssize_t row_stride,
                                Py_ssize_t column_stride, Py_ssize_t n_rows, Py_ssize_t n_columns,
                                const vec* x, vec* out) noexcept nogil:
    """Set the block `out` to the strided (n_rows, n_columns) `matrix` times the block `x`."""
    cdef Py_ssize_t row = 0, j
    cdef const float* entry
    cdef vec a0, a1, b0, b1, c0, c1, d0, d1, x0, x1, weight
    # Four rows (a to d) at a time, each with two vectors of samples, fit in the registers.
    while row + 4 <= n_rows:
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0)
        entry = matrix + row * row_stride
        for j in range(n_columns):
            x0, x1 = x[2 * j], x[2 * j + 1]
            weight = splat(entry[0])
            a0 += weight * x0
            a1 += weight * x1
            weight = splat(entry[row_stride])
            b0 += weight * x0
            b1 += weight * x1
            weight = splat(entry[2 * row_stride])
            c0 += weight * x0
            c1 += weight * x1
            weight = splat(entry[3 * row_stride])
            d0 += weight * x0
            d1 += weight * x1
            entry += column_stride
        out[0], out[1], out[2], out[3] = a0, a1, b0, b1
        out[4], out[5], out[6], out[7] = c0, c1, d0, d1
        out += 8
        row += 4
    while row < n_rows:
        a0 = a1 = splat(0)
        for j in range(n_columns):
            weight = splat(matrix[row * row_stride + j * column_stride])
            a0 += weight * x[2 * j]
            a1 += weight * x[2 * j + 1]
        out[0], out[1] = a0, a1
        out += 2
        row += 1


cdef inline void pack_block(const float* rows, const Py_ssize_t* row_indices, Py_ssize_t n,
                            Py_ssize_t width, float* block) noexcept nogil:
    """Copy the first `min(n, BLOCK_SIZE)` indexed rows to `block`; the last fills unused lanes."""
    cdef Py_ssize_t lane, j
    cdef const float* row
    for lane in range(BLOCK_SIZE):
        row = rows + row_indices[min(lane, n - 1)] * width
        for j in range(width):
            block[j * BLOCK_SIZE + lane] = row[j]


cdef inline void _apply_butterflies(vec* sums, const int n, const int stride) noexcept nogil:
    """Apply one stage of an in-place Walsh-Hadamard transform of length `n`."""
    cdef int i
    if stride < n:
        for i in range(n):
            if not i & stride:
                sums[i], sums[i + stride] = sums[i] + sums[i + stride], sums[i] - sums[i + stride]


cdef inline void _update_maximum(const int n_reflections, const vec* partial_sums,
                                 Py_ssize_t stride, Py_ssize_t n_poses, Py_ssize_t first_pose,
                                 vec* response, vec* argmax_code) noexcept nogil:
    """Update `response`, and `argmax_code` unless NULL, over all poses and reflections.

    The responses under the reflections are the Walsh-Hadamard transform of the partial sums.
    """
    cdef vec sums[8]
    cdef vec maximum = response[0], value, candidate_code
    cdef Py_ssize_t pose
    cdef int i
    for pose in range(n_poses):
        for i in range(n_reflections):
            sums[i] = partial_sums[i * stride + 2 * pose]
        _apply_butterflies(sums, n_reflections, 4)
        _apply_butterflies(sums, n_reflections, 2)
        if argmax_code == NULL and n_reflections > 1:
            for i in range(n_reflections // 2):
                value = sums[2 * i] + vabs(sums[2 * i + 1])
                maximum = pick(value, maximum, value, maximum)
        else:
            _apply_butterflies(sums, n_reflections, 1)
            for i in range(n_reflections):
                if argmax_code != NULL:
                    candidate_code = splat((first_pose + pose) * 8 + i)
                    argmax_code[0] = pick(sums[i], maximum, candidate_code, argmax_code[0])
                maximum = pick(sums[i], maximum, sums[i], maximum)
    response[0] = maximum


cdef inline void max_pool_forward(const SpaceView* space, const float* kernels,
                                  Py_ssize_t n_kernels, const float* block, float* scratch,
                                  float* responses, float* argmax_codes) noexcept nogil:
    """Write the (n_kernels, BLOCK_SIZE) pooled `responses` and, unless NULL, `argmax_codes`.

    `kernels` is (n_kernels, n_poses, n_coefs) and `block` is (n_views, n_coefs, BLOCK_SIZE).
    A transformation's code is (view * n_poses + pose) * 8 + reflection.
    """
    cdef Py_ssize_t view, group, start, count, part, i, first_pose
    cdef Py_ssize_t stride = 2 * KERNEL_GROUP_SIZE * space.n_poses
    cdef const vec* partial_sums
    cdef vec* response
    cdef vec* argmax_code = NULL
    for i in range(2 * n_kernels):
        (<vec*>responses)[i] = splat(-3e38)
    if argmax_codes != NULL:
        memset(argmax_codes, 0, n_kernels * BLOCK_SIZE * sizeof(float))
    for view in range(space.n_views):
        first_pose = view * space.n_poses
        for group in range((n_kernels + KERNEL_GROUP_SIZE - 1) // KERNEL_GROUP_SIZE):
            start = group * KERNEL_GROUP_SIZE
            count = min(<Py_ssize_t>KERNEL_GROUP_SIZE, n_kernels - start)
            for part in range(space.n_reflections):
                multiply_block(kernels + start * space.n_poses * space.n_coefs
                               + space.part_starts[part], space.n_coefs, 1, count * space.n_poses,
                               space.part_starts[part + 1] - space.part_starts[part],
                               <const vec*>(block
                               + (view * space.n_coefs + space.part_starts[part]) * BLOCK_SIZE),
                               <vec*>scratch + part * stride)
            for i in range(2 * count):
                partial_sums = <const vec*>scratch + (i >> 1) * 2 * space.n_poses + (i & 1)
                response = <vec*>responses + 2 * start + i
                if argmax_codes != NULL:
                    argmax_code = <vec*>argmax_codes + 2 * start + i
                # Literal counts let the compiler keep the transform in registers.
                if space.n_reflections == 4:
                    _update_maximum(4, partial_sums, stride, space.n_poses, first_pose, response,
                                    argmax_code)
                elif space.n_reflections == 8:
                    _update_maximum(8, partial_sums, stride, space.n_poses, first_pose, response,
                                    argmax_code)
                elif space.n_reflections == 2:
                    _update_maximum(2, partial_sums, stride, space.n_poses, first_pose, response,
                                    argmax_code)
                else:
                    _update_maximum(1, partial_sums, stride, space.n_poses, first_pose, response,
                                    argmax_code)


cdef inline void max_pool_backward(const SpaceView* space, const float* row, float argmax_code,
                                   float weight, float* gradient) noexcept nogil:
    """Add `weight` times the sample `row` to a kernel's `gradient`, at the argmax's pose."""
    cdef unsigned int code = <unsigned int>argmax_code
    cdef unsigned int pose = code >> 3
    cdef unsigned int view = 0
    cdef Py_ssize_t i, n = space.n_coefs
    cdef const float* signs = space.signs + (code & 7) * n
    if space.n_views > 1:
        view = pose // <unsigned int>space.n_poses
        pose -= view * space.n_poses
    row += view * n
    gradient += pose * n
    for i in range(n // LANES):
        (<vec*>gradient)[i] += splat(weight) * (<const vec*>signs)[i] * (<const vec*>row)[i]
    for i in range(n - n % LANES, n):
        gradient[i] += weight * signs[i] * row[i]


cdef inline void _apply_kronecker_product(const PreconditionerView* preconditioner, bint forward,
                                          Py_ssize_t n, float* values,
                                          float* scratch) noexcept nogil:
    """Multiply `values` in place by each factor. Each step moves the first axis to the end."""
    cdef Py_ssize_t axis, size, remaining_size, i, j
    cdef const float* matrix
    for axis in range(preconditioner.n_factors):
        size = preconditioner.sizes[axis]
        remaining_size = n // size
        matrix = preconditioner.forward[axis] if forward else preconditioner.backward[axis]
        memcpy(scratch, values, n * sizeof(float))
        memset(values, 0, n * sizeof(float))
        for i in range(size):
            for j in range(remaining_size):
                axpy(size, scratch[i * remaining_size + j], matrix + i * size, values + j * size)


cdef inline void expand_point(const SpaceView* space, const PreconditionerView* preconditioner,
                              float* values, float* scratch, float* kernel) noexcept nogil:
    """Convert the point `values` to coefficients in place, and write each pose to `kernel`."""
    cdef Py_ssize_t row, i
    cdef float value
    _apply_kronecker_product(preconditioner, True, space.n_coefs, values, scratch)
    for row in range(space.n_poses * space.n_coefs):
        value = 0
        for i in range(space.indptr[row], space.indptr[row + 1]):
            value += space.data[i] * values[space.indices[i]]
        kernel[row] = value


cdef inline void contract_gradient(const SpaceView* space, const PreconditionerView* preconditioner,
                                   const float* kernel, float* scratch,
                                   float* values) noexcept nogil:
    """Map the gradient `kernel` to a point's, in `values`: the adjoint of `expand_point`."""
    cdef Py_ssize_t row, i
    memset(values, 0, space.n_coefs * sizeof(float))
    for row in range(space.n_poses * space.n_coefs):
        if kernel[row] != 0:
            for i in range(space.indptr[row], space.indptr[row + 1]):
                values[space.indices[i]] += space.data[i] * kernel[row]
    _apply_kronecker_product(preconditioner, False, space.n_coefs, values, scratch)
