"""Recovery of the thin sub-frames that each thick section of a stack averages."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from .._core.base import ImageTransformer
from .._core.finite_values import check_finite
from .._core.image import Image
from .._core.lazy.file_arrays import cache_image_reads, get_channel_array
from .._core.lazy.operations import BlockwiseArray, cache_array, drop_channel_axis
from .._core.lazy.regions import (
    Region,
    compute_even_cell_shape,
    divide_rounding_up,
    expand_region,
    get_region_shape,
)
from .._core.lazy.tiling import LazyArray, materialize_array
from .._core.normalization import compute_robust_range, normalize_image
from .._core.runtime.context import get_sample_name
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import defer_thread_count
from .._core.sklearn_compat import Interval, StrOptions
from ..features import get_channel_names
from ._flow import FLOW_CONSTRAINT, FlowMethod, split_into_flow_cells
from ._recovery import RecoveryConfig, recover_subframes

#: A block's maximum in-plane size in pixels, reduced for more than five sub-frames.
_MAX_BLOCK_SIZE = 640
#: A block's in-plane halo, in pixels.
_IN_PLANE_HALO = 64
#: A block's halo at each end of the section axis, in sections.
_SECTION_HALO = 3
#: The range of the limit on a block's depth without its halo, in sections.
_BLOCK_DEPTH_RANGE = (6, 24)
#: Within that range, the limit is the depth at which a block has this many unknowns.
_TARGET_UNKNOWNS = 2**24
#: The solver's memory that all channels share, in bytes per unknown.
_SHARED_BYTES_PER_UNKNOWN = 48
#: The solver's additional memory for each channel, in bytes per unknown.
_CHANNEL_BYTES_PER_UNKNOWN = 12


class SuperSlicingTransformer(ImageTransformer):
    """Recover the thin sub-frames that each thick section or long exposure averages.

    Each section is modeled as the mean of ``n_subframes`` sub-frames. These are found by least
    squares: they must average to the section, change little along the optical flow, and be smooth
    within the plane (Laptev et al., 2014). The flow is refined on the recovered sub-frames. Both
    smoothness terms are weighted locally, by how well the data satisfy them.

    Results are float32 in the input's units. They can overshoot its range at sharp changes.

    Parameters
    ----------
    n_subframes : int, default=3
        The number of sub-frames per section, at most 32.
    output : {"stack", "channels"}, default="stack"
        "stack" gives ``n_subframes`` times as many sections, with ``spacing`` and ``affine`` to
        match. "channels" keeps the stack's shape, so that its labels still match, and gives
        every channel of the first sub-frame, then of the second, and so on. Use "channels" before
        a segmenter in a pipeline.
    flow : {"dis", "sift", "tvl1"}, callable or None, default="dis"
        The optical flow method: see `skexpert.sections.optical_flow`. None assumes zero motion.
    n_refinements : int, default=4
        The number of times that flow and weights are re-estimated from the sub-frames.
    smoothness : float, default=0.01
        The weight of smoothness where the flow fits perfectly, against 1 for the match to the
        sections. Values above about 10 also remove noise, so that the sub-frames no longer average
        to the sections.
    spatial_weight : float, default=3.0
        The weight of in-plane smoothness, relative to smoothness along the flow. Lower
        values keep more of a clean video's fine texture; higher ones suit noisy sections.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels. All channels share one flow.
    spacing : sequence of 3 floats, optional
        The voxel size of plain arrays, sections first.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import SuperSlicingTransformer
    >>> stack = np.random.default_rng(0).random((4, 32, 32))
    >>> (fine,) = SuperSlicingTransformer(3, spacing=(60, 4, 4)).fit_transform([stack])
    >>> fine.shape, fine.spacing
    ((12, 32, 32), (20.0, 4.0, 4.0))
    """

    _spatial_dims = (3,)
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_subframes": [Interval(Integral, 1, 32, closed="both")],
        "output": [StrOptions({"stack", "channels"})],
        "flow": FLOW_CONSTRAINT,
        "n_refinements": [Interval(Integral, 0, None, closed="left")],
        "smoothness": [Interval(Real, 1e-6, 1e6, closed="both")],
        "spatial_weight": [Interval(Real, 0, 1e3, closed="both")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        n_subframes: int = 3,
        *,
        output: str = "stack",
        flow: FlowMethod = "dis",
        n_refinements: int = 4,
        smoothness: float = 0.01,
        spatial_weight: float = 3.0,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.n_subframes = n_subframes
        self.output = output
        self.flow = flow
        self.n_refinements = n_refinements
        self.smoothness = smoothness
        self.spatial_weight = spatial_weight
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def _output_kind(self) -> str:
        return "resampled" if self.output == "stack" else "image"

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Name the channels: ``subframe0_name`` and so on, or unchanged for a finer stack.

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
        names = get_channel_names(self.n_channels_in_, input_features)
        if self.output == "channels":
            names = [f"subframe{i}_{name}" for i in range(self.n_subframes) for name in names]
        return np.array(names, object)

    def _transform_image(self, image: Image) -> Image:
        self._check_params()
        n_subframes = int(self.n_subframes)
        image = cache_image_reads(image)
        weights = float(self.smoothness), float(self.spatial_weight)
        config = RecoveryConfig(n_subframes, self.flow, self.n_refinements, *weights)
        solver = _BlockSolver(image, config, self.output, defer_thread_count(self.n_jobs))
        data = solver.make_lazy_array()
        if self.output == "channels":
            return image.replace(data=data, channel_axis=-1, source=normalize_image(image).source)
        subframe_to_section = np.diag([1 / n_subframes, 1, 1, 1])
        subframe_to_section[0, 3] = 0.5 / n_subframes - 0.5
        return image.replace(
            data=data if image.channel_axis else drop_channel_axis(data),
            spacing=image.spacing and (image.spacing[0] / n_subframes, *image.spacing[1:]),
            affine=None if image.affine is None else image.affine @ subframe_to_section,
            time_axis=image.time_axis and image.time_axis.subdivide(n_subframes),
            source=None,
        )


class _BlockSolver:
    """Solves a stack in overlapping blocks, on a grid that depends only on its shape."""

    def __init__(
        self, image: Image, config: RecoveryConfig, output: str, get_n_threads: Callable[[], int]
    ) -> None:
        self.array = get_channel_array(image)
        self.sample_name = get_sample_name()
        self.config = config
        self.get_n_threads = get_n_threads
        n_subframes = config.n_subframes
        depth, height, width = image.spatial_shape
        max_block_size = int(_MAX_BLOCK_SIZE * min(5 / n_subframes, 1) ** 0.5)
        cells = split_into_flow_cells((height, width), config.flow, max_block_size, _IN_PLANE_HALO)
        n_unknowns = n_subframes * max(
            math.prod(get_region_shape(window)) for _, window, _ in cells
        )
        max_depth = int(
            np.clip(_TARGET_UNKNOWNS // n_unknowns - 2 * _SECTION_HALO, *_BLOCK_DEPTH_RANGE)
        )
        (block_depth,) = compute_even_cell_shape((depth,), (max_depth,))
        depth_factor = n_subframes if output == "stack" else 1
        self.depth_factor = depth_factor
        self.shape = (
            depth * depth_factor,
            height,
            width,
            image.n_channels * n_subframes // depth_factor,
        )
        self.block_shape = (block_depth * depth_factor, *get_region_shape(cells[0][0]))
        n_unknowns *= min(block_depth + 2 * _SECTION_HALO, depth)
        self.peak_bytes = n_unknowns * (
            _SHARED_BYTES_PER_UNKNOWN + _CHANNEL_BYTES_PER_UNKNOWN * image.n_channels
        )
        low, high = compute_robust_range(image)
        self.center = (low + high) / 2
        self.std = (high - low) / 6

    def make_lazy_array(self) -> LazyArray:
        """Return the result as a lazy array that solves each block when it is first read."""
        bytes_per_pixel = divide_rounding_up(self.peak_bytes, math.prod(self.block_shape))
        inputs = [(self.array, lambda region: self._get_input_region(region)[0])]
        return cache_array(
            BlockwiseArray(
                self._solve_block, self.shape, self.block_shape, bytes_per_pixel, np.float32, inputs
            )
        )

    def _get_input_region(self, region: Region) -> tuple[Region, Region]:
        """Return the input region of the blocks in ``region``, and their crop within it."""
        sections = slice(region[0].start // self.depth_factor, region[0].stop // self.depth_factor)
        return expand_region(
            (sections, *region[1:]),
            (_SECTION_HALO, _IN_PLANE_HALO, _IN_PLANE_HALO),
            self.array.shape[:-1],
        )

    def _solve_block(self, region: Region) -> NDArray:
        """Return the sub-frames of the block at output ``region``, in the input's units."""
        window, (z, y, x) = self._get_input_region(region)
        values = materialize_array(self.array, region=window)
        check_finite(values, self.sample_name)
        sections = values - self.center
        # Extreme outliers must not overflow float32 when they are squared twice.
        scale = np.maximum(self.std, np.abs(sections).max(axis=(0, 1, 2)) / 1e6)
        sections = np.divide(sections, scale, out=sections).astype(np.float32, order="C")
        with limit_opencv_threads(1):
            subframes = recover_subframes(sections, self.config, self.get_n_threads())
        subframes = subframes.reshape(len(subframes), len(sections), -1, *subframes.shape[2:])
        subframes = subframes[:, z, :, y, x]
        # From (channel, section, sub-frame, y, x) to the output's axis order.
        subframes = subframes.transpose(
            (1, 2, 3, 4, 0) if self.depth_factor > 1 else (1, 3, 4, 2, 0)
        )
        out = np.multiply(subframes, scale.astype(np.float32), order="C")
        out += self.center.astype(np.float32)
        return out.reshape(*get_region_shape(region), -1)
