"""The filters of the gist descriptor, applied in the frequency domain."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from .._core.runtime.threads import raise_if_cancelled

#: The center frequency of the finest scale, in cycles per pixel.
_FINEST_FREQUENCY = 0.3
#: The ratio between the center frequencies of consecutive scales.
_SCALE_RATIO = 1.85
#: Intensity and contrast variations below this frequency, in cycles per image, are removed.
_ILLUMINATION_FREQUENCY = 6
#: Added to the local contrast before dividing by it, in normalized intensity.
_CONTRAST_FLOOR = 0.04
#: A filter is truncated where its relative gain is below this (0.001 in energy).
_MIN_GAIN = 0.03
#: The minimum number of response samples per grid cell and axis, to resolve the pooling weights.
_MIN_SAMPLES_PER_CELL = 8


def compute_max_scale_count(size: int) -> int:
    """Return the number of scales whose wavelength is at most ``size`` pixels."""
    return 1 + int(math.log(_FINEST_FREQUENCY * size, _SCALE_RATIO))


class GistFilterBank:
    """Maps images (n, size, size) to descriptors (n, n_scales, n_orientations, grid, grid).

    Each filter passes a small window of the spectrum. The inverse FFT of that window alone is the
    subsampled response times a phase factor, which does not affect its energy.
    """

    def __init__(self, size: int, n_scales: int, n_orientations: int, grid: int) -> None:
        self._size = size
        self._padding = size // 8
        self._padded_size = size + 2 * self._padding
        frequencies = fft.fftshift(fft.fftfreq(self._padded_size))
        plane = frequencies + 1j * frequencies[:, np.newaxis]
        radii = np.abs(plane)
        angles = np.angle(plane)
        low_pass = 0.5 ** (fft.ifftshift(radii) * size / _ILLUMINATION_FREQUENCY) ** 2
        self._low_pass = low_pass[:, : self._padded_size // 2 + 1]
        angular_gains = []
        for direction in np.arange(n_orientations) * np.pi / n_orientations:
            angle_offset = (angles - direction + np.pi) % (2 * np.pi) - np.pi
            angular_gains.append(
                np.exp(-6 * np.pi * (angle_offset * n_orientations / 8) ** 2).astype(np.float32)
            )
        self._scales = []
        for scale in range(n_scales):
            raise_if_cancelled()
            radial_gain = np.exp(-3.5 * (radii * _SCALE_RATIO**scale / _FINEST_FREQUENCY - 1) ** 2)
            filters = radial_gain.astype(np.float32) * angular_gains
            index, gains = self._crop_passbands(filters, _MIN_SAMPLES_PER_CELL * grid)
            self._scales.append((index, gains, self._compute_cell_weights(index.shape[-1], grid)))

    def __call__(self, images: NDArray) -> NDArray:
        pad_width = [(0, 0), *[(self._padding, self._padding)] * 2]
        padded = np.pad(images.astype(np.float64), pad_width, mode="symmetric")
        high_pass = padded - self._apply_low_pass(padded)
        high_pass /= _CONTRAST_FLOOR + np.sqrt(np.abs(self._apply_low_pass(high_pass**2)))
        spectra = fft.fft2(high_pass.astype(np.float32), norm="forward").reshape(len(images), -1)
        energies = []
        for index, gains, weights in self._scales:
            raise_if_cancelled()
            windows = spectra.take(index, axis=1)
            windows *= gains
            responses = fft.ifft2(windows, norm="forward", overwrite_x=True)
            energies.append(weights @ (responses.real**2 + responses.imag**2) @ weights.T)
        return np.sqrt(np.sqrt(np.stack(energies, axis=1)))

    def _apply_low_pass(self, padded: NDArray) -> NDArray:
        return fft.irfft2(fft.rfft2(padded) * self._low_pass, padded.shape[1:])

    def _crop_passbands(self, filters: NDArray, min_size: int) -> tuple[NDArray, NDArray]:
        """Crop a square window around the passband of each of the zero-centered ``filters``.

        Return the windows' flat indices into an unshifted spectrum, and their gains.
        """
        passbands = filters >= _MIN_GAIN * filters.max(axis=(1, 2), keepdims=True)
        spans = np.array(
            [[np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (1, 0)] for mask in passbands]
        )
        passband_size = int(np.ptp(spans, axis=2).max()) + 1
        window_size = min(fft.next_fast_len(max(passband_size, min_size)), self._padded_size)
        starts = np.clip(
            (spans.sum(axis=2) + 1 - window_size) // 2, 0, self._padded_size - window_size
        )
        flat_indices = fft.fftshift(np.arange(self._padded_size**2).reshape(self._padded_size, -1))
        regions = [np.s_[row : row + window_size, col : col + window_size] for row, col in starts]
        gains = [gain[region] for gain, region in zip(filters, regions, strict=True)]
        return np.array([flat_indices[region] for region in regions]), np.array(gains)

    def _compute_cell_weights(self, n_samples: int, grid: int) -> NDArray:
        """Return triangular pooling weights, (grid, n_samples), that exclude the padding."""
        step = self._padded_size / n_samples / self._size
        positions = np.arange(n_samples) * step + (0.5 - self._padding) / self._size
        coverage = np.clip((0.5 - np.abs(positions - 0.5)) / step + 0.5, 0, 1)
        offsets = positions * grid - (np.arange(grid)[:, np.newaxis] + 0.5)
        weights = np.maximum(1 - np.abs(offsets), 0) * coverage
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
