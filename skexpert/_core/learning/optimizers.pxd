# Adam (Kingma and Ba, 2015) for compiled code, with beta1 = 0.9 and beta2 = 0.99.
# `optimizers.py` has the NumPy version.

from libc.math cimport sqrt, sqrtf


cdef inline double compute_adam_bias_correction(Py_ssize_t step) noexcept nogil:
    """Return the factor of the learning rate at `step`, which counts from 1."""
    return sqrt(1 - 0.99 ** <double>step) / (1 - 0.9 ** <double>step)


cdef inline void update_adam_moments(float gradient, float* first_moment,
                                     float* second_moment) noexcept nogil:
    """Update one parameter's moving averages of the gradient and of its square."""
    first_moment[0] += <float>0.1 * (gradient - first_moment[0])
    second_moment[0] += <float>0.01 * (gradient * gradient - second_moment[0])


cdef inline float compute_adam_step(float learning_rate, float first_moment, float second_moment,
                                    float epsilon) noexcept nogil:
    """Return the amount to subtract from a parameter. `learning_rate` is bias-corrected."""
    return learning_rate * first_moment / (sqrtf(second_moment) + epsilon)


cdef inline void apply_adamw(Py_ssize_t n, float* parameters, const float* gradients,
                             float* first_moments, float* second_moments, float learning_rate,
                             float decay_factor) noexcept nogil:
    """Update `n` parameters and their moments in place by one AdamW step.

    `learning_rate` is bias-corrected. Weight decay multiplies each parameter by `decay_factor`.
    """
    cdef Py_ssize_t i
    for i in range(n):
        # The offset keeps the moments of dead units from becoming slow, subnormal numbers.
        update_adam_moments(gradients[i] + <float>1e-15, first_moments + i, second_moments + i)
        parameters[i] = parameters[i] * decay_factor - compute_adam_step(
            learning_rate, first_moments[i], second_moments[i], 1e-8)
