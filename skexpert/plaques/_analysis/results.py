"""The results of analyzing brains, and their combined tables."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace

import pandas as pd

from ..._core.image import Image
from .._atlas._alignment import Alignment
from .._detection._detector import PlaqueDetector

#: The ``name`` of the rows that count all plaques, inside the atlas or not.
WHOLE_VOLUME = "Whole volume"
#: The ``channel`` of the rows that count the plaques of all channels.
ALL_CHANNELS = "all"

#: The combined tables state each column's unit in its name.
_COLUMN_NAMES = {
    **{name: f"{name}_um" for name in ("z", "y", "x", "radius")},
    **{name: f"{name}_mm3" for name in ("volume", "plaque_volume", "region_volume")},
    "density": "density_per_mm3",
    "id": "region_id",
    "region": "region_id",
    "name": "region",
}
_COUNT_COLUMNS = [
    *("brain", "channel", "id", "acronym", "name", "parent_id", "depth", "count"),
    *("plaque_volume", "region_volume", "load", "density", "threshold", "problem"),
]


@dataclass(eq=False, repr=False)
class BrainAnalysis:
    """The results of `analyze_brain`. Those of a step that failed or did not run are None.

    Parameters
    ----------
    name : str
        What tables and reports call the brain.
    plaques : DataFrame, optional
        One row per plaque, as from `PlaqueDetector.measure`. With several channels,
        ``positive_0``, ... tell in which it reaches the threshold. An atlas adds ``region``,
        ``acronym``, ``name``, ``excluded``, and ``atlas_z``, ``atlas_y``, ``atlas_x`` in voxels.
    counts : DataFrame, optional
        One row per ``channel`` and region, as from `measure_regions`. The channel "all" counts
        every plaque, and the region "Whole volume" all of the tissue.
    threshold : float, default=nan
        The detector's ``threshold_``.
    labels : Image, optional
        The id of the plaque at each voxel.
    detector : PlaqueDetector, optional
        The detector; fitted, unless that step failed.
    alignment : Alignment, optional
        The registration to the atlas.
    image : Image, optional
        The volume, with all its channels.
    channels : list of int, default=[]
        The indices of the channels in which plaques were detected.
    atlas_channel : int, default=0
        The index of the channel that was registered.
    first_section : int, default=0
        The index of the first section of ``image`` in the stack to which ``z`` refers.
    metadata : dict of str to str, default={}
        Entries that a report lists for this brain, such as its file.
    error : Exception, optional
        The error that ended the analysis, with ``errors="record"``.
    error_message : str, default=""
        How tables and reports describe that error.
    """

    name: str
    _: KW_ONLY
    plaques: pd.DataFrame | None = None
    counts: pd.DataFrame | None = None
    threshold: float = math.nan
    labels: Image | None = None
    detector: PlaqueDetector | None = None
    alignment: Alignment | None = None
    image: Image | None = None
    channels: list[int] = field(default_factory=list)
    atlas_channel: int = 0
    first_section: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None
    error_message: str = ""

    def drop_volumes(self) -> BrainAnalysis:
        """Return a copy that keeps no volume in memory, which suffices for `tabulate_brains`.

        Returns
        -------
        BrainAnalysis
            Without ``image``, ``labels``, ``alignment`` and ``error``.
        """
        return replace(self, image=None, labels=None, alignment=None, error=None)

    def __repr__(self) -> str:
        plaque_count = None if self.plaques is None else len(self.plaques)
        error = f", error_message={self.error_message!r}" if self.error_message else ""
        return f"BrainAnalysis(name={self.name!r}, plaque_count={plaque_count}{error})"


def tabulate_brains(analyses: Iterable[BrainAnalysis]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Combine the tables of several brains, with units in the column names.

    Parameters
    ----------
    analyses : iterable of BrainAnalysis
        One or more results of `analyze_brain`.

    Returns
    -------
    plaques : DataFrame
        One row per plaque, with its ``brain``.
    counts : DataFrame
        One row per brain, channel and region. The column ``problem`` holds the ``error_message``,
        and a brain without results has one row of missing values.
    """
    analyses = [analysis.drop_volumes() for analysis in analyses]
    if not analyses:
        raise ValueError("analyses must hold at least one BrainAnalysis.")
    plaque_tables = [
        analysis.plaques.assign(brain=analysis.name)
        for analysis in analyses
        if analysis.plaques is not None
    ]
    plaques = pd.concat(
        plaque_tables or [pd.DataFrame(columns=["brain", "label"])], ignore_index=True
    )
    plaques = plaques[["brain", *plaques.columns.drop("brain")]]

    missing_counts = pd.DataFrame([{"channel": ALL_CHANNELS, "name": WHOLE_VOLUME}])
    count_tables = [
        (missing_counts if analysis.counts is None else analysis.counts).assign(
            brain=analysis.name, threshold=analysis.threshold, problem=analysis.error_message
        )
        for analysis in analyses
    ]
    counts = pd.concat(count_tables, ignore_index=True).reindex(columns=_COUNT_COLUMNS)
    counts = counts.astype({"count": "Int64"})
    return plaques.rename(columns=_COLUMN_NAMES), counts.rename(columns=_COLUMN_NAMES)
