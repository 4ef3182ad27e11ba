"""Each pixel's features, concatenated with those of corresponding pixels in adjacent sections."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._core.base import ImageTransformer, rollback_on_error
from .._core.feature_pipelines import compute_feature_image, fit_feature_references, fit_features
from .._core.image import Image
from .._core.lazy.file_arrays import cache_image_reads
from .._core.lazy.operations import get_bytes_per_pixel, get_halo
from .._core.lazy.regions import (
    Region,
    add_halos,
    compute_bounding_box,
    convert_to_local,
    expand_region,
    get_region_shape,
    get_working_memory,
    intersect_regions,
)
from .._core.lazy.tiling import Dependency, LazyArray
from .._core.normalization import Normalize, fit_intensity_reference, normalize_image
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import (
    defer_thread_count,
    map_in_threads,
    raise_if_cancelled,
    set_default_n_jobs,
)
from .._core.sklearn_compat import HasMethods
from .._core.typing import Array, Samples
from ..features import get_channel_names
from ._bilinear import sample_bilinear
from ._cache import LRUCache
from ._flow import FLOW_CONSTRAINT, FlowMethod, match_sections, split_into_flow_cells
from ._warp import compute_sampled_region

#: The displacement in pixels that tiles are planned for. Longer ones read a larger region.
_EXPECTED_DISPLACEMENT = 32
#: The peak memory of estimating one flow, in bytes per pixel.
_FLOW_BYTES_PER_PIXEL = 110
#: The size of a cached flow and its mask, in bytes per pixel.
_CACHED_BYTES_PER_PIXEL = 9

#: A flow, and the mask of pixels that have a corresponding pixel.
type MaskedFlow = tuple[NDArray, NDArray]


class NeighborSectionFeatures(ImageTransformer):
    """Concatenate each pixel's features with those of corresponding pixels in adjacent sections.

    A structure that is blurred in one section is often distinct in the next, but displaced.
    Optical flow estimates the displacement, and the features are interpolated bilinearly.

    The channels are the section's own features, the previous section's, then the next one's. A
    pixel without a correspondence repeats its own features: at either end of the stack, and where
    the flow ends outside the neighbor or on a constant patch in it.

    Parameters
    ----------
    features : transformer, Pipeline or list of them, optional
        The per-pixel features. A list is concatenated along the channels. None uses the
        normalized intensities.
    flow : {"dis", "sift", "tvl1"}, callable or None, default="dis"
        The optical flow method, run on the intensities: see `skexpert.sections.optical_flow`.
        None uses the neighbors without warping.
    normalize : "auto", "robust", (low, high) or None, default="auto"
        How to scale the intensities. A range or None overrides that of ``features``.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    spacing : sequence of 3 floats, optional
        The voxel size of plain arrays, sections first.
    n_jobs : int, optional
        The number of threads, also for ``features`` that set none. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    features_ : list of transformers
        The fitted copies of ``features``.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import NeighborSectionFeatures
    >>> stack = np.random.default_rng(0).random((4, 32, 32))
    >>> NeighborSectionFeatures().fit_transform([stack])[0].shape
    (4, 32, 32, 3)
    """

    _spatial_dims = (3,)
    _learns_normalization = True
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "features": [HasMethods(["fit", "transform"]), list, tuple, None],
        "flow": FLOW_CONSTRAINT,
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        features: BaseEstimator | Sequence[BaseEstimator] | None = None,
        flow: FlowMethod = "dis",
        *,
        normalize: Normalize = "auto",
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.features = features
        self.flow = flow
        self.normalize = normalize
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples | None = None) -> Self:
        """Validate the stacks and fit ``features``.

        Parameters
        ----------
        X : sequence of arrays or Images
            One stack per sample, sections first.
        y : sequence of label images, optional
            Passed to ``features``.

        Returns
        -------
        self
            The fitted transformer.
        """
        images = self._check_fit_images(X)
        with set_default_n_jobs(self.n_jobs):
            self.features_ = fit_features(self.features, images, y)
            self.intensity_reference_ = fit_intensity_reference(images, self.normalize)
            self.feature_references_ = [self.intensity_reference_]
            if self.features_:
                self.feature_references_ = fit_feature_references(
                    self.features_, images, self.normalize
                )
        return self

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Name the channels: ``name`` for each feature, then ``previous_name`` and ``next_name``.

        Parameters
        ----------
        input_features : sequence of str, optional
            The names of the input's channels.

        Returns
        -------
        ndarray of str
            One name per output channel.
        """
        check_is_fitted(self)
        names = [
            name
            for transformer in self.features_
            for name in transformer.get_feature_names_out(input_features)
        ] or get_channel_names(self.n_channels_in_, input_features)
        return np.array(
            [f"{prefix}{name}" for prefix in ("", "previous_", "next_") for name in names], object
        )

    def _transform_image(self, image: Image) -> Image:
        image = cache_image_reads(image)
        intensities = normalize_image(image, self.normalize, self.intensity_reference_)
        with set_default_n_jobs(self.n_jobs):
            features = compute_feature_image(
                self.features_, image, self.normalize, self.feature_references_
            ).data
        reader = _NeighborReader(
            features, intensities.source, self.flow, defer_thread_count(self.n_jobs)
        )
        in_plane_halo = 0 if self.flow is None else _EXPECTED_DISPLACEMENT
        n_channels = features.shape[-1]
        halo = (1, in_plane_halo, in_plane_halo)
        inputs: list[Dependency] = [
            (features, lambda region: expand_region(region, halo, image.spatial_shape)[0])
        ]
        if self.flow is not None:
            inputs.append((intensities.source, reader.get_flow_input_region))
        data = LazyArray(
            reader.read,
            (*image.spatial_shape, 3 * n_channels),
            add_halos(halo, get_halo(features)),
            get_bytes_per_pixel(features) + 20 * n_channels + 36,
            inputs=inputs,
            reserved_bytes=0 if self.flow is None else reader.reserved_bytes,
            chunk_shape=None if self.flow is None else (1, *get_region_shape(reader.cells[0][0])),
        )
        return intensities.replace(data=data)


class _NeighborReader:
    """Computes regions of the output, caching the flows and features that the next one shares."""

    def __init__(
        self, features: Array, source: Array, flow: FlowMethod, get_n_threads: Callable[[], int]
    ) -> None:
        self.features = features
        self.source = source
        self.flow = flow
        self.get_n_threads = get_n_threads
        self.depth = features.shape[0]
        self.section_shape = features.shape[1:3]
        self.cells = split_into_flow_cells(self.section_shape, flow)
        cell_bytes = _CACHED_BYTES_PER_PIXEL * int(np.prod(get_region_shape(self.cells[0][0])))
        # With few channels, tiles are large and share few flows, so a smaller cache suffices.
        cache_bytes = get_working_memory() / (4 if features.shape[-1] > 4 else 16)
        capacity = int(cache_bytes / cell_bytes)
        window_pixels = max(math.prod(get_region_shape(window)) for _, window, _ in self.cells)
        flow_bytes = _FLOW_BYTES_PER_PIXEL * window_pixels
        n_flows = 2 * self.depth * len(self.cells)
        flows_within_budget = int(get_working_memory() / 4 / flow_bytes)
        self.max_concurrent_flows = max(min(get_n_threads(), flows_within_budget), 2)
        self.reserved_bytes = (
            min(capacity, n_flows) * cell_bytes + self.max_concurrent_flows * flow_bytes
        )
        self.flow_cache: LRUCache[tuple[int, int, int], MaskedFlow] = LRUCache(capacity)
        self.feature_cache: tuple[Region, dict[int, NDArray]] = ((slice(0, 0), slice(0, 0)), {})

    def get_flow_input_region(self, region: Region) -> Region:
        """Return the region of the intensities from which the flows in ``region`` are estimated."""
        input_windows = [
            window
            for cell, window, _ in self.cells
            if min(get_region_shape(intersect_regions(cell, region[1:]))) > 0
        ]
        return (
            *expand_region(region[:1], (1,), (self.depth,))[0],
            *compute_bounding_box(input_windows),
        )

    def read(self, region: Region) -> NDArray:
        """Return the features of each section in ``region`` and of its two neighbors."""
        sections = range(region[0].start, region[0].stop)
        area = region[1:]
        pairs = [
            (z, neighbor)
            for z in sections
            for neighbor in (z - 1, z + 1)
            if 0 <= neighbor < self.depth
        ]
        matches = {} if self.flow is None else self._assemble_flows(pairs, area)
        sampled_regions = [
            area,
            *(
                compute_sampled_region(flow, area, self.section_shape)
                for flow, _ in matches.values()
            ),
        ]
        feature_region, planes = self._read_section_features(
            range(max(sections[0] - 1, 0), min(sections[-1] + 2, self.depth)),
            compute_bounding_box(sampled_regions),
        )
        crop = convert_to_local(area, feature_region)
        out = np.empty((*get_region_shape(region), 3, self.features.shape[-1]), np.float32)
        for z, result in zip(sections, out, strict=True):
            raise_if_cancelled()
            own_features = planes[z][crop]
            result[:, :, 0] = own_features
            for neighbor_output, neighbor in ((result[:, :, 1], z - 1), (result[:, :, 2], z + 1)):
                if (z, neighbor) in matches:
                    flow, has_target = matches[z, neighbor]
                    sample_bilinear(
                        planes[neighbor],
                        flow,
                        crop[0].start,
                        crop[1].start,
                        neighbor_output,
                        self.get_n_threads(),
                    )
                    unmatched = np.nonzero(~has_target)
                    neighbor_output[unmatched] = own_features[unmatched]
                else:
                    neighbor_output[...] = (
                        planes[neighbor][crop] if neighbor in planes else own_features
                    )
        return out.reshape(*get_region_shape(region), -1)

    def _assemble_flows(
        self, pairs: list[tuple[int, int]], area: Region
    ) -> dict[tuple[int, int], MaskedFlow]:
        """Return each pair's flow and mask in ``area``, assembled from the cached cells."""
        overlaps = {
            cell_index: intersect_regions(cell[0], area)
            for cell_index, cell in enumerate(self.cells)
        }
        keys = [
            (*pair, cell_index)
            for cell_index in overlaps
            if min(get_region_shape(overlaps[cell_index])) > 0
            for pair in pairs
        ]
        shape = get_region_shape(area)
        matches = {
            pair: (np.empty((*shape, 2), np.float32), np.empty(shape, bool)) for pair in pairs
        }
        cell_flows = self.flow_cache.get_or_compute(keys, self._match_cells)
        for (z, neighbor, cell_index), masked_flow in zip(keys, cell_flows, strict=True):
            source = convert_to_local(overlaps[cell_index], self.cells[cell_index][0])
            target = convert_to_local(overlaps[cell_index], area)
            for assembled, cell_values in zip(matches[z, neighbor], masked_flow, strict=True):
                assembled[target] = cell_values[source]
        return matches

    def _match_cells(self, keys: list[tuple[int, int, int]]) -> list[MaskedFlow]:
        """Estimate the flow for each key of (fixed section, moving section, cell index)."""

        def match_cell(key: tuple[int, int, int]) -> MaskedFlow:
            _, window, crop = self.cells[key[2]]
            fixed, moving = (np.asarray(self.source[(slice(z, z + 1), *window)]) for z in key[:2])
            flow, has_target, _ = match_sections(fixed[0], moving[0], self.flow)
            return flow[crop].copy(), has_target[crop].copy()

        # A user's callable need not be thread-safe.
        n_threads = (
            1 if callable(self.flow) else min(self.get_n_threads(), self.max_concurrent_flows)
        )
        with limit_opencv_threads(1):
            return map_in_threads(match_cell, keys, n_threads)

    def _read_section_features(
        self, sections: range, area: Region
    ) -> tuple[Region, dict[int, NDArray]]:
        """Return a 2-D region that contains ``area``, and the features of ``sections`` in it."""
        feature_region, cached = self.feature_cache
        planes = {z: cached[z] for z in sections if z in cached}
        if sections[0] not in planes or intersect_regions(area, feature_region) != area:
            feature_region = area
            planes = {}
        start = sections[0] + len(planes)
        if start < sections.stop:
            block = np.ascontiguousarray(
                self.features[(slice(start, sections.stop), *feature_region)]
            )
            planes.update(enumerate(block, start))
        self.feature_cache = feature_region, {z: planes[z].copy() for z in sections[-2:]}
        return feature_region, planes
