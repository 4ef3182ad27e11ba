"""The functions that analyze brains, and that write tables, figures and reports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage

import skexpert
from skexpert import datasets, io, plaques, plot

from . import inputs
from .case import Case, CaseData, Method, make_function_method
from .object_functions import make_field
from .objects import PLAQUE_F1

#: About as many as the Allen mouse atlas has.
_REGION_COUNT = 1300
_CHILDREN_PER_REGION = 4
_PLAQUE_VOLUME_MM3 = 6.5e-5
#: The voxel size that `make_atlas_brain` gives to the template of `inputs.make_atlas`.
_ATLAS_MICROMETERS = 18
_BRAIN_ZOOM = 1.5
_PHOTONS_PER_INTENSITY = 10
_PLOTTING_IMPORTS = ("matplotlib.backends.backend_agg",)


def write_structures(path: str) -> None:
    """Write a tree of `_REGION_COUNT` regions, whose root has the id 1."""
    ids = pd.Series(range(1, _REGION_COUNT + 1), dtype="Int64")
    parent_ids = ((ids - 2) // _CHILDREN_PER_REGION + 1).where(ids > 1)
    names = "R" + ids.astype(str)
    table = pd.DataFrame({"id": ids, "acronym": names, "name": names, "parent_id": parent_ids})
    table.to_csv(path, index=False)


def make_atlas_brain(scale: float, seed: int) -> CaseData:
    """The small `atlas`, and its template enlarged to 96 x 66 x 81, with and without plaques."""
    template, regions, _, _ = inputs.make_atlas(1, seed)
    zoom = _BRAIN_ZOOM * scale ** (1 / 3)
    tissue = ndimage.zoom(np.asarray(template), zoom, order=1)
    background = np.random.default_rng(seed).poisson(_PHOTONS_PER_INTENSITY * tissue)
    background = background.astype(np.uint16)
    image, _, _ = datasets.make_plaques(
        background=skexpert.Image(background, _ATLAS_MICROMETERS / zoom, "um"),
        random_state=seed,
    )
    channels = np.stack([np.asarray(image), background], axis=-1)
    template = template.replace(spacing=(_ATLAS_MICROMETERS,) * 3)
    return CaseData(template, regions, image.result(channels, -1), None)


def write_atlas(data: CaseData) -> None:
    """Write the directory ``atlas``, from the template and regions of `make_atlas_brain`."""
    Path("atlas").mkdir()
    io.write_image("atlas/template.tif", data.X)
    io.write_labels("atlas/annotation.tif", data.X.result(data.y))
    write_structures("atlas/structures.csv")


def make_plaque_table(scale: float, seed: int) -> CaseData:
    """A table of 10,000 plaques in 1,300 regions."""
    rng = np.random.default_rng(seed)
    count = round(10_000 * scale)
    regions = rng.integers(1, _REGION_COUNT + 1, count)
    volumes = rng.exponential(_PLAQUE_VOLUME_MM3, count)
    return inputs.make_test_data(pd.DataFrame({"region": regions, "volume": volumes}))


def run_region_counts(data: CaseData, timer: Any) -> None:
    """Time reading the tree of regions, and counting the plaques in it."""
    write_structures("structures.csv")
    structures = timer("read", plaques.read_structures, "structures.csv")
    volumes = pd.Series(1.0, structures["id"])
    timer("count", plaques.measure_regions, data.X_test, volumes, structures)


def run_brain_analysis(data: CaseData, timer: Any) -> NDArray:
    """Time the steps of ``skexpert plaques``, and return the plaques' centers."""
    analysis = timer("analyze", plaques.analyze_brain, data.X_test)
    timer("tabulate", plaques.tabulate_brains, [analysis])
    timer("report", plot.write_plaque_report, "report.html", [analysis])
    return analysis.plaques[["z", "y", "x"]].to_numpy()


def run_atlas_reading(data: CaseData, timer: Any) -> None:
    """Time `read_atlas`."""
    write_atlas(data)
    timer("", plaques.read_atlas, "atlas")


def run_atlas_command(data: CaseData, timer: Any) -> None:
    """Time ``skexpert plaques --atlas``."""
    write_atlas(data)
    io.write_image("brain.tif", data.X_test)
    options = f"--plaque-volume {_PLAQUE_VOLUME_MM3} --atlas atlas --atlas-channel 1"
    timer.time_command("", f"plaques brain.tif {options} -o results")


def make_figure_method(name: str, draw: Callable[..., Any]) -> Method:
    """Return a method that times ``draw(image, ids, figure=figure)``, and saving the figure."""

    def save_figure(data: CaseData) -> None:
        figure = Figure()
        draw(data.X_test, data.y_test, figure=figure)
        figure.savefig("figure.png")

    return Method(name, lambda data, timer: timer("", save_figure, data), _PLOTTING_IMPORTS)


CASES = [
    Case(
        inputs.make_brain,
        Method(
            "`analyze_brain`, `tabulate_brains`, `write_plaque_report`",
            run_brain_analysis,
            _PLOTTING_IMPORTS,
        ),
        metric=PLAQUE_F1,
    ),
    Case(make_atlas_brain, Method("`read_atlas`", run_atlas_reading)),
    Case(make_plaque_table, Method("`read_structures`, `measure_regions`", run_region_counts)),
    Case(
        make_plaque_table,
        make_function_method("`write_table`", lambda table: io.write_table("a.csv", table)),
        make_function_method("pandas", lambda table: table.to_csv("a.csv", index=False)),
    ),
    Case(
        make_field,
        make_figure_method(
            "`plot.segmentation`, as a PNG",
            lambda image, ids, **options: plot.segmentation(image, ids > 0, ids > 0, **options),
        ),
    ),
    Case(
        make_field,
        make_figure_method(
            "`plot.objects`, as a PNG",
            lambda image, ids, **options: plot.objects(image, ids, ids, **options),
        ),
    ),
]
COMMANDS = [Case(make_atlas_brain, Method("`skexpert plaques --atlas`", run_atlas_command))]
