"""The search at other scales that detects a ``plaque_volume`` that is wrong by a large factor."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..._core.exceptions import SampleError
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.threads import get_thread_count
from .._units import compute_sphere_volume, get_spacing_um
from ._candidates import MIN_COUNTED_RADIUS
from ._contrast import ContrastMap
from ._search import BlockSearch
from ._significance import is_sparse

#: The ratio between successive larger search radii. Sensitivity falls quickly with the mismatch.
_LARGER_STEP = 1.8
#: The number of larger radii, which covers 6,700 times the expected volume.
_LARGER_STEP_COUNT = 5
#: The ratio between successive smaller search radii.
_SMALLER_STEP = 1.5
#: In micrometers. Narrower objects occur in control animals, as cells and crossings of vessels.
_MAX_CELL_RADIUS = 15
#: In micrometers. The smallest search radius that is sensitive to objects wider than cells.
_MIN_SEARCH_RADIUS = 19
#: The factor on the radius for the search for dense objects, which may be as small as cells.
_DENSE_SEARCH_FACTOR = 1 / 3
#: A prior is too large above this multiple of the objects' mean volume at half maximum.
_MAX_PRIOR_RATIO = 3.5
#: The smaller objects must be this many per confident object at the expected radius.
_MIN_SMALL_FRACTION = 0.75
#: Fewer small objects per cubic millimeter may be debris.
_MIN_SMALL_DENSITY = 4
#: An object is larger than expected above this half width, in plaque radii.
_MIN_LARGE_RADIUS = 1.2
#: Fewer objects of another size may be debris.
_MIN_OBJECT_COUNT = 2
#: A single large object is not debris if it fills this fraction of the tissue.
_MIN_LARGE_LOAD = 2e-3
#: An object that fills a larger fraction of the tissue is the specimen itself.
_MAX_OBJECT_LOAD = 0.1


def describe_object_size(core_volume: float) -> str:
    """Return the advice on ``plaque_volume``, given the mean volume at half maximum in mm^3."""
    return (
        f"At half maximum the objects have a mean volume of {core_volume:.2g} mm^3: set "
        "plaque_volume to between one and three times that."
    )


def check_larger_scales(
    contrast_map: ContrastMap, density_found: float, n_jobs: int | None
) -> None:
    """Raise SampleError if a volume has more plaques of a larger size than of the expected one.

    ``density_found`` is the number of confident objects per cubic millimeter in ``contrast_map``.
    """
    _check_objects(contrast_map, _iter_larger_objects(contrast_map, n_jobs), density_found)


def check_smaller_scales(
    contrast_map: ContrastMap, density_found: float, n_jobs: int | None
) -> None:
    """Raise SampleError if most plaques of a volume are much smaller than expected.

    ``density_found`` is as for `check_larger_scales`. It includes some of the smaller plaques,
    which therefore need not exceed it.
    """
    min_density = _MIN_SMALL_FRACTION * density_found
    _check_objects(contrast_map, _iter_smaller_objects(contrast_map, n_jobs), min_density)


def _check_objects(
    contrast_map: ContrastMap, results: Iterable[tuple[NDArray, float]], min_density: float
) -> None:
    """Raise SampleError if one of ``results``, radii and tissue volume, exceeds ``min_density``."""
    radii = max(
        (radii for radii, tissue_volume in results if len(radii) > min_density * tissue_volume),
        key=len,
        default=None,
    )
    if radii is None:
        return
    expected_volume = compute_sphere_volume(contrast_map.config.radius)
    core_volume = compute_sphere_volume(radii).mean()
    comparison = "larger" if core_volume > expected_volume else "smaller"
    name = get_sample_name()
    raise SampleError(
        f"{name} has hardly any plaques of plaque_volume={expected_volume:g}, but {len(radii)} "
        f"{comparison} object(s). {describe_object_size(core_volume)} "
        "If they are not plaques, set threshold.",
        name,
    )


def _iter_larger_objects(
    contrast_map: ContrastMap, n_jobs: int | None
) -> Iterator[tuple[NDArray, float]]:
    """Yield the radii and the tissue volume of each search that finds too large plaques."""
    config = contrast_map.config
    image = contrast_map.grid.image
    extent = np.multiply(get_spacing_um(image), image.spatial_shape).max()
    for exponent in range(1, _LARGER_STEP_COUNT + 1):
        factor = _LARGER_STEP**exponent
        if extent < 2 * factor * config.radius:
            return
        radii, tissue_volume = _search_at_scale(contrast_map, factor, n_jobs)
        radii = radii[radii > _MIN_LARGE_RADIUS * config.radius]
        radii = radii[compute_sphere_volume(radii) < _MAX_OBJECT_LOAD * tissue_volume]
        object_volume = compute_sphere_volume(radii).sum()
        if len(radii) >= _MIN_OBJECT_COUNT or object_volume > _MIN_LARGE_LOAD * tissue_volume:
            yield radii, tissue_volume


def _iter_smaller_objects(
    contrast_map: ContrastMap, n_jobs: int | None
) -> Iterator[tuple[NDArray, float]]:
    """Yield the radii and the tissue volume of each search that finds too small plaques.

    Objects that are wider than cells count even if they are sparse, the others only if dense.
    """
    config = contrast_map.config
    max_volume = compute_sphere_volume(config.radius) / _MAX_PRIOR_RATIO
    factor = 1 / _SMALLER_STEP
    while factor * config.radius >= max(_MIN_SEARCH_RADIUS, config.min_radius):
        radii, tissue_volume = _search_at_scale(contrast_map, factor, n_jobs)
        radii = radii[radii > _MAX_CELL_RADIUS]
        min_count = max(_MIN_OBJECT_COUNT, _MIN_SMALL_DENSITY * tissue_volume)
        if len(radii) >= min_count and compute_sphere_volume(radii).mean() < max_volume:
            yield radii, tissue_volume
        factor /= _SMALLER_STEP
    if config.min_radius < _DENSE_SEARCH_FACTOR * config.radius < _MIN_SEARCH_RADIUS:
        radii, tissue_volume = _search_at_scale(contrast_map, _DENSE_SEARCH_FACTOR, n_jobs)
        if not is_sparse(radii, tissue_volume):
            yield radii, tissue_volume


def _search_at_scale(
    contrast_map: ContrastMap, factor: float, n_jobs: int | None
) -> tuple[NDArray, float]:
    """Search at ``factor`` times the radius; return confident radii and the tissue volume."""
    config = contrast_map.config
    # A coarser grid has too few cells to find a narrow margin of empty space again.
    if contrast_map.statistics.empty_level is not None:
        config = replace(config, empty_level=contrast_map.statistics.empty_level)
    radius = factor * config.radius
    scaled_config = replace(
        config,
        radius=radius,
        background_radius=factor * config.background_radius,
        min_radius=max(config.min_radius, MIN_COUNTED_RADIUS * radius),
    )
    search = BlockSearch(
        ContrastMap(contrast_map.grid.image, scaled_config, get_thread_count(n_jobs))
    )
    candidates, tissue_volume = search.sample_candidates(0, n_jobs, verbose=0)
    # At the lateral border, a corner of tissue can resemble a blob.
    radii = np.array(
        [
            candidate.radius
            for candidate in candidates
            if candidate.is_confident
            and search.grid.compute_border_distances(np.array(candidate.peak))[1:].min()
            > candidate.radius
        ]
    )
    return radii, tissue_volume
