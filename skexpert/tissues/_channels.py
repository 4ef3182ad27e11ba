"""The input channels of the forests.

The first stage uses the brain mask, the intensities and their posteriors. Later stages also use the
previous stage's votes, and the posteriors of Gaussians that are adapted to the patient with them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._core.memory import check_available_memory
from .._core.runtime.context import get_sample_name
from ._features import BYTES_PER_VALUE, MAX_VALUE, QUANTIZATION_LEVELS, QuantizedVolume
from ._mixtures import Mixtures, compute_posteriors, fit_adapted_mixtures, fit_mixtures
from ._scans import MEMORY_ADVICE, Scan
from ._training_data import TrainingData

#: The bytes per class and brain voxel of one scan's votes, posteriors and probabilities.
_BYTES_PER_VOTE = 32
#: The threads' scratch memory for growing trees and voting.
_SCRATCH_BYTES = 30 * 2**20


@dataclass(frozen=True)
class ChannelEncoder:
    """The conversion of a scan to integer channels.

    Attributes
    ----------
    centers, spans : ndarray of shape (n_intensities,)
        The intensities' robust ranges.
    gains : ndarray of shape (n_intensities,)
        The quantization levels per unit of each intensity.
    mixtures : Mixtures or None
    prior : ndarray of shape (n_tissues,)
    """

    centers: NDArray
    spans: NDArray
    gains: NDArray
    mixtures: Mixtures | None
    prior: NDArray

    def count_channels(self, n_stages: int) -> int:
        """Return the number of input channels of the last of ``n_stages`` stages."""
        n_posteriors = len(self.prior) if self.mixtures else 0
        first_stage_count = 1 + len(self.centers) + n_posteriors
        if n_stages == 1:
            return first_stage_count
        return first_stage_count + len(self.prior) + n_posteriors

    def encode_scans(
        self, scans: Sequence[Scan], n_stages: int, spacing: Sequence[float], n_threads: int
    ) -> list[QuantizedVolume]:
        """Return the first stage's channels, with those of later stages allocated."""
        n_channels = self.count_channels(n_stages)
        required_bytes = _SCRATCH_BYTES + sum(
            BYTES_PER_VALUE * n_channels * scan.mask.size + 8 * len(scan.intensities)
            for scan in scans
        )
        max_voxel_count = max(len(scan.intensities) for scan in scans)
        required_bytes += _BYTES_PER_VOTE * len(self.prior) * max_voxel_count
        subject = get_sample_name() if len(scans) == 1 else f"Training on {len(scans)} scans"
        check_available_memory(required_bytes, subject, MEMORY_ADVICE)
        volumes = []
        for scan in scans:
            volume = QuantizedVolume(scan.mask, n_channels, spacing)
            ones = np.ones((len(scan.intensities), 1), np.float32)
            volume.write_channels(0, ones, np.zeros(1), np.full(1, QUANTIZATION_LEVELS), n_threads)
            volume.write_channels(1, scan.intensities, self.centers, self.gains, n_threads)
            if self.mixtures:
                posteriors = compute_posteriors(self.mixtures, scan.intensities, n_threads)
                self._write_probabilities(volume, 1 + len(self.centers), posteriors, n_threads)
            volumes.append(volume)
        return volumes

    def write_context(
        self, volume: QuantizedVolume, scan: Scan, votes: NDArray, n_threads: int
    ) -> None:
        """Write to ``volume`` the channels that the next stage derives from ``votes``."""
        first_channel = self.count_channels(1)
        self._write_probabilities(volume, first_channel, votes, n_threads)
        if self.mixtures:
            bounds = self.centers - MAX_VALUE / self.gains, self.centers + MAX_VALUE / self.gains
            mixtures = fit_adapted_mixtures(scan.intensities, votes, self.spans, bounds)
            posteriors = compute_posteriors(mixtures, scan.intensities, n_threads)
            first_channel += len(self.prior)
            self._write_probabilities(volume, first_channel, posteriors, n_threads)

    def _write_probabilities(
        self, volume: QuantizedVolume, first_channel: int, probabilities: NDArray, n_threads: int
    ) -> None:
        """Write probabilities, centered so that the background equals the most frequent tissue."""
        centers = np.eye(len(self.prior))[self.prior.argmax()]
        gains = np.full(len(self.prior), QUANTIZATION_LEVELS)
        volume.write_channels(first_channel, probabilities, centers, gains, n_threads)


def fit_channel_encoder(
    data: TrainingData, n_components: int | None, rng: np.random.Generator
) -> ChannelEncoder:
    """Fit the mixtures, and choose gains that keep all but outliers within `MAX_VALUE`."""
    centers, spans = data.compute_channel_ranges()
    max_deviations = np.quantile(np.abs(data.intensities - centers), 0.999, axis=0)
    min_spans = 1.25 * max_deviations * QUANTIZATION_LEVELS / MAX_VALUE
    gains = QUANTIZATION_LEVELS / np.maximum(spans, min_spans)
    mixtures = None if n_components is None else fit_mixtures(data, n_components, rng)
    return ChannelEncoder(centers, spans, gains, mixtures, data.prior)
