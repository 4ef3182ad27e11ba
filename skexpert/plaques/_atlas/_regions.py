"""The region hierarchy of an atlas, and plaque statistics per region."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

#: The id of whatever lies outside every region.
OUTSIDE_REGION_ID = 0


def check_structures(structures: pd.DataFrame) -> dict[int, list[int]]:
    """Validate a table of regions, and return each id's path from its root to itself."""
    if missing := [c for c in ("id", "acronym", "name", "parent_id") if c not in structures]:
        raise ValueError(f"The table of regions lacks the column {missing[0]!r}.")
    ids = [int(value) for value in structures["id"]]
    if len(set(ids)) < len(ids):
        duplicate_id = structures["id"][structures["id"].duplicated()].iloc[0]
        raise ValueError(f"The table of regions lists the id {duplicate_id} more than once.")
    parents = dict(
        zip(ids, map(int, structures["parent_id"].fillna(OUTSIDE_REGION_ID)), strict=True)
    )
    parents.pop(OUTSIDE_REGION_ID, None)
    paths = {}
    for region in parents:
        path = [region]
        while (parent := parents[path[-1]]) > OUTSIDE_REGION_ID:
            if parent not in parents:
                raise ValueError(f"Region {path[-1]} has the parent {parent}, which is not listed.")
            if parent in path:
                raise ValueError(f"Region {parent} is among its own ancestors.")
            path.append(parent)
        paths[region] = path[::-1]
    return paths


def find_region_ids(structures: pd.DataFrame, regions: Iterable[int | str] | int | str) -> set[int]:
    """Return the ids of ``regions``, given by id, acronym or name, and of their descendants."""
    matched_ids = set()
    for region in [regions] if isinstance(regions, int | np.integer | str) else regions:
        text = str(region).strip()
        acronyms, names = structures["acronym"].astype(str), structures["name"].astype(str)
        # Some acronyms differ only in case: CM is a nucleus, and cm the cranial nerves.
        match_masks = (
            structures["id"].astype(str) == text,
            acronyms == text,
            (names.str.casefold() == text.casefold())
            | (acronyms.str.casefold() == text.casefold()),
        )
        matches: list[int] = next(
            (structures["id"][mask].tolist() for mask in match_masks if mask.any()), []
        )
        if len(matches) != 1:
            problem = f"could be any of the ids {matches}" if matches else "is not in the table"
            raise ValueError(f"The region {region!r} {problem}: give its id, acronym or full name.")
        matched_ids.add(matches[0])
    return {
        region for region, path in check_structures(structures).items() if matched_ids & set(path)
    }


def check_region_ids(ids: Iterable[int], paths: dict[int, list[int]]) -> None:
    """Raise ValueError if any of ``ids`` is not a key of ``paths``."""
    if unknown := sorted(set(ids) - {OUTSIDE_REGION_ID, *paths}):
        raise ValueError(
            f"The table of regions lacks {len(unknown)} of the annotation's ids, such as "
            f"{unknown[0]}: both must come from the same atlas."
        )


def measure_regions(
    plaques: pd.DataFrame,
    volumes: pd.Series,
    structures: pd.DataFrame,
    *,
    exclude: Iterable[int | str] | int | str = (),
) -> pd.DataFrame:
    """Count one brain's plaques in each region, together with its descendants.

    Parameters
    ----------
    plaques : DataFrame
        One row per plaque, with its ``volume`` in cubic millimeters and the id of its ``region``,
        from `Alignment.regions_at`.
    volumes : Series
        The regions' volumes, from `Alignment.region_volumes`.
    structures : DataFrame
        The atlas's regions, from `read_structures`.
    exclude : sequence of ids, acronyms or names, optional
        Regions to leave out with their descendants, also from their ancestors' sums.

    Returns
    -------
    DataFrame
        A row for each region with any volume or plaque, parents before their children: ``id``,
        ``acronym``, ``name``, ``parent_id``, ``depth``, ``count``, ``plaque_volume`` and
        ``region_volume`` (cubic millimeters), ``load`` (the fraction that plaques fill) and
        ``density`` (plaques per cubic millimetre). Plaques outside all regions are in a last row,
        of id 0.
    """
    if missing := [column for column in ("region", "volume") if column not in plaques]:
        raise ValueError(f"plaques lacks the column {missing[0]!r}.")
    if "sample" in plaques and plaques["sample"].nunique() > 1:
        raise ValueError("plaques holds several samples: measure each with its own volumes.")
    paths = check_structures(structures)
    excluded = find_region_ids(structures, exclude)
    plaque_totals = plaques.groupby("region")["volume"].agg(count="size", plaque_volume="sum")
    direct_totals = plaque_totals.join(volumes.rename("region_volume"), how="outer").fillna(0)
    check_region_ids(direct_totals.index, paths)
    sums: dict[int, Any] = {}
    for region, values in zip(direct_totals.index, direct_totals.to_numpy(float), strict=True):
        if region not in excluded:
            for ancestor in paths.get(region, [OUTSIDE_REGION_ID]):
                sums[ancestor] = sums.get(ancestor, 0) + values

    row_indices = {region: row for row, region in enumerate(structures["id"])}
    order = sorted(
        sums, key=lambda r: [row_indices[a] for a in paths.get(r, [])] or [len(row_indices)]
    )
    ordered_structures = (
        structures.set_index("id").drop(OUTSIDE_REGION_ID, errors="ignore").reindex(order)
    )
    values = np.reshape([sums[region] for region in order], (-1, 3))
    count, plaque_volume, region_volume = values.T
    divisor = np.where(region_volume > 0, region_volume, np.nan)
    return pd.DataFrame(
        {
            "id": np.array(order, np.int64),
            "acronym": ordered_structures["acronym"].fillna("outside").to_numpy(),
            "name": ordered_structures["name"].fillna("Outside the atlas").to_numpy(),
            "parent_id": pd.array([[None, *paths.get(r, [r])][-2] for r in order], "Int64"),
            "depth": np.array([len(paths.get(r, [r])) - 1 for r in order], np.int64),
            "count": count.astype(np.int64),
            "plaque_volume": plaque_volume,
            "region_volume": region_volume,
            "load": plaque_volume / divisor,
            "density": count / divisor,
        }
    )
