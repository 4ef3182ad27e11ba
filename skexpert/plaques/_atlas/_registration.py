"""Registration of whole brains to an atlas."""

import os
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_memory

from ..._core.base import COMMON_CONSTRAINTS, ImageTransformer, map_samples
from ..._core.exceptions import SampleError
from ..._core.image import Image, Spacing
from ..._core.lazy.regions import Region
from ..._core.runtime.context import get_sample_name, use_sample_names
from ..._core.runtime.threads import get_thread_count
from ..._core.sklearn_compat import Interval
from ..._core.typing import Samples
from ..._core.units import MICROMETER, get_unit_symbol
from ..._core.validation import check_images, check_labels
from .._detection._grid import make_lazy_volume
from .._units import get_spacing_um
from . import _itk
from ._alignment import Alignment
from ._deformation import compute_contrast_correlation, compute_deformation
from ._volumes import DownsampledVolume, IsotropicVolume

#: The maximum ratio between the sizes of a brain and the atlas. Clearing changes the size.
_MAX_SCALE = 4


class AtlasRegistration(ImageTransformer):
    """Find the atlas region of every point in a whole brain. Needs the extra ``volumes``.

    Each brain is registered on its own, whenever it is given to `transform` or `register`: first
    by its center, size and 90-degree rotations, then by an affine map that maximizes mutual
    information, and last by a smooth deformation (demons) that matches local contrast. The
    result is deterministic, with any number of threads.

    Parameters
    ----------
    template : 3-D array or Image
        The atlas's average brain. Its voxels are cubes unless it is an Image with a spacing.
    annotation : 3-D array or Image
        The region id of each of its voxels, and 0 outside the brain.
    channel : int, default=0
        The channel to register. It must show the tissue much as the template does, as
        autofluorescence does for the Allen atlas.
    reorient : bool, default=True
        Also try the brain's axes in other orders and directions. Left and right are kept as they
        are in an array with the atlas's handedness: a symmetric template cannot distinguish them.
    deformable : bool, default=True
        If False, stop after the affine map.
    stiffness : float, default=2.5
        The width of the Gaussian that keeps the deformation smooth, in steps of the grid.
    grid_size : int, default=128
        Registration runs on a grid with this many steps along the template's longest axis: for a
        mouse, one every 0.1 mm. Time and memory grow with its cube.
    min_correlation : float or None, default=0.4
        A brain whose `Alignment.correlation` is lower is an error, as its regions would be
        arbitrary. None accepts any, so that `skexpert.plot.alignment` can show what went wrong.
    memory : path or joblib.Memory, optional
        A directory that caches registrations, so that a known brain is only read again.
    spacing : sequence of 3 floats, optional
        The voxel size of plain arrays in micrometers. Without any, voxels are cubes.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    n_jobs : int, optional
        The number of threads. None uses all cores.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    n_spatial_dims_, n_channels_in_, channel_axis_
        The layout of the samples seen in ``fit``.

    See Also
    --------
    skexpert.plaques.measure_regions : Counts, load and density per region.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.ndimage import gaussian_filter
    >>> from skexpert import AtlasRegistration
    >>> annotation = np.zeros((32, 24, 28), int)  # a synthetic atlas of two regions
    >>> annotation[4:14, 4:20, 4:24], annotation[14:28, 6:18, 6:22] = 1, 2
    >>> texture = gaussian_filter(np.random.default_rng(0).normal(size=annotation.shape), 1.5)
    >>> template = gaussian_filter(annotation * (1 + texture), 0.7)
    >>> brain = np.rot90(template)
    >>> (regions,) = AtlasRegistration(template, annotation, grid_size=32).fit_transform([brain])
    >>> bool(np.mean(regions == np.rot90(annotation)) > 0.95)
    True
    """

    _spatial_dims = (3,)
    _streams = False
    _output_kind = "image"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "template": [np.ndarray, Image],
        "annotation": [np.ndarray, Image],
        "channel": [Interval(Integral, 0, None, closed="left")],
        "reorient": ["boolean"],
        "deformable": ["boolean"],
        "stiffness": [Interval(Real, 0.5, 8, closed="both")],
        "grid_size": [Interval(Integral, 8, 400, closed="both")],
        "min_correlation": [Interval(Real, -1, 1, closed="both"), None],
        "memory": [str, os.PathLike, joblib.Memory, None],
        "verbose": COMMON_CONSTRAINTS["verbose"],
    }

    def __init__(
        self,
        template: NDArray | Image,
        annotation: NDArray | Image,
        *,
        channel: int = 0,
        reorient: bool = True,
        deformable: bool = True,
        stiffness: float = 2.5,
        grid_size: int = 128,
        min_correlation: float | None = 0.4,
        memory: str | os.PathLike[str] | joblib.Memory | None = None,
        spacing: Sequence[float] | None = None,
        channel_axis: int | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.template = template
        self.annotation = annotation
        self.channel = channel
        self.reorient = reorient
        self.deformable = deformable
        self.stiffness = stiffness
        self.grid_size = grid_size
        self.min_correlation = min_correlation
        self.memory = memory
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.n_jobs = n_jobs
        self.verbose = verbose

    def register(self, X: Samples) -> list[Alignment]:
        """Register each brain, without making a label volume of its size as `transform` does.

        Parameters
        ----------
        X : sequence of 3-D arrays or Images
            One whole brain per sample.

        Returns
        -------
        list of skexpert.plaques.Alignment
            The map of each brain into the atlas.
        """
        return map_samples(self._register, self._check_images(X), "Registering", self.verbose)

    def _fit(self, images: list[Image]) -> None:
        _itk.import_simpleitk()
        check_atlas(self.template, self.annotation)
        if self.channel >= images[0].n_channels:
            name = get_sample_name(0)
            raise SampleError(
                f"channel={self.channel}, but {name} has {images[0].n_channels} channel(s), "
                "counted from 0.",
                name,
            )

    def _transform_image(self, image: Image) -> Image:
        alignment = self._register(image)

        def compute_region_ids(region: Region) -> NDArray:
            return alignment.regions([np.arange(side.start, side.stop) for side in region])

        return image.result(make_lazy_volume(image, compute_region_ids, alignment.annotation.dtype))

    def _register(self, image: Image) -> Alignment:
        template, annotation = check_atlas(self.template, self.annotation)
        atlas = DownsampledVolume(template, 0, self.grid_size)
        brain = DownsampledVolume(image, self.channel, int(1.5 * self.grid_size))
        _check_scale_ratio(image, brain.radius, template, atlas.radius)
        options = self.grid_size, self.reorient, self.stiffness if self.deformable else None
        memory = os.fspath(self.memory) if isinstance(self.memory, os.PathLike) else self.memory
        cached_registration = check_memory(memory).cache(
            _compute_registration, ignore=["n_threads"]
        )
        fields = cached_registration(
            brain, atlas, template.shape, *options, get_thread_count(self.n_jobs)
        )
        spacing = _get_known_spacing_um(image, MICROMETER)
        alignment = Alignment(image.spatial_shape, spacing, annotation=annotation, **fields)
        check_correlation(alignment, self.min_correlation, get_sample_name(), "min_correlation")
        return alignment


def _compute_registration(
    brain: DownsampledVolume,
    atlas: DownsampledVolume,
    atlas_shape: tuple[int, ...],
    grid_size: int,
    reorient: bool,
    stiffness: float | None,
    n_threads: int,
) -> dict[str, Any]:
    """Register a brain, and return the fields of its `Alignment` that describe the map."""
    atlas_step = float((atlas_shape * atlas.spacing).max()) / grid_size
    brain_step = atlas_step * brain.radius / atlas.radius
    fixed = brain.resample(brain_step, 0.7 * grid_size)
    moving = atlas.resample(atlas_step, np.inf)
    # Points outside the template are excluded from the metric, so it is padded.
    margin = grid_size // 8 + 2
    moving = IsotropicVolume(np.pad(moving.values, margin), moving.origin - margin, 1.0)

    factors = [factor for factor in (4, 2) if grid_size >= 20 * factor] + [1]
    brains, templates = ([v.downsample(factor) for factor in factors] for v in (fixed, moving))
    matrix = _itk.register_affine(brains, templates, reorient)
    displacements = np.zeros((3, *fixed.values.shape), np.float32)
    if stiffness is not None:
        displacements = compute_deformation(brains, templates, matrix, stiffness, n_threads)

    step = brain_step / brain.spacing
    to_atlas = (atlas_step / atlas.spacing)[:, np.newaxis] * matrix
    linear = to_atlas[:, :3] / step
    return {
        "matrix": np.c_[linear, to_atlas[:, 3] + atlas.center - linear @ brain.center],
        "displacement": np.einsum(
            "j...,ij", displacements, to_atlas[:, :3].astype(np.float32), order="C"
        ),
        "origin": brain.center + fixed.origin * step,
        "step": step,
        "correlation": compute_contrast_correlation(
            fixed, moving, matrix, displacements, n_threads
        ),
    }


def check_correlation(alignment: Alignment, minimum: float | None, name: str, option: str) -> None:
    """Raise ValueError if the correlation is below ``minimum``, naming ``name`` and ``option``."""
    if minimum is not None and alignment.correlation < minimum:
        raise ValueError(
            f"The atlas does not fit {name}: their correlation is {alignment.correlation:.2f}, "
            f"under {option} ({minimum:g}). It must be a whole brain, with the right spacing, in a "
            "channel that looks like the template."
        )


def check_atlas(template: NDArray | Image, annotation: NDArray | Image) -> tuple[Image, NDArray]:
    """Validate an atlas, and return its template as an Image and its annotation as integers."""
    if np.ndim(template) != 3 or getattr(template, "channel_axis", None):
        raise ValueError(f"template must be a volume without channels, got shape {template.shape}.")
    if annotation.shape != template.shape:
        raise ValueError(f"annotation has shape {annotation.shape}, but template {template.shape}.")
    with use_sample_names(["template"]):
        (image,) = check_images([template])
    if np.min(image.data) == np.max(image.data):
        raise ValueError("template is constant: it must show a brain.")
    (ids,) = check_labels([annotation], name="annotation")
    return image, ids if ids.dtype.kind in "iu" and ids.dtype.isnative else ids.astype(np.int64)


def _get_known_spacing_um(image: Image, default_unit: str | None) -> Spacing | None:
    """Return the spacing of ``image`` in micrometers, or None if it or its unit is unknown."""
    return (
        get_spacing_um(image)
        if image.spacing and get_unit_symbol(image.unit or default_unit)
        else None
    )


def _check_scale_ratio(
    image: Image, radius: float, template: Image, template_radius: float
) -> None:
    """Raise ValueError if the tissue's size differs from the atlas's by `_MAX_SCALE` or more."""
    spacing, template_spacing = (
        _get_known_spacing_um(image, MICROMETER),
        _get_known_spacing_um(template, None),
    )
    if spacing and template_spacing:
        ratio = radius * max(spacing) / (template_radius * max(template_spacing))
        if not 1 / _MAX_SCALE < ratio < _MAX_SCALE:
            raise ValueError(
                f"{get_sample_name()}'s tissue is {ratio:.2g} times as wide as the atlas's. "
                "Registration needs a whole brain: check that, and the spacing and unit of both."
            )
