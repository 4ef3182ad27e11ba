"""Detecting one brain's plaques and counting them by channel and region."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone

from ..._core.image import Image
from ..._core.lazy.dask_arrays import get_chunk_shape, is_lazy, read_region
from ...io import RegionArray, select_channels
from ...priors import enable_memoization
from .._atlas._regions import find_region_ids, measure_regions
from .._atlas._registration import AtlasRegistration, check_correlation
from .._detection._detector import PlaqueDetector
from .._units import MM3_PER_UM3, get_spacing_um
from .atlas_files import Atlas
from .results import ALL_CHANNELS, WHOLE_VOLUME, BrainAnalysis


def analyze_brain(
    image: Image,
    detector: PlaqueDetector | None = None,
    *,
    name: str = "brain",
    channels: Sequence[int | str] | None = None,
    atlas: Atlas | None = None,
    atlas_channel: int | str | None = None,
    exclude: Sequence[int | str] | int | str = (),
    min_correlation: float | None = 0.4,
    first_section: int = 0,
    errors: Literal["raise", "record"] = "raise",
    verbose: int = 0,
) -> BrainAnalysis:
    """Detect the plaques of one brain, and count them by channel and by region of an atlas.

    Parameters
    ----------
    image : Image
        A volume with its spacing. A lazy one is processed block by block.
    detector : PlaqueDetector, optional
        A clone is fitted to this brain. By default, ``PlaqueDetector()``.
    name : str, default="brain"
        What tables and reports call the brain.
    channels : sequence of int or str, optional
        The indices or names of the channels that show plaques. By default, all but an explicit
        ``atlas_channel``.
    atlas : Atlas, optional
        From `read_atlas`. Without it, only the whole volume is counted.
    atlas_channel : int or str, optional
        The index or name of the channel to register to the atlas. By default, the first.
    exclude : sequence of int or str, default=()
        Regions to omit from the counts with their descendants, by id, acronym or name.
    min_correlation : float or None, default=0.4
        A registration with a lower correlation is an error.
    first_section : int, default=0
        The index of the first section of ``image`` in a larger stack, to which ``z`` refers.
    errors : {"raise", "record"}, default="raise"
        With "record", a ValueError or OSError is stored in the result, with the results of the
        steps before it.
    verbose : int, default=0
        Whether to show progress bars.

    Returns
    -------
    BrainAnalysis
        The tables, the label volume, the fitted detector and the registration.

    See Also
    --------
    tabulate_brains : Combine the tables of several brains.
    skexpert.plot.write_plaque_report : Write an HTML report on them.

    Examples
    --------
    >>> from skexpert import PlaqueDetector
    >>> from skexpert.datasets import make_plaques
    >>> from skexpert.plaques import analyze_brain
    >>> volume = make_plaques((16, 64, 64), density=900, empty_space=False, random_state=0)[0]
    >>> analysis = analyze_brain(volume, PlaqueDetector(threshold=0.5))
    >>> analysis.counts["count"].tolist() == [len(analysis.plaques)]
    True
    """
    if errors not in ("raise", "record"):
        raise ValueError(f"errors must be 'raise' or 'record', got {errors!r}.")
    if atlas is None and exclude:
        raise ValueError("exclude names regions, so it needs an atlas.")
    excluded_ids = set() if atlas is None else find_region_ids(atlas.structures, exclude)
    detector = PlaqueDetector() if detector is None else clone(detector)
    detector.set_params(verbose=verbose or detector.verbose)
    analysis = BrainAnalysis(name, detector=detector, first_section=first_section)
    try:
        if not isinstance(image, Image) or len(image.spatial_shape) != 3:
            raise ValueError(
                "image must be an Image of a 3-D volume with its spacing, got "
                f"{type(image).__name__} of shape {np.shape(image)}."
            )
        voxel_size = get_spacing_um(image, "image")
        analysis.image = image
        analysis.atlas_channel = _find_channel(image, atlas_channel or 0)
        analysis.channels = _find_plaque_channels(image, channels, atlas_channel)

        plaques, tissue = _detect_plaques(analysis, detector, image)
        subsets = _mark_positive_channels(plaques, analysis.channels, analysis.threshold)
        tissue_volume = int(np.count_nonzero(tissue.data)) * np.prod(voxel_size) * MM3_PER_UM3
        counts = [
            _count_whole_volume(plaques[rows], tissue_volume).assign(channel=channel)
            for channel, rows in subsets.items()
        ]
        centers = plaques[["z", "y", "x"]].to_numpy(float, copy=True)
        plaques["z"] += voxel_size[0] * first_section
        analysis.plaques = plaques
        analysis.counts = pd.concat(counts, ignore_index=True)
        if atlas is None:
            return analysis

        alignment = _register_brain(image, atlas, analysis.atlas_channel, verbose)
        analysis.alignment = alignment
        check_correlation(alignment, min_correlation, "the volume", "min_correlation")
        _add_region_columns(plaques, centers, alignment, atlas.structures, excluded_ids)
        region_volumes = alignment.region_volumes(tissue)
        for channel, rows in subsets.items():
            table = measure_regions(
                plaques[rows], region_volumes, atlas.structures, exclude=exclude
            )
            counts.append(table.astype({"id": "Int64", "depth": "Int64"}).assign(channel=channel))
        analysis.counts = pd.concat(counts, ignore_index=True)
    except (ValueError, OSError) as error:
        if errors == "raise":
            raise
        analysis.error = error
        analysis.error_message = str(error)
    return analysis


def extract_channels(image: Image, indices: list[int]) -> Image:
    """Return the channels ``indices`` of ``image``, in that order, without reading a lazy one."""
    if indices == list(range(image.n_channels)):
        return image
    data = image.data
    if is_lazy(data):  # Dask would read whole chunks, however small the requested region.
        data = RegionArray(
            partial(read_region, data), data.shape, data.dtype, get_chunk_shape(data)
        )
    names = image.channel_names and [image.channel_names[index] for index in indices]
    return image.replace(data=select_channels(data, indices), channel_names=names)


def _find_channel(image: Image, channel: int | str) -> int:
    """Return the index of a channel that is given by index, or by name regardless of case."""
    names = image.channel_names or ()
    if not isinstance(channel, str):
        if channel not in range(image.n_channels):
            raise ValueError(
                f"The volume has no channel {channel}: it has {image.n_channels}, counted from 0."
            )
        return int(channel)
    if channel in names:
        return names.index(channel)
    folded_names = [name.casefold() for name in names]
    if channel.casefold() not in folded_names:
        available = f"are {', '.join(names)}" if names else "have no names, so give an index"
        raise ValueError(f"The volume has no channel {channel!r}: its channels {available}.")
    return folded_names.index(channel.casefold())


def _find_plaque_channels(
    image: Image, channels: Sequence[int | str] | None, atlas_channel: int | str | None
) -> list[int]:
    """Return the sorted indices of ``channels``, or else of all but ``atlas_channel``."""
    if channels:
        items = [channels] if isinstance(channels, str) else channels
        return sorted({_find_channel(image, channel) for channel in items})
    indices = list(range(image.n_channels))
    if atlas_channel is not None and len(indices) > 1:
        indices.remove(_find_channel(image, atlas_channel))
    return indices


def _detect_plaques(
    analysis: BrainAnalysis, detector: PlaqueDetector, image: Image
) -> tuple[pd.DataFrame, Any]:
    """Fit ``detector``, and store its labels and threshold in ``analysis``.

    Return the plaques, with columns numbered by the channels of ``image``, and the tissue mask.
    """
    signal = extract_channels(image, analysis.channels)
    with enable_memoization():
        detector.fit([signal])
        plaques, (labels,) = detector.measure([signal], return_labels=True)
        (tissue,) = detector.find_tissue([signal])
    analysis.labels = labels
    analysis.threshold = detector.threshold_
    column_names = {
        f"{quantity}_{position}": f"{quantity}_{channel}"
        for quantity in ("intensity", "contrast")
        for position, channel in enumerate(analysis.channels)
    }
    return plaques.drop(columns="sample").rename(columns=column_names), tissue


def _mark_positive_channels(
    plaques: pd.DataFrame, channels: list[int], threshold: float
) -> dict[str, NDArray[np.bool_]]:
    """Add a ``positive_`` column for each of several channels; return each channel's row mask.

    Without a threshold, a plaque is positive at half the contrast of its strongest channel.
    """
    subsets = {ALL_CHANNELS: np.ones(len(plaques), bool)}
    if len(channels) == 1:
        return subsets
    max_contrast = plaques.filter(like="contrast_").max(axis=1)
    min_contrast = max_contrast / 2 if math.isnan(threshold) else threshold
    for channel in channels:
        is_positive = (plaques[f"contrast_{channel}"] >= min_contrast).to_numpy()
        plaques[f"positive_{channel}"] = is_positive
        subsets[str(channel)] = is_positive
    return subsets


def _count_whole_volume(plaques: pd.DataFrame, tissue_volume: float) -> pd.DataFrame:
    """Return the row of counts for all the tissue, whose volume is in cubic millimeters."""
    plaque_volume = plaques["volume"].sum()
    divisor = tissue_volume or np.nan
    row = {
        "name": WHOLE_VOLUME,
        "count": len(plaques),
        "plaque_volume": plaque_volume,
        "region_volume": tissue_volume,
        "load": plaque_volume / divisor,
        "density": len(plaques) / divisor,
    }
    return pd.DataFrame([row])


def _register_brain(image: Image, atlas: Atlas, channel: int, verbose: int) -> Any:
    """Return the `Alignment` of one channel of ``image`` to ``atlas``, whatever its correlation."""
    registration = AtlasRegistration(
        atlas.template, atlas.annotation, channel=channel, min_correlation=None, verbose=verbose
    )
    (alignment,) = registration.fit([image]).register([image])
    return alignment


def _add_region_columns(
    plaques: pd.DataFrame,
    centers: NDArray[np.float64],
    alignment: Any,
    structures: pd.DataFrame,
    excluded_ids: set[int],
) -> None:
    """Add each plaque's region and atlas coordinates. ``centers`` are in micrometers."""
    plaques["region"] = pd.array(alignment.regions_at(centers), "Int64")
    regions = structures.set_index("id").reindex(plaques["region"])
    plaques["acronym"] = regions["acronym"].to_numpy()
    plaques["name"] = regions["name"].to_numpy()
    plaques["excluded"] = plaques["region"].isin(excluded_ids)
    plaques[["atlas_z", "atlas_y", "atlas_x"]] = alignment.to_atlas(centers)
