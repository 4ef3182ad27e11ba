"""The HTML report on the plaques of one or more brains."""

import base64
import io
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.files import open_atomic_path
from .._core.runtime.optional_dependencies import import_optional
from ..plaques import (
    ALL_CHANNELS,
    OUTSIDE_REGION_ID,
    BrainAnalysis,
    compute_sphere_radius,
    extract_channels,
    get_spacing_um,
)
from ..priors import TuningError
from ._alignment import alignment
from ._figure import ensure_figure, import_matplotlib
from ._plaques import plaques
from ._tuning import tuning

_FIGURE_DPI = 130
_CSS_PIXELS_PER_INCH = 100
#: A region starts expanded if it has at least this fraction of the largest region's volume.
_MIN_EXPANDED_FRACTION = 0.3
#: A region with a smaller fraction of that volume does not set the scale of the density bars.
_MIN_SCALING_FRACTION = 1 / 200


class _EmbeddedFigure(NamedTuple):
    """A figure as a ``data:`` URL, with its width in CSS pixels."""

    url: str
    width: int


@dataclass
class _BrainSection:
    """What the report shows of one brain. Its ``analysis`` holds no volumes."""

    analysis: BrainAnalysis
    metadata: dict[str, str]
    figures: dict[str, _EmbeddedFigure]


@dataclass
class _RegionNode:
    """A region in the tree, with its count, density and load in each brain."""

    name: str
    acronym: str
    depth: int
    is_expanded: bool
    measurements: list[dict[str, float]]
    children: list[_RegionNode] = field(default_factory=list)


def write_plaque_report(
    path: str | os.PathLike[str],
    analyses: BrainAnalysis | Iterable[BrainAnalysis],
    *,
    settings: Mapping[str, str] | None = None,
) -> None:
    """Write an HTML page that compares brains and shows how each was analyzed.

    The page is one file, without scripts or external resources. It has a table of the brains, the
    tree of regions, and each brain's overlays, plaque sizes, tuning curve and registration.

    Parameters
    ----------
    path : str or Path
        A file name that ends in ``.html``. Missing parent directories are created.
    analyses : BrainAnalysis or iterable of them
        Results of `skexpert.plaques.analyze_brain`. With a generator, only one brain's volumes
        are in memory at a time.
    settings : dict of str to str, optional
        Further entries for the list at the top of the page, such as the atlas.

    Examples
    --------
    >>> import tempfile
    >>> from skexpert import PlaqueDetector, plot
    >>> from skexpert.datasets import make_plaques
    >>> from skexpert.plaques import analyze_brain
    >>> volume = make_plaques((16, 64, 64), density=900, empty_space=False, random_state=0)[0]
    >>> analysis = analyze_brain(volume, PlaqueDetector(threshold=0.5), name="mouse 1")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     plot.write_plaque_report(f"{directory}/report.html", [analysis])
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write the report to {path}: the name must end in .html.")
    import_matplotlib("figure")
    template = _load_template()
    if isinstance(analyses, BrainAnalysis):
        analyses = [analyses]
    # Unlike a loop variable, map keeps no analysis alive while the next one is computed.
    sections = list(map(_build_section, analyses))
    if not sections:
        raise ValueError("analyses must hold at least one BrainAnalysis.")
    brains = [section.analysis for section in sections]
    detectors = [brain.detector for brain in brains if brain.detector is not None]
    plaque_volumes = dict.fromkeys(detector.plaque_volume for detector in detectors)
    expected_volumes = "; ".join(
        f"{volume:g} mm³, a radius of {compute_sphere_radius(volume):.3g} µm"
        for volume in plaque_volumes
    )
    page = template.render(
        settings={
            **({"Expected mean volume": expected_volumes} if detectors else {}),
            **(settings or {}),
            "Made by": f"skexpert {version('skexpert')}",
        },
        sections=sections,
        summary=pd.DataFrame([_summarize_brain(brain) for brain in brains], dtype=float),
        has_exclusions=any(map(_has_excluded_plaques, brains)),
        is_tuned=any(detector.threshold is None for detector in detectors),
        regions=_build_region_tree(brains),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_path(path) as partial_path:
        partial_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _load_template() -> Any:
    """Return the page's Jinja2 template, which escapes every value."""
    jinja2 = import_optional("jinja2", "The plaque report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _format_number, "percent_of": _format_bar_length}
    return environment.from_string(
        files(__package__).joinpath("plaque_report.html.jinja").read_text("utf-8")
    )


def _format_number(value: float) -> str:
    """Format a value with at least three significant digits, and NaN as a dash."""
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _format_bar_length(value: float, maximum: float) -> str:
    """Return ``value / maximum`` as a CSS percentage of at most 100%."""
    fraction = min(value / maximum, 1) if value > 0 and maximum > 0 else 0
    return f"{fraction:.0%}"


def _has_excluded_plaques(brain: BrainAnalysis) -> bool:
    table = brain.plaques
    return table is not None and "excluded" in table and bool(table["excluded"].any())


def _build_section(analysis: BrainAnalysis) -> _BrainSection:
    """Render a brain's figures and metadata, so that its volumes can be released."""
    metadata = analysis.metadata | _describe_analysis(analysis)
    try:
        figures = _render_figures(analysis)
    except (
        ValueError,
        OSError,
    ) as error:  # An unreadable volume must not lose the others' results.
        warnings.warn(f"Cannot plot {analysis.name}: {error}", stacklevel=3)
        metadata["Figures"] = f"none: {error}"
        figures = {}
    return _BrainSection(analysis.drop_volumes(), metadata, figures)


def _describe_analysis(analysis: BrainAnalysis) -> dict[str, str]:
    """Return the entries on a brain's voxels, channels, threshold and registration."""
    metadata = {}
    if (image := analysis.image) is not None:
        shape = _format_lengths(image.spatial_shape)
        metadata["Voxels"] = f"{shape}, of {_format_lengths(get_spacing_um(image, 'image'))} µm"
        if names := image.channel_names:
            metadata["Channels"] = ", ".join(f"{index}: {name}" for index, name in enumerate(names))
    threshold = analysis.threshold
    if analysis.plaques is not None and math.isnan(threshold):
        metadata["Threshold"] = (
            "none: too few objects stand out to tune one, as in a brain without plaques or with an "
            "expected volume that is far too small; each is outlined at half its peak contrast"
        )
    elif analysis.plaques is not None and analysis.detector is not None:
        origin = "tuned to the expected volume" if analysis.detector.threshold is None else "given"
        metadata["Threshold"] = (
            f"{threshold:.3g} ({threshold:.0%} brighter than the background), {origin}"
        )
    if analysis.alignment is not None:
        metadata["Match with the atlas"] = f"correlation {analysis.alignment.correlation:.2f}"
    return metadata


def _format_lengths(lengths: Iterable[float]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{length:g}" for length in lengths)


def _render_figures(analysis: BrainAnalysis) -> dict[str, _EmbeddedFigure]:
    """Render each figure whose data ``analysis`` has. None of them contains a user's text."""
    figures = {}
    image = analysis.image
    detector = analysis.detector
    table = analysis.plaques
    if image is not None and table is not None and analysis.labels is not None:
        signal = extract_channels(image, analysis.channels)
        # The table's z may count from the start of a larger stack.
        offset = analysis.first_section * get_spacing_um(image, "image")[0]
        local_table = table.assign(z=table["z"] - offset)
        figures["overlay"] = _render_figure(plaques, signal, analysis.labels, local_table)
    if table is not None and len(table) and detector is not None:
        figures["sizes"] = _render_figure(_plot_radii, table, detector.plaque_volume)
    if isinstance(analysis.error, TuningError):
        figures["tuning"] = _render_figure(tuning, analysis.error)
    elif getattr(detector, "history_", None) is not None:
        figures["tuning"] = _render_figure(tuning, detector)
    if image is not None and analysis.alignment is not None:
        channel = analysis.atlas_channel
        figures["atlas"] = _render_figure(alignment, image, analysis.alignment, channel=channel)
    return figures


def _render_figure(plot_function: Callable[..., Any], *args: Any, **kwargs: Any) -> _EmbeddedFigure:
    """Call a plotting function, and encode its figure: as JPEG if it shows images, else as PNG."""
    # The user's Matplotlib settings, such as TeX labels or an interactive backend, must not apply.
    with import_matplotlib("style").context("default"):
        make_figure = partial(import_matplotlib("figure").Figure, layout="constrained")
        figure = plot_function(*args, figure=make_figure, **kwargs)
        image_format = "jpeg" if any(ax.images for ax in figure.axes) else "png"
        encoder_options = {"quality": 88, "subsampling": 0} if image_format == "jpeg" else None
        buffer = io.BytesIO()
        figure.savefig(buffer, format=image_format, dpi=_FIGURE_DPI, pil_kwargs=encoder_options)
    url = f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return _EmbeddedFigure(url, round(_CSS_PIXELS_PER_INCH * figure.get_figwidth()))


def _plot_radii(table: pd.DataFrame, expected_volume: float, *, figure: Any = None) -> Any:
    """Plot the histogram of the plaques' radii, with the radius of ``expected_volume`` in mm³."""
    figure = ensure_figure(figure, (4.8, 3.4))
    ax = figure.subplots()
    ax.hist(table["radius"], bins=int(np.clip(np.sqrt(len(table)), 8, 60)), edgecolor="white")
    expected_radius = compute_sphere_radius(expected_volume)
    ax.axvline(expected_radius, color="#009e73", linestyle="--", label="expected mean volume")
    ax.set(xlabel="radius (µm)", ylabel="plaques")
    ax.yaxis.set_major_locator(import_matplotlib("ticker").MaxNLocator(integer=True))
    ax.margins(y=0.2)
    ax.legend()
    return figure


def _summarize_brain(brain: BrainAnalysis) -> dict[str, float]:
    """Return a brain's row of the comparison table, by column title."""
    if brain.counts is None or brain.plaques is None:
        return {}
    is_whole_volume = brain.counts.reindex(columns=["id"])["id"].isna()
    by_channel = brain.counts[is_whole_volume].set_index("channel")
    total = by_channel.loc[ALL_CHANNELS]
    channel_counts = by_channel["count"].drop(ALL_CHANNELS)
    return {
        "Plaques": total["count"],
        **{f"In channel {channel}": count for channel, count in channel_counts.items()},
        "Tissue (mm³)": total["region_volume"],
        "Plaques per mm³": total["density"],
        "Load (%)": 100 * total["load"],
        "Median radius (µm)": brain.plaques["radius"].median(),
        "Threshold": brain.threshold,
    }


def _build_region_tree(brains: list[BrainAnalysis]) -> dict[str, Any] | None:
    """Return the root regions, the registered brains' names and the bars' scale, or None."""
    registered = [
        (brain.name, brain.counts[brain.counts["channel"] == ALL_CHANNELS])
        for brain in brains
        if brain.counts is not None and "id" in brain.counts
    ]
    if not registered:
        return None
    tables = [counts.dropna(subset="id").set_index("id") for _, counts in registered]
    all_rows = pd.concat(tables)
    regions = all_rows[~all_rows.index.duplicated()]
    max_volume = regions["region_volume"].max()
    columns = ["count", "density", "load"]
    measurements = [
        table[columns].reindex(regions.index).astype(float).to_dict("index") for table in tables
    ]
    nodes = {
        region_id: _RegionNode(
            name=row["name"],
            acronym=""
            if region_id == OUTSIDE_REGION_ID or row["acronym"] == row["name"]
            else row["acronym"],
            depth=row["depth"],
            is_expanded=row["region_volume"] >= _MIN_EXPANDED_FRACTION * max_volume,
            measurements=[by_region[region_id] for by_region in measurements],
        )
        for region_id, row in regions.iterrows()
    }
    roots = []
    for region_id, parent_id in regions["parent_id"].items():
        if pd.isna(parent_id):
            roots.append(nodes[region_id])
        elif parent_id in nodes:
            nodes[parent_id].children.append(nodes[region_id])
    sets_scale = all_rows["region_volume"] > _MIN_SCALING_FRACTION * max_volume
    return {
        "roots": roots,
        "brain_names": [name for name, _ in registered],
        "max_density": all_rows["density"][sets_scale].max(),
    }
